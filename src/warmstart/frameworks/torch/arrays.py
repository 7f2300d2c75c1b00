"""Torch tensors: dense, sparse, quantized and distributed, on any device."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import msgspec
import torch

from warmstart.core.bases import Sharded, part_of
from warmstart.core.dtype import DType
from warmstart.core.overlap import can_hold
from warmstart.core.storage import NOWHERE, Anchor, MemoryMoved, Storage, borrow, host_storage
from warmstart.core.tensor import (
    CONJUGATED,
    NEGATED,
    Box,
    ReadRequest,
    Shape,
    Tensor,
    Traits,
    box,
    dense,
    normal_strides,
    row_major,
    span,
    strides_of,
)
from warmstart.core.tree import Opaque
from warmstart.errors import UnsupportedError, printable
from warmstart.frameworks.arrays import HOST, Adapter, Filling, Located, Memo
from warmstart.frameworks.torch import composites, subclasses
from warmstart.frameworks.torch import values as torch_values
from warmstart.frameworks.torch.sharding import local_boxes
from warmstart.frameworks.torch.tensors import (
    FROM_TORCH,
    ORDINARY,
    TO_TORCH,
    describe,
    identity,
    is_dense,
    is_distributed,
    is_lazy,
    is_wrapper,
)
from warmstart.runtime import cuda

_PLAIN = Traits("torch")
_HAS_CUDA = torch.backends.cuda.is_built()

try:  # what compiled code allocates with: it skips the dispatcher, and takes half the time
    _empty_strided = torch._C._dynamo.guards._empty_strided_cpu
except AttributeError:

    def _empty_strided(shape: Shape, steps: Shape, kind: Any) -> Any:
        return torch.empty_strided(shape, steps, dtype=kind, device="cpu")


class _Geometry(msgspec.Struct, frozen=True, gc=False):
    """A torch tensor's dtype, shape and strides in our terms. Many tensors share one, so they are cached."""

    dtype: DType
    shape: Shape
    nbytes: int
    strides: Shape | None
    reach_bytes: int  # from the start of its first element to the end of its last

    def view(self) -> Tensor:
        """Make a view that has no memory yet."""
        return Tensor(NOWHERE, self.dtype, self.shape, self.nbytes, _PLAIN, strides=self.strides)


@functools.lru_cache(maxsize=4096)
def _geometry(size: Any, steps: Shape, kind: Any) -> _Geometry:
    dtype, shape = FROM_TORCH[kind], tuple(size)
    strides = normal_strides(shape, tuple(step * dtype.itemsize for step in steps), dtype.itemsize)
    nbytes = math.prod(shape) * dtype.itemsize
    _, reach_bytes = span(Tensor(NOWHERE, dtype, shape, nbytes, strides=strides))
    return _Geometry(dtype, shape, nbytes, strides, reach_bytes)


def _shortfall(needed_bytes: int, held_bytes: int) -> str:
    return (
        f"is a tensor whose memory has been released or shrunk: it needs {needed_bytes} bytes, and its storage has "
        f"{held_bytes}. Give it its memory back first, as FSDP's unshard does, or leave it out"
    )


def _view_of(value: Any, memo: Memo) -> Tensor:
    geometry = _geometry(value.shape, value.stride(), value.dtype)
    dtype, reach = geometry.dtype, geometry.reach_bytes
    # This runs for each tensor of a save, so it does without the call of `geometry.view` and without keywords.
    tensor = Tensor(NOWHERE, dtype, geometry.shape, geometry.nbytes, _PLAIN, "", 0, geometry.strides)
    is_cpu = value.is_cpu
    if not is_cpu and value.is_meta:
        raise UnsupportedError("is on the meta device and has no values. Give it memory, or leave it out")
    # The storage is held, and not the tensor, which `.data = ...` would bind to other memory.
    untyped, offset = value.untyped_storage(), value.storage_offset() * dtype.itemsize
    address, held_bytes = untyped.data_ptr(), untyped.nbytes()
    if reach and offset + reach > held_bytes:
        raise UnsupportedError(_shortfall(offset + reach, held_bytes))
    if is_cpu:
        if reach and not address:
            raise UnsupportedError("is a tensor without memory. Save a clone of it")
        if _HAS_CUDA:
            cuda.wait_for_copies(value)
        storage = borrow(untyped, address + offset, reach)
    else:
        from warmstart.devices.torch import storage_of

        storage, tensor.offset = storage_of(value, memo), offset
    tensor.base, storage.anchors = storage, (Anchor(untyped, address, held_bytes),)
    if not is_cpu or type(value) is not torch.Tensor or value.requires_grad:
        tensor.traits = _traits(value.device, value.requires_grad, isinstance(value, torch.nn.Parameter))
    if dtype.word_bytes > 1 and (value.is_neg() or (dtype.word_bytes < dtype.itemsize and value.is_conj())):
        tensor.encoding = CONJUGATED * value.is_conj() | NEGATED * value.is_neg()
    return tensor


@functools.cache
def _traits(device: Any, requires_grad: bool, is_parameter: bool) -> Traits:
    return Traits("torch", str(device), requires_grad, is_parameter)


class _Derived(msgspec.Struct):
    """What a memo has for an object that it knows by address. The object is held so that no other takes that."""

    origin: object
    value: Any


def give_memory(value: Any, memo: Memo) -> None:
    """Turn a meta tensor into a real one. It stays the same object, so ties and optimizers still hold it."""
    if not is_distributed(value):
        _give_memory_on(torch.device("cpu"), value, memo)
        return
    local = value._local_tensor
    if local.is_meta:
        _give_memory_on(torch.device(value.device_mesh.device_type), local, memo)
    # A DTensor has a device of its own beside its shard's.
    torch._C._swap_tensor_impl(value, type(value)(local, value._spec, requires_grad=value.requires_grad))


def _give_memory_on(device: Any, value: Any, memo: Memo) -> None:
    theirs = value.untyped_storage()
    if (key := ("meta", theirs._cdata)) not in memo:
        nbytes = theirs.nbytes()
        if device.type == "cpu":
            memo[key] = _Derived(theirs, _untyped(host_storage(nbytes), memo))
        else:
            memo[key] = _Derived(theirs, torch.UntypedStorage(nbytes, device=device))
    real = torch.empty(0, dtype=value.dtype, device=device)
    real.set_(memo[key].value, value.storage_offset(), value.shape, value.stride())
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


class _TorchAdapter(Adapter):
    def capture(self, value: Any, memo: Memo) -> Tensor | Opaque:
        if type(value) not in ORDINARY:
            if is_distributed(value):
                return self._capture_distributed(value, memo)
            if is_lazy(value):
                raise UnsupportedError("is a lazy parameter with no shape yet. Run one forward pass first")
            if is_wrapper(value):
                return subclasses.encode(value)
        return _view_of(value, memo) if is_dense(value) else torch_values.encode_tensor(value)

    def _capture_distributed(self, value: Any, memo: Memo) -> Tensor:
        if is_wrapper(value._local_tensor):
            raise UnsupportedError(f"is a DTensor of {type(value._local_tensor).__name__}. Save it in a plain dtype")
        local = _view_of(value._local_tensor, memo)
        whole = dense(NOWHERE, local.dtype, tuple(value.shape))
        ranks = self.mesh_of(value, memo)
        key = ("distributed", identity(value), value.shape, value.placements, ranks)
        if key not in memo:
            held = local_boxes(value)
            pieces = [box(local, each.local_starts, each.sizes) for each in held]
            boxes = [Box(each.starts, each.sizes) for each in held]
            memo[key] = Sharded(whole.nbytes, boxes, pieces.__getitem__, ranks=ranks)
        whole.base = memo[key]
        whole.traits = Traits("torch", value.device.type, value.requires_grad, isinstance(value, torch.nn.Parameter))
        return whole

    describe = staticmethod(describe)
    identity = staticmethod(identity)
    plan_composite = staticmethod(composites.plan_composite)

    def fill(self, value: Any, src: Tensor, memo: Memo) -> Filling:
        if is_lazy(value):
            value.materialize(src.shape, device="cpu" if value.device.type == "meta" else None)
        if value.is_meta:
            give_memory(value, memo)
        is_part = is_distributed(value)
        target = value._local_tensor if is_part else value
        if is_part and not target.numel():
            return [], lambda: value
        dst = _view_of(target, memo)
        if not can_hold(dst, src):
            target.data = target.data.contiguous()
            dst = _view_of(target, memo)
        note_write(value)
        address = target.data_ptr()

        def filled() -> Any:
            if target.data_ptr() != address:  # it was bound to other memory, which has not been filled
                raise MemoryMoved(repr(printable(src.name)))
            return value

        if not is_part:
            return [(src, dst)], filled
        held = local_boxes(value)
        reads: list[ReadRequest] = []
        for each in held:
            source = part_of(src, each.starts, each.sizes)
            destination = box(dst, each.local_starts, each.sizes)
            reads.append((source, destination))
        return reads, filled

    def plain_view(self, value: Any, like: Tensor) -> Tensor | None:
        if type(value) not in ORDINARY or not (value.is_cpu and value.is_contiguous()):
            return None
        dtype, nbytes = like.dtype, like.nbytes
        if value.is_neg() or (dtype.word_bytes < dtype.itemsize and value.is_conj()) or value.nbytes != nbytes:
            return None
        untyped, address = value.untyped_storage(), value.data_ptr()
        start, held_bytes = untyped.data_ptr(), untyped.nbytes()
        if not 0 < start <= address <= start + held_bytes - nbytes:
            return None
        if _HAS_CUDA:
            cuda.wait_for_copies(value)
        storage = borrow(untyped, address, nbytes)
        storage.anchors = (Anchor(untyped, start, held_bytes),)
        return Tensor(storage, dtype, like.shape, nbytes)

    def rebound(self, values: list[Any], views: list[Tensor]) -> list[int]:
        storages: list[Any] = [view.base for view in views]
        return [at for at, value in enumerate(values) if value.data_ptr() != storages[at].address]

    def note_writes(self, values: list[Any]) -> None:
        torch.autograd.graph.increment_version(values)  # which passes over inference tensors

    def locate(self, value: Any, src: Tensor, memo: Memo) -> Located | None:
        local = value._local_tensor if is_distributed(value) else value
        if describe(local) is None:
            return None
        view = _geometry(local.shape, local.stride(), local.dtype).view()
        if local.device.type in ("meta", "mps"):  # whose pointers are not those of the data
            view.offset = local.storage_offset() * view.dtype.itemsize
            space = local.untyped_storage()._cdata
        else:
            view.offset, space = local.data_ptr(), HOST if local.is_cpu else local.device
        gets_its_own = not local.is_meta and not can_hold(view, src)
        return Located(id(local) if gets_its_own else space, view)

    def mesh_of(self, value: Any, memo: Memo) -> tuple[int, ...] | None:
        if not is_distributed(value):
            return None
        mesh = value.device_mesh
        if (key := ("mesh", id(mesh))) not in memo:
            memo[key] = _Derived(mesh, tuple(sorted(mesh.mesh.flatten().tolist())))
        ranks: tuple[int, ...] = memo[key].value
        return ranks

    def defect(self, value: Any) -> str | None:
        local = value._local_tensor if is_distributed(value) else value
        if describe(local) is None or local.is_meta:
            return None
        geometry = _geometry(local.shape, local.stride(), local.dtype)
        needed_bytes = local.storage_offset() * geometry.dtype.itemsize + geometry.reach_bytes
        held_bytes = local.untyped_storage().nbytes()
        return _shortfall(needed_bytes, held_bytes) if geometry.reach_bytes and needed_bytes > held_bytes else None

    def needs_own_memory(self, value: Any, src: Tensor) -> bool:
        if is_distributed(value) or describe(value) is None or value.is_meta:
            return False
        return not can_hold(_geometry(value.shape, value.stride(), value.dtype).view(), src)

    def is_weight(self, value: Any) -> bool:
        return isinstance(value, torch.nn.Parameter)

    def host_framework(self, value: Any) -> str | None:
        return "torch" if value.device.type in ("cpu", "meta") and not is_distributed(value) else None

    def blank_like(self, value: Any) -> Any:
        return torch.empty_like(value, requires_grad=False)

    def duplicate(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or is_lazy(value):
            return value
        return torch.empty_like(value) if self.defect(value) else value.detach().clone()  # torch would crash

    def is_ordinary(self, kind: type) -> bool:
        return kind in ORDINARY

    def inner_values(self, value: Any) -> Any:
        is_own_form = type(value) not in ORDINARY and is_wrapper(value) and not is_distributed(value)
        return is_own_form and (subclasses.flattened(value) if subclasses.can_flatten(value) else True)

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

    def maker(self, like: Tensor) -> Callable[[], tuple[Any, Storage]]:
        shape, kind, traits, nbytes = like.shape, TO_TORCH[like.dtype], like.traits, like.nbytes
        steps, is_plain = row_major(shape, 1), not (traits.requires_grad or traits.parameter)

        def make() -> tuple[Any, Storage]:
            made = _empty_strided(shape, steps, kind)
            return made if is_plain else _with_traits(made, traits), borrow(made, made.data_ptr(), nbytes)

        return make

    def overwrite(self, value: Any, loaded: Any) -> Any:
        if not isinstance(loaded, torch.Tensor) or value.layout != loaded.layout:
            return loaded
        if value.is_meta and is_wrapper(value):
            is_parameter = isinstance(value, torch.nn.Parameter)
            torch.utils.swap_tensors(value, torch.nn.Parameter(loaded, value.requires_grad) if is_parameter else loaded)
            return value
        if value.layout not in (torch.strided, torch.sparse_coo) and value._nnz() != loaded._nnz():
            return loaded.to(value.device)
        with torch.no_grad():
            return value.copy_(loaded)


ADAPTER = _TorchAdapter()
