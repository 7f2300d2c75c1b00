"""Finds the weights in a folder that is one checkpoint. Names decide, and never the files' times."""

from __future__ import annotations

import errno
import json
import re

from warmstart.core.index import Index
from warmstart.errors import CorruptError, FormatError, listing, parsing
from warmstart.formats import model_files, table
from warmstart.formats.contracts import Folder, FolderListing
from warmstart.formats.feed import names as feed
from warmstart.formats.model_files import (
    CONFIG,
    DCP_INDEX,
    MODEL_FILES,
    OF_DIFFUSERS,
    OF_PEFT,
    OF_TRANSFORMERS,
    PIPELINE_INDEX,
)
from warmstart.formats.native import folder_index
from warmstart.formats.native.folder_index import INDEX_NAME, SAVING_LOCK
from warmstart.formats.native.run_folder import MARKER, is_named_as_step
from warmstart.formats.opening import OpenedAsNamed
from warmstart.series import kinds, recorded
from warmstart.series.names import NO_WEIGHTS, OF_A_TRAINER, PIECES

_TRAINERS_WEIGHTS = (*OF_PEFT, PIECES, "pytorch_model_fsdp.bin", "pytorch_model_fsdp_0")


class OpenedEntry(OpenedAsNamed):
    def read_folder(self, folder: Folder) -> Index:
        return read_weights(folder)


def read_weights(folder: Folder) -> Index:
    if parts := parts_of_a_pipeline(folder):
        indexes = {name: folder.opener.read_place(folder.place.child(name).child(file)) for name, file in parts.items()}
        index = Index.of(
            folder.name, "diffusers pipeline", {name: each.tree for name, each in indexes.items()}, *indexes.values()
        )
        index.details.parts = list(parts)
        return index
    name = _weights_in(folder)
    return table.read_layout(folder) if name is None else folder.opener.read_place(folder.place.child(name))


def parts_of_a_pipeline(folder: FolderListing) -> dict[str, str]:
    """Give each of a diffusers pipeline's subfolders that holds a model, with the file that stands for its weights."""
    if PIPELINE_INDEX not in folder.files:
        return {}
    with parsing(folder.place.child(PIPELINE_INDEX).name, "the JSON"):
        names = [
            name
            for name in json.loads(recorded.small_file(folder.place.child(PIPELINE_INDEX)))
            if name in folder.folders
        ]
    found = {}
    for name in names:
        below = folder.below(name)
        if (file := model_file_among(below, below.files)) is not None:
            found[name] = file
        elif CONFIG in below.files and not any(each.startswith("tokenizer") for each in below.files):
            raise CorruptError(f"{below.name} has a model's config, but no weights. Download the whole pipeline again.")
    return found


def _weights_in(folder: FolderListing) -> str | None:
    """Name the file or folder that has the weights. None: the folder itself is in the layout of some format."""
    names = folder.entries.keys()
    if feed.is_only_a_delta(folder.entries):
        return None
    if MARKER in names and INDEX_NAME not in names:
        raise _unfinished(folder)
    if usual := [name for name in MODEL_FILES if name in folder.files]:
        return _by_precedence(folder, usual)
    if SAVING_LOCK in names:
        raise FileNotFoundError(errno.ENOENT, "The first save to this folder has not finished", folder.place.path)
    is_a_trainers = bool(names & {*OF_A_TRAINER})
    if is_a_trainers and names & {*_TRAINERS_WEIGHTS}:
        return next(name for name in _TRAINERS_WEIGHTS if name in names)
    if table.layout_of(folder):
        return None
    has_whole_weights = any(
        model_files.is_index(name) or name.endswith((".safetensors", "_model.bin")) for name in names
    )
    if not has_whole_weights and (tag := recorded.latest(folder)):
        return tag
    found = model_file_among(folder, [name for name in folder.files if not (is_a_trainers and NO_WEIGHTS.match(name))])
    if found in model_files.USUAL_NAMES or model_files.is_index(found or ""):
        return found
    # A file beside the folder that has the weights is often a data loader's or a scheduler's.
    below = kinds.folders_in(folder)
    others = [each.place.base_name for each in below if model_files.has_weights(each.files) or DCP_INDEX in each.files]
    is_a_step = is_a_trainers or re.fullmatch(kinds.NUMBERED.pattern, folder.place.base_name)
    if found is None and not (is_a_step and others):
        raise _no_checkpoint(folder)
    if len(choices := [*filter(None, [found]), *others]) > 1:
        raise several(folder, choices, "several checkpoints")
    return choices[0]


def _by_precedence(folder: FolderListing, usual: list[str]) -> str:
    manifest = folder_index.read(folder.place.child(INDEX_NAME)).manifest if INDEX_NAME in usual and usual[1:] else None
    if manifest is not None and manifest.step is not None:  # a step stays a step, whatever is exported into it
        return INDEX_NAME
    if manifest is not None and usual == [INDEX_NAME, DCP_INDEX]:  # our commit would have set an earlier one aside
        return DCP_INDEX
    if DCP_INDEX in usual[1:]:
        raise several(folder, [usual[0], DCP_INDEX], "two saves, and nothing records which is the later")
    return usual[0]


def model_file_among(folder: FolderListing, files: list[str]) -> str | None:
    for of_a_library in (OF_TRANSFORMERS, OF_DIFFUSERS, OF_PEFT):
        if usual := [name for name in of_a_library if name in files]:
            return usual[0]
    files = model_files.without_companions(files)
    indexes = list(filter(model_files.is_index, files))
    indexes = [name for name in indexes if ".safetensors." in name] or indexes
    by_format = [[name for name in files if name.endswith(suffixes)] for suffixes in model_files.SUFFIXES_BY_FORMAT]
    for found in filter(None, [indexes, *by_format]):
        model_files.check_none_is_a_shard(folder.place, found)
        if len(found) > 1:
            raise several(folder, found, "several model files")
        return found[0]
    return None


def several(folder: FolderListing, names: list[str], what: str) -> FormatError:
    return FormatError(f"{folder.name} holds {what}: {listing(names)}. Name one of them.")


def _unfinished(folder: FolderListing) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, "The step is unfinished, or has been pruned", folder.place.path)


def _no_checkpoint(folder: FolderListing) -> Exception:
    if is_named_as_step(folder.place):
        return _unfinished(folder)
    if not folder.place.can_list:
        return FormatError(f"{folder.name} cannot be listed, and has none of {listing(MODEL_FILES)}. Name the file.")
    hint = " If one of its folders is the checkpoint, name that." if folder.folders else ""
    return FormatError(
        f"{folder.name} is a folder with no checkpoint in it. It holds: {listing(folder.entries) or 'nothing'}.{hint}"
    )
