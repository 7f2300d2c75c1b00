"""Writes one planned file: blocks are gathered, hashed and written by a few threads, then committed."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable

from warmstart.core import workers
from warmstart.core.bases import Computed, Extent
from warmstart.core.limits import MIB
from warmstart.core.source import Sink
from warmstart.core.tensor import Tensor
from warmstart.devices import registry
from warmstart.engine.gather import Gatherer, Portion, Stretch
from warmstart.engine.making import in_waves
from warmstart.engine.progress import ProgressCounter
from warmstart.errors import CorruptError
from warmstart.formats.native.file import FilePlan
from warmstart.memory import staging
from warmstart.memory.addresses import host_memory
from warmstart.memory.checksums import BlockHasher
from warmstart.stores import locate
from warmstart.stores.write_order import WriteOrder

_IN_PLACE_BYTES = 64 * MIB  # at a time, so that training is seldom asked for the interpreter's lock

_WriteAt = Callable[[int, memoryview], None]


class FileWrite:
    """`write`, then `commit`, and `abort` whatever happens. Until the commit the target is as it was."""

    def __init__(self, plan: FilePlan, target: object, gatherer: Gatherer, counter: ProgressCounter) -> None:
        self._plan, self._target, self._gatherer, self._counter = plan, target, gatherer, counter
        self._sink: Sink | None = None

    def write(self) -> str:
        """Return the file's checksum."""
        try:
            return self._write_to(self._open(ordered=False))
        except OSError:
            refused = self._sink
            if refused is None or not refused.refused_order:
                raise
        try:
            return self._write_to(self._open(ordered=True))  # a bucket's mount takes nothing else
        finally:
            refused.abort()

    def _open(self, *, ordered: bool) -> Sink:
        plan = self._plan
        size_bytes = len(plan.header) + plan.data_bytes
        self._sink = locate.sink_for(self._target, size_bytes, exact=not plan.compress, ordered=ordered)
        if not plan.compress:
            return self._sink
        from warmstart.formats.native.compressed import Compressor

        return Compressor(self._sink, plan)

    def _write_to(self, sink: Sink) -> str:
        plan, reader, threads = self._plan, self._gatherer.reader, self._threads_for(sink)
        write = _write_in_order if sink.ordered else _write_header_last
        checksum = write(plan, sink, _Blocks(plan, self._gatherer, self._counter, threads))
        if reader:
            reader.settle()
        sink.flush()
        return checksum

    def _threads_for(self, sink: Sink) -> workers.Threads:
        plan, reader = self._plan, self._gatherer.reader
        if reader and reader.is_sequential:
            return 1
        # A compressor borrows a second buffer for each block, as does a read from another file. An ordered
        # sink takes one block at a time, and may have buffers of its own.
        threads = workers.THREADS // 2 if plan.compress or reader or sink.ordered else workers.THREADS
        if plan.compress:  # bound by the processor, with one more to wait for the sink
            threads = min(threads, workers.cores() + 1)
        elif reader and (connections := _connections_behind(plan.tensors)):
            return lambda: max(connections() // 2, threads)
        if self._gatherer.still is not None:  # training is going on, and needs the cores
            threads = min(threads, workers.spare_cores() + 1)
        return threads

    def commit(self) -> None:
        assert self._sink is not None
        self._sink.commit()

    def abort(self) -> None:
        if self._sink is not None:
            self._sink.abort()
            self._sink = None


def _connections_behind(tensors: list[Tensor]) -> Callable[[], int] | None:
    """Of the server that the first of these is read from, if it is."""
    base = tensors[0].base if tensors else None
    base = base.inputs[0].base if type(base) is Computed else base
    return base.file.source.connections if type(base) is Extent else None


def write_file(plan: FilePlan, target: object, gatherer: Gatherer, counter: ProgressCounter) -> str:
    """Return the file's checksum once it is on stable storage. On failure the target is as it was."""
    write = FileWrite(plan, target, gatherer, counter)
    try:
        checksum = write.write()
        write.commit()
    finally:
        write.abort()
    return checksum


def seal_file(plan: FilePlan, gatherer: Gatherer) -> str:
    """Give the checksum of a file whose data is to stay where it is, and put the others in its header."""
    blocks = _Blocks(plan, gatherer, ProgressCounter(), workers.spare_cores())
    return plan.seal(blocks.each(lambda offset_bytes, data: None, None))


def _write_header_last(plan: FilePlan, sink: Sink, blocks: _Blocks) -> str:
    checksum = plan.seal(blocks.each(sink.write_at, sink.cancel, aligned=sink.wants_aligned))
    sink.write_at(0, memoryview(plan.header))
    return checksum


def _write_in_order(plan: FilePlan, sink: Sink, blocks: _Blocks) -> str:
    """The header holds the checksums and must go first, so hash everything and then write it."""
    promised = blocks.each(None, None) if plan.block_bytes else []
    checksum = plan.seal(promised)
    sink.write_at(0, memoryview(plan.header))
    turns = WriteOrder(len(plan.header))

    def write(offset_bytes: int, data: memoryview) -> None:
        with turns.take(offset_bytes, len(data)):
            sink.write_at(offset_bytes, data)

    if blocks.each(write, turns.cancel) != promised:
        raise CorruptError(
            f"{sink.name}: the state changed while it was being written, so this save is not valid. "
            "Pause whatever writes to it, or use save_async. A Lazy must make the same values each time."
        )
    return checksum


def _ready_in_place(plan: FilePlan, gatherer: Gatherer) -> memoryview:
    """Give the start of the data that can be hashed and written where it lies. A compressor wants it block by block."""
    if gatherer.still is None or plan.compress:
        return memoryview(b"")
    ready = gatherer.still.start_of(plan.tensors, plan.offsets)
    return ready if len(ready) == plan.data_bytes else ready[: len(ready) - len(ready) % staging.BLOCK_BYTES]


class _Blocks:
    def __init__(self, plan: FilePlan, gatherer: Gatherer, counter: ProgressCounter, threads: workers.Threads) -> None:
        self._plan, self._gatherer, self._counter, self._threads = plan, gatherer, counter, threads
        counter.protect(plan.tensors)
        self._pinned = registry.staging_for(tensor.base for tensor in plan.tensors)
        self._in_place = _ready_in_place(plan, gatherer)

    def each(self, write: _WriteAt | None, cancel: Callable[[], None] | None, *, aligned: bool = False) -> list[int]:
        """Pass each block to write, with its offset in the file, and return the checksums.

        Blocks are cut at round offsets of the data or, if aligned, of the file. Stripes, erase blocks and a
        host's large pages are then written whole.
        """
        plan = self._plan
        probes = plan.probes if write is not None else None
        hasher = BlockHasher(plan.data_bytes, plan.block_bytes, probes) if plan.block_bytes else None

        def take(start_bytes: int, data: memoryview) -> None:
            if hasher is not None:
                hasher.add(start_bytes, data)
            if write is not None:
                write(len(plan.header) + start_bytes, data)
                self._counter.advance(len(data))

        def take_in_place(start_bytes: int) -> None:
            take(start_bytes, self._in_place[start_bytes : start_bytes + _IN_PLACE_BYTES])

        def work(block: Stretch) -> None:
            with staging.borrowed(self._pinned) as buffer:
                self._gatherer.gather(block.portions, buffer)
                take(block.start_bytes, host_memory(buffer, 0, block.nbytes))

        done_bytes = len(self._in_place)
        if done_bytes:  # where there is a core to spare, one thread hashes while another writes
            threads = min(workers.spare_cores(), 2)
            self._counter.run(take_in_place, range(0, done_bytes, _IN_PLACE_BYTES), threads, cancel)
        first_cut = done_bytes + (-len(plan.header) % staging.BLOCK_BYTES if aligned else 0)
        cuts = sorted({done_bytes, *range(first_cut, plan.data_bytes, staging.BLOCK_BYTES), plan.data_bytes})
        blocks = (self._block(start, stop) for start, stop in itertools.pairwise(cuts))
        for wave in in_waves(blocks):
            self._counter.run(work, wave, self._threads, cancel)
        return hasher.digests if hasher else []

    def _block(self, start_bytes: int, stop_bytes: int) -> Stretch:
        offsets, tensors = self._plan.offsets, self._plan.tensors
        portions = []
        for at in range(bisect.bisect_right(offsets, start_bytes) - 1, bisect.bisect_left(offsets, stop_bytes)):
            origin = offsets[at]
            low, high = max(start_bytes, origin), min(stop_bytes, offsets[at + 1])
            portions.append(Portion(tensors[at], low - origin, high - origin, low - start_bytes))
        return Stretch(start_bytes, stop_bytes - start_bytes, portions)
