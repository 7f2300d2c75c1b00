"""Chooses the file that a folder stands for. Several tools may have saved into it, one after another."""

from __future__ import annotations

import contextlib
import errno
import re
from collections.abc import Mapping

from warmstart.core.index import Index
from warmstart.errors import CorruptError, FormatError, listing, warn
from warmstart.formats.contracts import Folder
from warmstart.formats.native import file as native
from warmstart.formats.native import folder_index, run_folder
from warmstart.formats.native.folder_index import INDEX_NAME, SAVING_LOCK, SHARD_NAME
from warmstart.formats.native.run_folder import MARKER, STEP_NAME, is_named_as_step
from warmstart.stores.paths import Listed, ReadablePath

SINGLE_FILE, DCP_INDEX = "model.safetensors", ".metadata"
_PICKLED = ("pytorch_model.bin.index.json", "pytorch_model.bin")
MODEL_FILES = (INDEX_NAME, SINGLE_FILE, *_PICKLED, DCP_INDEX)
INDEX_PATTERN = r".*\.index(\.\w+)?\.json"
# The first of these that a folder has is taken for its model.
_MODEL_SUFFIXES = (
    (".safetensors",),
    (".bin", ".pt", ".pth", ".ckpt", ".npz"),
    (".gguf",),
    (".msgpack", ".eqx"),
    (".weights.json",),
    (".keras", ".h5", ".hdf5"),
    (".onnx",),
    (".nemo",),
)
SUFFIXES = (*(suffix for suffixes in _MODEL_SUFFIXES for suffix in suffixes), ".npy", ".pkl", ".joblib")
_TRAINING_ARGUMENTS = "training_args.bin"
_VARIANT = re.compile(r"\.(fp16|bf16|fp32|fp8|ema|non_ema)(?=(-\d+-of-\d+)?\.\w+$)")
_LATER_GGUF_PART = re.compile(r".*-(?!00001)\d{5}-of-\d{5}\.gguf")


def changed(place: ReadablePath) -> OSError:
    return OSError(errno.ESTALE, "The checkpoint was replaced while it was being read; open it again", place.path)


def has_model_file(entries: Mapping[str, Listed]) -> bool:
    """Tell whether a folder has one of the usual names, or shows that a save of ours was under way."""
    return any(name in entries and not entries[name].is_folder for name in (*MODEL_FILES, MARKER, SAVING_LOCK))


def has_index(files: list[str]) -> bool:
    return any(re.fullmatch(INDEX_PATTERN, name) for name in files)


def has_weights(files: list[str]) -> bool:
    """Tell whether a folder has weights in safetensors', torch's or NumPy's format, which come before any others."""
    suffixes = _MODEL_SUFFIXES[0] + _MODEL_SUFFIXES[1]
    return has_index(files) or any(name.endswith(suffixes) and name != _TRAINING_ARGUMENTS for name in files)


def read_model_file(folder: Folder) -> Index:
    place = folder.place.child(_model_file(folder.place, folder.entries))
    return folder.opener.read_file(folder.opener.keep(place.open()), place)


def without_companions(files: list[str]) -> list[str]:
    """Leave out the variants of a model that is there itself, and the files that another one brings along."""

    def model_of(name: str) -> str:
        return re.split(r"[.]|-\d+-of-\d+", name)[0]

    files = [name for name in files if name != _TRAINING_ARGUMENTS] or files
    weights = [name for name in files if name.endswith(SUFFIXES) or re.fullmatch(INDEX_PATTERN, name)]
    originals = {model_of(name) for name in weights if not _VARIANT.search(name)}
    kept = [name for name in files if not (_VARIANT.search(name) and model_of(name) in originals)]
    return [name for name in kept if not _LATER_GGUF_PART.fullmatch(name)] or kept


def check_none_is_a_shard(folder: ReadablePath, names: list[str]) -> None:
    if any(SHARD_NAME.fullmatch(name) or re.search(r"-\d+-of-\d+\.(?!gguf)", name) for name in names):
        raise CorruptError(
            f"{folder.name} has shards but no index: its save or download did not finish. "
            "Fetch it again, or use an earlier checkpoint."
        )


def stands_for_a_step(folder: ReadablePath, entries: Mapping[str, Listed]) -> bool:
    """Tell whether a folder is a run. Weights that were exported into it stand for it until it has a newer step."""
    if not any(map(STEP_NAME.fullmatch, entries)):
        return False
    exports = [name for name in MODEL_FILES if name in entries]
    if not exports:
        return True
    if (step := run_folder.newest(folder)) is None:
        return False
    index = folder.child(run_folder.name_of(step)).entries().get(INDEX_NAME)
    if index is not None and index.modified_s <= max(entries[name].modified_s for name in exports):
        return False
    warn(f"{folder.name}: this reads the run's newest step, and not the older {listing(exports)} beside it.")
    return True


def _model_file(folder: ReadablePath, entries: Mapping[str, Listed]) -> str:
    files = sorted(name for name, entry in entries.items() if not entry.is_folder)
    if MARKER in files and INDEX_NAME not in files:
        raise FileNotFoundError(errno.ENOENT, "The step is unfinished, or has been pruned", folder.path)
    if candidates := [name for name in MODEL_FILES if name in files]:
        return candidates[0] if len(candidates) == 1 else _last_saved(folder, candidates, entries)
    if SAVING_LOCK in files:
        raise FileNotFoundError(errno.ENOENT, "The first save to this folder has not finished", folder.path)
    files = without_companions(files)
    indexes = [name for name in files if re.fullmatch(INDEX_PATTERN, name)]
    indexes = [name for name in indexes if ".safetensors." in name] or indexes
    by_format = [[name for name in files if name.endswith(suffixes)] for suffixes in _MODEL_SUFFIXES]
    for found in [indexes, *by_format]:
        check_none_is_a_shard(folder, found)
        if len(found) > 1:
            raise FormatError(f"{folder.name} holds several model files: {listing(found)}. Name one of them.")
        if found:
            return found[0]
    if is_named_as_step(folder):
        raise FileNotFoundError(errno.ENOENT, "The step is unfinished, or has been pruned", folder.path)
    if not folder.can_list:
        raise FormatError(f"{folder.name} cannot be listed, and has none of {listing(MODEL_FILES)}. Name the file.")
    has_folders = any(entry.is_folder for entry in entries.values())
    hint = " If one of its folders is the checkpoint, name that." if has_folders else ""
    raise FormatError(
        f"{folder.name} is a folder with no checkpoint in it. It holds: {listing(entries) or 'nothing'}.{hint}"
    )


def _is_our_file(path: ReadablePath) -> bool:
    with contextlib.closing(path.open()) as source:
        return native.is_compressed(source) or native.is_ours(source.read(0, min(128, source.size_bytes)))


def _last_saved(folder: ReadablePath, candidates: list[str], entries: Mapping[str, Listed]) -> str:
    index = folder_index.read(folder.child(INDEX_NAME)) if INDEX_NAME in candidates else None
    is_ours = index is not None and index.manifest is not None
    if not is_ours and not (SINGLE_FILE in candidates and _is_our_file(folder.child(SINGLE_FILE))):
        # A published model often has the same weights in several forms, and the first is the one to read.
        candidates = [candidates[0], *(name for name in candidates[1:] if name not in _PICKLED)]
    if len(candidates) == 1:
        return candidates[0]
    contenders = candidates
    if index is not None and SINGLE_FILE in candidates:
        # Our commit sets that file aside, so it came later. transformers removes the shards of an index it outdates.
        has_lost_shards = any("/" not in file and file not in entries for file in index.files)
        contenders = candidates[1:] if is_ours or has_lost_shards else candidates
    # Of equal times max takes the first. By the same reasoning, that must not be our index.
    chosen = max(contenders[::-1] if is_ours else contenders, key=lambda name: entries[name].modified_s)
    others = [name for name in candidates if name != chosen]
    warn(
        f"{folder.name} holds more than one save. This reads {chosen}, which looks the newest, and not "
        f"{listing(others)}. Remove what is outdated, or name the file to read."
    )
    return chosen
