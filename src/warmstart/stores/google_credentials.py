"""Google's credentials of the kinds that obstore cannot read, such as federated ones. google-auth renews those."""

from __future__ import annotations

import json
import os
import pathlib
from typing import Any

from warmstart.errors import require
from warmstart.runtime.quiet import without_warnings

_OBSTORE_READS = ("service_account", "authorized_user")
_SCOPE = "https://www.googleapis.com/auth/devstorage.full_control"
_PATH_OPTION = "application_credentials"


def options_for(given: dict[str, Any]) -> dict[str, Any]:
    """`given` are the caller's options. The one that names the file is taken out, if google-auth is to read it."""
    variables = {name.lower() for name in os.environ if name.startswith("GOOGLE_")}
    names = {name.removeprefix("google_") for name in (*given, *variables)}
    if any(name.startswith(("service_account", "skip_signature", "bearer_token")) for name in names):
        return {}
    options = [name for name in given if name.removeprefix("google_") == _PATH_OPTION]
    path = given[options[0]] if options else os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") or _gclouds_file()
    try:
        about = json.loads(pathlib.Path(path).read_bytes())
    except (OSError, ValueError):  # which obstore reports, if it needs the file
        return {}
    if not isinstance(about, dict) or about.get("type") in _OBSTORE_READS:
        return {}
    for name in options:
        del given[name]
    with without_warnings():  # against trusting a stranger's file, and this is the user's own
        credentials, _ = require("google.auth", "gs").load_credentials_from_dict(about, scopes=[_SCOPE])
    return {"credential_provider": require("obstore.auth.google", "gs").GoogleCredentialProvider(credentials)}


def _gclouds_file() -> str:
    usual = os.path.join(os.environ.get("APPDATA") or os.path.expanduser("~/.config"), "gcloud")
    return os.path.join(os.environ.get("CLOUDSDK_CONFIG", usual), "application_default_credentials.json")
