"""Hooks that keep a forked child from acting on its parent's saves, locks and threads."""

from __future__ import annotations

import os
from collections.abc import Callable


def on_fork(**hooks: Callable[[], object]) -> None:
    """As `os.register_at_fork`, where there is one. Python keeps a hook for good, so an idle one must do nothing."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)
