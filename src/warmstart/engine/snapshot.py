"""Copies a state's entries into host memory that is reused from one background save to the next."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable

from msgspec.structs import replace

from warmstart.core import workers
from warmstart.core.bases import Sharded
from warmstart.core.device import Allocator
from warmstart.core.limits import CACHE_LINE_BYTES, MIB, round_up
from warmstart.core.storage import NOWHERE, Storage, host_storage
from warmstart.core.tensor import Tensor, dense
from warmstart.devices import registry
from warmstart.engine.gather import Gatherer, Portion
from warmstart.memory import staging
from warmstart.memory.staging import Pinning

_PINNED_TASK_BYTES = 64 * MIB  # a device moves a block in less time than it takes to ask for it
_HOST_TASK_BYTES = 16 * MIB  # each task takes a turn at the interpreter's lock
_LEAST_TASKS = 64  # so that the threads end together


class Buffers:
    """The memory that a saver keeps between its saves."""

    def __init__(self) -> None:
        self._spare: list[Storage] = []

    @property
    def spare_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in list(self._spare))

    def take(self, nbytes: int, pinned: Allocator | None) -> Storage:
        def suits(buffer: Storage) -> bool:
            can_serve = pinned in (None, buffer.allocator) or (isinstance(pinned, Pinning) and not buffer.allocator)
            return can_serve and nbytes <= buffer.nbytes <= 1.25 * nbytes + staging.BLOCK_BYTES

        if (buffer := next(filter(suits, list(self._spare)), None)) is not None:
            self._spare.remove(buffer)
            return pinned.adopt(buffer) if isinstance(pinned, Pinning) and not buffer.allocator else buffer
        self.release()  # before allocating, so that memory does not hold both
        size = round_up(nbytes + nbytes // 64, staging.BLOCK_BYTES // 2)  # room for a little growth
        return Storage(size, allocator=pinned) if pinned else host_storage(size, scratch=True)

    def give_back(self, buffer: Storage) -> None:
        self._spare.append(buffer)

    def release(self) -> None:
        self._spare.clear()


class Snapshot:
    """Swaps each entry for a place in one buffer. The places are filled by `copy`, at once or in two goes."""

    def __init__(self, tables: Iterable[dict[str, Tensor]], buffers: Buffers) -> None:
        self._buffers = buffers
        self._copies: dict[str, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        self._nbytes = 0
        for entries in tables:
            entries.update({name: self._swapped(name, tensor) for name, tensor in entries.items()})
        pairs = [pair for copies in self._copies.values() for pair in copies]
        pinned = registry.staging_for(src.base for src, _ in pairs)
        self._buffer = buffers.take(self._nbytes, pinned)
        share_bytes = round_up(self._nbytes // _LEAST_TASKS + 1, staging.BLOCK_BYTES)
        self._task_bytes = _PINNED_TASK_BYTES if pinned else min(share_bytes, _HOST_TASK_BYTES)
        for _, dst in pairs:
            dst.base = self._buffer

    def _swapped(self, name: str, tensor: Tensor) -> Tensor:
        if type(sharded := tensor.base) is not Sharded:
            return self._place(name, tensor)
        pieces = [self._place(name, sharded.values(at)) for at in range(len(sharded.boxes))]
        return replace(tensor, base=Sharded(sharded.nbytes, sharded.boxes, pieces.__getitem__, ranks=sharded.ranks))

    def _place(self, name: str, src: Tensor) -> Tensor:
        dst = replace(dense(NOWHERE, src.dtype, src.shape, self._nbytes), traits=src.traits, name=src.name)
        self._nbytes += round_up(src.nbytes, CACHE_LINE_BYTES)
        self._copies[name].append((src, dst))
        return dst

    def copy(self, *, skip: Collection[str] = ()) -> None:
        """Copy the entries that have not been copied, and let go of their live memory."""
        tasks: list[list[Portion]] = [[]]
        room = self._task_bytes
        for name in [name for name in self._copies if name not in skip]:
            for src, dst in self._copies.pop(name):
                for start in range(0, src.nbytes, self._task_bytes):
                    stop = min(start + self._task_bytes, src.nbytes)
                    if room <= 0:
                        tasks.append([])
                        room = self._task_bytes
                    tasks[-1].append(Portion(src, start, stop, dst.offset + start))
                    room -= stop - start
        gatherer = Gatherer(streaming=self._nbytes >= staging.STREAMING_FROM_BYTES)
        threads = min(workers.cores(), workers.THREADS)
        workers.run_tasks(lambda portions: gatherer.gather(portions, self._buffer), tasks, threads)

    def give_back(self) -> None:
        """Keep the buffer for the next save, once this one is done with it."""
        self._buffers.give_back(self._buffer)
