"""The course of a check: a first start to choose the steps, a second that also saves, and a third that resumes.

Checkpoints that the script names, such as its `start_from`, are read from where they are. A float or a string in the
state that differs between the unbroken starts, such as a time, is not compared. If a wrapper replaces PYTHONPATH,
seeding waits for `import warmstart`.
"""

from __future__ import annotations

import os
import platform
import tempfile
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from warmstart.checking import starts, verdicts, window
from warmstart.checking.records import Plan, Scratch
from warmstart.checking.starts import Start
from warmstart.checking.verdicts import Verdict


def check(command: Sequence[str], steps: int | None, announce: Callable[[str], object]) -> Verdict:
    """`announce` is told of each start as it begins."""
    durations_s: list[float] = []
    with tempfile.TemporaryDirectory(prefix="warmstart-check-", ignore_cleanup_errors=True) as root:

        def start(title: str, plan: Plan, ranks: int | None = None) -> Start:
            announce(title)
            result = starts.start(command, Scratch(root), plan, ranks)
            durations_s.append(result.duration_s)
            return result

        verdict = _carry_out(start, Plan(platform.node(), os.getpid(), steps))
    verdict.durations_s = durations_s
    return verdict


def _carry_out(start: Callable[..., Start], plan: Plan) -> Verdict:
    first = start("unbroken", plan)
    plan = replace(plan, inputs=_inputs_of(first), outputs=first.outputs)
    if plan.inputs or any(ended.must_start_again for ended in first.endings):
        first = start("unbroken, now that its folders are known", plan)
        plan = replace(plan, outputs=plan.outputs + first.outputs)
    if (verdict := verdicts.of_a_failure(first, "first")) is not None:
        return verdict
    marks = list(next(iter(first.by_rank.values())).marks.values()) if first.by_rank else []
    chosen = (None if plan.steps else window.ideal(marks)) or window.widest(marks)
    if chosen is None:
        return verdicts.of_too_little(first, marks)
    plan, ranks = replace(plan, window=chosen), len(first.by_rank)

    second = start(f"unbroken again, with a save at step {chosen.save_step}", plan, ranks)
    if (verdict := verdicts.of_a_failure(second, "second") or verdicts.of_unbroken(first, second, chosen)) is not None:
        return verdict

    resumed = start(f"resumed from step {chosen.save_step}", replace(plan, resumes=True), ranks)
    return verdicts.of_a_failure(resumed, "resumed") or verdicts.of_resumed(first, second, resumed, chosen)


def _inputs_of(first: Start) -> tuple[str, ...]:
    """Find the real folders whose checkpoints the script wants, such as a teacher's. It was given empty ones."""
    trained = {mark.folder for trace in first.traces.values() for mark in trace.marks.values()}
    wanted = {folder.real for folder in first.folders if folder.has_steps}
    # If it has failed before its first step, any Run with a state may be the one that it trains.
    own = trained or {folder.real for folder in first.folders if not folder.is_a_reader}
    return tuple(sorted(wanted - own))
