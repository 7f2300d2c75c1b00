"""Carries out a plan: finds memory for its reads, and afterwards runs its steps and calls."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from warmstart.errors import printable
from warmstart.frameworks import arrays
from warmstart.frameworks.allocate import Allocation
from warmstart.model.collector import without_collections
from warmstart.model.storage import MemoryMoved
from warmstart.model.tensor import ReadRequest, Tensor
from warmstart.model.tree import tensors_in
from warmstart.plan.findings import Difference, Finding
from warmstart.plan.plan import Plan
from warmstart.plan.records import FillArray, LoadValue, NewArray
from warmstart.state.build import Builder
from warmstart.state.classes import Classes


class Execution:
    def __init__(self, plan: Plan, known: Classes) -> None:
        self._plan, self._known = plan, known
        self._allocations: dict[str | None, Allocation] = {}
        self._arrays: dict[FillArray | NewArray, Callable[[], Any]] = {}
        self._memo: arrays.Memo = {}
        self._jobs: dict[object, ReadRequest] = {}
        self.refused: list[Finding] = []  # parameters and buffers that their loaders passed over
        self.lost: list[Finding] = []  # other entries that did not take, without which the weights may mean nothing

    @without_collections
    def begin(self) -> list[ReadRequest]:
        """Return all the reads. From here on the live state may change."""
        records = self._plan.records
        jobs = self._allocate([record for record in records if type(record) is LoadValue])
        self._open_live([record for record in records if type(record) is FillArray])
        for call in self._plan.calls:
            call.prepare(self._memo)
        for record in records:  # last, because a parameter may only now have a shape and a device
            if type(record) is NewArray:
                self._open(record, record.blank.make(record.source))
        return [*self._jobs.values(), *jobs]

    def _allocate(self, records: list[LoadValue]) -> list[ReadRequest]:
        wanted: dict[str | None, dict[Tensor, None]] = {}
        for record in records:
            tensors = (tensor for tensor in tensors_in(record.node) if tensor not in record.placed)
            wanted.setdefault(record.framework, {}).update(dict.fromkeys(tensors))
        jobs = []
        for framework, tensors_of_framework in wanted.items():
            allocation = self._allocations[framework] = Allocation(framework)
            allocation.add(tensors_of_framework)
            jobs += allocation.jobs
        return jobs

    def _open_live(self, records: list[FillArray]) -> None:
        written: dict[arrays.Adapter, list[Any]] = defaultdict(list)
        for record in records:
            array, view = record.destination, record.view
            adapter = arrays.for_type(type(array))
            if adapter is not None and view is not None and adapter.is_bound_to(array, view):
                written[adapter].append(array)
                self._add_job(record.source, view)
            else:
                self._open(record, array)
        for adapter, values in written.items():
            adapter.note_writes(values)

    def _open(self, record: FillArray | NewArray, array: Any) -> None:
        adapter = arrays.for_type(type(array))
        assert adapter is not None
        jobs, self._arrays[record] = adapter.fill(array, record.source, self._memo)
        for source, destination in jobs:
            assert destination is not None
            self._add_job(source, destination)

    def _add_job(self, source: Tensor, destination: Tensor) -> None:
        """Tied tensors are read once. If the file has a module's apart the last wins, as in torch."""
        storage = destination.storage
        where = storage if storage.address is None else storage.address
        key = (where, destination.offset, destination.shape, destination.strides, destination.dtype)
        self._jobs[key] = source, destination

    def finish(self) -> Any:
        """Return the restored state. Call it after the reads."""
        state = self._plan.result.value(self)
        for call in sorted(self._plan.calls, key=lambda call: call.stage):
            call.run(self)
        return state

    def array(self, record: FillArray | NewArray) -> Any:
        if record in self._arrays:
            return self._arrays[record]()
        assert type(record) is FillArray and record.view is not None
        adapter = arrays.for_type(type(record.destination))
        if adapter is None or not adapter.is_bound_to(record.destination, record.view):
            raise MemoryMoved(repr(printable(record.source.name)))  # its new memory has not been filled
        return record.destination

    def build(self, record: LoadValue) -> Any:
        array = functools.partial(self._array_in, record)
        return Builder(self._plan.request.file_name, array, self._known).build(record.node)

    def _array_in(self, record: LoadValue, tensor: Tensor) -> Any:
        if tensor in record.placed:
            return record.placed[tensor].value(self)
        return self._allocations[record.framework].value(tensor)

    def not_taken(self, name: str, *, refused: bool) -> None:
        detail = "was given to its module's own loader, and the module does not hold it afterwards"
        (self.refused if refused else self.lost).append(Finding(name, Difference.MISMATCHED, detail))
