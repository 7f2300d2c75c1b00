"""A module's hyperparameters, which may hold anything. Resuming needs none, so none may stop a save."""

from __future__ import annotations

import argparse
import dataclasses
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from warmstart.core.tree import Opaque
from warmstart.errors import UnsupportedError, listing, warn
from warmstart.frameworks import classes
from warmstart.frameworks.arrays import is_a
from warmstart.frameworks.python import CODE_PREFIX, is_stateful, type_name
from warmstart.saving.capture import capture

KEYS = ("hyper_parameters", "hparams_type", "datamodule_hyper_parameters", "datamodule_hparams_type")
_PLAIN_BASES: dict[type, Callable[[Any], Any]] = {str: str.__str__, bytes: bytes, int: int, float: float}
EXACT = "warmstart_configs"  # the same keys again, with config objects as they were, if there are any


@dataclass(slots=True)
class _Storing:
    keeps_configs: bool
    has_configs: bool = False
    code: list[str] = field(default_factory=list)

    def of(self, value: Any, path: str) -> Any:
        if is_stateful(value):
            return self._name_of(value, path)
        is_config = isinstance(value, Mapping) and type(value) is not dict
        self.has_configs |= is_config
        if isinstance(value, Mapping) and not (is_config and self.keeps_configs and is_storable(value)):
            return {key: self.of(item, f"{path}.{key}") for key, item in _items_of(value).items()}
        if (attributes := attributes_of(value)) is not None:
            return Opaque(type_name(type(value)), state=self.of(attributes, path))
        if type(value) in (argparse.Namespace, types.SimpleNamespace):
            return type(value)(**self.of(vars(value), path))
        if is_storable(value):
            return value
        for kind, as_that in _PLAIN_BASES.items():
            if isinstance(value, kind):
                return as_that(value)
        if isinstance(value, Sequence):
            return [self.of(item, f"{path}.{at}") for at, item in enumerate(value)]
        return self._name_of(value, path)

    def _name_of(self, value: Any, path: str) -> Opaque:
        self.code.append(path)
        return Opaque(CODE_PREFIX + type_name(value) if hasattr(value, "__qualname__") else type_name(type(value)))


def is_storable(value: Any) -> bool:
    try:
        capture(value, takes_objects=False)
    except UnsupportedError:
        return False
    return True


def attributes_of(value: Any) -> dict[str, Any] | None:
    """Give a dataclass's fields, and what can be stored of the attributes that its `__post_init__` made."""
    if not dataclasses.is_dataclass(type(value)) or not hasattr(value, "__dict__") or type(value) in classes.ENCODERS:
        return None
    fields = {each.name for each in dataclasses.fields(value)}
    attributes = {name: item for name, item in vars(value).items() if name in fields or is_storable(item)}
    if lost := sorted(vars(value).keys() - attributes.keys()):
        warn(f"a {type(value).__name__} is saved without its {listing(lost)}, which cannot be stored.")
    return attributes


def _items_of(config: Any) -> Any:
    if not is_a(type(config), "omegaconf", "DictConfig"):
        return config
    import omegaconf

    from warmstart.frameworks.omegaconf import resolved

    try:
        return resolved(config)
    except omegaconf.errors.OmegaConfBaseException:
        return omegaconf.OmegaConf.to_container(config, resolve=False)


def storable(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Turn config objects into dicts, which any reader can use, and code into its name."""
    plain, exact = _Storing(keeps_configs=False), _Storing(keeps_configs=True)
    state = {key: plain.of(item, key) if key in KEYS else item for key, item in checkpoint.items()}
    if plain.has_configs:
        state[EXACT] = {key: exact.of(checkpoint[key], key) for key in KEYS if key in checkpoint}
    if code := [name for name in plain.code if not name.endswith("hparams_type")]:
        warn(f"the hyperparameters {listing(code)} are code, so only their class names are saved.")
    return state


def as_dicts(value: Any) -> Any:
    """Turn the mappings whose classes were not built into dicts."""
    if isinstance(value, Opaque) and isinstance(value.items, dict):
        value = value.items
    return {key: as_dicts(item) for key, item in value.items()} if type(value) is dict else value
