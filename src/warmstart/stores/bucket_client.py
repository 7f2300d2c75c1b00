"""Requests to an object store: its client, the retries, and errors that give no secret away."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import random
import re
import time
import urllib.parse
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

from warmstart.errors import printable, require

T = TypeVar("T")

_SETTINGS = ("AWS_", "GOOGLE_", "AZURE_")
_SECRET = re.compile("KEY|SECRET|TOKEN|PASSWORD|SAS|CREDENTIAL")
_RETRY = {
    "max_retries": 10,
    "retry_timeout": timedelta(minutes=3),
    "backoff": {"init_backoff": timedelta(milliseconds=50), "max_backoff": timedelta(seconds=10), "base": 2},
}


def client_for(root: str) -> Any:
    return _store(
        root, tuple(sorted(item for item in os.environ.items() if item[0].startswith(_SETTINGS))), os.getpid()
    )


@functools.lru_cache(maxsize=16)
def _store(root: str, settings: tuple[tuple[str, str], ...], process: int) -> Any:
    """Make a client. The settings and the process are in the key so that a change of either makes a new one."""
    environment, options = dict(settings), dict[str, Any]()
    endpoint = (
        environment.get("AWS_ENDPOINT_URL_S3") or environment.get("AWS_ENDPOINT_URL") or environment.get("AWS_ENDPOINT")
    )
    if root.startswith("s3"):
        if endpoint:
            options.update(endpoint=endpoint, client_options={"allow_http": endpoint.startswith("http://")})
        if "AWS_PROFILE" in environment and "AWS_ACCESS_KEY_ID" not in environment:
            require("boto3", "s3")
            options["credential_provider"] = require("obstore.auth.boto3", "s3").Boto3CredentialProvider()
    options["client_options"] = {**options.get("client_options", {}), "timeout": timedelta(minutes=10)}
    return require("obstore.store", "s3").from_url(root, retry_config=_RETRY, **options)


def _without_secrets(text: str) -> str:
    for name, value in os.environ.items():
        if name.startswith(_SETTINGS) and _SECRET.search(name) and len(value) > 3:
            text = text.replace(value, "***").replace(urllib.parse.quote(value, safe=""), "***")
    # A server's answer may quote the signed request, and a URL may carry a token or a password.
    code = re.search(r"<Code>(\w+)</Code>", text)
    text = re.split(r"<\?xml|<Error|\n", text)[0] + (code[1] if code else "")
    return printable(re.sub(r"(?<=://)[^/\s]*@|\?\S*", "", text), 600)


@contextlib.contextmanager
def translating(url: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        kind = type(error).__name__
        if isinstance(error, FileNotFoundError):
            raise FileNotFoundError(errno.ENOENT, "No such object or bucket", url) from None
        if not type(error).__module__.startswith(("obstore", "pyo3")) and not isinstance(error, OSError):
            raise
        if kind == "PreconditionError":
            raise OSError(errno.ESTALE, "The object changed while it was being read; open it again", url) from None
        number = errno.EACCES if kind in ("PermissionDeniedError", "UnauthenticatedError") else errno.EIO
        raise OSError(number, f"{_without_secrets(str(error))}. Check the endpoint and credentials", url) from None


def retrying(url: str, request: Callable[[], T]) -> T:
    """obstore retries a request that fails to start. This also retries one whose answer breaks off."""
    for attempt in range(6):
        try:
            with translating(url):
                return request()
        except OSError as error:
            if error.errno != errno.EIO or "retries" in str(error) or attempt == 5:
                raise
            time.sleep(random.SystemRandom().uniform(0.5, 1) * 0.05 * 2**attempt)
    raise AssertionError
