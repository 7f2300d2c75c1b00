"""Makes the plan for a restore."""

from __future__ import annotations

import itertools
from typing import Any

from warmstart.core.bases import Computed, Extent, Sharded
from warmstart.core.tensor import Base, Tensor
from warmstart.errors import listing
from warmstart.frameworks import arrays
from warmstart.frameworks.classes import Classes
from warmstart.frameworks.plan.findings import Difference, Finding
from warmstart.frameworks.plan.plan import Plan, RestoreRequest
from warmstart.frameworks.plan.records import FillArray, NewArray
from warmstart.restoring import aliases
from warmstart.restoring.walk import StateWalk

_EACH_ITS_OWN = "had other values on each process, and here is one array across them. Give each process its own"
_ANOTHER_LAYOUT = (
    "file has one of this name for each of several sub-meshes. Pass a group with as many ranks as saved it, "
    "divided into the same sub-meshes"
)


def plan_restore(state: Any, request: RestoreRequest, known: Classes) -> Plan:
    """Walk the state, and again if the end of the first walk showed something that its start needed to know."""
    barred: dict[str, Finding] = {}
    left_out: frozenset[str] = frozenset()
    while True:
        plan = Plan(request, barred, left_out)
        walk = StateWalk(plan, known)
        classes_before = len(known.known)
        walk.run(state)
        take_plain_views(plan)
        contested = aliases.conflicts(plan) | _defective(plan) | _on_other_submeshes(plan) | plan.late
        has_learnt = walk.lacked_a_class and len(known.known) > classes_before
        if has_learnt or not contested.keys() <= barred.keys():
            barred = {**barred, **contested}
        elif misfits := plan.optional_misfits() - left_out:
            left_out |= misfits
        else:
            _warn_of_views_cut_loose(plan)
            return plan


def take_plain_views(plan: Plan) -> None:
    """Call this after the last of the state's own code has run, which could bind an array to other memory."""
    for record in plan.records:
        if type(record) is FillArray and (adapter := arrays.for_type(type(record.destination))) is not None:
            record.view = adapter.plain_view(record.destination, record.source)


def _warn_of_views_cut_loose(plan: Plan) -> None:
    names = []
    for record in plan.records:
        if type(record) is FillArray and record.view is None:
            adapter = arrays.for_type(type(record.destination))
            if adapter is not None and adapter.needs_own_memory(record.destination, record.source):
                names.append(record.name)
    if names:
        plan.warnings.append(
            f"the elements of {listing(names)} overlap here, as an expanded tensor's do, and not so in the file. Each "
            "has been given memory of its own, and no longer follows what it was a view of."
        )


def _defective(plan: Plan) -> dict[str, Finding]:
    """Find the live arrays that have the right shape, and still cannot be written."""
    fills = [record for record in plan.records if type(record) is FillArray]
    sound = {id(record.destination) for record in fills if record.view is not None}
    paired = (pairing for pairing in plan.pairings if pairing.saved is not None)
    doubtful = itertools.chain(
        ((pairing.name, pairing.live) for pairing in paired if id(pairing.live) not in sound),
        ((record.name, record.destination) for record in fills if record.view is None),
    )
    found = {}
    for name, array in doubtful:
        if (adapter := arrays.for_type(type(array))) is not None and (defect := adapter.defect(array)) is not None:
            found[name] = Finding(name, Difference.MISMATCHED, f"the state's {defect}")
    return found


def _on_other_submeshes(plan: Plan) -> dict[str, Finding]:
    """Find the tensors of which the file has several, where this rank's may not be the one that its mesh wants."""
    found: dict[str, Finding] = {}
    memo: arrays.Memo = {}
    members = plan.request.members
    for record in plan.records:
        if type(record) is not FillArray and type(record) is not NewArray:
            continue
        if type(record.source.base) is Extent and not plan.request.own_bases:  # as nearly all are
            continue
        if plan.request.own_bases and _stored_base(record.source) in plan.request.own_bases:
            if len(_mesh_of(record, memo)) > 1:
                found[record.name] = Finding(record.name, Difference.MISMATCHED, _EACH_ITS_OWN)
        elif type(base := _stored_base(record.source)) is Sharded and (owners := base.ranks) is not None:
            savers = {members[rank] for rank in owners if rank < len(members)}
            if not members or not set(_mesh_of(record, memo)) <= savers:
                found[record.name] = Finding(record.name, Difference.MISMATCHED, _ANOTHER_LAYOUT)
    return found


def live_array(record: object) -> Any:
    """Give the array of the state that a record fills or replaces, or None."""
    if type(record) is FillArray:
        return record.destination
    return getattr(record.blank, "live", None) if type(record) is NewArray else None


def _mesh_of(record: FillArray | NewArray, memo: arrays.Memo) -> tuple[int, ...]:
    live = live_array(record)
    adapter = arrays.for_type(type(live))
    return (adapter and adapter.mesh_of(live, memo)) or ()


def _stored_base(source: Tensor) -> Base:
    return source.base.inputs[0].base if type(source.base) is Computed else source.base
