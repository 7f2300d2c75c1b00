"""The hyperparameters of objects that only their names tell from progress, such as an early stopper's patience."""

from __future__ import annotations

from typing import Any

from warmstart.frameworks.edits.contracts import Edit, Occasion
from warmstart.frameworks.edits.settings import Plain, Settings, changes, edited, is_number

# Anything else may be a count, or a number that the script draws anew at each start, and has to come back.
_SETTINGS = frozenset(
    {"growth_factor", "backoff_factor", "growth_interval"}
    | {"decay", "ema_decay", "min_decay", "max_decay", "inv_gamma", "update_after_step", "update_every"}
    | {"patience", "min_delta"}
)
_CONFIG_WORDS = ("config", "args", "arguments", "namespace", "settings", "options", "params")


def is_setting(name: object) -> bool:
    return type(name) is str and name.lstrip("_") in _SETTINGS


def is_config(value: Any) -> bool:
    """A config in the state is there to come back whole. It is named as one, or it has nothing to do."""
    kind = type(value)
    own = [each for each in kind.__mro__ if each.__module__.partition(".")[0] not in ("builtins", "pydantic")]
    methods = [name for each in own for name, item in vars(each).items() if callable(item)]
    has_work = any(name == "__call__" or not name.startswith("_") for name in methods)
    return isinstance(value, (dict, tuple)) or kind.__name__.lower().endswith(_CONFIG_WORDS) or not has_work


def settings_in(value: Any) -> Settings:
    return {name: item for name, item in getattr(value, "__dict__", {}).items() if is_setting(name) and is_number(item)}


class NamedHyperparameters:
    """Numbers by name. An edited one takes the script's value."""

    kind = "object"

    def __init__(self, name: str, mark: str, made: Settings, *, is_as_made: bool = True) -> None:
        self.name, self.mark, self.is_as_made = name, mark, is_as_made
        self._made = made
        self._carried: Plain = None

    def record(self) -> Plain:
        return self._made if self.is_as_made else self._carried

    def plan(self, saved: Plain, occasion: Occasion) -> Edit:
        then = saved if type(saved) is dict else {}
        keys = edited(then, self._made) if self.is_as_made else []

        def apply(restored: Any) -> None:
            self._carried = saved
            for key in keys:
                self._set(restored, key, then[key], self._made[key])

        lines = [line for key in keys for line in changes(f"{self.name}.{key}", then[key], self._made[key])]
        return Edit(apply, lines)

    def _set(self, restored: Any, key: str, old: Plain, new: Plain) -> None:
        vars(restored)[key] = new
