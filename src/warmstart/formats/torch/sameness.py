"""Tells whether two ranks saved the same thing, by the CRCs that their zips already hold."""

from __future__ import annotations

import zlib

from warmstart.core.bases import extent_of
from warmstart.core.fields import fields, has_fields
from warmstart.core.limits import MIB
from warmstart.core.tensor import Tensor, span
from warmstart.core.tree import BRANCHES, Node, Opaque, children, join


def are_same(first: Node, second: Node) -> bool:
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if type(first) is Tensor and type(second) is Tensor:
        return _have_same_values(first, second)
    if type(first) not in BRANCHES:
        return bool(first == second or (first != first and second != second))
    if type(first) is Opaque and type(second) is Opaque and first.type_name != second.type_name:
        return False
    ones, others = dict(children(first)), dict(children(second))
    return ones.keys() == others.keys() and all(are_same(item, others[key]) for key, item in ones.items())


def _have_same_values(first: Tensor, second: Tensor) -> bool:
    if (first.dtype, first.shape, first.strides) != (second.dtype, second.shape, second.strides):
        return False
    return _crc_of(first) == _crc_of(second)


def _crc_of(tensor: Tensor) -> int:
    """Read the values only where no stored CRC covers just them."""
    extent, (start, stop) = extent_of(tensor.base), span(tensor)
    if extent.crc32 is not None and (start, stop) == (0, extent.nbytes):
        return extent.crc32
    crc = 0
    for at in range(start, stop, 4 * MIB):
        crc = zlib.crc32(extent.file.source.read(extent.offset_bytes + at, min(4 * MIB, stop - at)), crc)
    return crc


def differing_names(name: str, copies: list[Node]) -> list[str]:
    """Name the tensors and values in which the ranks' copies of a branch differ."""
    first = copies[0]
    if all(are_same(first, other) for other in copies[1:]):
        return []
    keys = dict.fromkeys(key for each in copies for key in fields(each))
    if not all(map(has_fields, copies)):
        return [name]
    return [
        each for key in keys for each in differing_names(join(name, key), [fields(copy).get(key) for copy in copies])
    ] or [name]
