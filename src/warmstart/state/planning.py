"""Makes the plan for a restore."""

from __future__ import annotations

from typing import Any

from warmstart.frameworks import arrays
from warmstart.model.bases import Computed, Sharded
from warmstart.model.tensor import Tensor
from warmstart.plan.findings import Difference, Finding
from warmstart.plan.plan import Plan, Request
from warmstart.plan.records import FillArray, NewArray
from warmstart.state import aliases
from warmstart.state.classes import Classes
from warmstart.state.walk import StateWalk

_ANOTHER_LAYOUT = (
    "file has one of this name for each of several sub-meshes. Pass a group with as many ranks as saved it, "
    "divided into the same sub-meshes"
)


def plan_restore(state: Any, request: Request, known: Classes) -> Plan:
    """Walk the state, and again if the end of the first walk showed something that its start needed to know."""
    barred: dict[str, Finding] = {}
    while True:
        plan = Plan(request, barred)
        walk = StateWalk(plan, known)
        classes_before = len(known.known)
        walk.run(state)
        contested = aliases.conflicts(plan) | _unfillable(plan)
        has_learnt = walk.lacked_a_class and len(known.known) > classes_before
        if contested.keys() <= barred.keys() and not has_learnt:
            return plan
        barred = {**barred, **contested}


def _unfillable(plan: Plan) -> dict[str, Finding]:
    """Find the live arrays that have the right shape, and still must not be filled."""
    found, memo = {}, arrays.Memo()
    for record in plan.records:
        if not isinstance(record, (FillArray, NewArray)):
            continue
        live = record.destination if type(record) is FillArray else None
        adapter = arrays.for_type(type(live))
        if adapter is not None and (defect := adapter.defect(live)) is not None:
            found[record.name] = Finding(record.name, Difference.MISMATCHED, f"the state's {defect}")
        elif (owners := _owners(record.source)) is not None:
            members = plan.request.members
            mesh = adapter.mesh_of(live, memo) if adapter is not None else None
            if not members or not set(mesh or ()) <= {members[rank] for rank in owners if rank < len(members)}:
                found[record.name] = Finding(record.name, Difference.MISMATCHED, _ANOTHER_LAYOUT)
    return found


def _owners(source: Tensor) -> tuple[int, ...] | None:
    base = source.base.inputs[0].base if type(source.base) is Computed else source.base
    return base.ranks if type(base) is Sharded else None
