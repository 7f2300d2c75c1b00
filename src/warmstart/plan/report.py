"""The report of a restore, and the lines in which it explains what differs."""

from __future__ import annotations

from dataclasses import dataclass, field

from warmstart.core.fields import fields
from warmstart.core.tree import key_text
from warmstart.errors import listing, printable
from warmstart.plan.advice import Advice, sentences
from warmstart.plan.findings import AN_OPTIMIZER, Difference, Finding
from warmstart.plan.globs import globs_for
from warmstart.plan.plan import Plan

_MOST_LINES = 20


@dataclass(frozen=True, repr=False)
class Report:
    """What a restore would do or has done, by dotted name. It prints as a few grouped lines.

    `restored` lists the names that get their saved values, and `cast` those of them that change their dtype on the way.
    `missing` lists what only the state has, `unexpected` what only the file has, and `mismatched` what both have and
    cannot be restored. `match` returns a report, and MismatchError and PartialRestoreWarning have one as `.report`.

    Names are the state's own, and a name that only the file has is given after `at` and `rename`. Names that
    `ignore` covers are in no list.
    """

    restored: list[str]
    cast: list[str]
    missing: list[str]
    unexpected: list[str]
    mismatched: list[str]
    _source: str = field(default="", compare=False)
    _explanation: str = field(default="", compare=False)

    @property
    def fits(self) -> bool:
        """Whether a strict restore would go ahead: nothing is missing, unexpected or mismatched."""
        return not (self.missing or self.unexpected or self.mismatched)

    def __str__(self) -> str:
        verdict = "fits" if self.fits else "does not fit"
        return f"{self._source} {verdict} this state: {self._counts()}.{self._explanation}"

    def __repr__(self) -> str:
        return f"<Report: {self._counts()}>"

    def _counts(self) -> str:
        others = ("cast", "missing", "unexpected", "mismatched")
        counts = [f"{len(names)} {label}" for label in others if (names := getattr(self, label))]
        return ", ".join([f"{len(self.restored)} restored", *counts])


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
