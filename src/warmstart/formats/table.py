"""Every format, in the order in which they are tried. A reader's module is imported at its first use."""

from __future__ import annotations

import importlib
import re
from collections.abc import Callable
from typing import Any

from warmstart.core.index import Index
from warmstart.errors import FormatError, parsing
from warmstart.formats import model_files, safetensors
from warmstart.formats.contracts import File, Folder, FolderListing, Format, Layout, Zip
from warmstart.formats.feed import names as feed
from warmstart.formats.native import file as native

_PICKLE = rb"\x80[\x02-\x05]|L1195470371460|\(dp|\(lp|\}q|\]q|ccollections\n|ccopy_reg\n|cnumpy\.|cjoblib\."
_NPY = rb"(\{[^\n]*\}\r?\n)?\x93NUMPY"  # equinox suggests a line of JSON before the arrays
_MSGPACK_MAP = rb"([\x81-\x8f]|\xde..|\xdf....)"
_MSGPACK_ARRAY = rb"(\xc7.|\xc8..|\xc9....|\xd8)\x01\x93"
_MSGPACK = rb"[\x91-\x9f]?(%b[\xa0-\xbf\xd9]|%b)" % (_MSGPACK_MAP, _MSGPACK_ARRAY)
_ONNX = rb"\x08[\x01-\x40][\x12\x1a\x22\x28\x32\x3a\x42]"  # its version, and then any of its first fields
_COMPRESSED = rb"\x1f\x8b|\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18|\xfd7zXZ\0|BZh[1-9]|\x5d\0\0|\x78[\x01\x5e\x9c\xda]"


def _in(module: str, function: str = "read_index") -> Callable[..., Any]:
    return lambda *args: getattr(importlib.import_module(f"warmstart.formats.{module}"), function)(*args)


def _starts(pattern: bytes) -> Callable[[File], object]:
    return lambda file: re.match(pattern, file.head, re.DOTALL)


def _called(pattern: str) -> Callable[[File], object]:
    return lambda file: re.fullmatch(pattern, file.base_name)


def _holds(pattern: str) -> Callable[[FolderListing], object]:
    return lambda folder: any(re.fullmatch(pattern, name) for name in folder.entries)


def _unless_weights(sniff: Callable[[FolderListing], object]) -> Callable[[FolderListing], object]:
    return lambda folder: not model_files.has_weights(folder.files) and sniff(folder)


def _packs(pattern: str) -> Callable[[Zip], object]:
    return lambda zipped: any(re.fullmatch(pattern, name, re.DOTALL) for name in zipped.names)


def _is_bundle(file: File) -> object:
    """Its first key is empty. If its blocks are compressed, a few bytes come before that, and its end must tell."""
    found = re.match(rb"(.{0,6}?)\0\0[\x02-\x7f]\x08", file.head, re.DOTALL)
    return found and (not found[1] or _in("tensorflow.wire", "is_table")(file.source))


def _may_be_megatrons(file: File) -> object:
    if file.place is None or file.base_name != model_files.DCP_INDEX:
        return False
    return any(file.place.parent().child(name).is_file() for name in ("common.pt", "metadata.json"))


FILES: tuple[Format[File], ...] = (
    # These stand for their folder, and only their names say so.
    Format("Megatron", _may_be_megatrons, _in("torch.megatron", "read_beside")),
    Format("DCP", _called(r"(__\d+)?\.metadata"), _in("torch.dcp", "read_beside")),
    Format("index", _called(model_files.INDEX_PATTERN), _in("sharded")),
    Format("Keras shards", _called(r".*\.weights\.json"), _in("hdf5", "read_shards")),
    Format(
        "SavedModel", _called(r"saved_model\.pb(txt)?"), _in("tensorflow.folders", "read_beside"), suffixes=(".pb",)
    ),
    Format("TensorFlow data", _called(r".*\.data-\d{5}-of-\d{5}"), _in("tensorflow.folders", "read_from_data")),
    # The rest are known by their bytes.
    Format("warmstart", lambda file: file.head.startswith(native.COMPRESSED_MAGIC), _in("native.reading", "unpacked")),
    Format("delta file", lambda file: file.head.startswith(feed.MAGIC), _in("feed.reading", "one_file")),
    Format("safetensors", lambda file: safetensors.looks_like(file.head), _in("native.reading"), _in("flat", "plain")),
    Format("zip", _starts(rb"PK(\x03\x04|\x05\x06)"), _in("archive", "read_zip"), suffixes=(".zip",)),
    Format("npy", _starts(_NPY), _in("numpy"), suffixes=(".npy", ".eqx")),
    Format("tar", _starts(rb".{257}ustar"), _in("archive", "read_tar"), suffixes=(".tar", ".tgz", ".nemo")),
    Format("pickle", _starts(_PICKLE), _in("torch.reading"), suffixes=(".pkl", ".pickle", ".joblib")),
    Format("GGUF", _starts(rb"GGUF"), _in("gguf"), suffixes=(".gguf",)),
    Format("HDF5", _starts(rb"\x89HDF\r\n\x1a\n"), _in("hdf5"), suffixes=(".h5", ".hdf5")),
    Format("TensorFlow", _is_bundle, _in("tensorflow.bundle")),
    Format("TensorFlow state", _starts(rb"model_checkpoint_path:"), _in("tensorflow.folders", "read_beside")),
    Format("Arm kernel cache", lambda file: _in("arm_cache", "looks_like")(file.head), _in("arm_cache")),
    Format("compressed", _starts(_COMPRESSED), _in("unpacking"), suffixes=(".gz", ".zst", ".xz", ".bz2")),
    Format("msgpack", _starts(_MSGPACK), _in("jax.flax"), suffixes=(".msgpack",)),
    Format("ONNX", _starts(_ONNX), _in("onnx"), suffixes=(".onnx",)),
)

ZIPS: tuple[Format[Zip], ...] = (
    Format(
        "torch",
        lambda zipped: _in("torch.archive", "root_of")(zipped.names),
        _in("torch.archive"),
        _in("torch.writer", "written"),
        (".pt", ".pth", ".bin", ".ckpt"),
    ),
    Format(
        "npz",
        lambda zipped: all(name.endswith(".npy") for name in zipped.names),
        _in("numpy", "read_archive"),
        _in("flat", "npz"),
        (".npz",),
    ),
    Format("Keras", _packs(r"model\.weights\.h5"), _in("hdf5", "read_keras"), suffixes=(".keras",)),
    Format("zip", lambda zipped: True, _in("archive", "read_zipped_files")),
)

FOLDERS = (
    Layout("delta", lambda folder: feed.is_only_a_delta(folder.entries), _in("feed.reading", "version")),
    Layout("DCP by rank", _holds(r"__\d+\.metadata"), _in("torch.dcp")),
    Layout("DCP pieces", _holds(r"shard-\d+-model-\d+-of-\d+\.safetensors"), _in("torch.dcp_pieces")),
    Layout("DeepSpeed", _holds(r".*zero_pp_rank_.*_states\.pt|layer_\d+.*_states\.pt"), _in("deepspeed.folder")),
    Layout("DeepSpeed", _holds(r"mp_rank_\d+_model_states\.pt"), _in("deepspeed.folder")),
    Layout(
        "Megatron",
        lambda folder: "common.pt" in folder.entries and _in("torch.megatron", "is_distributed")(folder),
        _in("torch.megatron", "read_distributed"),
    ),
    Layout(
        "Megatron rank",
        lambda folder: _holds(r"mp_rank_[\d_]+")(folder) and _in("torch.megatron", "is_of_one_rank")(folder),
        _in("torch.megatron", "read_one_rank"),
    ),
    Layout("per-rank", _holds(r".+_world_size_\d+_rank_\d+\.pt"), _in("torch.per_rank")),
    Layout("Orbax", _unless_weights(_in("jax.orbax_folders", "is_step")), _in("jax.orbax_folders")),
    Layout(
        "TensorFlow",
        _unless_weights(_holds(r"saved_model\.pb(txt)?|.*\.data-\d{5}-of-\d{5}")),
        _in("tensorflow.folders"),
    ),
)


def layout_of(folder: FolderListing) -> Layout | None:
    return next((layout for layout in FOLDERS if layout.sniff(folder)), None)


def read_layout(folder: Folder) -> Index:
    if (layout := layout_of(folder)) is None:
        raise FormatError(f"{folder.name} is not one checkpoint. Name the file to read.")
    with parsing(folder.name, f"the {layout.name} folder"):
        return layout.read(folder)
