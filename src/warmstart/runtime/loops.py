"""Finds the loop that a program is in, and hears when it is left. Nothing else tells where a loop of one's own ends."""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class Loop(NamedTuple):
    frame: FrameType
    lines: range


class Stack:
    """The frames that have called warmstart, innermost first, and the lines that they are at now."""

    def __init__(self) -> None:
        frames = traceback.walk_stack(sys._getframe())
        self._places = [(frame, line) for frame, line in frames if not _is_ours(frame)]

    def loops(self) -> list[Loop]:
        """List the loops that are under way, outermost first."""
        return [Loop(frame, lines) for frame, line in self._places[::-1] for lines in _loops_around(frame, line)]

    def has_source(self) -> bool:
        return bool(self._places) and bool(linecache.getlines(self._places[0][0].f_code.co_filename))

    def variables(self, is_wanted: Callable[[str], bool]) -> dict[str, Any]:
        """Give the variables of the frames whose file is wanted. Of two with one name, the inner one is taken."""
        frames = [frame for frame, _ in self._places if is_wanted(frame.f_code.co_filename)]
        scopes = [*(frame.f_locals for frame in frames), *(frame.f_globals for frame in frames)]
        return {name: value for scope in scopes[::-1] for name, value in list(scope.items())}


def variables_of(generator: Any) -> dict[str, Any]:
    return {} if generator.gi_frame is None else dict(generator.gi_frame.f_locals)


def is_called_by(prefix: str) -> bool:
    """Tell whether a module of that name is among the callers."""
    frames = traceback.walk_stack(sys._getframe())
    return any(str(frame.f_globals.get("__name__")).startswith(prefix) for frame, _ in frames)


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("warmstart.")


def _loops_around(frame: FrameType, line: int) -> list[range]:
    found: list[range] = []
    for is_a_loop, lines in _blocks_in(frame.f_code.co_filename):
        if line in lines:
            found = [*found, lines] if is_a_loop else []  # a loop around a function is another frame's
    return found


@functools.cache
def _blocks_in(file: str) -> list[tuple[bool, range]]:
    """List the loops and functions, each before those inside it. A loop's `else` comes after the loop."""
    try:
        nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
    except (SyntaxError, ValueError):
        return []
    blocks = []
    for node in nodes:
        if isinstance(node, _LOOPS):
            blocks.append((True, range(node.lineno, (node.body[-1].end_lineno or 0) + 1)))
        elif isinstance(node, _FUNCTIONS):
            blocks.append((False, range(node.body[0].lineno, (node.end_lineno or 0) + 1)))
    return blocks


class Watch:
    """Calls `when_left` before any line outside the loop runs, with the exception that has led there."""

    def __init__(self, loop: Loop, when_left: Callable[[BaseException | None], object]) -> None:
        self._lines, self._when_left = loop.lines, when_left
        self.raised: BaseException | None = None  # its owner clears this when the loop is seen to go on
        loop.frame.f_trace = self._trace
        sys.settrace(_trace_no_other_frame)

    def _trace(self, frame: FrameType, event: str, argument: Any) -> Any:
        is_outside = event == "line" and frame.f_lineno not in self._lines
        if event == "exception" and not isinstance(argument[1], StopIteration):
            self.raised = argument[1]
        elif is_outside or (event == "return" and not _is_a_generator(frame)):
            self._when_left(self.raised)
        return self._trace


def _is_a_generator(frame: FrameType) -> bool:
    """Its frame returns at each `yield` too."""
    return bool(frame.f_code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR))


def _trace_no_other_frame(frame: FrameType, event: str, argument: object) -> None:
    return None
