"""Finds where a live state holds the bytes of a version's shards, from the plan of a restore.

The publisher's checksums cover whole blocks. So a rank that holds only part of one checks the deltas by their own
checksums, and its part by one that it took after its last update.
"""

from __future__ import annotations

import bisect
import contextlib
import math
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from warmstart.core import overlap
from warmstart.core.bases import BlockSums, Computed, DataFile, Extent, Sharded
from warmstart.core.pieces import PlacedTensor
from warmstart.core.storage import NOWHERE, Storage
from warmstart.core.tensor import Shape, Tensor, box, dense, is_contiguous, span, view_key
from warmstart.core.tree import tensors_in
from warmstart.engine.digests import digest_each
from warmstart.engine.gather import Gatherer, Portion
from warmstart.errors import Error
from warmstart.frameworks import arrays
from warmstart.frameworks.filling import Like
from warmstart.frameworks.plan.plan import Pairing, Plan
from warmstart.frameworks.plan.records import FillArray, HandOver, LoadValue, NewArray
from warmstart.saving.capture import capture

ArrayRecord = FillArray | NewArray


class Share(NamedTuple):
    """A view of a shard's entry, and the live memory that holds the same elements."""

    name: str
    stored: Tensor
    live: Tensor
    origin: Shape = ()  # where in the tensor it starts, if that is in pieces

    @property
    def extent(self) -> Extent:
        assert type(self.stored.base) is Extent
        return self.stored.base

    @property
    def is_whole(self) -> bool:
        return self.stored.nbytes == self.extent.nbytes and is_contiguous(self.stored)


@dataclass(slots=True)
class Holding:
    """One live array. Several records fill it if it has several names."""

    records: list[ArrayRecord]
    view: Tensor
    shares: list[Share]


@dataclass(slots=True)
class HeldFile:
    """The whole entries of one shard that the state holds, in order."""

    file: DataFile
    shares: list[Share] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    blocks: list[range] = field(default_factory=list)  # the stretches of the data whose checksum blocks it holds whole

    @property
    def sums(self) -> BlockSums:
        assert self.file.sums is not None
        return self.file.sums

    @property
    def key(self) -> str:
        """Name the shard as every version of one layout does."""
        return f"{self.shares[0].name} {self.shares[0].origin}"

    def add(self, share: Share) -> None:
        self.shares.append(share)
        self.starts.append(share.extent.offset_bytes - self.sums.start_bytes)

    def find_blocks(self) -> None:
        stretches: list[range] = []
        for start, share in zip(self.starts, self.shares):
            first = stretches.pop().start if stretches and stretches[-1].stop == start else start
            stretches.append(range(first, start + share.stored.nbytes))
        size, end = self.sums.block_bytes, self.sums.stop_bytes - self.sums.start_bytes
        self.blocks = []
        for stretch in stretches:
            start = stretch.start + -stretch.start % size  # rounded up to a block
            stop = end if stretch.stop == end else stretch.stop // size * size  # the data's last block may be short
            if start < stop:
                self.blocks.append(range(start, stop))

    def vouches_for(self, share: Share) -> bool:
        start = share.extent.offset_bytes - self.sums.start_bytes
        at = bisect.bisect_right(self.blocks, start, key=operator.attrgetter("start")) - 1
        is_in_blocks = at >= 0 and start + share.stored.nbytes <= self.blocks[at].stop
        return is_in_blocks and self.shares[bisect.bisect_left(self.starts, start)] is share

    def parts(self, start_bytes: int, stop_bytes: int) -> Iterator[Portion]:
        """Say how a range of the data is gathered from the live arrays into a buffer."""
        first = bisect.bisect_right(self.starts, start_bytes) - 1
        for at in range(first, bisect.bisect_left(self.starts, stop_bytes)):
            live, origin = self.shares[at].live, self.starts[at]
            low, high = max(start_bytes, origin), min(stop_bytes, origin + live.nbytes)
            yield Portion(live, low - origin, high - origin, low - start_bytes)


class PatchTargets:
    """The arrays that a delta can be added to. A restore's other reads need the full version under it."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.arrays = _apart(_targets_in(plan))
        patched = {id(_live_of(record)) for holding in self.arrays for record in holding.records}
        paired = [each for each in plan.pairings if each.saved is not None and not plan.ignores(each.name, each.saved)]
        self._others = {each.name: each.live for each in paired if id(each.live) not in patched}
        self._others |= {each.name: each.destination for each in plan.records if type(each) is HandOver}
        whole = {share.extent: share for holding in self.arrays for share in holding.shares if share.is_whole}
        self.files: dict[DataFile, HeldFile] = {}
        for extent in sorted(whole, key=operator.attrgetter("offset_bytes")):
            if extent.file not in self.files:
                self.files[extent.file] = HeldFile(extent.file)
            self.files[extent.file].add(whole[extent])
        for held in self.files.values():
            held.find_blocks()

    def sums(self) -> dict[str, Sequence[int]]:
        return {held.key: held.sums.digests for held in self.files.values()}

    def own_digests(self) -> dict[str, str]:
        """Hash what the publisher's checksums cannot vouch for, such as a part of one of its pieces."""
        views = {
            f"{holding.records[0].name} {number}": share.live
            for holding in self.arrays
            for number, share in enumerate(holding.shares)
            if not (share.is_whole and self.files[share.extent.file].vouches_for(share))
        }
        if self._others:
            views |= dict(_pieces_of_all(self._others))
        return digest_each(views, Gatherer()) if views else {}

    @property
    def has_others(self) -> bool:
        return bool(self._others)

    def other_reads(self) -> list[Tensor]:
        """Give the stored tensors that the restore reads as it usually does."""
        patched = {id(record) for holding in self.arrays for record in holding.records}
        found: dict[object, Tensor] = {}
        for record in self._plan.records:
            if type(record) is LoadValue:
                node = record.node
            elif isinstance(record, (FillArray, NewArray)) and id(record) not in patched:
                node = record.source
            else:
                continue
            for tensor in tensors_in(node):
                while type(tensor.base) is Computed:
                    tensor = tensor.base.inputs[0]
                found[view_key(tensor)] = tensor
        return list(found.values())

    def tied_but_unequal(self) -> Iterator[tuple[str, str]]:
        """Name the pairs that are one array in the state, and have different values in the version."""
        firsts: dict[object, Pairing] = {}
        for each in self._plan.pairings if self._others else ():
            identity = arrays.identity(each.live) if each.name in self._others else None
            if identity is None or each.saved is None:
                continue
            first, digest = firsts.setdefault(identity, each), self._plan.request.contents.digest
            assert first.saved is not None
            if not _is_same_source(first.saved, each.saved) and digest(first.saved) != digest(each.saved):
                yield first.name, each.name


def _pieces_of_all(arrays_by_name: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    for name, array in arrays_by_name.items():
        with contextlib.suppress(Error):  # it has no values yet
            for view in capture(array).tensors.values():
                for piece in _pieces(view):
                    label = f"{name} {view.name}{list(piece.starts)}"
                    yield label.replace(", ", ","), piece.values


def _live_of(record: ArrayRecord) -> Any:
    """Give the array that a record fills or takes the place of, if there is one."""
    if type(record) is FillArray:
        return record.destination
    assert type(record) is NewArray
    return record.blank.live if type(record.blank) is Like else None


def _targets_in(plan: Plan) -> list[Holding]:
    found: dict[object, Holding] = {}
    barred: set[object] = set()  # also filled from somewhere else, or by a cast
    memo: arrays.Memo = {}
    for record in plan.records:
        if not isinstance(record, (FillArray, NewArray)) or not record.source.nbytes:
            continue
        if (view := _view_of(record, memo)) is None:
            continue
        key = tuple(_place_of(piece.values) for piece in _pieces(view)) or id(record)  # a rank may hold none of it
        if type(record.source.base) not in (Extent, Sharded):
            barred.add(key)
            found.setdefault(key, Holding([], view, []))
        elif key not in found:
            found[key] = Holding([record], view, list(_shares(record.source, view)))
        elif found[key].records and _is_same_source(found[key].records[0].source, record.source):
            found[key].records.append(record)
        else:
            barred.add(key)
    for each in barred:
        found[each].records.clear()
    return list(found.values())


def _view_of(record: ArrayRecord, memo: arrays.Memo) -> Tensor | None:
    if type(record) is FillArray and record.view is not None:
        return record.view
    if (adapter := arrays.for_type(type(live := _live_of(record)))) is None:
        return None
    try:
        view = adapter.capture(live, memo)
    except Error:  # it has no values
        return None
    if type(view) is not Tensor or (view.shape, view.nbytes) != (record.source.shape, record.source.nbytes):
        return None
    return view


def _is_same_source(one: Tensor, other: Tensor) -> bool:
    return one.base is other.base and (one.offset, one.shape, one.strides) == (other.offset, other.shape, other.strides)


def _space_of(view: Tensor) -> tuple[object, int]:
    """Name the memory that a view lies in, and say where in it the view's base starts."""
    address = view.storage.address
    return (view.base, 0) if address is None else (arrays.HOST, address)


def _place_of(view: Tensor) -> Hashable:
    """Give a key that is equal for views of the same elements in the same memory."""
    space, origin = _space_of(view)
    return space, origin + view.offset, view.shape, view.strides, view.dtype


def _pieces(tensor: Tensor) -> Iterator[PlacedTensor]:
    if type(tensor.base) is not Sharded:
        yield PlacedTensor((0,) * len(tensor.shape), tensor)
        return
    for number, (starts, _) in enumerate(tensor.base.boxes):
        yield PlacedTensor(starts, tensor.base.values(number))


def _shares(stored: Tensor, live: Tensor) -> Iterator[Share]:
    if type(stored.base) is Extent and type(live.base) is Storage:
        yield Share(stored.name, stored, live)
        return
    boxes = stored.base.boxes if type(stored.base) is Sharded else [((0,) * len(stored.shape), stored.shape)]
    for own_starts, piece in _pieces(live):
        for number, (starts, sizes) in enumerate(boxes):
            low = list(map(max, starts, own_starts))
            high = map(min, map(operator.add, starts, sizes), map(operator.add, own_starts, piece.shape))
            counts = [max(count, 0) for count in map(operator.sub, high, low)]
            if math.prod(counts):  # only now is a stored piece looked for, which opens its shard
                theirs = stored.base.values(number) if type(stored.base) is Sharded else stored
                within_theirs, within_ours = (list(map(operator.sub, low, each)) for each in (starts, own_starts))
                yield Share(
                    stored.name,
                    box(theirs, within_theirs, counts),
                    box(piece, within_ours, counts),
                    tuple(low) if any(low) else (),
                )


def _apart(targets: list[Holding]) -> list[Holding]:
    """Leave out the arrays that share memory with another or with themselves, to which a delta would be added twice."""
    spaces: defaultdict[object, overlap.Spans] = defaultdict(overlap.Spans)
    shared: set[int] = set()
    for number, holding in enumerate(targets):
        for piece in _pieces(holding.view):
            view = piece.values
            space, origin = _space_of(view)
            start, stop = span(view)
            spaces[space].add(origin + start, origin + stop, number)
            if not overlap.can_hold(view, dense(NOWHERE, view.dtype, view.shape)):
                shared.add(number)
    for occupied in spaces.values():
        shared.update(*occupied.meeting())
    return [holding for number, holding in enumerate(targets) if holding.records and number not in shared]
