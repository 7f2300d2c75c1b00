"""Torch tensors: dense, sparse, quantized and distributed, on any device."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from warmstart.errors import UnsupportedError
from warmstart.frameworks.arrays import Adapter, Filling, Memo, is_a
from warmstart.frameworks.torch import values as torch_values
from warmstart.model.bases import Sharded, part_of
from warmstart.model.dtype import BY_NAME, DType
from warmstart.model.storage import NOWHERE, Storage, borrow, host_storage
from warmstart.model.tensor import (
    CONJUGATED,
    NEGATED,
    Shape,
    Tensor,
    Traits,
    dense,
    distinct,
    normal_strides,
    span,
    strides_of,
)
from warmstart.model.tree import Opaque

TO_TORCH = {dtype: getattr(torch, name) for name, dtype in BY_NAME.items() if hasattr(torch, name)}
FROM_TORCH = {theirs: ours for ours, theirs in TO_TORCH.items()}
_PLAIN = Traits("torch")
_ORDINARY = (torch.Tensor, torch.nn.Parameter)


@functools.lru_cache(maxsize=4096)
def _geometry(size: Any, steps: Shape, kind: Any) -> tuple[DType, Shape, int, Shape | None, int]:
    dtype, shape = FROM_TORCH[kind], tuple(size)
    strides = normal_strides(shape, tuple(step * dtype.itemsize for step in steps), dtype.itemsize)
    nbytes = math.prod(shape) * dtype.itemsize
    return dtype, shape, nbytes, strides, span(Tensor(NOWHERE, dtype, shape, nbytes, strides=strides))[1]


def is_distributed(value: Any) -> bool:
    return type(value) not in _ORDINARY and is_a(type(value), "torch.distributed.tensor", "DTensor")


def is_dense(value: Any) -> bool:
    return value.layout is torch.strided and value.dtype in FROM_TORCH and not value.is_nested


def identity(value: Any) -> object:
    """Give equal keys to a parameter and to its detached twin in a state_dict."""
    local = value._local_tensor if is_distributed(value) else value
    if _is_lazy(local) or not is_dense(local) or _is_wrapper(local):
        return id(value)
    return local.untyped_storage()._cdata, local.storage_offset(), local.shape, local.stride(), local.dtype


def _is_lazy(value: Any) -> bool:
    return type(value) not in _ORDINARY and torch.nn.parameter.is_lazy(value)


def _is_wrapper(value: Any) -> bool:
    return type(value) not in _ORDINARY and type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def _local_box(value: Any) -> tuple[Shape, Shape]:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    if any(placement.is_partial() for placement in value.placements):
        raise UnsupportedError("is a DTensor of partial sums. Redistribute it to Shard or Replicate")
    sizes, starts = compute_local_shape_and_global_offset(value.shape, value.device_mesh, value.placements)
    if math.prod(sizes) and tuple(sizes) != tuple(value._local_tensor.shape):
        raise UnsupportedError("is a DTensor whose local part is not one box. Redistribute it to plain Shard")
    return tuple(starts), tuple(sizes)


def _view_of(value: Any, memo: Memo) -> Tensor:
    dtype, shape, nbytes, strides, reach = _geometry(value.shape, value.stride(), value.dtype)
    tensor = Tensor(NOWHERE, dtype, shape, nbytes, _PLAIN, "", 0, strides)
    if value.is_cpu:
        tensor.base = borrow(value, value.data_ptr(), reach)
        if reach and not tensor.storage.address:
            raise UnsupportedError("is a tensor whose memory has been released")
    elif value.is_meta:
        raise UnsupportedError("is on the meta device and has no values. Give it memory, or leave it out")
    else:
        from warmstart.devices.torch import storage_of

        tensor.base, tensor.offset = storage_of(value, memo), value.storage_offset() * dtype.itemsize
    if value.requires_grad or type(value) is not torch.Tensor or not value.is_cpu:
        tensor.traits = Traits("torch", str(value.device), value.requires_grad, isinstance(value, torch.nn.Parameter))
    if dtype.word_bytes > 1:
        tensor.encoding = CONJUGATED * value.is_conj() | NEGATED * value.is_neg()
    return tensor


def _give_memory(value: Any, memo: Memo) -> None:
    """Turn a meta tensor into a real one. It stays the same object, so ties and optimizers still hold it."""
    theirs = value.untyped_storage()
    if (key := ("meta", theirs._cdata)) not in memo:
        memo[key] = theirs, _untyped(host_storage(theirs.nbytes()), memo)
    real = torch.empty(0, dtype=value.dtype, device="cpu")
    real.set_(memo[key][1], value.storage_offset(), value.shape, value.stride())
    # Not torch.utils.swap_tensors, which refuses weakly referenced tensors, as an RNN's weights are.
    torch._C._swap_tensor_impl(value, real.requires_grad_(value.requires_grad))


def note_write(value: Any) -> None:
    """Call before a raw write, so that autograd refuses stale graphs even if the write fails midway."""
    if not value.is_inference():
        torch.autograd.graph.increment_version(value)


def _untyped(storage: Storage, memo: Memo) -> Any:
    if storage not in memo:
        if storage.device.kind == "shared" and storage.nbytes:
            # Torch's own kind of shared storage, so that its multiprocessing passes it by reference.
            memo[storage] = torch.UntypedStorage._new_shared_fd_cpu(storage.buffer.descriptor, storage.nbytes)
        elif storage.address is None:
            memo[storage] = storage.buffer.bytes.untyped_storage()
        else:
            memo[storage] = torch.from_numpy(storage.numpy()).untyped_storage()
    return memo[storage]


def _with_traits(made: Any, traits: Traits) -> Any:
    trainable = traits.requires_grad and (made.is_floating_point() or made.is_complex())
    return torch.nn.Parameter(made, trainable) if traits.parameter else made.requires_grad_(trainable)


def empty_like(parameter: Any, src: Tensor, device: Any) -> Any:
    """Allocate an optimizer's tensor as torch would beside its parameter, but on huge pages."""
    dtype = TO_TORCH[src.dtype]
    twin = src.shape == tuple(parameter.shape) and device == parameter.device and is_dense(parameter)
    if twin and (device.type != "cpu" or is_distributed(parameter)):
        return torch.empty_like(parameter, dtype=dtype, requires_grad=False)
    if device.type != "cpu":
        return torch.empty(src.shape, dtype=dtype, device=device)
    view = dense(host_storage(src.nbytes), src.dtype, src.shape)
    if twin and not parameter.is_contiguous():
        steps = torch.empty_like(parameter, device="meta").stride()
        view.strides = tuple(step * src.dtype.itemsize for step in steps)
    return ADAPTER.wrap(view, {})


class _Torch(Adapter):
    def capture(self, value: Any, memo: Memo) -> Tensor | Opaque:
        if type(value) not in _ORDINARY:
            if is_distributed(value):
                return self._capture_distributed(value, memo)
            if _is_lazy(value):
                raise UnsupportedError("is a lazy parameter with no shape yet. Run one forward pass first")
            if _is_wrapper(value):
                raise UnsupportedError(f"is a {type(value).__name__}. Teach warmstart its parts with register_type")
        return _view_of(value, memo) if is_dense(value) else torch_values.encode_tensor(value)

    def _capture_distributed(self, value: Any, memo: Memo) -> Tensor:
        local = _view_of(value._local_tensor, memo)
        whole = dense(NOWHERE, local.dtype, tuple(value.shape))
        if (key := ("distributed", identity(value))) not in memo:
            memo[key] = Sharded(whole.nbytes, [_local_box(value)] if local.nbytes else [], lambda _: local)
        whole.base = memo[key]
        whole.traits = Traits("torch", value.device.type, value.requires_grad, isinstance(value, torch.nn.Parameter))
        return whole

    def describe(self, value: Any) -> tuple[DType, Shape] | None:
        if _is_lazy(value) or not is_dense(value) or (_is_wrapper(value) and not is_distributed(value)):
            return None
        return FROM_TORCH[value.dtype], tuple(value.shape)

    def fill(self, value: Any, src: Tensor, memo: Memo) -> Filling:
        target = value
        if is_distributed(value):
            target = value._local_tensor
            if not target.numel():
                return [], lambda: value
            src = part_of(src, *_local_box(value))
        if target.is_meta:
            _give_memory(target, memo)
        dst = _view_of(target, memo)
        if distinct(dst).nbytes < dst.nbytes:  # expanded: it has no room for distinct values
            target.data = target.data.contiguous()
            dst = _view_of(target, memo)
        note_write(value)
        return [(src, dst)], lambda: value

    def accepts(self, dtype: DType) -> bool:
        return dtype in TO_TORCH

    def can_view(self, view: Tensor) -> bool:
        return all(step >= 0 and step % view.dtype.itemsize == 0 for step in strides_of(view))

    def wrap(self, view: Tensor, memo: Memo) -> Any:
        itemsize, storage = view.dtype.itemsize, view.storage
        offset = view.offset
        if offset % itemsize:  # torch counts offsets in elements, so this view needs a storage of its own
            assert storage.address is not None
            storage, offset = borrow(storage, storage.address + offset, storage.nbytes - offset), 0
        untyped = _untyped(storage, memo)
        made = torch.empty(0, dtype=TO_TORCH[view.dtype], device=untyped.device)
        made.set_(untyped, offset // itemsize, view.shape, [step // itemsize for step in strides_of(view)])
        return _with_traits(made, view.traits)

    def maker(self, like: Tensor) -> Callable[[], tuple[Any, int]]:
        template, traits = torch.empty(like.shape, dtype=TO_TORCH[like.dtype], device="cpu"), like.traits
        empty_like, plain = torch.empty_like, not (traits.requires_grad or traits.parameter)

        def make() -> tuple[Any, int]:
            made = empty_like(template)  # half the time of torch.empty, which parses more arguments
            return made if plain else _with_traits(made, traits), made.data_ptr()

        return make

    def overwrite(self, value: Any, loaded: Any) -> Any:
        if not isinstance(loaded, torch.Tensor) or _is_lazy(value) or value.layout != loaded.layout:
            return loaded
        if value.layout not in (torch.strided, torch.sparse_coo) and value._nnz() != loaded._nnz():
            return loaded.to(value.device)
        with torch.no_grad():
            return value.copy_(loaded)


ADAPTER = _Torch()
