"""Finds the bundle that a SavedModel or a folder of checkpoints stands for."""

from __future__ import annotations

import codecs
import re

from warmstart.core.index import Index
from warmstart.errors import CorruptError, FormatError, listing
from warmstart.formats.contracts import File, Folder
from warmstart.formats.native.folder_index import check_inside

_STATE = "checkpoint"
_NEWEST = re.compile(rb'^model_checkpoint_path:\s*"(.*)"', re.MULTILINE)


def read_index(folder: Folder) -> Index:
    if any(name.startswith("saved_model.pb") for name in folder.files):
        if "variables" not in folder.folders or not folder.below("variables").entries:
            raise FormatError("it is a SavedModel with no variables. Its weights, if any, are constants in its graph.")
        return _read_prefix(folder.below("variables"), "variables")
    if _STATE in folder.files and (found := _NEWEST.search(folder.small_file(_STATE))):
        # The path may be from the machine that saved it, so only its last part counts.
        path = codecs.escape_decode(found[1])[0].decode()
        return _read_prefix(folder, re.split(r"[/\\]", path)[-1])
    prefixes = [name.removesuffix(".index") for name in folder.files if name.endswith(".index")]
    if len(prefixes) > 1:
        raise FormatError(f"it holds several of TensorFlow's checkpoints: {listing(prefixes)}. Name one of them.")
    if not prefixes:
        raise CorruptError("it has TensorFlow's data files, but no .index file. Copy the whole folder again.")
    return _read_prefix(folder, prefixes[0])


def read_beside(file: File) -> Index:
    folder = file.folder("it only points to other files")
    return read_index(Folder(folder.place, folder.place.entries(), file.opener))


def read_from_data(file: File) -> Index:
    return _read_prefix(file.folder("its index is another file"), file.base_name.rpartition(".")[0])


def _read_prefix(folder: Folder, prefix: str) -> Index:
    name = f"{prefix}.index"
    check_inside(name, folder.name)
    return folder.opener.read_file(folder.open(name), folder.place.child(name))
