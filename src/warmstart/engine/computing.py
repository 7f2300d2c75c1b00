"""Evaluates computed tensors in blocks, so that no input is ever whole in memory."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from warmstart.core.bases import Computed, Extent, Kernel, Sharded, is_addressable, operands, part_of
from warmstart.core.dtype import to_numpy
from warmstart.core.limits import CACHE_LINE_BYTES, round_up
from warmstart.core.tensor import (
    ReadRequest,
    Tensor,
    boxes_of_range,
    dense,
    is_contiguous,
    restrided,
    run_of,
    strides_of,
)
from warmstart.engine.progress import ProgressCounter
from warmstart.memory import staging
from warmstart.memory.addresses import host_memory

# Each half of a staging buffer is a bay. A task has one for a result on its way out, and one for each input. Short
# reads cost more than their share, because they widen to whole checksum blocks. So only many inputs share bays.
_BAY_BYTES = staging.BUFFER_BYTES // 2
_MOST_INPUT_BAYS = 5

Fill = Callable[[Sequence[ReadRequest]], None]


@dataclass(slots=True)
class Block:
    """One call of a kernel. The inputs and the result have one shape."""

    kernel: Kernel
    inputs: list[Tensor]
    result: Tensor

    @property
    def bay_bytes(self) -> int:
        """The most that it takes of any one bay."""
        return _per_bay(self.inputs) * round_up(max(each.nbytes for each in self.inputs), CACHE_LINE_BYTES)


def _per_bay(inputs: Sequence[Tensor]) -> int:
    return math.ceil(len(inputs) / _MOST_INPUT_BAYS)


def blocks_of(source: Tensor, destination: Tensor) -> Iterator[Block]:
    """Cut the work of filling a destination from a view of a Computed into blocks that fit a staging buffer."""
    computed = source.base
    assert type(computed) is Computed
    if source.dtype != computed.dtype:  # its raw bytes, which are always asked for as whole elements
        flat = (source.nbytes // computed.dtype.itemsize,)
        source = dense(computed, computed.dtype, flat, source.offset)
        destination = dense(destination.base, computed.dtype, flat, destination.offset)
    room_bytes = _BAY_BYTES // _per_bay(computed.inputs) // CACHE_LINE_BYTES * CACHE_LINE_BYTES
    step = room_bytes // max(computed.dtype.itemsize, *(each.dtype.itemsize for each in computed.inputs))
    for views in _side_by_side(source, computed, destination):
        if all(map(is_addressable, views)):
            yield from _runs(computed.kernel, views, step)
            continue
        views = _in_reading_order(views)
        shape = views[0].shape
        count = math.prod(shape)
        for first in range(0, count, step):
            for starts, sizes in boxes_of_range(shape, first, min(first + step, count)):
                *inputs, result = (part_of(view, starts, sizes) for view in views)
                yield Block(computed.kernel, inputs, result)


def _side_by_side(source: Tensor, computed: Computed, destination: Tensor) -> Iterator[list[Tensor]]:
    """Yield views of the inputs and, last, of the destination, that pair up element by element."""
    if (inputs := operands(source)) is not None:
        yield [*inputs, destination]
        return
    # A run of elements, of inputs that can be addressed only by boxes.
    assert is_contiguous(source) and is_contiguous(destination)
    itemsize, offset = computed.dtype.itemsize, destination.offset
    first = source.offset // itemsize
    for starts, sizes in boxes_of_range(computed.inputs[0].shape, first, first + source.nbytes // itemsize):
        result = replace(dense(destination.base, computed.dtype, sizes, offset), encoding=destination.encoding)
        yield [*(part_of(each, starts, sizes) for each in computed.inputs), result]
        offset += result.nbytes


def _runs(kernel: Kernel, views: list[Tensor], step: int) -> Iterator[Block]:
    """Cut row-major views into runs of elements, whatever their shape."""
    total = math.prod(views[0].shape)
    for first in range(0, total, step):
        count = min(step, total - first)
        *inputs, result = (run_of(view, first, count) for view in views)
        yield Block(kernel, inputs, result)


def _in_reading_order(views: list[Tensor]) -> list[Tensor]:
    """Arrange all views alike, so that a block of the first one is a single stretch of its file."""
    if any(isinstance(view.base, (Sharded, Computed)) for view in views):
        return views
    leading = strides_of(views[0])
    axes = sorted(range(len(leading)), key=lambda axis: -abs(leading[axis]))
    shape = tuple(views[0].shape[axis] for axis in axes)
    return [restrided(view, shape, tuple(strides_of(view)[axis] for axis in axes), view.offset) for view in views]


def evaluate(blocks: list[Block], fill: Fill, counter: ProgressCounter, threads: int) -> None:
    """Run the blocks. Small ones that are neighbours in a file share a task, and so one read."""
    tasks: list[list[Block]] = []
    room = 0
    for block in sorted(blocks, key=_place_in_file):
        if block.bay_bytes > room:
            tasks.append([])
            room = _BAY_BYTES
        tasks[-1].append(block)
        room -= block.bay_bytes

    def work(task: list[Block]) -> None:
        _run(task, fill)
        counter.advance(sum(block.result.nbytes for block in task))

    counter.run(work, tasks, threads)


def _place_in_file(block: Block) -> tuple[str, int]:
    first = block.inputs[0]
    if type(first.base) is not Extent:
        return "", 0
    return first.base.file.source.name, first.base.offset_bytes + first.offset


def _run(task: list[Block], fill: Fill) -> None:
    input_bays = min(max(len(block.inputs) for block in task), _MOST_INPUT_BAYS)
    with contextlib.ExitStack() as held:
        buffers = [held.enter_context(staging.borrowed()) for _ in range(input_bays // 2 + 1)]
        staged: dict[Tensor, Tensor] = {}
        used_bytes = [0] * input_bays
        for block in task:
            for number, each in enumerate(block.inputs):
                bay = number % input_bays
                buffer, half = divmod(bay + 1, 2)  # the first half of all is the result's
                staged[each] = dense(buffers[buffer], each.dtype, each.shape, half * _BAY_BYTES + used_bytes[bay])
                used_bytes[bay] += round_up(each.nbytes, CACHE_LINE_BYTES)
        fill(list(staged.items()))
        for block in task:
            inputs = [_flat_array(staged[each]) for each in block.inputs]
            result = block.result
            if result.storage.address is not None and is_contiguous(result) and not result.encoding:
                block.kernel(_flat_array(result), *inputs)
            else:
                on_the_way = dense(buffers[0], result.dtype, result.shape)
                block.kernel(_flat_array(on_the_way), *inputs)
                fill([(on_the_way, result)])


def _flat_array(view: Tensor) -> NDArray[Any]:
    return np.frombuffer(host_memory(view.storage, view.offset, view.nbytes), to_numpy(view.dtype))
