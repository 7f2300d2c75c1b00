"""A run's config: recorded in each step as plain values without its secrets, and compared at a resume."""

from __future__ import annotations

import functools
from typing import Any

from warmstart.core import secrets, values
from warmstart.core.limits import MAX_DEPTH
from warmstart.core.tensor import Tensor
from warmstart.core.tree import PLAIN, SEQUENCES, Node, Opaque, is_mapping, is_sequence, join, key_text
from warmstart.engine.digests import digest_of
from warmstart.engine.gather import Gatherer
from warmstart.errors import UnsupportedError, printable
from warmstart.frameworks import classes, python
from warmstart.saving.capture import capture

_MOST_LISTED = 20
_ABSENT = "absent"


def recorded(config: Any) -> Node:
    """Give a config as dicts, lists, numbers and text. It is never restored, so nothing in it stops a save."""
    return secrets.hidden(_plain(config))  # type: ignore[no-any-return]


def _plain(config: Any, within: tuple[int, ...] = ()) -> Node:
    if type(config) in PLAIN:
        return config  # type: ignore[no-any-return]
    if id(config) in within or len(within) > MAX_DEPTH // 2:
        return "..."
    within = (*within, id(config))
    if type(config) in SEQUENCES:
        return [_plain(item, within) for item in config]
    if isinstance(config, functools.partial):
        return _plain({"function": config.func, **dict(enumerate(config.args)), **config.keywords}, within)
    if python.is_stateful(config):
        return python.type_name(type(config))
    if (parts := classes.split(config)) is not None:
        entries = {key_text(_plain(key)): _plain(item, within) for key, item in parts.fields.items()}
        return list(entries.values()) if parts.is_sequence else entries
    try:
        return _described(capture(config, keeps_code=True, takes_objects=False).tree)
    except UnsupportedError:
        public = {name: item for name, item in getattr(config, "__dict__", {}).items() if not name.startswith("_")}
        return _plain(public, within) if public else python.type_name(type(config))


def _described(node: Node) -> Node:
    if type(node) is Tensor:
        return f"{node.dtype} {node.shape} with digest {digest_of(node, Gatherer())[:12]}"
    if is_mapping(node):
        return {key_text(key): _described(item) for key, item in node.items()}
    if is_sequence(node):
        return [_described(item) for item in node]
    if isinstance(node, (set, frozenset)):
        return sorted((secrets.hidden(_described(item)) for item in node), key=repr)  # or a secret would set the order
    if type(node) is not Opaque:
        return node
    if node.type_name == "numpy.scalar":
        return _plain(values.DECODERS[node.type_name](node).item())
    parts = [_described(part) for part in (*node.args, node.state, node.items) if part is not None]
    if not parts:  # code, by the name that stays when a script becomes a module
        return python.short_name(node.type_name)
    return parts[0] if len(parts) == 1 else parts


def warning_of(then: Node, now: Node, step_name: str, edits: list[str]) -> str | None:
    """Say how the config has changed, and which of that the job goes on with. `edits` are those that took effect."""
    if not (changes := differences(then, now)):
        return None
    opening = f"the config differs from the one that {step_name} was saved with"
    if not edits:
        return f"{opening}. Whatever the state holds has that step's values, even where the config does not:{changes}"
    listed = "".join(f"\n  {line}" for line in edits)
    return f"{opening}:{changes}\nThese edits have taken effect. The rest of the state has that step's values:{listed}"


def differences(then: Node, now: Node) -> str:
    """List what differs between two recorded configs, a line each. Each line starts with a line break.

    A secret is no difference. Earlier releases recorded them, so `then` may have some.
    """
    before, after = _flat(secrets.hidden(then), None), _flat(now, None)
    changes = [
        f"{printable(name)} was {printable(before.get(name, _ABSENT))}, is {printable(after.get(name, _ABSENT))}"
        for name in {**before, **after}
        if before.get(name) != after.get(name) and repr(secrets.HIDDEN) not in (before.get(name), after.get(name))
    ]
    if len(changes) > _MOST_LISTED:
        changes[_MOST_LISTED:] = [f"and {len(changes) - _MOST_LISTED} more"]
    return "".join(f"\n  {change}" for change in changes)


def _flat(node: Node, path: str | None) -> dict[str, str]:
    """Spell each value out, so that NaN equals itself and True is not 1."""
    if type(node) is not dict or (path is not None and not node):
        return {path or "config": repr(node)}
    return {name: text for key, item in node.items() for name, text in _flat(item, join(path, key)).items()}
