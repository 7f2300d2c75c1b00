"""What the formats that hold nothing but named tensors make of a tree."""

from __future__ import annotations

from warmstart.core.dtype import DType, to_numpy
from warmstart.core.fields import plain_leaves
from warmstart.core.tensor import Tensor
from warmstart.core.tree import Node
from warmstart.errors import UnsupportedError, listing
from warmstart.formats.contracts import Converted, ZipMember


def plain(tree: Node, tensors: dict[str, Tensor]) -> Converted:
    _refuse("safetensors", [tensor for tensor in tensors.values() if tensor.dtype.code is None])
    return Converted(None, _losses(tree))


def npz(tree: Node, tensors: dict[str, Tensor]) -> Converted:
    from warmstart.formats.numpy import header_for

    _refuse("npz", [tensor for name, tensor in tensors.items() if "\0" in name or not _is_numpys(tensor.dtype)])
    members = [ZipMember(f"{name}.npy", header_for(tensor), tensor) for name, tensor in tensors.items()]
    return Converted(members, _losses(tree))


def _is_numpys(dtype: DType) -> bool:
    return dtype.descr is not None or (to_numpy(dtype).name == dtype.name and to_numpy(dtype).isbuiltin == 1)


def _losses(tree: Node) -> list[str]:
    return [f"{name} is left out" for name in plain_leaves(tree)]


def _refuse(format: str, unfit: list[Tensor]) -> None:
    if unfit:
        raise UnsupportedError(
            f"the {format} format cannot hold {listing(f'{tensor.name} ({tensor.dtype})' for tensor in unfit)}. "
            "Pass dtype='float32' for floating tensors, or leave them out with select. Nothing was written."
        )
