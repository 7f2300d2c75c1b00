"""Copies a stored file as it is, and checks the very bytes that it writes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from warmstart.core import workers
from warmstart.core.source import Sink, Source
from warmstart.errors import CorruptError
from warmstart.formats.native.stored import Span, spans_of
from warmstart.memory import staging
from warmstart.memory.addresses import host_memory
from warmstart.memory.checksums import block_digest
from warmstart.stores.local_source import LocalSource
from warmstart.stores.paths import ReadablePath, StorePath
from warmstart.stores.write_order import WriteOrder

Advance = Callable[[int], object]  # hears of each run of bytes, on any thread, and may raise to end the work


def _unheard(nbytes: int) -> None:
    pass


def copy_shard(path: ReadablePath, target: StorePath, checksum: str, advance: Advance = _unheard) -> None:
    """Copy a shard, or raise CorruptError and leave the target as it was."""
    with contextlib.closing(path.open()) as source:
        copy_open_shard(source, target, checksum, advance)


def copy_open_shard(source: Source, target: StorePath, checksum: str, advance: Advance = _unheard) -> None:
    _write(source, spans_of(source, checksum), target, advance)


def check_shard(path: ReadablePath, checksum: str, advance: Advance = _unheard) -> None:
    """Raise CorruptError unless all of a shard is sound."""
    with contextlib.closing(path.open()) as source:
        _pass_through(source, spans_of(source, checksum), lambda _, data: advance(len(data)))


def measure(source: Source) -> list[Span]:
    """Work out checksums for a file that has none of ours."""
    starts = range(0, source.size_bytes, staging.BLOCK_BYTES)
    spans = [Span(at, min(staging.BLOCK_BYTES, source.size_bytes - at), 0) for at in starts]

    def hash_one(number: int) -> None:
        with _read(source, spans[number].offset_bytes, spans[number].nbytes) as data:
            spans[number] = spans[number]._replace(digest=block_digest(data))

    workers.run_tasks(hash_one, range(len(spans)), _threads_for(source))
    return spans


def has_spans(path: ReadablePath, spans: list[Span]) -> bool:
    """Tell whether a file is there, and holds exactly the bytes that were measured."""
    with contextlib.suppress(FileNotFoundError, CorruptError), contextlib.closing(path.open()) as source:
        if source.size_bytes == sum(span.nbytes for span in spans):
            _pass_through(source, spans, lambda offset_bytes, data: None)
            return True
    return False


def has_copy(path: ReadablePath, copy: ReadablePath) -> bool:
    with contextlib.closing(path.open()) as source:
        return has_spans(copy, measure(source))


def copy_any_file(
    path: ReadablePath, target: StorePath, advance: Advance, before_replacing: Callable[[], None]
) -> bool:
    """Copy a file and read the copy back. False: the target had the same bytes already."""
    with contextlib.closing(path.open()) as source:
        spans = measure(source)
        source.check_unchanged()
        if target.is_file():
            if has_spans(target, spans):
                advance(source.size_bytes)
                return False
            before_replacing()
        _write(source, spans, target, advance)
    if not has_spans(target, spans):
        raise CorruptError(f"{target.name} does not read back as it was written. Check its disk, and copy again.")
    return True


def _write(source: Source, spans: list[Span], target: StorePath, advance: Advance) -> None:
    sink = None
    try:
        with target.create(source.size_bytes) as sink:
            return _write_to(sink, source, spans, advance)
    except OSError:
        if sink is None or not sink.refused_order:
            raise
    with target.create(source.size_bytes, ordered=True) as sink:  # a bucket's mount takes nothing else
        return _write_to(sink, source, spans, advance)


def _write_to(sink: Sink, source: Source, spans: list[Span], advance: Advance) -> None:
    turns = WriteOrder(0)

    def write(offset_bytes: int, data: memoryview) -> None:
        with turns.take(offset_bytes, len(data)) if sink.ordered else contextlib.nullcontext():
            sink.write_at(offset_bytes, data)
        advance(len(data))

    _pass_through(source, spans, write, turns.cancel)


def _pass_through(
    source: Source,
    spans: list[Span],
    take: Callable[[int, memoryview], object],
    cancel: Callable[[], None] | None = None,
) -> None:
    def work(block: list[Span]) -> None:
        start = block[0].offset_bytes
        with _read(source, start, sum(span.nbytes for span in block)) as data:
            for span in block:
                at = span.offset_bytes - start
                if block_digest(data[at : at + span.nbytes]) != span.digest:
                    raise CorruptError(
                        f"{source.name}: bytes {span.offset_bytes} to {span.offset_bytes + span.nbytes} do not match "
                        "their checksum, so the file is damaged or has just been changed."
                    )
            take(start, data)

    workers.run_tasks(work, _in_blocks(spans), _threads_for(source), cancel=cancel)


def _threads_for(source: Source) -> workers.Threads:
    """A disk needs only one to read while another writes. A server is far away, and needs more requests."""
    if source.sequential:
        return 1
    return 2 if isinstance(source, LocalSource) else source.connections or workers.THREADS // 2


def _in_blocks(spans: list[Span]) -> list[list[Span]]:
    blocks: list[list[Span]] = []
    for span in spans:
        if blocks and span.offset_bytes + span.nbytes - blocks[-1][0].offset_bytes <= staging.BLOCK_BYTES:
            blocks[-1].append(span)
        else:
            blocks.append([span])
    return blocks


@contextlib.contextmanager
def _read(source: Source, offset_bytes: int, nbytes: int) -> Iterator[memoryview]:
    if nbytes > staging.BLOCK_BYTES:  # a very long header
        yield memoryview(source.read(offset_bytes, nbytes))
        return
    with staging.borrowed() as buffer:
        memory = host_memory(buffer)
        start = source.fetch(offset_bytes, nbytes, memory)
        yield memory[start : start + nbytes]
