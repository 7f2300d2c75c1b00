"""One save by many ranks: each writes its own shards, and rank 0 commits the index when all are durable."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgspec
import xxhash
from msgspec.structs import replace

from warmstart.core import dtype as dtypes
from warmstart.core.bases import Sharded
from warmstart.core.tensor import NO_TRAITS, Tensor
from warmstart.core.tree import tensors_in
from warmstart.engine.digests import digest_each
from warmstart.engine.folder import Written, unique_suffix
from warmstart.engine.gather import Gatherer
from warmstart.engine.jobs import FolderJob
from warmstart.engine.saving import Content, SaveRequest
from warmstart.engine.shards import Group
from warmstart.formats.native import codec
from warmstart.formats.native.file import SMALLEST_BLOCK_BYTES, Manifest
from warmstart.formats.native.folder import OWN, piece_name
from warmstart.formats.native.folder_index import FolderManifest
from warmstart.ranks.coordinator import Coordinator
from warmstart.ranks.planner import Assignment, Inventory, OnSubmesh, RankPart, WholeEntry, plan_team

_TAGS_OF_MAPPINGS = ("OrderedDict", "optimizer")  # each is encoded as a list that starts with its tag and its entries


class Receipt(msgspec.Struct, array_like=True):
    """What one rank tells rank 0 once its shards are durable."""

    written: Written
    tree: bytes | None  # if the index needs it


class RanksJob(FolderJob):
    def __init__(self, request: SaveRequest, coordinator: Coordinator) -> None:
        super().__init__(request)
        self._rank, self._members = coordinator.rank, coordinator.members
        self.topic = f"save to {self.folder.identity().rpartition('/')[2]}"  # the path up to it may differ by host

    def prepare(self, content: Content) -> Inventory:
        self._content = content
        tensors = {tensor.name: tensor for tensor in tensors_in(content.tree)}
        for tensor in tensors.values():  # cuda:0 here is cuda:1 there, which is no difference in state
            if ":" in tensor.traits.device:
                tensor.traits = replace(tensor.traits, device=tensor.traits.device.partition(":")[0])
        whole, parts, sharded = {}, {}, {}
        for name, tensor in content.layout.entries.items():
            base = tensor.base
            if type(base) is not Sharded or base.ranks is None:  # a JAX array over local devices is all here
                whole[name] = tensor
                continue
            held_bytes = sum(base.values(at).nbytes for at in range(len(base.boxes)))
            first = base.boxes[0] if base.boxes else None
            parts[name] = RankPart(tensor.dtype.name, tensor.shape, first, held_bytes, tuple(base.boxes[1:]))
            sharded[name] = base
        digests = digest_each(whole, Gatherer())
        tree_digest = xxhash.xxh3_128_hexdigest(codec.encode(content.tree, content.layout.notes, NO_TRAITS))
        sized = {name: WholeEntry(digest, whole[name].nbytes) for name, digest in digests.items()}
        report = Inventory(tree_digest, codec.usual_traits(tensors), sized, parts, folder=self.folder.path)
        self._add_submeshes(report, sharded)
        return report

    def _add_submeshes(self, report: Inventory, sharded: dict[str, Sharded]) -> None:
        """A mesh that lacks some of the ranks says nothing of their tensors of the same name, so hash those."""
        numbers: dict[int, int | None] = {}  # by the identity of a mesh's ranks, which are too many to hash each time
        meshes: dict[str, int] = {}
        for name, base in sharded.items():
            if id(base.ranks) not in numbers:
                in_mesh = set(base.ranks or ())
                ranks = tuple(rank for rank, member in enumerate(self._members) if member in in_mesh)
                if len(ranks) == len(self._members):
                    numbers[id(base.ranks)] = None
                else:
                    numbers[id(base.ranks)] = len(report.submeshes)
                    report.submeshes.append(ranks)
            if (number := numbers[id(base.ranks)]) is not None:
                meshes[name] = number
        digests = digest_each({key: piece for name in meshes for key, piece in self._pieces(name).items()}, Gatherer())
        for name, number in meshes.items():
            report.on_submesh[name] = OnSubmesh(number, "".join(digests[key] for key in self._pieces(name)))

    def _pieces(self, name: str) -> dict[str, Tensor]:
        sharded = self._content.layout.entries[name].base
        assert type(sharded) is Sharded
        return {piece_name(name, slot): sharded.values(slot) for slot in range(len(sharded.boxes))}

    def plan(self, reports: Sequence[Any]) -> list[Assignment]:
        ranks, suffix = msgspec.convert(reports, list[Inventory]), self._write.begin(self.request.lock)
        # If another path leads to another folder, the commit will tell. Until then nothing there may be overwritten.
        is_one_path = all(report.folder == self.folder.path for report in ranks)
        self._plan = plan_team(ranks, suffix if is_one_path else unique_suffix())
        return self._plan.assignments

    def write(self, share: Any) -> Receipt:
        content, request, assignment = self._content, self.request, msgspec.convert(share, Assignment)
        entries = content.layout.entries
        self._note_tilings(assignment.tilings | assignment.own_tilings)
        content.traits = assignment.traits
        tree = content.encoded_tree()
        shared = set(assignment.shared)
        mine = {name: tensor for name, tensor in entries.items() if name in shared}
        for name in assignment.pieces:
            mine.update(self._pieces(name))
        own = {name + OWN: entries[name] for name in assignment.own}
        self.counter.total_bytes = sum(tensor.nbytes for tensor in (*mine.values(), *own.values()))
        # Small checksum blocks, because another layout will want parts of these pieces.
        block_bytes = SMALLEST_BLOCK_BYTES if assignment.pieces else 0
        writer = request.shard_writer(
            self.folder, Gatherer(), self.counter, request.compress, request.linking, block_bytes
        )
        frozen = {*content.frozen, *(entry for entry in mine if entry.rpartition("#piece")[0] in content.frozen)}
        groups = [Group(own, Manifest(tree, content.traits))] if assignment.own_tree else []
        groups += writer.group(mine, request.shard_bytes, frozen)
        is_wanted = not self._rank or assignment.adds_names
        written = writer.write(groups, shared, assignment.suffix, self._rank)
        return Receipt(written, bytes(tree) if is_wanted else None)

    def _note_tilings(self, tilings: dict[str, int]) -> None:
        notes = self._content.layout.notes
        for tensor in tensors_in(self._content.tree):
            note = notes.get(tensor.name, {})
            if (tiling := tilings.get(note.get("entry", tensor.name))) is not None:
                dtype = dtypes.to_json(tensor.dtype)
                notes[tensor.name] = {**note, "dtype": dtype, "shape": tensor.shape, "tiling": tiling}

    def commit(self, outcomes: Sequence[Any]) -> None:
        manifest, written = self._draw_up(outcomes)
        self._write.commit(manifest, written, self._plan.in_pieces, unless=lambda: self.is_overtaken)

    def _draw_up(self, outcomes: Sequence[Any]) -> tuple[FolderManifest, list[Written]]:
        ranks = msgspec.convert(outcomes, list[Receipt])
        trees = [rank.tree for rank in ranks if rank.tree is not None]
        tree = trees[0]
        if len(trees) > 1:
            union = msgspec.json.decode(tree)
            for other in trees[1:]:
                _merge(union, msgspec.json.decode(other))
            tree = msgspec.json.encode(union)
        plan, manifest = self._plan, self.request.manifest(msgspec.Raw(tree), self._content.traits)
        manifest.own_trees = [rank for rank, assignment in enumerate(plan.assignments) if assignment.own_tree]
        manifest.tilings, manifest.owners = plan.tilings, plan.owners
        return manifest, [rank.written for rank in ranks]


def _merge(into: Any, other: Any) -> None:
    """Add to one encoded tree the keys that only the other has."""
    if type(into) is dict and type(other) is dict:
        for key, value in other.items():
            if key in into:
                _merge(into[key], value)
            else:
                into[key] = value
    elif type(into) is list and type(other) is list and into[0] == other[0] and into[0] in _TAGS_OF_MAPPINGS:
        _merge(into[1], other[1])
