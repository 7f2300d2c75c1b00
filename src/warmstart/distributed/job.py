"""One save by many ranks: each writes its own shards, and rank 0 commits the index when all are durable."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import msgspec
import xxhash
from msgspec.structs import replace

from warmstart.distributed.gloo import Team
from warmstart.distributed.planner import Assignment, Part, Report, TeamPlan, plan_team
from warmstart.engine import folder
from warmstart.engine.digests import digest_each
from warmstart.engine.gather import Gatherer
from warmstart.engine.progress import ProgressCounter
from warmstart.engine.saving import Content, Request
from warmstart.engine.shards import Group, ShardWriter
from warmstart.formats.native import codec
from warmstart.formats.native.file import SMALLEST_BLOCK_BYTES, Manifest
from warmstart.formats.native.folder import OWN, piece_name
from warmstart.model import dtype as dtypes
from warmstart.model.bases import Sharded
from warmstart.model.tensor import NO_TRAITS
from warmstart.model.tree import tensors_in
from warmstart.stores import locate

_Outcome = tuple[folder.Written, bytes | None]  # with the rank's tree, if the index needs it


def store_together(team: Team, make_content: Callable[[], Content], request: Request) -> None:
    with contextlib.ExitStack() as held:
        save = _Save(team.rank, request, held)
        assignment = team.exchange(lambda: save.report(make_content()), save.plan)
        team.exchange(lambda: save.write(msgspec.convert(assignment, Assignment)), save.commit)
    save.counter.finish()


class _Save:
    """One rank's side of a save. `plan` and `commit` run on rank 0 alone."""

    _content: Content
    _plan: TeamPlan
    _write: folder.FolderWrite

    def __init__(self, rank: int, request: Request, held: contextlib.ExitStack) -> None:
        self._rank, self._request, self._held = rank, request, held
        self._place = locate.folder_of(request.target)
        self.counter = ProgressCounter(request.progress)

    def report(self, content: Content) -> Report:
        self._content = content
        tensors = {tensor.name: tensor for tensor in tensors_in(content.tree)}
        for tensor in tensors.values():  # cuda:0 here is cuda:1 there, which is no difference in state
            if ":" in tensor.traits.device:
                tensor.traits = replace(tensor.traits, device=tensor.traits.device.partition(":")[0])
        entries = content.layout.entries
        whole, parts = {}, {}
        for name, tensor in entries.items():
            base = tensor.base
            if type(base) is not Sharded:
                whole[name] = tensor
                continue
            held_bytes = sum(base.values(at).nbytes for at in range(len(base.boxes)))
            if len(base.boxes) > 1 and held_bytes == tensor.nbytes:  # as with a JAX array over local devices
                whole[name] = tensor
            else:
                first = base.boxes[0] if base.boxes else None
                parts[name] = Part(tensor.dtype.name, tensor.shape, first, held_bytes, tuple(base.boxes[1:]))
        digests = digest_each(whole, Gatherer())
        tree_digest = xxhash.xxh3_128_hexdigest(codec.encode(content.tree, content.layout.notes, NO_TRAITS))
        sized = {name: (digest, whole[name].nbytes) for name, digest in digests.items()}
        return Report(tree_digest, codec.usual_traits(tensors), sized, parts)

    def plan(self, reports: list[Any]) -> list[Assignment]:
        self._write = self._held.enter_context(folder.writing(self._place))
        self._plan = plan_team(msgspec.convert(reports, list[Report]), self._write.suffix)
        return self._plan.assignments

    def write(self, assignment: Assignment) -> _Outcome:
        content, request = self._content, self._request
        entries, notes = content.layout.entries, content.layout.notes
        for tensor in tensors_in(content.tree):
            note = notes.get(tensor.name, {})
            if (tiling := assignment.tilings.get(note.get("entry", tensor.name))) is not None:
                notes[tensor.name] = {
                    **note,
                    "dtype": dtypes.to_json(tensor.dtype),
                    "shape": tensor.shape,
                    "tiling": tiling,
                }
        content.traits = assignment.traits
        tree = content.encoded_tree()
        shared = set(assignment.shared)
        mine = {name: tensor for name, tensor in entries.items() if name in shared}
        for name in assignment.pieces:
            sharded = entries[name].base
            assert type(sharded) is Sharded
            mine.update({piece_name(name, slot): sharded.values(slot) for slot in range(len(sharded.boxes))})
        own = {name + OWN: entries[name] for name in assignment.own}
        self.counter.total_bytes = sum(tensor.nbytes for tensor in (*mine.values(), *own.values()))
        # Small checksum blocks, because another layout will want parts of these pieces.
        block_bytes = SMALLEST_BLOCK_BYTES if assignment.pieces else 0
        writer = ShardWriter(self._place, Gatherer(), self.counter, request.compress, request.linking, block_bytes)
        frozen = {*content.frozen, *(entry for entry in mine if entry.rpartition("#piece")[0] in content.frozen)}
        groups = [Group(own, Manifest(tree, content.traits))] * assignment.own_tree
        groups += writer.group(mine, request.shard_bytes, frozen)
        wanted = not self._rank or assignment.adds_names
        return writer.write(groups, shared, assignment.suffix, self._rank), bytes(tree) if wanted else None

    def commit(self, reports: list[Any]) -> list[None]:
        outcomes = msgspec.convert(reports, list[_Outcome])
        trees = [tree for _, tree in outcomes if tree is not None]
        tree = trees[0]
        if len(trees) > 1:
            union = msgspec.json.decode(tree)
            for other in trees[1:]:
                _merge(union, msgspec.json.decode(other))
            tree = msgspec.json.encode(union)
        manifest = self._request.manifest(msgspec.Raw(tree), self._content.traits)
        manifest.own_trees = [rank for rank, assignment in enumerate(self._plan.assignments) if assignment.own_tree]
        manifest.tilings = self._plan.tilings
        self._write.commit(manifest, [written for written, _ in outcomes])
        return [None] * len(outcomes)


def _merge(into: Any, other: Any) -> None:
    """Add to one encoded tree the keys that only the other has."""
    if type(into) is dict and type(other) is dict:
        for key, value in other.items():
            if key in into:
                _merge(into[key], value)
            else:
                into[key] = value
    elif type(into) is list and type(other) is list and into[0] == other[0] and into[0] in ("OrderedDict", "optimizer"):
        _merge(into[1], other[1])
