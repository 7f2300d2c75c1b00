"""Looks into the frames of a library that has called us, for what its interface does not hand over."""

from __future__ import annotations

import sys
import traceback


def local_of_caller(module: str, name: str) -> object:
    """Give a variable of the nearest function of that module that has it, or None."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") == module and name in frame.f_locals:
            return frame.f_locals[name]
    return None
