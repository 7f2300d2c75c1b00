"""Gives a torch optimizer its restored state, in the dtypes in which that was saved."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from warmstart.frameworks.plan.records import Call, Results, Stage, Step
from warmstart.frameworks.torch import kinds


@dataclass(eq=False)
class LoadOptimizer(Call):
    optimizer: Any
    states: dict[Any, Step]  # for each live parameter
    options: list[Step]  # for each live group
    other_state: Step  # the entries of `state` that are no parameter's
    beside: Step  # what the state_dict has beside `state` and `param_groups`

    stage = Stage.OPTIMIZERS

    def run(self, results: Results) -> None:
        states = {parameter: state for parameter, step in self.states.items() if (state := step.value(results))}
        options = [step.value(results) for step in self.options]
        other_state = self.other_state.value(results)
        if kinds.is_standard_optimizer(self.optimizer) and not self.optimizer._optimizer_load_state_dict_pre_hooks:
            self._set(states, options, other_state)
        else:
            self._load(states, options, other_state, self.beside.value(results))

    def _set(self, states: dict[Any, Any], options: list[dict[str, Any]], other_state: dict[Any, Any]) -> None:
        """Do what torch's load_state_dict does, without its casts and its search of every group for each tensor.

        The dict of states and the groups stay the same objects, because wrappers hold on to them.
        """
        optimizer = self.optimizer
        for group, saved in zip(optimizer.param_groups, options):
            group.update(saved)
        optimizer.state.clear()
        optimizer.state.update({**other_state, **states})
        optimizer.__setstate__({"state": optimizer.state, "param_groups": optimizer.param_groups})
        for hook in optimizer._optimizer_load_state_dict_post_hooks.values():
            hook(optimizer)

    def _load(
        self, states: dict[Any, Any], options: list[dict[str, Any]], other_state: dict[Any, Any], beside: dict[Any, Any]
    ) -> None:
        """Go through the optimizer's own code, and then undo the casts that torch's part of it makes."""
        numbers: dict[Any, int] = {}
        groups = [
            {**group, **saved, "params": [numbers.setdefault(each, len(numbers)) for each in group["params"]]}
            for group, saved in zip(self.optimizer.param_groups, options)
        ]
        numbered = {numbers[parameter]: dict(state) for parameter, state in states.items()}
        self.optimizer.load_state_dict({**beside, "state": {**other_state, **numbered}, "param_groups": groups})
        held = getattr(self.optimizer, "state", {})
        for parameter, state in states.items():
            if parameter in held:
                held[parameter] = _as_saved(held[parameter], state, parameter)


def _as_saved(held: Any, saved: Any, parameter: Any) -> Any:
    """Torch turns each tensor into its parameter's dtype, and each string into the repr of a generator."""
    if isinstance(held, dict) and isinstance(saved, dict):
        held.update({key: _as_saved(held[key], item, parameter) for key, item in saved.items() if key in held})
    elif type(held) is type(saved) and type(held) in (list, tuple) and len(held) == len(saved):
        return type(held)(_as_saved(ours, theirs, parameter) for ours, theirs in zip(held, saved))
    elif isinstance(held, torch.Tensor) and isinstance(saved, torch.Tensor):
        was_cast = held.dtype == parameter.dtype != saved.dtype and held.shape == saved.shape
        return saved if was_cast else held
    elif isinstance(held, str) and held.startswith("<generator object"):
        return saved
    return held
