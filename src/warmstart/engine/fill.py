"""Gives a destination the values of a source, whatever kind of base the source has."""

from __future__ import annotations

import typing
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from warmstart.core import workers
from warmstart.core.bases import AnyBase, Computed, Deferred, Extent, Promised, Sharded, extent_of, pieces_in
from warmstart.core.storage import Storage, host_storage
from warmstart.core.tensor import ReadRequest, Tensor, box, is_dense, span, strides_of
from warmstart.devices import registry
from warmstart.engine import computing
from warmstart.engine.interleaved import read_interleaved
from warmstart.engine.progress import ProgressCounter
from warmstart.engine.read_plan import before_cast, casts_on_the_way, is_flat, is_one_cast
from warmstart.engine.reader import Reader
from warmstart.engine.strided import on_host
from warmstart.memory import staging
from warmstart.memory.addresses import host_memory
from warmstart.memory.elements import copy_elements
from warmstart.memory.probes import is_all_finite
from warmstart.memory.scatter import Cast, Delivery, Scatter
from warmstart.transforms.overflow import InRange

if TYPE_CHECKING:
    from typing_extensions import assert_never


def read(jobs: Sequence[ReadRequest], reader: Reader, counter: ProgressCounter | None = None) -> None:
    """Fill every destination from a checkpoint, or raise. Nothing that failed a check is left unreported."""
    fill(jobs, reader, counter, workers.THREADS)
    reader.settle()


def fill(
    jobs: Sequence[ReadRequest], reader: Reader | None = None, counter: ProgressCounter | None = None, threads: int = 1
) -> None:
    """Give each destination its source's values, a block at a time. Safe for several threads.

    `reader` serves the sources that lie in a file. Its CRCs are only checked once it is settled.
    """
    counter = counter or ProgressCounter()
    stored: list[ReadRequest] = []
    blocks: list[computing.Block] = []
    mirrored: list[tuple[Tensor, Tensor]] = []
    cast_at_once: list[tuple[Tensor, Tensor]] = []
    for job in jobs:
        source, destination = job
        if type(source.base) is Extent and (destination is None or destination.storage.address is not None):
            stored.append(job)  # the common case, which runs once for each tensor of a file
        elif destination is not None and _needs_mirror(source, destination):
            mirrored.append((source, destination))
        else:
            _route(source, destination, stored, blocks, cast_at_once)
    if stored:
        assert reader is not None
        reader.fetch(read_interleaved(stored, reader, counter, threads), counter, threads)
    for source, destination in cast_at_once:
        if _may_have_overflowed(source, destination):
            blocks += computing.blocks_of(source, destination)
    if blocks:
        threads_at_work = threads_for([block.inputs[0] for block in blocks], reader, threads)
        computing.evaluate(blocks, lambda inputs: fill(inputs, reader), counter, threads_at_work)
    for source, destination in mirrored:
        with on_host(destination) as mirror:
            fill([(source, mirror)], reader, counter, threads)


def threads_for(sources: Sequence[Tensor], reader: Reader | None, most: int) -> int:
    """More threads than cores only pay while they wait for a disk."""
    if reader is None or reader.is_sequential or most == 1:
        return 1
    sample = sources[:: max(1, len(sources) // 8)]
    return min(most, workers.cores()) if all(map(_is_cached, sample)) else most


def _is_cached(tensor: Tensor) -> bool:
    if not isinstance(tensor.base, (Extent, Deferred)):
        return False
    extent, (start, stop) = extent_of(tensor.base), span(tensor)
    nbytes = min(stop - start, staging.BLOCK_BYTES)
    return extent.file.held is not None or extent.file.source.is_warm(extent.offset_bytes + start, nbytes)


def _route(
    source: Tensor,
    destination: Tensor | None,
    stored: list[ReadRequest],
    blocks: list[computing.Block],
    cast_at_once: list[tuple[Tensor, Tensor]],
) -> None:
    """Copy what is in memory at once, and add the rest to the reads or to the blocks to compute."""
    if not source.nbytes:
        return
    match typing.cast(AnyBase, source.base):
        case Extent() | Deferred():
            stored.append((source, destination))
        case Sharded() as sharded:
            for piece, place in _pieces(source, sharded, destination):
                _route(piece, place, stored, blocks, cast_at_once)
        case Computed(inputs) as computed:
            assert destination is not None
            first = inputs[0]
            if casts_on_the_way(source, destination):
                stored.append((source, destination))
                cast_at_once.append((source, destination))
            elif type(first.base) is Storage and first.base.address is not None and is_one_cast(source, destination):
                _cast_in_memory(*before_cast(source, computed), destination)
                cast_at_once.append((source, destination))
            else:
                blocks += computing.blocks_of(source, destination)
        case Storage():
            assert destination is not None
            _copy(source, destination)
        case Promised():
            raise TypeError("a promised tensor is made by `engine.making`, before anything asks for its values")
        case unknown:
            if TYPE_CHECKING:
                assert_never(unknown)
            raise TypeError(f"a tensor cannot have the base {unknown!r}")


def _may_have_overflowed(source: Tensor, destination: Tensor) -> bool:
    """The core casts without the kernel, which must have its say if a value has not come out finite."""
    assert type(source.base) is Computed
    if type(source.base.kernel) is not InRange:
        return False
    values = host_memory(destination.storage, destination.offset, destination.nbytes)
    return not is_all_finite(values, source.base.dtype)


def _needs_mirror(source: Tensor, destination: Tensor) -> bool:
    """Tell whether a device would have to scatter the values. Devices copy only runs of bytes."""
    if destination.storage.address is not None or not source.nbytes:
        return False
    match source.base:
        case Storage():
            return False
        case Sharded():
            pieces = _pieces(source, source.base, destination)
            return not all(place and is_flat(piece, place) for piece, place in pieces)
        case Computed(inputs):
            return not is_flat(source, destination) or any(each.strides for each in inputs)
        case _:
            return not is_flat(source, destination)


def _pieces(source: Tensor, sharded: Sharded, destination: Tensor | None) -> Iterator[ReadRequest]:
    """Split a job into one for each piece that its source touches."""
    for starts, piece in pieces_in(source, sharded):
        yield piece, destination and box(destination, starts, piece.shape)


def _cast_in_memory(values: Tensor, cast: Cast, destination: Tensor) -> None:
    delivery = Delivery(0, values.nbytes, destination.storage, destination.offset, cast)
    is_large = destination.storage.nbytes >= staging.STREAMING_FROM_BYTES
    Scatter([delivery], 0, values.nbytes, streaming=is_large).from_memory(values.storage, values.offset)
    values.storage.check_in_place()


def _copy(source: Tensor, destination: Tensor) -> None:
    """Copy between memory on any devices."""
    start, stop = span(source)
    same_layout = strides_of(source) == strides_of(destination) and is_dense(source)
    if is_flat(source, destination) or (same_layout and source.encoding == destination.encoding):
        registry.transfer(source.storage, start, destination.storage, span(destination)[0], source.nbytes)
        return
    if source.storage.address is None:
        on_the_host = host_storage(stop - start)
        registry.transfer(source.storage, start, on_the_host, 0, stop - start)
        source = replace(source, base=on_the_host, offset=source.offset - start)
    with on_host(destination) as mirror:
        copy_elements(source, mirror)
