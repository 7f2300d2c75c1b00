"""Makes the plan for a restore."""

from __future__ import annotations

from typing import Any

from warmstart.plan.findings import Finding
from warmstart.plan.plan import Plan, Request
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
        contested = aliases.conflicts(plan)
        has_learnt = walk.lacked_a_class and len(known.known) > classes_before
        if contested.keys() <= barred.keys() and not has_learnt:
            return plan
        barred = {**barred, **contested}
