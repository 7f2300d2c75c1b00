"""Chooses between Linux's fast paths and the portable ones."""

from __future__ import annotations

import os
import sys


def tuned() -> bool:
    """Tell whether to use what only Linux has. WARMSTART_PORTABLE=1 turns it off."""
    return sys.platform == "linux" and os.environ.get("WARMSTART_PORTABLE", "0") in ("", "0")
