"""Says what a file is when no format reads it."""

from __future__ import annotations

import re

from warmstart.errors import CorruptError, Error, FormatError, UnsupportedError
from warmstart.formats.contracts import File
from warmstart.formats.native import file as native

_MARKED_BYTES = 512
_UNPACK = "Unpack it first"
_OTHER_KINDS = {
    rb"\x04\x22\x4d\x18": f"compressed with lz4. {_UNPACK}",
    rb"ZF0x": "a file of joblib from before 0.10. Save it again with a newer one",
    rb"7z\xbc\xaf": f"a 7z archive. {_UNPACK}",
    rb"Rar!": f"a RAR archive. {_UNPACK}",
    rb"ZN.": f"compressed with ZipNN. {_UNPACK}",
    rb"....TFL3": "a TensorFlow Lite model. Open the model that it was converted from",
    rb"....ET\d\d": "an ExecuTorch program. Open the model that it was exported from",
    rb"....PTMF": "a PyTorch Mobile flatbuffer. Open the model that it was exported from",
    rb"....ORTM": "an ONNX Runtime model. Open the .onnx file that it was converted from",
    rb"lmgg|fmgg|tjgg|algg": "a GGML file from before GGUF. Convert it with llama.cpp's tools",
    rb"ptrt|ftrt": "a TensorRT engine. Open the model that it was built from",
    rb"\|TZR\|": "a tensorizer file. Read it with tensorizer",
    rb"\x12\x01\0\0\0\0\0\0": "an MXNet file. Read it with MXNet",
    rb"\x0c\xdb\x3a\x2a": "a part of an Orbax checkpoint. Open its folder",
    rb"MATLAB \d": "a MATLAB file. Read it with SciPy",
    rb"PAR1": "a Parquet table. Read it with pyarrow",
    rb"ARROW1": "an Arrow table. Read it with pyarrow",
    rb"SQLite format": "an SQLite database",
    rb"\x0a.{1,3}\x0a.{1,200}\x12.(Const|Placeholder)": "a frozen TensorFlow graph. Open its checkpoint or SavedModel",
    rb"\0\0.{1,4}\x0a": "a checkpoint in TensorFlow's format from before 0.12. Save it again with a newer one",
}


def has_damaged_start(head: bytes, format: str) -> bool:
    """Tell a file of ours whose first bytes have been changed into another format's."""
    return format in ("pickle", "msgpack", "ONNX") and native.is_ours(head[:_MARKED_BYTES])


def not_a_checkpoint(file: File) -> Error:
    name, head = file.name, file.head[:_MARKED_BYTES]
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
    for magic, what in _OTHER_KINDS.items():
        if re.match(magic, head, re.DOTALL):
            return UnsupportedError(f"{name} is {what}.")
    if len(head) <= 8:
        return CorruptError(f"{name} is cut short: it has only {len(head)} bytes. {again}")
    if not any(head):
        return CorruptError(f"{name} starts with zeros: its space was reserved but never written. {again}")
    if text.startswith((b"{", b"[")):
        return FormatError(f"{name} is JSON text: a config, or a server's error. Pass the weights or their folder.")
    return FormatError(
        f"{name} is not a checkpoint in any format that warmstart reads (it starts with {head[:16]!r}). "
        "docs/formats.md lists those."
    )
