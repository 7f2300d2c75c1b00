"""`hf://org/model[@revision][/path]`: one commit of a repository on the Hugging Face Hub, or in its local cache."""

from __future__ import annotations

import errno
import re
import urllib.parse
from dataclasses import dataclass
from typing import Any

from warmstart.core.source import Source
from warmstart.errors import listing, printable, require, warn
from warmstart.stores.listed import ListedPath, Listing
from warmstart.stores.local import LocalPath
from warmstart.stores.paths import ReadablePath, StorageOptions
from warmstart.stores.web import WebFile
from warmstart.stores.web_client import WebClient

_URL = re.compile(
    r"hf://(?:(?P<kind>model|dataset|space)s/)?(?P<repo>[\w.-]+(?:/[\w.-]+)?)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(?P<path>.*))?"
)
_IN_THE_CACHE = re.compile(r"[\\/]snapshots[\\/]([0-9a-f]{40})(?:[\\/]|$)")
_OPTIONS = ("token", "endpoint", "cache_dir")


@dataclass(frozen=True, slots=True, repr=False)
class _Repository:
    root: str
    name: str
    kind: str
    revision: str | None
    options: StorageOptions


def path_at(url: str, options: StorageOptions) -> ReadablePath:
    if (found := _URL.fullmatch(url)) is None:
        raise ValueError("write the URL as hf://org/model, with @revision and /path after it if you need them")
    if unknown := options.keys() - _OPTIONS:
        raise ValueError(f"hf:// takes the storage options {listing(_OPTIONS)}, not {listing(unknown)}")
    root = url[: found.start("path") - 1] if found["path"] is not None else url
    revision = found["revision"] and urllib.parse.unquote(found["revision"])
    repository = _Repository(root, found["repo"], found["kind"] or "model", revision, options)
    hub, path = require("huggingface_hub", "hub"), found["path"] or ""
    try:
        return ListedPath(_listing(hub, repository), path)
    except ConnectionError as error:
        snapshot = _cached_snapshot(hub, repository)
        if snapshot is None:
            raise
        if not hub.constants.HF_HUB_OFFLINE:
            warn(f"{printable(root)}: {error.strerror}. This reads the copy in the local cache.")
        return snapshot.child(path) if path else snapshot


def commit_of(place: ReadablePath | None) -> str | None:
    """Give the commit that a branch has led this process to, on the Hub or in the cache."""
    if isinstance(place, ListedPath):
        return place.commit
    found = _IN_THE_CACHE.search(place.path) if isinstance(place, LocalPath) else None
    return found[1] if found else None


def _listing(hub: Any, repository: _Repository) -> Listing:
    """Fix the commit, so that every file comes from the same one."""
    token, endpoint, cache = map(repository.options.get, _OPTIONS)
    about = _about(hub.HfApi(endpoint=endpoint, token=token), repository)
    where = {"repo_type": repository.kind, "revision": about.sha}
    client = WebClient(hub.utils.build_hf_headers(token=token, library_name="warmstart"))

    def open_file(name: str) -> Source:
        cached = hub.try_to_load_from_cache(repository.name, name, cache_dir=cache, **where)
        if isinstance(cached, str):
            return LocalPath(cached).open()
        url = hub.hf_hub_url(repository.name, name, endpoint=endpoint, **where)
        return WebFile(url, client, f"{repository.root}/{name}")

    sizes = {each.rfilename: each.size or 0 for each in about.siblings or ()}
    return Listing(repository.root, sizes, open_file, about.sha)


def _about(api: Any, repository: _Repository) -> Any:
    try:
        return api.repo_info(repository.name, revision=repository.revision, repo_type=repository.kind, timeout=30)
    except Exception as error:
        kind, status = type(error).__name__, getattr(getattr(error, "response", None), "status_code", None)
    # Out here, because the library's own message may quote the request.
    log_in = "If it is private or gated, get access and run: hf auth login"
    if status == 404:
        raise FileNotFoundError(errno.ENOENT, f"No such repository or revision. {log_in}", repository.root)
    if status in (401, 403):
        raise PermissionError(errno.EACCES, f"Access was refused, or there is none such. {log_in}", repository.root)
    raise ConnectionError(errno.EIO, f"The Hub did not answer ({status or kind})", repository.root)


def _cached_snapshot(hub: Any, repository: _Repository) -> LocalPath | None:
    try:
        folder = hub.snapshot_download(
            repository.name,
            repo_type=repository.kind,
            revision=repository.revision,
            cache_dir=repository.options.get("cache_dir"),
            local_files_only=True,
            allow_patterns=[],  # or a snapshot that lacks any file of the repository would not do
        )
    except (OSError, ValueError):
        return None
    return LocalPath(folder)
