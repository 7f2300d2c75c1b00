"""Reads a report from the plan of a restore, with the lines that explain what differs."""

from __future__ import annotations

from warmstart.core.fields import fields
from warmstart.core.tree import key_text
from warmstart.errors import listing, printable
from warmstart.frameworks.plan.findings import AN_OPTIMIZER, Difference, Finding
from warmstart.frameworks.plan.plan import Plan
from warmstart.report import Report
from warmstart.restoring.advice import Advice, sentences
from warmstart.restoring.globs import globs_for

_MOST_LINES = 20


def report_of(plan: Plan, why: str) -> Report:
    """`why` is the plan's `explanation`, which an error also has in its message."""
    restored = dict(plan.restored())
    for finding in plan.findings:
        if finding.difference is Difference.MISMATCHED:
            restored.pop(finding.name, None)

    def names(difference: Difference) -> list[str]:
        return list(dict.fromkeys(finding.name for finding in plan.findings if finding.difference is difference))

    return Report(
        restored=list(restored),
        cast=[name for name, is_cast in restored.items() if is_cast],
        missing=names(Difference.MISSING),
        unexpected=names(Difference.UNEXPECTED),
        mismatched=names(Difference.MISMATCHED),
        _source=plan.request.file_name,
        _explanation=why,
    )


def explanation(plan: Plan, advice: Advice) -> str:
    """Give the differences as grouped lines, and then what to pass. Each line starts with a line break."""
    if not plan.findings:
        return ""
    return differences(plan) + "".join(f"\n{sentence}" for sentence in sentences(plan, advice))


def differences(plan: Plan) -> str:
    groups: dict[tuple[Difference, str], dict[str, Finding]] = {}
    places = {key_text(key): at for at, key in enumerate(fields(plan.request.tree))}
    for finding in sorted(plan.findings, key=lambda each: places.get(each.name.partition(".")[0], len(places))):
        if not finding.is_echo:
            # What only the file has is one group, whatever it is. A whole optimizer is worth a line.
            is_merged = finding.difference is Difference.UNEXPECTED and finding.detail != AN_OPTIMIZER
            detail = finding.clause if is_merged else finding.detail
            groups.setdefault((finding.difference, detail), {})[finding.name] = finding
    everything = plan.usable_names() | {name for group in groups.values() for name in group}
    shown = list(groups.values())[:_MOST_LINES]
    lines = [_line(list(group.values()), everything - group.keys()) for group in shown]
    if len(groups) > len(shown):
        lines.append(f"And {len(groups) - len(shown)} more kinds of difference, whose names are in the report.")
    return "".join(f"\n  {line}" for line in lines)


def _line(group: list[Finding], others: set[str]) -> str:
    first, count = group[0], len(group)
    name = printable(first.name)
    if first.dtypes and count > 1:
        return f"{count} tensors are {first.dtypes.saved} in the file and {first.dtypes.live} here, such as {name}."
    names = listing(globs_for([finding.name for finding in group], others))
    if first.clause:
        return f"The file has {names}, {first.clause}."
    if first.difference is Difference.UNEXPECTED and count == 1:
        return f"{name} is in the file ({first.detail}), but not in the state."
    if first.difference is Difference.UNEXPECTED or not first.detail:
        where = first.difference.value
        return f"{name} is {where}." if count == 1 else f"{count} names are {where}: {names}."
    return f"{name}   {first.detail}." if count == 1 else f"{names} ({count} names)   {first.detail}."
