"""What `match` returns, and what the errors of a restore carry."""

from dataclasses import dataclass, field


@dataclass(frozen=True, repr=False)
class Report:
    """What a restore would do or has done, by dotted name. It prints as a few grouped lines.

    `restored` lists the names that get their saved values, and `cast` those of them that change their dtype on the way.
    `missing` lists what only the state has, `unexpected` what only the file has, and `mismatched` what both have and
    cannot be restored. `match` returns a report, and MismatchError and PartialRestoreWarning have one as `.report`.

    Names are the state's own, and a name that only the file has is given after `at` and `rename`. Names that
    `ignore` covers are in no list, nor are those of `optional` that are left alone.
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
