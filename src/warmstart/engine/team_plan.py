"""Decides which rank writes what. Pure, and linear in the number of shards."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from warmstart.errors import FormatError, MismatchError, printable
from warmstart.formats.native.folder_index import Piece
from warmstart.model.index import check_tiling
from warmstart.model.memory import without_collections
from warmstart.model.tensor import NO_TRAITS, Shape, Traits

Box = tuple[Shape, Shape]


class Part(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """One rank's part of a sharded tensor."""

    dtype: str
    shape: Shape
    box: Box | None  # None if it holds no elements
    nbytes: int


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


@without_collections()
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
    # Tensors of one shape and placement have the same part on each rank, and are worked out once.
    replicas: dict[tuple[Part | None, ...], dict[Part, list[int]]] = {}
    tilings: dict[tuple[int, tuple[int, ...]], int] = {}
    names = dict.fromkeys(name for report in reports for name in report.parts)
    for turn, name in enumerate(names):
        parts = tuple([report.parts.get(name) for report in reports])
        if (holders := replicas.get(parts)) is None:
            holders = replicas[parts] = _holders(name, parts)
        writers = tuple([ranks[turn % len(ranks)] for ranks in holders.values()])  # replicas take turns
        for rank, part in zip(writers, holders):
            plan.assignments[rank].pieces.append(name)
            loads[rank] += part.nbytes
        numbers[name] = tilings.setdefault((id(holders), writers), len(tilings))
        if numbers[name] == len(plan.tilings):
            plan.tilings.append([Piece(rank, *part.box) for rank, part in zip(writers, holders) if part.box])


def _holders(name: str, parts: Sequence[Part | None]) -> dict[Part, list[int]]:
    """Give the ranks that hold each part, having checked that the parts make up the tensor."""
    if len(kinds := {(part.dtype, part.shape) for part in parts if part}) > 1:
        raise MismatchError(f"the ranks disagree on the dtype or shape of {printable(name)!r}: {sorted(kinds)}.")
    holders: dict[Part, list[int]] = {}
    for rank, part in enumerate(parts):
        if part and part.box:
            holders.setdefault(part, []).append(rank)
    try:
        check_tiling(name, kinds.pop()[1], [part.box for part in holders if part.box])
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
