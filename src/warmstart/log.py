"""The `warmstart` logger, which gives a line at level INFO for each save, copy, prune and resume."""

from __future__ import annotations

import logging

logger = logging.getLogger("warmstart")


def _with_figures(record: logging.LogRecord) -> bool:
    """A formatter may count on them in every record."""
    for name, value in {"event": "note", "nbytes": 0, "stall_s": 0.0, "duration_s": 0.0}.items():
        vars(record).setdefault(name, value)
    return True


logger.addFilter(_with_figures)


def size(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 1000:
            return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"
        nbytes /= 1000
    return f"{nbytes:.1f} TB"


def duration(seconds: float) -> str:
    for unit, unit_s in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * unit_s:
            return f"{seconds / unit_s:.1f} {unit}"
    return f"{seconds:.3g} s"


def done(event: str, what: str, nbytes: int, duration_s: float, stall_s: float = 0.0) -> None:
    """Report what has ended. The record also has the figures as attributes, for handlers that want numbers."""
    figures = {"event": event, "nbytes": nbytes, "stall_s": stall_s, "duration_s": duration_s}
    level = logging.DEBUG if event == "snapshot" else logging.INFO  # there may be one in every step
    text = "%s %s: %s, stall %.3f s, duration %.3f s"
    logger.log(level, text, event, what, size(nbytes), stall_s, duration_s, extra=figures)
