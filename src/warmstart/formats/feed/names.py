"""What a feed's folders and files are called, and how its files begin."""

from __future__ import annotations

import re
from collections.abc import Mapping

from warmstart.formats.native.folder_index import INDEX_NAME
from warmstart.stores.paths import Listed

VERSION_NAME = re.compile(r"version-(\d{6}|[1-9]\d{6,})")
DELTA_INDEX = "delta.index"
DELTA_SUFFIX = ".delta"
DELTA_NAME = re.compile(r"(model-\d{5,}-of-\d{5,}|rank-\d{5,}-\d{5,})-g\d+\.delta")
MAGIC = b"\x89WSD\r\n\xff\xff"  # absurd as a safetensors header length, so other readers refuse at once


def name_of(version: int) -> str:
    return f"version-{version:06}"


def is_committed(entries: Mapping[str, Listed]) -> bool:
    return INDEX_NAME in entries or DELTA_INDEX in entries


def is_only_a_delta(entries: Mapping[str, Listed]) -> bool:
    return INDEX_NAME not in entries and (DELTA_INDEX in entries or any(map(DELTA_NAME.fullmatch, entries)))
