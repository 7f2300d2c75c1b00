"""How far an Accelerator has come in its accumulation of gradients, which it counts by itself."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from warmstart.runtime.instances import Instances

_accelerators = Instances(lambda: sys.modules["accelerate.accelerator"].Accelerator)


def _accumulating(parameters: Mapping[str, Any]) -> list[Any]:
    """Find those that accumulate for any of these parameters."""
    if "accelerate.accelerator" not in sys.modules or not parameters:
        return []
    if sys.modules["accelerate.state"].GradientState._shared_state.get("plugin_kwargs", {}).get("num_steps", 1) == 1:
        return []
    wanted = set(map(id, parameters.values()))
    models = {each: vars(each).get("_models", ()) for each in _accelerators.all()}
    return [each for each in models if any(not wanted.isdisjoint(map(id, own.parameters())) for own in models[each])]


def count(parameters: Mapping[str, Any]) -> int:
    return max((int(each.step) for each in _accumulating(parameters)), default=0)


def restore(parameters: Mapping[str, Any], saved: int) -> None:
    for each in _accumulating(parameters):
        each.step = saved
