"""The Arm Compute Library's kernel cache: records of name length, binary length, name and binary."""

from __future__ import annotations

from collections.abc import Mapping

from warmstart.core.bases import DataFile, Extent
from warmstart.core.dtype import UINT8
from warmstart.core.index import Index
from warmstart.core.limits import MAX_TENSORS
from warmstart.core.source import Source
from warmstart.core.tensor import dense
from warmstart.core.tree import Node, name_tensors
from warmstart.errors import CorruptError, LimitError
from warmstart.formats.contracts import File


def _word_bytes(head: bytes | bytearray) -> int:
    """A 64-bit length has zeros where a 32-bit file has the first binary's length, which is never 0."""
    return 4 if any(head[4:8]) or len(head) < 8 or (len(head) < 16 and not any(head[:4])) else 8


def looks_like(head: bytes) -> bool:
    word = _word_bytes(head)
    name_bytes, binary_bytes = (int.from_bytes(head[at : at + word], "little") for at in (0, word))
    name = head[2 * word : 2 * word + name_bytes]
    return (
        0 < name_bytes < 1 << 16
        and 0 < binary_bytes < 1 << 32
        and name.isascii()
        and name.decode().isprintable()
        and bool(name)
    )


def read_records(source: Source) -> dict[str, Extent]:
    word = _word_bytes(source.read(0, min(16, source.size_bytes)))
    file, at = DataFile(source), 0
    records: dict[str, Extent] = {}
    while at < source.size_bytes:
        lengths = source.read(at, min(2 * word, source.size_bytes - at))
        name_bytes, binary_bytes = (int.from_bytes(part, "little") for part in (lengths[:word], lengths[word:]))
        if (len(lengths) >= word and not name_bytes) or (len(lengths) == 2 * word and not binary_bytes):
            break
        stop = at + 2 * word + name_bytes + binary_bytes
        if stop > source.size_bytes:
            raise CorruptError(
                f"{source.name}: the kernel record at byte {at} is cut short; it needs {stop - at} bytes and "
                f"{source.size_bytes - at} are left. Delete the file, and export the programs again."
            )
        if len(records) >= MAX_TENSORS:
            raise LimitError(f"{source.name} has more than {MAX_TENSORS} records.")
        name = source.read(at + 2 * word, name_bytes).decode("utf-8", "surrogateescape")
        records[name] = Extent(file, stop - binary_bytes, binary_bytes)
        at = stop
    return records


def read_index(file: File) -> Index:
    source = file.source
    tree: Node = {name: dense(extent, UINT8, (extent.nbytes,)) for name, extent in read_records(source).items()}
    whole = Extent(DataFile(source), 0, source.size_bytes)
    return Index(source.name, "arm kernel cache", tree, name_tensors(tree), contents=[lambda: whole])


def encode(binaries: Mapping[str, bytes], word_bytes: int) -> bytes:
    parts = []
    for name, binary in binaries.items():
        text = name.encode("utf-8", "surrogateescape")
        parts += [len(text).to_bytes(word_bytes, "little"), len(binary).to_bytes(word_bytes, "little"), text, binary]
    return b"".join(parts)
