"""Looks into the frames of a library that has called us, for what its interface does not hand over."""

from __future__ import annotations

import functools
import inspect
import opcode
import os
import sys
import sysconfig
import traceback
from typing import NamedTuple

# The instructions at which Python lets go of a loop's iterator, if no exception makes it do so.
_LETTING_GO = ("POP_TOP", "POP_ITER", "END_FOR", "RETURN_", "STORE_FAST", "STORE_NAME", "STORE_GLOBAL", "DELETE_")
_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib") + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)


class Place(NamedTuple):
    frame: int
    offset: int
    instruction: str


def local_of_caller(module: str, name: str) -> object:
    """Give a variable of the nearest function of that module that has it, or None."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") == module and name in frame.f_locals:
            return frame.f_locals[name]
    return None


def place_of_the_loop() -> Place | None:
    """Tell where the program is that has called, or is closing, the generator that calls this."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        code, offset = frame.f_code, frame.f_lasti
        if not code.co_flags & inspect.CO_GENERATOR:  # as is a progress bar's, which only passes the steps on
            return Place(id(frame), offset, opcode.opname[code.co_code[offset]])
    return None


def is_left_in_order(entered: Place | None, left: Place | None) -> bool:
    """Tell a `break`, a `return` or the end of a `zip` from an exception. The generator is closed alike for all."""
    return left is not None and (left == entered or left.instruction.startswith(_LETTING_GO))


@functools.cache
def is_the_users(file: str) -> bool:
    """Tell the program's own source from that of a library."""
    is_installed = bool({"site-packages", "dist-packages"} & {*file.split(os.sep)})
    return not is_installed and not file.startswith((*_LIBRARY_FOLDERS, "<frozen"))
