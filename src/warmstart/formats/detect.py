"""Tells a file's format from its bytes, and says what a file is when it is no checkpoint."""

from __future__ import annotations

import importlib
from typing import cast

from warmstart.errors import CorruptError, Error, FormatError, UnsupportedError, parsing
from warmstart.formats import safetensors
from warmstart.formats.native import file as native
from warmstart.model.index import Index
from warmstart.model.source import Source

HEAD_BYTES = 512
_PICKLES = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05", b"L1195470371460", b"(dp", b"}q", b"ccollections\n")
_OTHER_FORMATS = {
    b"GGUF": "a GGUF file. Convert it with llama.cpp's tools",
    b"\x89HDF": "an HDF5 file. Export its weights with Keras or h5py",
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
    b"BZh": "compressed with bzip2. Unpack it first",
    b"\xfd7zXZ": "compressed with xz. Unpack it first",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it first",
}


def read_index(source: Source, *, lenient: bool = False) -> Index:
    """Read any one file. If lenient, a file of ours that another tool rewrote opens as plain safetensors."""
    head = bytes(source.read(0, min(HEAD_BYTES, source.size_bytes)))
    if head.startswith(native.COMPRESSED_MAGIC):
        from warmstart.formats.native.compressed import Decompressed

        plain = Decompressed(source)
        index = native.read_index(plain, safetensors.read_header(plain))
        index.details["compressed"] = True
        return index
    if safetensors.looks_like(head):
        return _read_safetensors(source, lenient)
    for module, what, matches in (
        ("archive", "the zip archive", head.startswith((b"PK\x03\x04", b"PK\x05\x06"))),
        ("numpy", "the array's header", head.startswith(b"\x93NUMPY")),
        ("torch.tar", "the tar archive", head[257:262] == b"ustar"),
        ("torch.legacy", "the pickle", head.startswith(_PICKLES) and not native.is_ours(head)),
    ):
        if matches:
            reader = importlib.import_module(f"warmstart.formats.{module}")
            with parsing(source.name, what):
                return cast(Index, reader.read_index(source))
    from warmstart.formats import arm_cache

    if arm_cache.looks_like(head):
        return arm_cache.read_index(source)
    raise _not_a_checkpoint(source.name, head)


def _read_safetensors(source: Source, lenient: bool) -> Index:
    header = safetensors.read_header(source)
    if native.is_ours(header) and not (lenient and native.was_rewritten(source, header)):
        return native.read_index(source, header)
    with parsing(source.name, "the header"):
        index = safetensors.read_index(source, header)
    index.metadata = {key: text for key, text in index.metadata.items() if not key.startswith(native.PREFIX)}
    return index


def _not_a_checkpoint(name: str, head: bytes) -> Error:
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    again = "Fetch it again, or use an earlier checkpoint."
    if not head:
        return CorruptError(f"{name} is empty: a download, copy or save did not finish. {again}")
    if native.is_ours(head) or sum(a == b for a, b in zip(head, native.COMPRESSED_MAGIC)) >= 6:
        return CorruptError(f"{name} is a warmstart file whose first bytes are damaged. {again}")
    if text.startswith(b"version https://git-lfs"):
        return FormatError(f"{name} is a Git LFS pointer, not the file itself. Run: git lfs pull")
    if text.startswith((b"<!doctype", b"<html", b"<head", b"<body", b"<?xml", b"<error")):
        return FormatError(
            f"{name} is an HTML or XML page, probably a server's error or sign-in page. "
            "Download the file again from its direct link."
        )
    for magic, what in _OTHER_FORMATS.items():
        if head.startswith(magic):
            return UnsupportedError(f"{name} is {what}.")
    if len(head) <= 8:
        return CorruptError(f"{name} is cut short: it has only {len(head)} bytes. {again}")
    if not any(head):
        return CorruptError(f"{name} starts with zeros: its space was reserved but never written. {again}")
    if text.startswith((b"{", b"[")):
        return FormatError(f"{name} is JSON text: a config, or a server's error. Pass the weights or their folder.")
    return FormatError(
        f"{name} is not a checkpoint in any format that warmstart reads (it starts with {head[:16]!r}). "
        "It reads safetensors, PyTorch and NumPy files."
    )
