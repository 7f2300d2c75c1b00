"""A trainer's checkpoint stands for its weights, and a folder of numbered ones for the newest."""

from __future__ import annotations

import re
from collections.abc import Mapping

from warmstart.core.index import Index
from warmstart.formats import choosing
from warmstart.formats.contracts import Folder
from warmstart.stores.paths import Listed

NUMBERED = re.compile(r"checkpoint[-_](\d+)")  # by transformers, and by accelerate
_MARKS = ("trainer_state.json", "optimizer.warmstart", "training_state.safetensors", "random_states_0.pkl")
_ADAPTERS = ("adapter_model.safetensors", "adapter_model.bin")
_PIECES = "pieces"


def is_checkpoint(entries: Mapping[str, Listed]) -> bool:
    return any(name in entries for name in _MARKS)


def has_no_usual_weights(folder: Folder) -> bool:
    return is_checkpoint(folder.entries) and any(name in folder.entries for name in (*_ADAPTERS, _PIECES))


def read_checkpoint(folder: Folder) -> Index:
    name = next(name for name in (*_ADAPTERS, _PIECES) if name in folder.entries)
    return folder.opener.read_place(folder.place.child(name))


def _newest(folder: Folder) -> str | None:
    numbered = sorted((int(match[1]), name) for name in folder.folders if (match := NUMBERED.fullmatch(name)))
    return next((name for _, name in reversed(numbered) if is_checkpoint(folder.place.child(name).entries())), None)


def is_output_folder(folder: Folder) -> bool:
    return not choosing.has_weights(folder.files) and _newest(folder) is not None


def read_newest(folder: Folder) -> Index:
    if (name := _newest(folder)) is None:
        raise choosing.changed(folder.place)
    return folder.opener.read_place(folder.place.child(name))
