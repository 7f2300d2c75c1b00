"""Builds a LightningModule from a checkpoint. Lightning's own method goes past plug-ins, straight to pickle."""

from __future__ import annotations

import dataclasses
import enum
import importlib
import inspect
import sys
from collections.abc import Iterator
from typing import Any, TypeVar

import torch

from warmstart.api.loading import read_tree
from warmstart.engine.reader import Reader
from warmstart.errors import FormatError, UnsupportedError, listing
from warmstart.formats.opening import Opened
from warmstart.frameworks import python
from warmstart.frameworks.allocate import Allocation
from warmstart.lightning import hyperparameters
from warmstart.model import values
from warmstart.model.index import Index
from warmstart.model.tree import Opaque, children, tensors_in
from warmstart.state.classes import Classes
from warmstart.stores.locate import Location

T = TypeVar("T")

_CONFIGS = ("DictConfig", "ListConfig", "AttributeDict")
_CLI_FUNCTION, _CLI_CLASS = "_instantiator", "_class_path"  # which LightningCLI would import


def load_from_checkpoint(cls: type[T], path: Location, /, **overrides: Any) -> T:
    """Build a LightningModule or LightningDataModule from its saved hyperparameters, and give it its weights.

    This stands in for `cls.load_from_checkpoint(path, **overrides)`, takes its `map_location` and `strict`, and runs
    none of the file's code. OmegaConf configs come back as such, and so do dataclasses, enums and named tuples whose
    modules have been imported. A hyperparameter that is code must be among the overrides, unless it is the argument's
    default. If it is not, UnsupportedError names it.
    """
    kind: Any = cls
    location, strict = overrides.pop("map_location", None), overrides.pop("strict", None)
    overrides.pop("weights_only", None)
    if overrides.pop("hparams_file", None) is not None:
        raise TypeError("hparams_file is not taken. Read that file, and pass its values as keyword arguments.")
    package = _package_of(kind)
    with Opened(path, rank=0, keeps_configs=True) as index:
        checkpoint = _read(index, kind)
        device = _device_for(index, location)
    checkpoint = importlib.import_module(f"{package}.utilities.migration.utils")._pl_migrate_checkpoint(checkpoint)
    _prepare_arguments(checkpoint, kind, overrides, index.name)
    built = importlib.import_module(f"{package}.core.saving")._load_state(kind, checkpoint, strict=strict, **overrides)
    return built.to(device) if isinstance(built, torch.nn.Module) else built  # type: ignore[no-any-return]


def _package_of(kind: type) -> str:
    for base in kind.__mro__:
        if base.__name__ in ("LightningModule", "LightningDataModule") and ".core." in base.__module__:
            return base.__module__.partition(".core.")[0]
    raise TypeError(f"{kind.__name__} is neither a LightningModule nor a LightningDataModule")


def _read(index: Index, kind: type) -> dict[str, Any]:
    if not isinstance(index.tree, dict) or "pytorch-lightning_version" not in index.tree:
        raise FormatError(f"{index.name} was not saved by Lightning's Trainer. Use warmstart.restore for it.")
    tree = dict(index.tree)
    tree.update(tree.pop(hyperparameters.EXACT, {}))
    known = Classes()
    for node in _objects_in([tree.get(key) for key in hyperparameters.KEYS]):
        if (found := _class_named(values.class_name(node), kind)) is not None:
            known.learn(found)
    return dict(read_tree(index, Reader(index), tree, tensors_in(tree), Allocation(), known=known))


def _objects_in(node: Any) -> Iterator[Opaque]:
    if isinstance(node, Opaque):
        yield node
    for _, child in children(node):
        yield from _objects_in(child)


def _class_named(name: str, beside: type) -> type | None:
    """Find a class of plain data in a module that is loaded, or one that the module's own file has by that name."""
    parts = name.split(".")
    for cut in range(len(parts) - 1, 0, -1):
        found: Any = sys.modules.get(".".join(parts[:cut]))
        for part in parts[cut:]:
            found = getattr(found, "__dict__", {}).get(part)
        if isinstance(found, type) and _is_plain_data(found):
            return found
    neighbours = (getattr(sys.modules.get(base.__module__), "__dict__", {}).get(parts[-1]) for base in beside.__mro__)
    return next((found for found in neighbours if isinstance(found, type)), None)


def _is_plain_data(kind: type) -> bool:
    is_record = dataclasses.is_dataclass(kind) or python.is_named_tuple(kind) or hasattr(kind, "model_fields")
    return is_record or issubclass(kind, enum.Enum) or kind.__name__ in _CONFIGS


def _prepare_arguments(checkpoint: dict[str, Any], kind: Any, overrides: dict[str, Any], file: str) -> None:
    saved = hyperparameters.as_dicts(checkpoint.get(kind.CHECKPOINT_HYPER_PARAMS_KEY, {}))
    saved_type = checkpoint.pop(kind.CHECKPOINT_HYPER_PARAMS_TYPE, None)
    if isinstance(saved_type, Opaque) and saved_type.type_name.endswith(".DictConfig"):
        config_type = importlib.import_module("omegaconf").DictConfig
        saved = saved if isinstance(saved, config_type) else config_type(saved)
        checkpoint[kind.CHECKPOINT_HYPER_PARAMS_TYPE] = config_type
    checkpoint[kind.CHECKPOINT_HYPER_PARAMS_KEY] = saved
    if type(saved) is dict:
        _check_for_code(saved, kind, overrides, file)
    elif _CLI_FUNCTION in saved:
        del saved[_CLI_FUNCTION]
    is_one_argument = checkpoint.get(kind.CHECKPOINT_HYPER_PARAMS_NAME) in overrides
    if not is_one_argument:
        saved.update(overrides)


def _check_for_code(saved: dict[str, Any], kind: type, overrides: dict[str, Any], file: str) -> None:
    parameters = inspect.signature(kind).parameters
    is_from_cli = saved.pop(_CLI_FUNCTION, None) is not None and _CLI_FUNCTION not in overrides
    if is_from_cli:
        saved.pop(_CLI_CLASS, None)
    lost = []
    for name, value in saved.items():
        default = parameters[name].default if name in parameters else None
        if isinstance(value, Opaque) and _is_name_of(value, default):
            saved[name] = default
        elif name not in overrides and (any(_objects_in(value)) or (is_from_cli and _names_a_class(value))):
            lost.append(name)
    if lost:
        raise UnsupportedError(
            f"{file}: the hyperparameters {listing(lost)} are code, or of classes that have not been imported, and "
            f"reading a file runs no code. Pass them: load_from_checkpoint({kind.__name__}, path, {lost[0]}=...)."
        )


def _is_name_of(saved: Opaque, default: Any) -> bool:
    """A lambda's name does not tell it from another."""
    is_named = hasattr(default, "__qualname__") and "<lambda>" not in default.__qualname__
    return is_named and saved.type_name == python.CODE_PREFIX + python.type_name(default)


def _names_a_class(value: Any) -> bool:
    is_named_here = isinstance(value, dict) and "class_path" in value
    return is_named_here or any(_names_a_class(child) for _, child in children(value))


def _device_for(index: Index, location: Any) -> Any:
    """As in Lightning, the model goes where its first tensor was, unless that device is missing."""
    if isinstance(location, (str, torch.device)):
        return location
    first = next(tensors_in(index.tree.get("state_dict")), None)
    saved = "cpu" if first is None or callable(location) else str(first.traits.device)
    device = torch.device((location if isinstance(location, dict) else {}).get(saved, saved))
    present = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return device if present is not None and present.type == device.type else "cpu"
