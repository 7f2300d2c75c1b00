"""OmegaConf's configs. The interpolations of a whole config stay as they are written."""

from __future__ import annotations

import contextlib
import copy
import os
import re
from typing import Any

import omegaconf
from omegaconf import DictConfig, ListConfig, OmegaConf

from warmstart.core import secrets
from warmstart.core.tree import Opaque
from warmstart.frameworks.contracts import Decoder, Framework, Parts

_VARIABLE = re.compile(r"(?<!\\)\$\{ *oc\.env: *(\w+)")


def _child(config: Any, key: Any) -> Any:
    """Give a nested config itself, and anything else as it is written: looking it up would resolve it."""
    node = config._get_node(key)
    raw = node._value()
    return node if OmegaConf.is_config(node) and isinstance(raw, (dict, list)) else raw


def resolved(config: Any) -> Any:
    """Give a config as containers, with its interpolations resolved, except those that bring in a secret variable."""
    root = config
    keys: list[Any] = []
    while root._get_parent() is not None:
        root, keys = root._get_parent(), [root._key(), *keys]
    written = OmegaConf.to_container(root, resolve=False)
    if (escaped := _with_secrets_escaped("", written)) != written:
        config = OmegaConf.create(escaped, flags={"allow_objects": True})
        for key in keys:
            config = config[key]
    return OmegaConf.to_container(config, resolve=True)


def _with_secrets_escaped(name: object, value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_secrets_escaped(key, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_secrets_escaped(name, item) for item in value]

    def escape(found: re.Match[str]) -> str:
        text = os.environ.get(found[1], "")
        named = {name: text, found[1]: text}
        return found[0] if secrets.hidden(named) == named else "\\" + found[0]

    return _VARIABLE.sub(escape, value) if isinstance(value, str) else value


class _ConfigParts(Parts):
    def __init__(self, live: Any) -> None:
        self.is_sequence = isinstance(live, ListConfig)
        self.has_fixed_keys = not self.is_sequence and OmegaConf.get_type(live) not in (dict, None)
        super().__init__(live, {key: _child(live, key) for key in (range(len(live)) if self.is_sequence else live)})

    def rebuilt(self, contents: Any, *, in_place: bool) -> Any:
        target = self.live if in_place else copy.deepcopy(self.live)
        with omegaconf.flag_override(target, ["readonly", "struct"], False):
            if self.is_sequence:
                target.clear()
                target.extend(contents)
                return target
            for key in self.fields.keys() - contents.keys():
                del target[key]
            for key, value in contents.items():
                if key not in self.fields or value is not self.fields[key]:
                    target[key] = value
        return target

    def encoded(self, type_name: str) -> Opaque:
        """A part of a config is resolved, because what it refers to may lie outside it and would not be saved."""
        if self.live._get_parent() is not None:
            with contextlib.suppress(omegaconf.errors.OmegaConfBaseException):
                return Opaque(type_name, items=resolved(self.live))
        return Opaque(type_name, items=OmegaConf.to_container(self.live, resolve=False))


class _OmegaConf(Framework):
    def split(self, value: Any) -> Parts | None:
        return _ConfigParts(value) if isinstance(value, (DictConfig, ListConfig)) else None

    def decoder_for(self, kind: type) -> Decoder | None:
        if kind is DictConfig:
            return lambda node: DictConfig(node.items or {})
        return (lambda node: ListConfig(node.items or [])) if kind is ListConfig else None


FRAMEWORK = _OmegaConf()
