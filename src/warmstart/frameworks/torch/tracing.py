"""Runs another library's torch code on a checkpoint's tensors without reading them.

The code is given stand-ins on the meta device. What it slices, transposes and joins becomes views and pieces of the
file, which the engine streams. Any other operation is run by torch when its result is first read.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from msgspec.structs import replace
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from warmstart.core.decoded import DecodedBlocks
from warmstart.core.dtype import to_numpy
from warmstart.core.source import BytesSource
from warmstart.core.tensor import Box, ReadRequest, Tensor, Traits
from warmstart.errors import UnsupportedError, printable
from warmstart.frameworks.torch.arrays import ADAPTER
from warmstart.frameworks.torch.tensors import FROM_TORCH
from warmstart.transforms import rearranging

Read = Callable[[list[ReadRequest]], None]

_TO_TORCH = {ours: theirs for theirs, ours in FROM_TORCH.items()}
_ATEN = torch.ops.aten


def on_meta(tensor: Tensor) -> Any:
    if tensor.dtype not in _TO_TORCH:
        raise UnsupportedError(f"{printable(tensor.name)} is of {tensor.dtype}, which torch does not have.")
    return torch.empty(tensor.shape, dtype=_TO_TORCH[tensor.dtype], device="meta")


def read_now(tensor: Tensor, read: Read) -> Any:
    value = torch.empty_like(on_meta(tensor), device="cpu")
    view = ADAPTER.capture(value, {})
    assert type(view) is Tensor
    read([(tensor, view)])
    return value


def made_when_read(like: Any, name: str, file_name: str, make: Callable[[], Any]) -> Tensor:
    """Stand for the torch tensor that `make` gives, in any thread. It is held until all of it has been read."""
    dtype, shape = FROM_TORCH[like.dtype], tuple(like.shape)

    def decode(_: object) -> Any:
        with torch.no_grad():
            return make().to(like.dtype).reshape(-1).contiguous().view(torch.uint8).numpy().view(to_numpy(dtype))

    tensor = DecodedBlocks(BytesSource(file_name, b"")).block(name, dtype, Box((0,) * len(shape), shape), decode)
    return replace(tensor, name=name, traits=Traits("torch"))


class _IndexesOnTheCpu(TorchFunctionMode):  # type: ignore[misc]
    """Torch would make a list of positions a tensor on meta, which has lost its values."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.__getitem__:
            parts = args[1] if isinstance(args[1], tuple) else (args[1],)
            args = (
                args[0],
                tuple(torch.tensor(each, device="cpu") if isinstance(each, list) else each for each in parts),
            )
        return function(*args, **(kwargs or {}))


class Trace(TorchDispatchMode):  # type: ignore[misc]
    """A result keeps the name of the first tensor that it is made from."""

    def __init__(self, file_name: str, read: Read) -> None:
        super().__init__()
        self._file_name, self._read = file_name, read
        self._by_storage: dict[int, Tensor] = {}
        self._stand_ins: list[Any] = []  # so that no storage's address is used again

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        with _IndexesOnTheCpu(), self:
            yield

    def stand_in(self, tensor: Tensor) -> Any:
        self._stand_ins.append(value := on_meta(tensor))
        self._by_storage[value.untyped_storage()._cdata] = tensor
        return value

    def _is_known(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.is_meta and value.untyped_storage()._cdata in self._by_storage

    def tensor_of(self, value: Any) -> Tensor:
        """Give what a stand-in, or anything that was made from stand-ins, holds."""
        if not self._is_known(value):
            raise UnsupportedError("its library makes a weight from something other than the stored ones")
        whole = self._by_storage[value.untyped_storage()._cdata]
        if FROM_TORCH[value.dtype] != whole.dtype:
            raise UnsupportedError(f"its library takes the bits of {printable(whole.name)} for another dtype")
        geometry = tuple(value.shape), tuple(value.stride()), value.storage_offset()
        view = rearranging.strided_view(whole, *geometry)
        if view is None:
            whole = self._by_storage[value.untyped_storage()._cdata] = self._copy_of(whole)
            view = rearranging.strided_view(whole, *geometry)
        assert view is not None
        return view

    def _copy_of(self, tensor: Tensor) -> Tensor:
        return made_when_read(
            on_meta(tensor), tensor.name, self._file_name, functools.partial(read_now, tensor, self._read)
        )

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = operation(*args, **kwargs)
        known = [each for each in tree_leaves((args, kwargs)) if self._is_known(each)]
        if known and operation._schema.is_mutable:
            raise UnsupportedError(f"its library changes a weight in place, with {operation}")
        if not known or not isinstance(result, torch.Tensor) or self._is_known(result):  # which is then a view
            return result
        if operation is _ATEN.clone.default:
            return self.stand_in(self.tensor_of(args[0]))
        if operation in (_ATEN.cat.default, _ATEN.stack.default) and self._are_alike(args[0], result):
            axis = (args[1] if len(args) > 1 else kwargs.get("dim", 0)) % result.ndim
            parts = args[0] if operation is _ATEN.cat.default else [each.unsqueeze(axis) for each in args[0]]
            return self.stand_in(rearranging.concatenated(list(map(self._as_a_piece, parts)), axis))
        return self.stand_in(self._postponed(operation, args, kwargs, result, self.tensor_of(known[0]).name))

    def _are_alike(self, parts: list[Any], result: Any) -> bool:
        return all(self._is_known(each) and each.dtype == result.dtype and each.numel() for each in parts)

    def _as_a_piece(self, value: Any) -> Tensor:
        tensor = self.tensor_of(value)
        return tensor if rearranging.can_be_a_piece(tensor) else self._copy_of(tensor)

    def _postponed(self, operation: Any, args: Any, kwargs: Any, result: Any, name: str) -> Tensor:
        unread = tree_map_only(
            torch.Tensor, lambda each: self.tensor_of(each) if each.is_meta else each, (args, kwargs)
        )
        unread = tree_map_only(torch.device, lambda _: torch.device("cpu"), unread)
        read = self._read

        def make() -> Any:
            positional, named = tree_map_only(Tensor, lambda each: read_now(each, read), unread)
            return operation(*positional, **named)

        return made_when_read(result, name, self._file_name, make)
