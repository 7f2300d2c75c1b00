"""What a job may switch once and then rely on: `requires_grad`, and `eval()` for a part of a model that trains.

The mode of a whole model is the script's to set. It may save in the middle of an evaluation, or resume in order to make
one.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from warmstart.frameworks.contents import Contents

_Switch = tuple[str, str]  # an attribute, and the name of what has it


class Switches:
    """Only what training has flipped is saved. So a layer that the script now makes frozen stays frozen."""

    def __init__(self) -> None:
        self._as_made: dict[_Switch, bool] = {}
        self._restored: set[_Switch] = set()  # which a notebook's objects may already have had flipped

    def note_as_made(self, parameters: Mapping[str, Any], contents: Contents) -> None:
        self._as_made = {switch: getattr(owner, switch[0]) for switch, owner in _all(parameters, contents)}

    def flipped(self, parameters: Mapping[str, Any], contents: Contents) -> dict[str, dict[str, bool]]:
        found: dict[str, dict[str, bool]] = {}
        for switch, owner in _all(parameters, contents):
            attribute, name = switch
            value = getattr(owner, attribute)
            if self._as_made.setdefault(switch, value or attribute == "training") != value or switch in self._restored:
                found.setdefault(attribute, {})[name] = value
        return found

    def restore(
        self, saved: Mapping[str, Mapping[str, bool]], parameters: Mapping[str, Any], contents: Contents
    ) -> None:
        self._restored = {(attribute, name) for attribute, values in saved.items() for name in values}
        for switch, owner in _all(parameters, contents):
            attribute, name = switch
            now = getattr(owner, attribute)
            wanted = bool(saved.get(attribute, {}).get(name, self._as_made.get(switch, now)))
            if wanted != now and attribute == "training":
                owner.training = wanted
            elif wanted != now:
                owner.requires_grad_(wanted)


def _all(parameters: Mapping[str, Any], contents: Contents) -> Iterator[tuple[_Switch, Any]]:
    yield from ((("requires_grad", name), parameter) for name, parameter in parameters.items())
    yield from ((("training", name), module) for name, module in contents.submodules(in_training=True).items())
