"""Where the table of formats meets our own: a safetensors file, a compressed one, and a run."""

from __future__ import annotations

from warmstart.core.index import Index
from warmstart.errors import FormatError, listing, parsing
from warmstart.formats import choosing, safetensors
from warmstart.formats.contracts import File, Folder
from warmstart.formats.native import file as native
from warmstart.formats.native import run_folder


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


def run(folder: Folder) -> Index:
    """Open the newest committed step. If that is damaged, reading it says so: an older one never stands in."""
    if (step := run_folder.newest(folder.place)) is None:
        raise FormatError(f"{folder.name} is a run with no committed step yet. It holds: {listing(folder.entries)}.")
    try:
        return folder.opener.read_place(folder.place.child(run_folder.name_of(step)))
    except FileNotFoundError:
        raise choosing.changed(folder.place) from None
