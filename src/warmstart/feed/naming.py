"""A version's tensors under the flat names by which a server loads them."""

from __future__ import annotations

from collections.abc import Iterator

from warmstart.core import values
from warmstart.core.index import Index
from warmstart.core.tensor import Tensor
from warmstart.core.tree import Node, Opaque, children, join
from warmstart.restoring.restore import Options
from warmstart.transforms import selection, unwrapping
from warmstart.transforms.stage import Transform

_ROOT = "the feed"


def tensors_by_name(node: Node, path: str | None = None) -> Iterator[tuple[str, Node]]:
    """A quantized or sparse tensor is one, though it is stored as several."""
    is_composite = type(node) is Opaque and node.type_name in values.WHOLE_VALUES - {values.LONG_BYTES}
    if type(node) is Tensor or is_composite:
        yield path or "tensor", node
    elif type(node) is not Opaque or node.type_name != values.LONG_BYTES:
        for key, child in children(node):
            yield from tensors_by_name(child, join(path, key))


def for_a_server(index: Index, options: Options) -> Node:
    """Drop the names of wrappers such as torch.compile's and DDP's, and then apply `ignore` and `rename`."""
    branch = selection.branch(index.tree, options.at, index.name) if options.at else index.tree
    verdicts = unwrapping.verdicts_in(branch, _ROOT)
    flat = unwrapping.unwrapped(dict(tensors_by_name(branch)), _ROOT, verdicts, index.name)
    transform = Transform(exclude=options.ignore or None, rename=options.rename)
    return transform.apply(flat, {}, index.name)[0]
