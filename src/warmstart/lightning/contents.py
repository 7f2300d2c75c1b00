"""A checkpoint's values other than tensors. Hooks, callbacks and schedulers may put anything there."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from warmstart.core.index import Index
from warmstart.core.tree import PLAIN, Opaque, is_mapping, join
from warmstart.errors import listing, warn
from warmstart.frameworks import python
from warmstart.frameworks.allocate import Allocation
from warmstart.frameworks.torch.schedulers import is_scheduler
from warmstart.integrations import values
from warmstart.lightning import hyperparameters, schedulers

LOOP = "warmstart.loop"  # a Trainer's record for each rank
GRADIENTS = "warmstart.gradients"  # of an update that is under way
RANDOM = "warmstart.random"  # Fabric's, for each rank
WITHOUT_THE_RECORD = (
    f"To go on as Lightning alone would, which is not exact, `del checkpoint[{LOOP!r}]` in the module's "
    "on_load_checkpoint, for this resume only."
)
_OURS = (LOOP, GRADIENTS, RANDOM)
_SCHEDULERS = "lr_schedulers"
_OF_A_SCHEDULER = {"base_lrs", "last_epoch"}
_OF_TORCH = ("state_dict", "optimizer_states")


def storable(checkpoint: dict[str, Any]) -> dict[str, Any]:
    state = hyperparameters.storable(checkpoint)
    as_they_are = (*_OF_TORCH, *_OURS, *hyperparameters.KEYS, hyperparameters.EXACT)
    return {key: part if key in as_they_are else _stored(part, str(key)) for key, part in state.items()}


def _stored(value: Any, name: str) -> Any:
    kind = type(value)
    if kind in PLAIN or hasattr(value, "dtype"):
        return value
    if kind is dict:
        return {key: _stored(item, join(name, key)) for key, item in value.items()}
    if kind is list:
        return [_stored(item, join(name, at)) for at, item in enumerate(value)]
    if is_scheduler(value) or (name.startswith(f"{_SCHEDULERS}.") and python.is_stateful(value)):
        return _stored(schedulers.state_of(value), name)
    if python.is_stateful(value):
        warn(
            f"the checkpoint's {name} is a {kind.__name__}. Only its state_dict is saved, and that is what comes back."
        )
    elif python.is_code(value):
        return python.code_node(value)
    elif (attributes := hyperparameters.attributes_of(value)) is not None:
        return Opaque(python.type_name(kind), state=_stored(attributes, name))
    elif name.startswith(f"{_SCHEDULERS}."):
        return _of_a_scheduler(value, name)
    return value


def _of_a_scheduler(value: Any, name: str) -> Any:
    """What cannot be stored is left to the live scheduler."""
    if not hyperparameters.is_storable(value):
        warn(f"the checkpoint's {name} is a {type(value).__name__}, which is not saved. A resume keeps the live one.")
        return Opaque(python.type_name(type(value)))
    return value


def read(index: Index, without: Collection[str] = (), allocation: Allocation | None = None) -> dict[str, Any]:
    """Read a checkpoint for a resume, which needs no hyperparameters and so takes them as plain values."""
    if not is_mapping(index.tree):
        return values.read(index, index.tree, allocation)  # type: ignore[no-any-return]
    tree = index.tree.copy()
    for key in (*without, hyperparameters.EXACT):
        tree.pop(key, None)
    if hasattr(index.tree, "_metadata"):
        vars(tree).update(vars(index.tree))
    checkpoint: dict[str, Any] = values.read(index, tree, allocation)
    for key in checkpoint.keys() & set(hyperparameters.KEYS):
        checkpoint[key] = hyperparameters.as_dicts(checkpoint[key])
    if _SCHEDULERS in checkpoint:
        checkpoint[_SCHEDULERS] = _without_code(checkpoint[_SCHEDULERS])
    for state in _as_dict(checkpoint.get("callbacks")).values():
        held = [key for key, part in _as_dict(state).items() if _as_dict(part).keys() >= _OF_A_SCHEDULER]
        for key in held:  # as by StochasticWeightAveraging
            state[key] = _without_code(state[key])
    warn_of_unbuilt(checkpoint, index.name)
    return checkpoint


def _as_dict(value: Any) -> dict[Any, Any]:
    return value if type(value) is dict else {}


def _without_code(value: Any) -> Any:
    """A scheduler keeps the attributes that its state lacks."""
    if type(value) in (list, tuple):
        return type(value)(_without_code(item) for item in value)
    if type(value) is Opaque and type(value.state) is dict and "optimizer" in value.state:
        value = value.state  # a scheduler inside another, as Lightning's own plug-in pickles it
    if type(value) is not dict:
        return value
    items = {key: _without_code(item) for key, item in value.items()}
    return {key: item for key, item in items.items() if not any(values.unbuilt([item]))}


def warn_of_unbuilt(checkpoint: dict[str, Any], file: str) -> None:
    parts = {key: part for key, part in checkpoint.items() if key not in (*hyperparameters.KEYS, _SCHEDULERS, *_OURS)}
    if names := list(values.unbuilt(parts)):
        warn(
            f"{file}: {listing(names)} come back as Opaque. They are code, or objects of classes that are not imported "
            "or are not plain data. Teach such a class with warmstart.register_type."
        )
