"""A msgpack file that is named by itself. It is all of a Flax checkpoint, but only the outline of some others."""

from __future__ import annotations

from warmstart.core.index import Index
from warmstart.errors import FormatError
from warmstart.formats.contracts import File, Folder
from warmstart.formats.jax import msgpack, orbax, t5x


def read_index(file: File) -> Index:
    index = msgpack.read(file.source)
    if not (t5x.has_specs(index.tree) or orbax.has_placeholders(index.tree)):
        return index
    place = file.folder("its arrays are in other files").place
    if not place.can_list:
        raise FormatError("its arrays are in its folder, which cannot be listed. Download the whole folder.")
    return orbax.read_tree(Folder(place, place.entries(), file.opener), index)
