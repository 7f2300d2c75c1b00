"""Makes the plan for a restore."""

from __future__ import annotations

from typing import Any

from warmstart.frameworks import arrays
from warmstart.plan.findings import Difference, Finding
from warmstart.plan.plan import Plan, Request
from warmstart.plan.records import FillArray
from warmstart.state import aliases
from warmstart.state.classes import Classes
from warmstart.state.walk import StateWalk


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
    found = {}
    for record in plan.records:
        if type(record) is FillArray:
            adapter = arrays.for_type(type(record.destination))
            assert adapter is not None
            if (defect := adapter.defect(record.destination)) is not None:
                found[record.name] = Finding(record.name, Difference.MISMATCHED, f"the state's {defect}")
    return found
