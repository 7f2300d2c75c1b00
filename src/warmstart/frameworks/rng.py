"""The process's global random generators."""

from __future__ import annotations

import random
import sys
from typing import Any

import numpy as np

from warmstart.core.tree import Node
from warmstart.core.values import checked_generator_state, without_arrays
from warmstart.errors import warn
from warmstart.frameworks.arrays import is_installed
from warmstart.frameworks.contracts import Carried
from warmstart.frameworks.plan.records import Stage

_OTHER_ACCELERATORS = ("xpu", "mps", "npu", "hpu", "mlu", "musa", "sdaa")  # the last five come with their plug-ins


def _states_of(backend: Any) -> list[Any]:
    if backend is None or not getattr(backend, "is_initialized", backend.is_available)():
        return []
    return list(backend.get_rng_state_all()) if hasattr(backend, "get_rng_state_all") else [backend.get_rng_state()]


class RandomState(Carried):
    """Stands in a state for the global generators of Python, NumPy and torch (the CPU's, and each accelerator's).

    They are read at each save, not when this object is made, and are restored after everything else.
    """

    stage = Stage.RANDOM

    def state_dict(self) -> dict[str, Any]:
        """Return the generators' present states. Torch's are included only if it has been imported."""
        state = {"python": random.getstate(), "numpy": without_arrays(np.random.get_state(legacy=False))}
        if torch := sys.modules.get("torch"):
            from warmstart.frameworks.torch.values import state_bytes

            state["torch"] = state_bytes(torch.get_rng_state())
            if torch.cuda.is_initialized():
                state["cuda"] = [state_bytes(each) for each in torch.cuda.get_rng_state_all()]
            for name in _OTHER_ACCELERATORS:
                if states := _states_of(getattr(torch, name, None)):
                    state[name] = list(map(state_bytes, states))
        return state

    def fits(self, saved: dict[Any, Node]) -> bool:
        """Tell whether `saved`, the top-level entries of a file's branch, is the state of a RandomState."""
        return "python" in saved and "numpy" in saved

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Set the generators to a `state` from `state_dict`.

        Torch's are skipped if it is not installed, and those of accelerators that this process lacks are skipped with
        a warning. A state that a generator rejects raises that generator's error.
        """
        random.setstate(state["python"])
        saved = checked_generator_state(state["numpy"])
        module: Any = np.random
        if type(module.get_bit_generator()).__name__ != saved["bit_generator"]:
            module.set_bit_generator(getattr(module, saved["bit_generator"])())
        np.random.set_state(saved)
        if "torch" not in state or not is_installed("torch"):
            return
        import torch

        from warmstart.frameworks.torch.values import state_tensor

        torch.set_rng_state(state_tensor(state["torch"]))
        for name in ("cuda", *_OTHER_ACCELERATORS):
            if not (states := state.get(name)):
                continue
            backend: Any = getattr(torch, name, None)
            count = 0 if backend is None else backend.device_count()
            if len(states) > count:
                warn(
                    f"the random state covers {len(states)} GPUs and this process has {count}; the rest is skipped, so "
                    "random draws will differ from the saved job's."
                )
            for index, each in enumerate(states[:count]):
                backend.set_rng_state(state_tensor(each), index)

    def __repr__(self) -> str:
        return "RandomState()"
