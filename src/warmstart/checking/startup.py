"""Enters a process of the command under check. `import warmstart` imports this there, and nowhere else.

It imports nothing heavy, since launchers and helpers of the script come here too.
"""

from __future__ import annotations

import functools
import importlib
import os
import sys
from types import ModuleType

from warmstart.runtime.checked_process import seed_generators
from warmstart.runtime.imports import after_import

# A module that saves, and the one of ours that takes it over.
_TAKERS = {
    "warmstart.run.run": "runs",
    "warmstart.accelerate": "accelerate",
    "warmstart.lightning.plugin": "lightning",
    "warmstart.transformers.trainer": "transformers",
}

# Our `sitecustomize` imports warmstart before the script's first line, unless a wrapper has replaced PYTHONPATH.
is_late = not hasattr(sys.modules.get("sitecustomize"), "WARMSTART_CHECK")


def _take_over(taker: str, module: ModuleType) -> None:
    importlib.import_module(f"warmstart.checking.{taker}").take_over(module)


def _enter() -> None:
    # A late seed may replace one that the script has given to all ranks alike, as for a model's first weights.
    rank = "" if is_late else os.environ.get("RANK", "")
    seed_generators(int(os.environ["WARMSTART_CHECK_SEED"]) + (int(rank) if rank.isdecimal() else 0))
    for name, taker in _TAKERS.items():
        after_import(name, functools.partial(_take_over, taker))


_enter()
