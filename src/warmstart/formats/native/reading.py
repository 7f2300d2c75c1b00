"""Where the table of formats meets our own: a safetensors file, and a compressed one."""

from __future__ import annotations

from warmstart.core.index import Index
from warmstart.errors import parsing
from warmstart.formats import safetensors
from warmstart.formats.contracts import File
from warmstart.formats.native import file as native


def read_index(file: File) -> Index:
    source = file.source
    header = safetensors.read_header(source)
    if native.is_ours(header) and not (file.opener.lenient and native.was_rewritten(source, header)):
        return native.read_index(source, header)
    with parsing(source.name, "the header"):
        index = safetensors.read_index(source, header)
    index.metadata = {key: text for key, text in index.metadata.items() if not key.startswith(native.PREFIX)}
    return index


def unpacked(file: File) -> Index:
    from warmstart.formats.native.compressed import Decompressed

    plain = Decompressed(file.source).packed_in(file.source)
    index = native.read_index(plain, safetensors.read_header(plain))
    index.details.compressed = True
    return index
