"""The exceptions that warmstart raises, and the wording that they share."""

from __future__ import annotations

import contextlib
import errno
import importlib
import sys
import warnings
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # start-up is quicker without dataclasses
    from warmstart.report import Report

NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


class Error(Exception):
    """The base of every error about a checkpoint or a state. Operating-system failures stay OSError."""


class FormatError(Error):
    """The bytes are not a checkpoint, or break their format's rules."""


class CorruptError(Error):
    """The checkpoint has been damaged or cut short since it was written."""


class MismatchError(Error):
    """The checkpoint is sound, but does not fit what was asked of it.

    If it comes from matching a state with a file, `report` has the names.
    """

    report: Report | None = None


class PartialRestoreWarning(UserWarning):
    """A restore with `strict=False` left something out. `report` has the names."""

    report: Report


class DivergenceWarning(UserWarning):
    """The first step after a resume did not repeat what the stopped job computed."""


class UnsupportedError(Error):
    """The value, format version or request is one that this release cannot handle."""


class LimitError(Error):
    """A size is past one of the documented limits."""


def printable(text: object, limit: int = 300) -> str:
    """Return text that cannot move a terminal's cursor or flood its screen."""
    whole = str(text)
    shown = whole if len(whole) <= limit else whole[:limit] + "..."
    if shown.isprintable():
        return shown
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in shown)


def listing(names: Iterable[object], most: int = 8) -> str:
    """Join the first few names, and count the rest."""
    every = list(names)
    shown = ", ".join(printable(name) for name in every[:most])
    return shown if len(every) <= most else f"{shown} and {len(every) - most} more"


def warn(message: str | Warning) -> None:
    """Warn at the caller's own line, however deep inside warmstart this is."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith(("warmstart.", "contextlib")):
        frame, level = frame.f_back, level + 1
    warnings.warn(f"warmstart: {message}" if isinstance(message, str) else message, stacklevel=level)


def require(module: str, extra: str) -> Any:
    """Import an optional dependency, or name the command that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UnsupportedError(
            f"this needs {module}, which is not installed. From warmstart's source folder, run: "
            f'pip install ".[{extra}]" (or: pip install {module.partition(".")[0]})'
        ) from error


@contextlib.contextmanager
def parsing(name: str, what: str, kind: type[Error] = FormatError) -> Iterator[None]:
    """Let only our errors, with the file's name, out of code that takes untrusted values apart."""
    try:
        yield
    except Error as error:
        if str(error).startswith(name):
            raise
        raise type(error)(f"{name}: {error}") from error
    except RecursionError:
        raise LimitError(f"{name}: {what} is nested too deeply.") from None
    except MemoryError:
        raise LimitError(f"{name}: {what} asks for more memory than there is.") from None
    except (OSError, Warning):
        raise
    except Exception as error:
        raise kind(
            f"{name}: {what} is malformed ({type(error).__name__}: {printable(error)}). "
            "Fetch the file again, or use another copy."
        ) from error
