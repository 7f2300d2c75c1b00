"""Finds a feed's newest version, and tells damage from a publisher that is at work."""

from __future__ import annotations

from typing import NamedTuple

from warmstart.formats.feed import names
from warmstart.formats.feed.versions import Form, Versions
from warmstart.formats.native.folder_index import SHARD_NAME
from warmstart.formats.native.run_folder import MARKER
from warmstart.stores.paths import Listed


class Newest(NamedTuple):
    version: int
    time: float | None  # of its publishing, which tells it from a version that has replaced it
    remains: frozenset[str] = frozenset()  # its files, if it has lost its index


def find_newest(versions: Versions, numbers: list[int]) -> Newest | None:
    """Give the highest version that was published, sound or not. A lost index is noted in `versions`."""
    lost: dict[int, dict[str, Listed]] = {}
    newest = None
    for version in reversed(numbers):
        if versions.is_committed(version):
            stored = versions.either(version)
            newest = Newest(version, None if stored is None else stored.manifest.time)
            break
        if _has_lost_its_index(files := versions.folder(version).entries()):
            lost[version] = files
    # A publisher that starts at a lower number leaves a full version without an index where it is.
    since_s = _written_s(versions.folder(newest.version).entries()) if lost and newest else 0.0
    for version, files in lost.items():
        if names.is_only_a_delta(files) or _written_s(files) >= since_s:
            form = Form(version, names.is_only_a_delta(files))
            versions.unusable[form] = f"{versions.folder(version).name} has lost its index."
            return Newest(version, None, frozenset(files))
    return newest


def _has_lost_its_index(files: dict[str, Listed]) -> bool:
    has_data = any(SHARD_NAME.fullmatch(name) or names.DELTA_NAME.fullmatch(name) for name in files)
    has_index = names.is_committed({name: each for name, each in files.items() if not each.is_broken_link})
    return has_data and not has_index and MARKER not in files


def _written_s(files: dict[str, Listed]) -> float:
    return max((each.modified_s for each in files.values()), default=0.0)
