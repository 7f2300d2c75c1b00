"""Judges what the starts of a check have told."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from warmstart.checking import causes
from warmstart.checking.causes import Evidence
from warmstart.checking.records import ARRAY, INEXACT, Mark, Trace, Window
from warmstart.checking.starts import Start
from warmstart.errors import listing

_MORE_STEPS = "If training begins later, pass --steps with a number that takes it in."


@dataclass(slots=True)
class Verdict:
    is_exact: bool | None  # None if the check cannot tell
    summary: str
    saved_at: int | None = None
    step: int | None = None  # the first that differs
    ranks: list[int] = field(default_factory=list)  # on which it does, in a job of several
    names: list[str] = field(default_factory=list)
    causes: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    output: str = ""  # a refusal, a traceback, or the last lines of a command that has failed
    durations_s: list[float] = field(default_factory=list)


class _Difference(NamedTuple):
    mark: Mark
    rank: int
    names: list[str]


def of_a_failure(start: Start, which: str) -> Verdict | None:
    failures = sorted((ended for ended in start.endings if ended.failure), key=lambda ended: not ended.is_refusal)
    text = failures[0].failure.rstrip() if failures else start.output
    for folder in start.folders:
        text = text.replace(folder.scratch, folder.real)
    if failures and failures[0].is_refusal:
        return Verdict(False, f"warmstart refuses the script in its {which} start.", output=text)
    if failures or start.status:
        status = "" if failures else f", with status {start.status}"
        is_exact = False if which == "resumed" else None  # the same steps have gone well twice
        return Verdict(is_exact, f"the command fails in its {which} start{status}.", output=text)
    return None


def of_too_little(first: Start, marks: Sequence[Mark]) -> Verdict:
    if not first.folders:
        return Verdict(None, "the command has no Run, and none of warmstart's trainers. It has run to its end.")
    if len(marks) < 2:
        count = "only one step" if marks else "no step"
        return Verdict(None, f"the script tells of {count} within a loop. It takes two, with a save between them.")
    if not any(mark.has_moved for mark in marks[1:]):
        notes = [_MORE_STEPS, "If the weights are replaced in each step, as in JAX, assign them to run.state."]
        return Verdict(None, f"no weights of the state change in the first {len(marks):,} steps.", notes=notes)
    notes = ["Pass --steps with a number that takes in a save, and training after it."]
    return Verdict(None, f"no weights change after a save in the first {len(marks):,} steps.", notes=notes)


def of_unbroken(first: Start, second: Start, window: Window) -> Verdict | None:
    """Give None if they agree, apart from numbers and text that vary by themselves, such as a time."""
    if first.by_rank.keys() != second.by_rank.keys():
        return Verdict(None, "the two unbroken runs take their steps on different ranks.")
    found = []
    for rank, one in first.by_rank.items():
        other = second.by_rank[rank]
        if window.save_at + 1 not in other.marks or any(a.step != b.step for a, b in _pairs(one, other)):
            return Verdict(None, "the two unbroken runs take different steps.")
        alike = [(a, b) for a, b in _pairs(one, other) if a.looks == b.looks]
        found += _first_difference(alike, rank, _unsteady(one, other))
    if not found:
        return None
    verdict = _verdict(None, "the two unbroken runs differ", found, len(first.by_rank))
    mark, rank, _ = min(found, key=_order)
    verdict.causes = causes.of_unbroken(first.by_rank[rank], second.by_rank[rank], mark.index, window)
    return verdict


def of_resumed(first: Start, second: Start, resumed: Start, window: Window) -> Verdict:
    if second.by_rank.keys() != resumed.by_rank.keys():
        return Verdict(False, "the resumed run takes no step on some ranks.", window.save_step, output=resumed.output)
    cases = {
        rank: Evidence(first.by_rank[rank], second.by_rank[rank], trace, window)
        for rank, trace in resumed.by_rank.items()
    }
    verdict = _of_steps(cases) or _of_states(cases) or _of_what_matters_later(cases)
    evidence = next(iter(cases.values()))
    if verdict is None and not any(a.state and b.state for a, b in _pairs(evidence.second, evidence.resumed)):
        verdict = Verdict(None, "the state cannot be read in the steps after the save.")
    elif verdict is None:
        last = max(evidence.resumed.marks.values(), key=lambda mark: mark.index)
        summary = f"a resume from step {window.save_step} repeats the unbroken run bit for bit, up to step {last.step}."
        verdict = Verdict(True, summary, notes=evidence.reservations())
    elif every := evidence.saved.every:
        verdict.notes.append(
            f"The script itself saves only at multiples of {every}. If it relies on that, pass --steps {2 * every}."
        )
    if unsteady := sorted({name for case in cases.values() for name in _unsteady(case.first, case.second)}):
        verdict.notes.append(f"Not compared, since it varies between unbroken runs too: {listing(unsteady)}.")
    verdict.saved_at = window.save_step
    return verdict


def _of_steps(cases: dict[int, Evidence]) -> Verdict | None:
    for case in cases.values():
        at = case.window.save_step
        for index, mark in case.second.marks.items():
            if index <= case.window.save_at or ((theirs := case.resumed.marks.get(index)) and theirs.step == mark.step):
                continue
            instead = "has ended" if theirs is None else f"is at step {theirs.step}"
            summary = f"after a restart from step {at}, the script {instead} where it should be at step {mark.step}."
            if theirs is None and _of_states(cases) is not None:  # which is the earlier sign
                return None
            return Verdict(False, summary, step=mark.step, causes=case.of_wrong_steps())
    return None


def _of_states(cases: dict[int, Evidence]) -> Verdict | None:
    found = []
    for rank, case in cases.items():
        found += _first_difference(_pairs(case.second, case.resumed), rank, _unsteady(case.first, case.second))
    if not found:
        return None
    mark, rank, _ = min(found, key=_order)
    verdict = _verdict(False, f"a resume from step {cases[rank].window.save_step} first differs", found, len(cases))
    for each in sorted(found, key=_order):  # one rank's fault spreads to the others within a step
        verdict.causes += [cause for cause in cases[each.rank].of_state(mark.index) if cause not in verdict.causes]
    return verdict


def _of_what_matters_later(cases: dict[int, Evidence]) -> Verdict | None:
    for rank, case in cases.items():
        if lost := case.lost():
            summary = f"a resume from step {case.window.save_step} repeats the state, but loses what may matter later."
            step, ranks = case.second.marks[case.window.save_at + 1].step, [rank] if len(cases) > 1 else []
            return Verdict(False, summary, step=step, ranks=ranks, names=list(lost), causes=list(lost.values()))
    return None


def _verdict(is_exact: bool | None, what: str, found: list[_Difference], ranks: int) -> Verdict:
    first = min(found, key=_order)
    where = [each.rank for each in found if each.mark.index == first.mark.index] if ranks > 1 else []
    on = f", on rank{'s' * (len(where) > 1)} {listing(where)}" if where else ""
    return Verdict(is_exact, f"{what} at step {first.mark.step}{on}.", None, first.mark.step, where, first.names)


def _order(difference: _Difference) -> tuple[int, int]:
    return difference.mark.index, difference.rank


def _pairs(one: Trace, other: Trace) -> Iterator[tuple[Mark, Mark]]:
    return ((mark, other.marks[index]) for index, mark in one.marks.items() if index in other.marks)


def _differing(a: Mark, b: Mark) -> list[str]:
    return [name for name in a.state | b.state if a.state.get(name) != b.state.get(name)] if a.state and b.state else []


def _first_difference(pairs: Iterable[tuple[Mark, Mark]], rank: int, but: Collection[str]) -> list[_Difference]:
    for a, b in pairs:
        if names := [name for name in _differing(a, b) if name not in but]:
            return [_Difference(a, rank, names)]
    return []


def _unsteady(one: Trace, other: Trace) -> set[str]:
    """In a state without arrays, the numbers are the weights."""
    pairs = [(a, b) for a, b in _pairs(one, other) if a.looks == b.looks]
    if not any(digest[0] == ARRAY for a, _ in pairs for digest in a.state.values()):
        return set()
    return {name for a, b in pairs for name in _differing(a, b) if a.state.get(name, "")[:1] == INEXACT}
