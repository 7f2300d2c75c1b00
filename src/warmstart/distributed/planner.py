"""Decides which rank writes what. Pure, and linear in the number of shards."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from warmstart.errors import FormatError, MismatchError, printable
from warmstart.formats.native.folder_index import Piece
from warmstart.model.bases import check_tiling
from warmstart.model.collector import without_collections
from warmstart.model.tensor import NO_TRAITS, Shape, Traits

Box = tuple[Shape, Shape]


class Part(msgspec.Struct, array_like=True, omit_defaults=True, frozen=True, gc=False, cache_hash=True):
    """One rank's part of a sharded tensor."""

    dtype: str
    shape: Shape
    box: Box | None  # None if it holds no elements
    nbytes: int
    more_boxes: tuple[Box, ...] = ()  # a strided shard has several

    @property
    def boxes(self) -> tuple[Box, ...]:
        return () if self.box is None else (self.box, *self.more_boxes)


class Report(msgspec.Struct, array_like=True):
    tree_digest: str
    traits: Traits
    whole: dict[str, tuple[str, int]]  # each ordinary entry's digest and size
    parts: dict[str, Part]


class Assignment(msgspec.Struct, array_like=True):
    shared: list[str] = []  # entries that it writes for everyone
    own: list[str] = []  # entries whose values are this rank's alone
    pieces: list[str] = []
    own_tree: bool = False
    adds_names: bool = False  # its tree has tensors that rank 0's lacks, as under pipeline parallelism
    tilings: dict[str, int] = {}
    traits: Traits = NO_TRAITS
    suffix: str = ""


@dataclass(slots=True)
class TeamPlan:
    assignments: list[Assignment]
    tilings: list[list[Piece]]


@without_collections
def plan_team(reports: Sequence[Report], suffix: str = "") -> TeamPlan:
    first, numbers = reports[0], dict[str, int]()
    plan = TeamPlan([Assignment(tilings=numbers, traits=first.traits, suffix=suffix) for _ in reports], [])
    loads = [0] * len(reports)
    _assign_parts(reports, plan, numbers, loads)
    _assign_whole(reports, plan.assignments, loads)
    for report, assignment in zip(reports, plan.assignments):
        assignment.own_tree = bool(assignment.own) or report.tree_digest != first.tree_digest
        assignment.adds_names = not (
            report.whole.keys() <= first.whole.keys() and report.parts.keys() <= first.parts.keys()
        )
    if any(assignment.adds_names for assignment in plan.assignments):  # the index then holds nobody's own tree
        for assignment in plan.assignments:
            assignment.own_tree = True
    return plan


def _assign_parts(reports: Sequence[Report], plan: TeamPlan, numbers: dict[str, int], loads: list[int]) -> None:
    # Reports are read rank by rank into a table of numbers. Going across thousands of them for each
    # tensor would miss the processor's cache at every step.
    names = list(dict.fromkeys(itertools.chain.from_iterable(report.parts for report in reports)))
    known: defaultdict[Part | None, int] = defaultdict(itertools.count().__next__)
    table = np.empty((len(reports), len(names)), np.int32)
    for row, report in zip(table, reports):
        row[:] = list(map(known.__getitem__, map(report.parts.get, names)))
    parts, writes = list(known), np.zeros(table.shape, bool)
    # Tensors of one shape and placement have equal columns, and are worked out once.
    replicas: dict[bytes, tuple[dict[Part, list[int]], int]] = {}
    tilings: dict[tuple[bytes, int], tuple[int, Any]] = {}
    for turn, name in enumerate(names):
        if (column := table[:, turn].tobytes()) not in replicas:
            holders = _holders(name, [parts[number] for number in table[:, turn].tolist()])
            replicas[column] = holders, math.lcm(*map(len, holders.values()))
        holders, period = replicas[column]
        if (key := (column, turn % period)) not in tilings:  # replicas take turns
            pieces = [
                Piece(ranks[turn % len(ranks)], starts, sizes, slot)
                for part, ranks in holders.items()
                for slot, (starts, sizes) in enumerate(part.boxes)
            ]
            tilings[key] = len(plan.tilings), np.array([piece.rank for piece in pieces], np.intp)
            plan.tilings.append(pieces)
        numbers[name], writers = tilings[key]
        writes[writers, turn] = True
    sizes = np.array([part.nbytes if part else 0 for part in parts], np.int64)
    for rank, assignment in enumerate(plan.assignments):
        assignment.pieces = list(itertools.compress(names, writes[rank].tolist()))
        loads[rank] += int(sizes[table[rank]] @ writes[rank])


def _holders(name: str, parts: Sequence[Part | None]) -> dict[Part, list[int]]:
    """Give the ranks that hold each part, having checked that the parts make up the tensor."""
    if len(kinds := {(part.dtype, part.shape) for part in parts if part}) > 1:
        raise MismatchError(f"the ranks disagree on the dtype or shape of {printable(name)!r}: {sorted(kinds)}.")
    holders: dict[Part, list[int]] = {}
    for rank, part in enumerate(parts):
        if part and part.box:
            holders.setdefault(part, []).append(rank)
    try:
        check_tiling(name, kinds.pop()[1], [box for part in holders for box in part.boxes])
    except FormatError as error:
        raise MismatchError(f"{error} Pass a group that has every rank of its mesh.") from None
    return holders


def _assign_whole(reports: Sequence[Report], assignments: list[Assignment], loads: list[int]) -> None:
    """An entry is replicated where its contents are equal, whatever the framework believes."""
    holders: dict[str, tuple[str, int, list[int]]] = {}
    for rank, report in enumerate(reports):
        for name, (digest, nbytes) in report.whole.items():
            if name not in holders:
                holders[name] = digest, nbytes, [rank]
            elif holders[name][0] == digest:
                holders[name][2].append(rank)
            else:
                assignments[rank].own.append(name)
    for name, (_, nbytes, ranks) in sorted(holders.items(), key=lambda item: -item[1][1]):
        # Tiny entries stay together, because a reader opens every shard that has a shared entry.
        rank = min(ranks, key=loads.__getitem__) if nbytes > 4096 else ranks[0]
        assignments[rank].shared.append(name)
        loads[rank] += nbytes
