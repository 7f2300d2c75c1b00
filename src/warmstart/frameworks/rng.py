"""The process's global random generators."""

from __future__ import annotations

import random
import struct
import sys
from typing import Any

import numpy as np

from warmstart.core.job import rank_in_job
from warmstart.core.tree import Node
from warmstart.core.values import checked_generator_state, without_arrays
from warmstart.errors import printable, warn
from warmstart.frameworks.arrays import is_installed
from warmstart.frameworks.contracts import Carried
from warmstart.frameworks.plan.records import Stage

_PYTHON_WORDS = struct.Struct("<625I")  # the Mersenne Twister's table, and its place in that


class RandomState(Carried):
    """Stands in a state for the global generators of Python, NumPy and torch (the CPU's, and each accelerator's).

    They are read at each save, not when this object is made, and are restored after everything else. In a job of
    several processes, only the rank that saved them takes them back.
    """

    stage = Stage.RANDOM

    def state_dict(self) -> dict[str, Any]:
        """Return the generators' present states. Torch's are included only if it has been imported."""
        state = {"rank": rank_in_job() or 0, "python": _python_state(), "numpy": _numpy_state()}
        if torch := sys.modules.get("torch"):
            from warmstart.frameworks.torch.accelerators import accelerator_states
            from warmstart.frameworks.torch.values import state_bytes

            state["torch"] = state_bytes(torch.get_rng_state())
            state |= accelerator_states()
        return state

    def fits(self, saved: dict[Any, Node]) -> bool:
        """Tell whether `saved`, the top-level entries of a file's branch, is the state of a RandomState."""
        return "python" in saved and "numpy" in saved

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Set the generators to a `state` from `state_dict`, or leave them with a warning if it is another rank's.

        Torch's are skipped if it is not installed, and those of accelerators that this process lacks are skipped with
        a warning. A state that a generator rejects raises that generator's error.
        """
        rank = rank_in_job()
        if rank is not None and state.get("rank", rank) != rank:
            warn(
                f"rank {rank} keeps its own random state, because the saved one is rank {printable(state['rank'])}'s. "
                "To repeat exactly, a job saves with `group` and resumes on as many ranks."
            )
            return
        _set_python_state(*state["python"])
        _set_numpy_state(state["numpy"])
        if "torch" not in state or not is_installed("torch"):
            return
        import torch

        from warmstart.frameworks.torch.accelerators import set_accelerator_states
        from warmstart.frameworks.torch.values import state_tensor

        torch.set_rng_state(state_tensor(state["torch"]))
        set_accelerator_states(state)

    def __repr__(self) -> str:
        return "RandomState()"


def _python_state() -> tuple[Any, ...]:
    version, words, spare_gaussian = random.getstate()
    return version, _PYTHON_WORDS.pack(*words), spare_gaussian


def _set_python_state(version: int, words: bytes | tuple[int, ...], spare_gaussian: float | None) -> None:
    random.setstate((version, _PYTHON_WORDS.unpack(words) if isinstance(words, bytes) else words, spare_gaussian))


def _numpy_state() -> Any:
    state: Any = np.random.get_state(legacy=False)
    if state["bit_generator"] == "MT19937":  # the others are a few numbers
        state["state"]["key"] = state["state"]["key"].astype("<u4").tobytes()
    return without_arrays(state)


def _set_numpy_state(saved: dict[str, Any]) -> None:
    state = dict(checked_generator_state(saved))
    if isinstance(key := state["state"].get("key"), bytes):
        state["state"] = {**state["state"], "key": np.frombuffer(key, "<u4")}
    module: Any = np.random
    if type(module.get_bit_generator()).__name__ != state["bit_generator"]:
        module.set_bit_generator(getattr(module, state["bit_generator"])())
    np.random.set_state(state)
