"""A snapshot that is being made a step in shared memory. Its data stays where it was copied to, and is only hashed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Raw

from warmstart.core import workers
from warmstart.core.limits import PAGE_BYTES, round_up
from warmstart.core.storage import Storage
from warmstart.core.tensor import Tensor
from warmstart.engine.gather import Gatherer, Portion
from warmstart.engine.writer import seal_file
from warmstart.errors import NO_ROOM
from warmstart.formats.native import file as native
from warmstart.formats.native.folder_index import FolderManifest, Shard
from warmstart.ranks.coordinator import Coordinator
from warmstart.ranks.neighbours import Nodes
from warmstart.run.memory.sizes import too_little
from warmstart.run.memory.slots import Side, Sides
from warmstart.run.notes import Metrics
from warmstart.saving.content import SaveOptions
from warmstart.saving.draft import Draft, NewIndex, Part, Written
from warmstart.saving.finite import FiniteCheck
from warmstart.saving.shards import Group, pack, stem_of
from warmstart.series.history import Summary
from warmstart.series.memory_folder import INDEX, SHARDS, Heading, IndexRecord, MemoryFolder, SlotRecord, SlotShard
from warmstart.stores.local import LocalPath

Runs = list[tuple[int, int]]


class SnapshotDraft(Draft):
    """Each node's leader commits it there. Only rank 0 knows its place in the history, and tells the others."""

    checks_finite = True
    nodes: Nodes

    def __init__(
        self, folder: MemoryFolder, sides: Sides, nodes: Nodes, about: FolderManifest, shard_bytes: int
    ) -> None:
        super().__init__(LocalPath(folder.path), SaveOptions(shard_bytes=shard_bytes))
        self.topic, self.about, self.nodes, self.leaders = f"snapshot of step {about.step}", about, nodes, nodes.leaders
        self.folder, self._sides, self._shard_bytes = folder, sides, shard_bytes
        self.metrics = Metrics.of({})  # this rank's
        self.parent: Summary | None = None
        self.is_for_disk = self.has_diverged = False
        self.usual_not_finite: int | None = None  # some states always have a few such bytes, as in a mask
        self.not_finite: int | None = None  # a leader knows, once it has committed
        self.unreplicated: list[SlotShard] = []  # which no other node has
        self._rank = 0

    @property
    def side(self) -> Side:
        assert self._sides.current is not None
        return self._sides.current

    @property
    def save(self) -> tuple[int, float]:
        return self.about.step or 0, self.about.time or 0.0

    def confer(self, ranks: Coordinator) -> None:
        self._rank, about = ranks.rank, self.about
        views = ranks.gather((self.metrics, about.finished, self.has_diverged), tuple[Metrics, bool, bool])
        if ranks.is_first:
            mean = Metrics.mean([metrics for metrics, _, _ in views])
            about.metrics, about.unranked = Raw(mean.encoded), mean.unranked
            about.finished = any(is_last for _, is_last, _ in views)
            self.has_diverged = any(has_diverged for _, _, has_diverged in views)
        own = self.save[1], self.parent, self.has_diverged
        agreed = ranks.broadcast(lambda: own, tuple[float, Summary | None, bool])
        about.time, self.parent, self.has_diverged = agreed

    def write(self, part: Part) -> Written:
        content, written = part.content, Written()
        rest = {name: tensor for name, tensor in part.entries.items() if name not in part.replicated}
        groups = [] if part.own is None else [Group(part.own, native.Manifest(part.tree, content.traits))]
        groups += self._grouped(rest)
        if content.job is not None:
            groups.append(
                Group(content.job.layout.entries, native.Manifest(job=content.job.encoded_tree()), is_state=False)
            )
        unreplicated = len(groups)
        groups += self._grouped(part.replicated)
        copies = [group for entries in part.copies for group in self._grouped(entries)]

        gatherer, plans, checksums = content.gatherer(), [], []
        check = FiniteCheck(content.layout, gatherer)
        for number, group in enumerate([*groups, *copies], 1):
            plans.append(plan := native.plan_file(group.entries, group.manifest, {}, compress=False))
            check.watch(plan)
            checksums.append(seal_file(plan, gatherer))
            if number <= len(groups):
                name = f"{stem_of(number, len(groups), part.rank)}.safetensors"
                shard = written.shards[name] = Shard(checksums[-1], self._rank, has_job=bool(group.manifest.job))
                shard.nbytes = len(plan.header) + plan.data_bytes
                shard.not_finite = check.count(plan, group.entries) if group.is_state else 0
                written.weight_map |= {each: name for each in group.entries if group.is_state and each in part.listed}
                written.nbytes += group.nbytes

        places = self._put_in_slot(plans, gatherer)
        shards = [
            SlotShard(checksum, bytes(plan.header), runs) for checksum, plan, runs in zip(checksums, plans, places)
        ]
        with self.naming_the_size():
            self.folder.write(self.side.own.name + SHARDS, SlotRecord(self.save, shards))
        self.unreplicated = shards[:unreplicated]
        return written

    def _grouped(self, entries: Mapping[str, Tensor]) -> list[Group]:
        return [Group(each) for each in pack(entries, self._shard_bytes)]

    def _put_in_slot(self, plans: Sequence[native.FilePlan], gatherer: Gatherer) -> list[Runs]:
        side, share_bytes = self.side, sum(round_up(plan.data_bytes, PAGE_BYTES) for plan in plans)
        if len(self.leaders) > 1:
            self._sides.share_bytes = share_bytes
        if side.lent is side.own.data:
            return [_runs_of(plan.tensors) for plan in plans]
        with self.naming_the_size(share_bytes):
            data = side.own.fit(share_bytes)
        return _copy_to(data, plans, gatherer)

    @contextlib.contextmanager
    def naming_the_size(self, own_bytes: int = 0, neighbours_bytes: int = 0) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise
            side_bytes = (own_bytes or self.side.own.data.nbytes) + (
                neighbours_bytes or self.side.neighbours.data.nbytes
            )
            raise too_little(self.folder, 2 * side_bytes * len(self.nodes.beside(self._rank))) from None

    def commit(self, index: NewIndex) -> None:
        manifest = index.manifest
        manifest.shards, manifest.node_local = index.shards(), False
        self.not_finite = manifest.not_finite = sum(shard.not_finite for shard in manifest.shards.values())
        if self.usual_not_finite is not None and not self.is_for_disk:
            self.has_diverged |= self.not_finite > self.usual_not_finite
        heading = Heading(Summary.of(self.save[0], manifest), self.parent, self.is_for_disk, self.has_diverged)
        with self.naming_the_size():
            self.folder.write(self.side.own.name + INDEX, IndexRecord(heading, index.encoded()))

    def close(self) -> None:
        """What was not committed is overwritten by the next snapshot."""


def _runs_of(tensors: Sequence[Tensor]) -> Runs:
    runs: Runs = []
    for tensor in tensors:
        if runs and sum(runs[-1]) == tensor.offset:
            runs[-1] = runs[-1][0], runs[-1][1] + tensor.nbytes
        elif tensor.nbytes:
            runs.append((tensor.offset, tensor.nbytes))
    return runs


def _copy_to(data: Storage, plans: Sequence[native.FilePlan], gatherer: Gatherer) -> list[Runs]:
    places, portions, at_bytes = [], [], 0
    for plan in plans:
        places.append([(at_bytes, plan.data_bytes)])
        portions.append([Portion(each, 0, each.nbytes, at_bytes + at) for each, at in zip(plan.tensors, plan.offsets)])
        at_bytes += round_up(plan.data_bytes, PAGE_BYTES)
    workers.run_tasks(lambda each: gatherer.gather(each, data), portions, workers.spare_cores())
    return places
