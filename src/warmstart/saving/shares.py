"""Splits a save among its ranks, and joins what they have written into one index. A lone process has all of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import xxhash
from msgspec.structs import replace

from warmstart.core import dtype as dtypes
from warmstart.core.bases import Sharded
from warmstart.core.tensor import NO_TRAITS, Tensor
from warmstart.core.tree import tensors_in
from warmstart.engine.digests import digest_each
from warmstart.engine.gather import Gatherer
from warmstart.formats.native import codec
from warmstart.formats.native.file import SMALLEST_BLOCK_BYTES
from warmstart.formats.native.folder import OWN, piece_name
from warmstart.formats.native.folder_index import FolderManifest
from warmstart.ranks import planner
from warmstart.ranks.coordinator import SOLO, Coordinator
from warmstart.ranks.neighbours import Nodes, assign_copies
from warmstart.ranks.planner import Assignment, Inventory, OnSubmesh, RankPart, Replicated, SharePlan, WholeEntry
from warmstart.saving.content import Content
from warmstart.saving.draft import Claim, Draft, NewIndex, Part, Written, unique_suffix

_TAGS_OF_MAPPINGS = ("OrderedDict", "optimizer")  # each is encoded as a list that starts with its tag and its entries


class _Place(msgspec.Struct, array_like=True):
    claim: Claim | None  # from a leader
    folder: str  # as this rank names it


class Receipt(msgspec.Struct, array_like=True):
    """What one rank tells rank 0 once its shards are durable."""

    written: Written
    tree: bytes | None  # if the index needs it


class Share(NamedTuple):
    assignment: Assignment | None  # None is everything
    plan: SharePlan | None  # which only rank 0 has


def agree_on_shares(content: Content, ranks: Coordinator, nodes: Nodes | None = None) -> Share:
    """Each of `nodes` is to keep its own copy of what is replicated."""
    if ranks is SOLO:
        return Share(None, SharePlan([], []))
    inventories = ranks.gather(inventory_of(content, ranks), Inventory)
    plan = planner.plan_shares(inventories) if ranks.is_first else None
    if plan and nodes:
        assign_copies(inventories, plan.assignments, nodes)
    return Share(ranks.scatter(plan.assignments if plan else [], Assignment), plan)


def agree_on_claims(claim: Claim | None, draft: Draft, ranks: Coordinator) -> Claim:
    """Give each rank what its leader has found in their folder."""
    places = ranks.gather(_Place(claim, draft.target.path if draft.target else ""), _Place)
    claims = {rank: place.claim for rank, place in enumerate(places) if place.claim is not None}
    # A suffix is known to be free only in the folder that was claimed, and another path may lead to another folder.
    if len(claims) > 1 or len({place.folder for place in places}) > 1:
        suffix = unique_suffix()
        claims = {rank: replace(each, suffix=suffix) for rank, each in claims.items()}
    return ranks.scatter([claims[draft.leader_of(rank)] for rank in range(len(places))], Claim)


def inventory_of(content: Content, ranks: Coordinator) -> Inventory:
    """Describe what this rank has, with digests by which the planner finds what several ranks have alike."""
    if content.inventory is not None:
        return content.inventory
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
    inventory = Inventory(tree_digest, codec.usual_traits(tensors), sized, parts)
    _add_submeshes(inventory, sharded, ranks.members)
    content.inventory = inventory
    return inventory


def _add_submeshes(inventory: Inventory, sharded: Mapping[str, Sharded], members: tuple[int, ...]) -> None:
    """A mesh that lacks some of the ranks says nothing of their tensors of the same name, so hash those."""
    numbers: dict[int, int | None] = {}  # by the identity of a mesh's ranks, which are too many to hash each time
    meshes: dict[str, int] = {}
    for name, base in sharded.items():
        if id(base.ranks) not in numbers:
            in_mesh = set(base.ranks or ())
            ranks = tuple(rank for rank, member in enumerate(members) if member in in_mesh)
            if len(ranks) == len(members):
                numbers[id(base.ranks)] = None
            else:
                numbers[id(base.ranks)] = len(inventory.submeshes)
                inventory.submeshes.append(ranks)
        if (number := numbers[id(base.ranks)]) is not None:
            meshes[name] = number
    pieces = {name: _pieces(name, sharded[name]) for name in meshes}
    digests = digest_each({key: piece for each in pieces.values() for key, piece in each.items()}, Gatherer())
    for name, number in meshes.items():
        inventory.on_submesh[name] = OnSubmesh(number, "".join(digests[key] for key in pieces[name]))


def _pieces(name: str, sharded: object) -> dict[str, Tensor]:
    assert type(sharded) is Sharded
    return {piece_name(name, slot): sharded.values(slot) for slot in range(len(sharded.boxes))}


def part_of(content: Content, assignment: Assignment | None, claim: Claim, rank: int) -> Part:
    entries = content.layout.entries
    if assignment is None:
        return Part(content, claim, content.encoded_tree(), entries, entries, content.frozen)
    _note_tilings(content, assignment.tilings | assignment.own_tilings)
    content.traits = assignment.traits
    shared = set(assignment.shared)
    mine = {name: tensor for name, tensor in entries.items() if name in shared}
    for name in assignment.pieces:
        mine.update(_pieces(name, entries[name].base))
    frozen = {*content.frozen, *(entry for entry in mine if entry.rpartition("#piece")[0] in content.frozen)}
    part = Part(content, claim, content.encoded_tree(), mine, shared, frozen, rank)
    part.is_tree_wanted = not rank or assignment.adds_names
    if assignment.own_tree:
        part.own = {name + OWN: entries[name] for name in assignment.own}
    if assignment.pieces:  # another layout will want parts of these
        part.block_bytes = SMALLEST_BLOCK_BYTES
    if assignment.replicated is not None:
        part.replicated = _entries_of(assignment.replicated, entries)
    part.copies = [_entries_of(each, entries) for each in assignment.copies]
    return part


def _entries_of(names: Replicated, entries: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Every rank gives them in one order, so that all make the same shards of them."""
    found = {name: entries[name] for name in names.shared}
    for name in names.pieces:
        found.update(_pieces(name, entries[name].base))
    return found


def _note_tilings(content: Content, tilings: dict[str, int]) -> None:
    notes = content.layout.notes
    for tensor in tensors_in(content.tree):
        note = notes.get(tensor.name, {})
        if (tiling := tilings.get(note.get("entry", tensor.name))) is not None:
            dtype = dtypes.to_json(tensor.dtype)
            notes[tensor.name] = {**note, "dtype": dtype, "shape": tensor.shape, "tiling": tiling}


def index_of(receipts: Sequence[Receipt], layout: SharePlan, about: FolderManifest) -> NewIndex:
    tree, *others = [receipt.tree for receipt in receipts if receipt.tree is not None]
    if others:
        union = msgspec.json.decode(tree)
        for other in others:
            _merge(union, msgspec.json.decode(other))
        tree = msgspec.json.encode(union)
    manifest = replace(about, tree=msgspec.Raw(tree), ranks=len(receipts), tilings=layout.tilings, owners=layout.owners)
    manifest.own_trees = [rank for rank, assignment in enumerate(layout.assignments) if assignment.own_tree]
    return NewIndex(manifest, [receipt.written for receipt in receipts], layout.in_pieces)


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
