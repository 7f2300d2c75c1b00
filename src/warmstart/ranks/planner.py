"""Decides which rank writes what. Pure, and linear in the number of shards."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import numpy as np

from warmstart.core.bases import check_tiling
from warmstart.core.tensor import NO_TRAITS, Box, Shape, Traits
from warmstart.errors import FormatError, MismatchError, printable
from warmstart.formats.native.folder_index import Piece
from warmstart.runtime.collector import without_collections

_TINY_BYTES = 4096


class RankPart(msgspec.Struct, array_like=True, omit_defaults=True, frozen=True, gc=False, cache_hash=True):
    """One rank's part of a sharded tensor."""

    dtype: str
    shape: Shape
    box: Box | None  # None if it holds no elements
    nbytes: int
    more_boxes: tuple[Box, ...] = ()  # a strided shard has several

    @property
    def boxes(self) -> tuple[Box, ...]:
        return () if self.box is None else (self.box, *self.more_boxes)


class OnSubmesh(msgspec.Struct, array_like=True, frozen=True, gc=False):
    mesh: int  # in the report's list
    digest: str  # of this rank's part


class WholeEntry(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """An entry that is not sharded, as one rank has it."""

    digest: str
    nbytes: int


class Inventory(msgspec.Struct, array_like=True):
    """What one rank reports that it has to save."""

    tree_digest: str
    traits: Traits
    whole: dict[str, WholeEntry]
    parts: dict[str, RankPart]
    submeshes: list[tuple[int, ...]] = []  # the meshes that lack some of the ranks
    on_submesh: dict[str, OnSubmesh] = {}


class Replicated(msgspec.Struct, array_like=True):
    """The part of one rank's assignment that some rank on each other node has too."""

    shared: list[str] = []
    pieces: list[str] = []


class Assignment(msgspec.Struct, array_like=True):
    shared: list[str] = []  # entries that it writes for everyone
    own: list[str] = []  # entries whose values are this rank's alone
    pieces: list[str] = []
    own_tree: bool = False
    adds_names: bool = False  # its tree has tensors that rank 0's lacks, as under pipeline parallelism
    tilings: dict[str, int] = {}
    own_tilings: dict[str, int] = {}  # of the names that do not mean one tensor on all ranks
    traits: Traits = NO_TRAITS
    # Only for a snapshot in the memory of several nodes:
    replicated: Replicated | None = None
    copies: list[Replicated] = []  # other ranks' parts, which this one keeps for its node


@dataclass(slots=True)
class SharePlan:
    assignments: list[Assignment]
    tilings: list[list[Piece]]
    owners: dict[int, list[int]] = field(default_factory=dict)  # as in the manifest
    in_pieces: list[str] = field(default_factory=list)


@without_collections
def plan_shares(reports: Sequence[Inventory]) -> SharePlan:
    """Give each rank its assignment, from what all of them have reported."""
    first = reports[0]
    numbers: dict[str, int] = {}  # the tiling of each name that means one tensor on all ranks
    plan = SharePlan([Assignment(tilings=numbers, traits=first.traits) for _ in reports], [])
    loads = [0] * len(reports)  # the bytes that each rank has been given to write
    plan.in_pieces = list(dict.fromkeys(itertools.chain.from_iterable(report.parts for report in reports)))
    uneven = set[str]().union(*(report.on_submesh for report in reports))
    uneven.update(set(plan.in_pieces) & set[str]().union(*(report.whole for report in reports)))
    _assign_parts(reports, [name for name in plan.in_pieces if name not in uneven], plan, numbers, loads)
    _assign_uneven(reports, [name for name in plan.in_pieces if name in uneven], plan, numbers, loads)
    _assign_whole(reports, plan.assignments, loads)
    for report, assignment in zip(reports, plan.assignments):
        assignment.own_tree = (
            bool(assignment.own)
            or report.tree_digest != first.tree_digest
            or assignment.own_tilings != plan.assignments[0].own_tilings
        )
        assignment.adds_names = not (
            report.whole.keys() <= first.whole.keys() and report.parts.keys() <= first.parts.keys()
        )
    if any(assignment.adds_names for assignment in plan.assignments):  # the index then holds nobody's own tree
        for assignment in plan.assignments:
            assignment.own_tree = True
    return plan


class _Replicas(NamedTuple):
    holders: dict[RankPart, list[int]]
    period: int  # the holders take turns to write, and come round again after this many tensors


class _Tiling(NamedTuple):
    number: int  # in the plan's list
    writers: np.ndarray[Any, np.dtype[np.intp]]  # the rank of each piece


def _assign_parts(
    reports: Sequence[Inventory], names: list[str], plan: SharePlan, numbers: dict[str, int], loads: list[int]
) -> None:
    # Reports are read rank by rank into a table of numbers. Going across thousands of them for each
    # tensor would miss the processor's cache at every step.
    known: defaultdict[RankPart | None, int] = defaultdict(itertools.count().__next__)
    table = np.empty((len(reports), len(names)), np.int32)
    for row, report in zip(table, reports):
        row[:] = list(map(known.__getitem__, map(report.parts.get, names)))
    parts, writes = list(known), np.zeros(table.shape, bool)
    # Tensors of one shape and placement have equal columns, and are worked out once.
    replicas: dict[bytes, _Replicas] = {}
    tilings: dict[tuple[bytes, int], _Tiling] = {}
    for turn, name in enumerate(names):
        if (column := table[:, turn].tobytes()) not in replicas:
            holders = _holders(name, {rank: parts[number] for rank, number in enumerate(table[:, turn].tolist())})
            replicas[column] = _Replicas(holders, math.lcm(*map(len, holders.values())))
        holders, period = replicas[column]
        if (key := (column, turn % period)) not in tilings:
            pieces = _pieces(holders, turn)
            tilings[key] = _Tiling(len(plan.tilings), np.array([piece.rank for piece in pieces], np.intp))
            plan.tilings.append(pieces)
        numbers[name], writers = tilings[key]
        writes[writers, turn] = True
    sizes = np.array([part.nbytes if part else 0 for part in parts], np.int64)
    for rank, assignment in enumerate(plan.assignments):
        assignment.pieces = list(itertools.compress(names, writes[rank].tolist()))
        loads[rank] += int(sizes[table[rank]] @ writes[rank])


def _pieces(holders: dict[RankPart, list[int]], turn: int) -> list[Piece]:
    return [
        Piece(ranks[turn % len(ranks)], starts, sizes, slot)
        for part, ranks in holders.items()
        for slot, (starts, sizes) in enumerate(part.boxes)
    ]


@dataclass(slots=True)
class _Variant:
    """The values that a name has on one sub-mesh, or on several that hold the same."""

    holders: dict[RankPart, list[int]]
    ranks: list[int]  # that have the name, be their part empty
    owners: set[int]


class _Mesh(NamedTuple):
    members: tuple[int, ...]
    ranks: list[int]  # those of the members that have the name in hand


def _assign_uneven(
    reports: Sequence[Inventory], names: list[str], plan: SharePlan, numbers: dict[str, int], loads: list[int]
) -> None:
    """Plan the names that may mean different tensors on different ranks, as in the stages of a pipeline."""
    known: defaultdict[tuple[int, ...], int] = defaultdict(itertools.count().__next__)
    everyone = known[tuple(range(len(reports)))]
    mesh_numbers = [[known[mesh] for mesh in report.submeshes] for report in reports]
    meshes = list(known)
    tilings: dict[object, int] = {}
    for turn, name in enumerate(names):
        by_mesh: defaultdict[int, list[int]] = defaultdict(list)
        for rank, report in enumerate(reports):
            if name in report.parts:
                placed = report.on_submesh.get(name)
                by_mesh[everyone if placed is None else mesh_numbers[rank][placed.mesh]].append(rank)
        is_whole_somewhere = any(name in report.whole for report in reports)
        boxes = (reports[rank].parts[name].box for ranks in by_mesh.values() for rank in ranks)
        if is_whole_somewhere and not any(boxes):
            continue  # a JAX array on one host's devices, which the other hosts know only by its shape
        variants = _variants(reports, name, [_Mesh(meshes[mesh], ranks) for mesh, ranks in by_mesh.items()])
        is_contested = len(variants) > 1 or is_whole_somewhere
        for variant in variants:
            pieces, owners = _pieces(variant.holders, turn), sorted(variant.owners) if is_contested else []
            number = tilings.setdefault((*pieces, *owners), len(plan.tilings))
            if number == len(plan.tilings):
                plan.tilings.append(pieces)
            for rank in {piece.rank for piece in pieces}:
                plan.assignments[rank].pieces.append(name)
                loads[rank] += reports[rank].parts[name].nbytes
            if not is_contested:
                numbers[name] = number
                continue
            plan.owners[number] = owners
            for rank in variant.ranks:
                plan.assignments[rank].own_tilings[name] = number


def _variants(reports: Sequence[Inventory], name: str, meshes: list[_Mesh]) -> list[_Variant]:
    """Equal boxes are replicas within a mesh. Across meshes they are only if all their contents are equal."""
    found: dict[object, _Variant] = {}
    for members, ranks in meshes:
        holders = _holders(name, {rank: reports[rank].parts[name] for rank in ranks})
        placed = {part: reports[first].on_submesh.get(name) for part, (first, *_) in holders.items()}
        contents = frozenset((part, each and each.digest) for part, each in placed.items())
        variant = found.setdefault(contents, _Variant({part: [] for part in holders}, [], set()))
        for part, replicas in holders.items():
            variant.holders[part] += replicas
        variant.ranks += ranks
        variant.owners.update(members)
    return list(found.values())


def _holders(name: str, parts: Mapping[int, RankPart | None]) -> dict[RankPart, list[int]]:
    """Give the ranks that hold each part, having checked that the parts make up the tensor."""
    if len(kinds := {(part.dtype, part.shape) for part in parts.values() if part}) > 1:
        raise MismatchError(f"the ranks disagree on the dtype or shape of {printable(name)!r}: {sorted(kinds)}.")
    holders: dict[RankPart, list[int]] = {}
    for rank, part in parts.items():
        if part and part.box:
            holders.setdefault(part, []).append(rank)
    _, shape = kinds.pop()
    try:
        check_tiling(name, shape, [box for part in holders for box in part.boxes])
    except FormatError as error:
        raise MismatchError(f"{error} Pass a group that has every rank of its mesh.") from None
    return holders


class _Copies(msgspec.Struct, gc=False):
    """An entry as the first rank with its name has it, and the ranks whose own is equal to that."""

    entry: WholeEntry
    ranks: list[int]


def _assign_whole(reports: Sequence[Inventory], assignments: list[Assignment], loads: list[int]) -> None:
    """An entry is replicated where its contents are equal, whatever the framework believes."""
    by_name: dict[str, _Copies] = {}
    for rank, report in enumerate(reports):
        for name, entry in report.whole.items():
            copies = by_name.get(name)
            if copies is None:
                by_name[name] = _Copies(entry, [rank])
            elif copies.entry.digest == entry.digest:
                copies.ranks.append(rank)
            else:
                assignments[rank].own.append(name)
    for name in sorted(by_name, key=lambda name: -by_name[name].entry.nbytes):
        nbytes, ranks = by_name[name].entry.nbytes, by_name[name].ranks
        # Tiny entries stay together, because a reader opens every shard that has a shared entry.
        rank = min(ranks, key=loads.__getitem__) if nbytes > _TINY_BYTES else ranks[0]
        assignments[rank].shared.append(name)
        loads[rank] += nbytes
