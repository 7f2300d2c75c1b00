"""The process's global random generators."""

from __future__ import annotations

import random
import sys
from typing import Any

import numpy as np

from warmstart.errors import warn
from warmstart.frameworks.arrays import is_installed
from warmstart.frameworks.contracts import Carried
from warmstart.model.values import checked_generator_state, without_arrays
from warmstart.plan.records import Stage


class RandomState(Carried):
    """Stands in a state for the global generators of Python, NumPy and torch (CPU and CUDA).

    They are read at each save, not when this object is made, and are restored after everything else.
    """

    stage = Stage.RANDOM

    def state_dict(self) -> dict[str, Any]:
        state = {"python": random.getstate(), "numpy": without_arrays(np.random.get_state(legacy=False))}
        if torch := sys.modules.get("torch"):
            from warmstart.frameworks.torch.values import state_bytes

            state["torch"] = state_bytes(torch.get_rng_state())
            if torch.cuda.is_initialized():
                state["cuda"] = [state_bytes(each) for each in torch.cuda.get_rng_state_all()]
        return state

    def fits(self, saved: dict[Any, Any]) -> bool:
        return "python" in saved and "numpy" in saved

    def load_state_dict(self, state: dict[str, Any]) -> None:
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
        gpus = state.get("cuda", [])
        if len(gpus) > torch.cuda.device_count():
            warn(
                f"the random state covers {len(gpus)} GPUs and this process has {torch.cuda.device_count()}; "
                "the rest is skipped, so random draws will differ from the saved job's."
            )
        for index, each in enumerate(gpus[: torch.cuda.device_count()]):
            torch.cuda.set_rng_state(state_tensor(each), index)

    def __repr__(self) -> str:
        return "RandomState()"
