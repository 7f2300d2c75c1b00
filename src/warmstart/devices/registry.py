"""Which kinds of device exist, and how bytes get from one to another."""

from __future__ import annotations

import abc
import importlib
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from warmstart.core import workers
from warmstart.core.device import CPU, Allocator, Device, HostAllocator
from warmstart.core.storage import Storage
from warmstart.core.tensor import storage_view as storage_view  # for `Storage.view`
from warmstart.errors import UnsupportedError, listing
from warmstart.memory import staging
from warmstart.memory.addresses import ByteCopy, copy_runs

# fn(src, src_offset, dst, dst_offset, nbytes). It returns None once the bytes have landed, or else a
# future or an event whose result() or wait() returns when they have.
CopyFunction = Callable[[Storage, int, Storage, int, int], object]


class BulkRoute(abc.ABC):
    """A copy function whose cost for each call is worth sharing among many copies."""

    @abc.abstractmethod
    def copy_all(self, transfers: Sequence[ByteCopy]) -> None:
        """Return when all the bytes have landed."""

    def __call__(self, src: Storage, src_offset: int, dst: Storage, dst_offset: int, nbytes: int) -> None:
        self.copy_all([ByteCopy(src, src_offset, dst, dst_offset, nbytes)])


@dataclass(slots=True)
class _Kind:
    allocator: Callable[[Device], Allocator]
    staging: Allocator | None = None
    fence: Callable[[Storage], None] | None = None
    reduce: Callable[[Storage], tuple[Any, ...]] | None = None


def _copy_on_host(src: Storage, src_offset: int, dst: Storage, dst_offset: int, nbytes: int) -> None:
    copy_runs([ByteCopy(src, src_offset, dst, dst_offset, nbytes)])


_lock = threading.RLock()
_kinds: dict[str, _Kind] = {"cpu": _Kind(HostAllocator)}
_routes: dict[tuple[str, str], CopyFunction] = {("cpu", "cpu"): _copy_on_host}
_BUILT_IN = {"shared": "shared", "opencl": "opencl", "cuda": "cuda", "mps": "torch", "xpu": "torch"}


def register_device(
    kind: str,
    allocator: Callable[[Device], Allocator],
    *,
    staging: Allocator | None = None,
    fence: Callable[[Storage], None] | None = None,
    replace: bool = False,
) -> None:
    """Add a kind of device, on which storages can then be made and checkpoints loaded.

    `kind` is its name, without an index. `allocator(device)` gives the Allocator of one device of that kind, so a
    subclass of Allocator will do. `staging` allocates page-aligned host memory that this kind copies faster, such as
    pinned memory. `fence(storage)` runs in the caller's thread before a storage's copies, to order them after queued
    kernels. `replace=True` lets this take the place of a kind of the same name, even a built-in one.

    Unless the host can address its memory, also call `register_copy` for the way to "cpu" and for the way back.

    Raises ValueError if `kind` is empty or has an index, or if it is taken and `replace` is not set.
    """
    if Device(kind).index is not None:
        raise ValueError(f"{kind!r} names one device; register its kind, without the index")
    with _lock:
        if (kind in _kinds or kind in _BUILT_IN) and not replace:
            raise ValueError(f"device kind {kind!r} is already registered. Pass replace=True to replace it.")
        _BUILT_IN.pop(kind, None)
        _kinds[kind] = _Kind(allocator, staging, fence)


def register_copy(src_kind: str, dst_kind: str, fn: CopyFunction, *, replace: bool = False) -> None:
    """Set the one function that copies from one kind of device to another.

    `src_kind` and `dst_kind` name the kinds, without an index. `fn` is called as
    `fn(src, src_offset, dst, dst_offset, nbytes)`, with two Storages and offsets in bytes, and from several threads at
    once. It returns None when the bytes have landed, or else a future or an event whose `result()` or `wait()`
    returns when they have. `replace=True` lets it take the place of the function that the pair has.

    Raises ValueError if the pair has a function and `replace` is not set, and UnsupportedError if a built-in kind's
    library is not installed.
    """
    with _lock:
        _install(src_kind)
        _install(dst_kind)
        if (src_kind, dst_kind) in _routes and not replace:
            raise ValueError(
                f"a copy from {src_kind!r} to {dst_kind!r} is already registered. Pass replace=True to replace it."
            )
        _routes[src_kind, dst_kind] = fn


def register_pickling(kind: str, reduce: Callable[[Storage], tuple[Any, ...]]) -> None:
    _kinds[kind].reduce = reduce


def _install(kind: str) -> None:
    """Set up a built-in kind at its first use, so that its library is imported only then."""
    with _lock:
        if kind in _BUILT_IN:
            module = importlib.import_module(f"warmstart.devices.{_BUILT_IN[kind]}")
            del _BUILT_IN[kind]
            module.install(kind)


def is_known(kind: str) -> bool:
    with _lock:  # a built-in kind is in neither table while it is being installed
        return kind in _kinds or kind in _BUILT_IN


def routes() -> dict[tuple[str, str], CopyFunction]:
    return dict(_routes)


def device_of(value: object) -> Device:
    """Accept a name, a Device, a torch.device, or an OpenCL context or queue."""
    if type(value).__module__.startswith("pyopencl"):
        from warmstart.devices import opencl_contexts

        return opencl_contexts.device_for(value)
    device = CPU if value is None else Device(value)
    _kind(device.kind)
    return device


def _kind(name: str) -> _Kind:
    _install(name)
    if name not in _kinds:
        raise UnsupportedError(
            f"there is no device kind {name!r}. Use one of {listing([*_kinds, *_BUILT_IN])}, "
            "or add it with register_device."
        )
    return _kinds[name]


def allocator(device: Device) -> Allocator:
    return _kind(device.kind).allocator(device)


def staging_for(bases: Iterable[object]) -> Allocator | None:
    """Give the host memory that suits the first of these that is a storage out of the host's reach."""
    remote = (base for base in bases if type(base) is Storage and base.address is None)
    return next((_kind(storage.device.kind).staging for storage in remote), None)


def fence(storage: Storage) -> None:
    if (order := _kind(storage.device.kind).fence) is not None:
        order(storage)


def _route(src: Storage, dst: Storage) -> CopyFunction | None:
    if (pair := (src.device.kind, dst.device.kind)) in _routes:
        return _routes[pair]
    src_kind, dst_kind = pair
    _install(src_kind)
    _install(dst_kind)
    # Memory that the host can address travels by the host's routes.
    senders = [src_kind] if src.address is None else [src_kind, "cpu"]
    receivers = [dst_kind] if dst.address is None else [dst_kind, "cpu"]
    return next((_routes[a, b] for a in senders for b in receivers if (a, b) in _routes), None)


def is_plain_copy(src: Storage, dst: Storage) -> bool:
    """Tell whether no copy function has been registered for these two, so that `copy_runs` may stand in for one."""
    return _route(src, dst) is _copy_on_host


def _begin(src: Storage, src_offset: int, dst: Storage, dst_offset: int, nbytes: int) -> Any:
    route = _route(src, dst)
    if route is None:
        raise UnsupportedError(
            f"no copy from {src.device.kind!r} to {dst.device.kind!r} is registered. Add it with register_copy."
        )
    return route(src, src_offset, dst, dst_offset, nbytes)


def _finish(pending: Any) -> None:
    if hasattr(pending, "result"):
        pending.result()
    elif hasattr(pending, "wait"):
        pending.wait()


def transfer(src: Storage, src_offset: int, dst: Storage, dst_offset: int, nbytes: int) -> None:
    """Move bytes between any two storages, and return when they have landed."""
    if not nbytes:
        return
    if src.address is not None or dst.address is not None or _route(src, dst) is not None:
        _finish(_begin(src, src_offset, dst, dst_offset, nbytes))
    else:
        relay(src, src_offset, dst, dst_offset, nbytes)


def transfer_all(transfers: Iterable[ByteCopy]) -> None:
    """As transfer, for runs that do not depend on one another."""
    batches: dict[BulkRoute, list[ByteCopy]] = {}
    for each in transfers:
        if each.nbytes and isinstance(route := _route(each.source, each.destination), BulkRoute):
            batches.setdefault(route, []).append(each)
        else:
            transfer(*each)
    for route, batch in batches.items():
        route.copy_all(batch)


def relay(src: Storage, src_offset: int, dst: Storage, dst_offset: int, nbytes: int) -> None:
    """Copy through the host with two buffers, so that one block goes up while the next comes down."""
    pinned = staging_for([src]) or staging_for([dst])

    def move(start: int) -> None:
        count = min(staging.BLOCK_BYTES, nbytes - start)
        with staging.borrowed(pinned) as buffer:
            _finish(_begin(src, src_offset + start, buffer, 0, count))
            _finish(_begin(buffer, 0, dst, dst_offset + start, count))

    workers.run_tasks(move, range(0, nbytes, staging.BLOCK_BYTES), threads=2)


def reduce(storage: Storage) -> tuple[Any, ...]:
    """Pickle a storage: by reference if its kind can, else as a copy of its bytes."""
    by_reference = _kind(storage.device.kind).reduce
    if by_reference is not None:
        return by_reference(storage)
    data = bytearray(storage.nbytes)
    transfer(storage, 0, Storage.wrap(data), 0, storage.nbytes)
    return _unpickle, (data, str(storage.device))


def _unpickle(data: bytearray, device: str) -> Storage:
    storage = Storage(len(data), device)
    transfer(Storage.wrap(data, device=CPU), 0, storage, 0, len(data))
    return storage
