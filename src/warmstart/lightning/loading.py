"""Builds a LightningModule from a checkpoint. Lightning's own method goes past plug-ins, straight to pickle."""

from __future__ import annotations

import importlib
import inspect
from typing import Any, TypeVar

from warmstart.core.index import Index
from warmstart.core.tree import Opaque, children, tensors_in
from warmstart.errors import FormatError, UnsupportedError, listing, require
from warmstart.integrations import values
from warmstart.lightning import contents, hyperparameters
from warmstart.series.opening import Opened
from warmstart.stores.locate import Location

torch = require("torch", "lightning")

T = TypeVar("T")

_CLI_FUNCTION, _CLI_CLASS = "_instantiator", "_class_path"  # which LightningCLI would import


def load_from_checkpoint(cls: type[T], path: Location, /, **overrides: Any) -> T:
    """Build a LightningModule or LightningDataModule from its saved hyperparameters, and give it its weights.

    This stands in for `cls.load_from_checkpoint(path, **overrides)`, and runs none of the file's code. `cls` is the
    class to build, and `path` is a checkpoint, ours or a stock one. `overrides` replace hyperparameters, except
    `map_location` and `strict`, which mean what they do in Lightning. OmegaConf configs come back as such, and so do
    dataclasses, enums and named tuples whose modules have been imported.

    A hyperparameter that is code must be among the overrides, unless it is the argument's default. If it is not,
    UnsupportedError names it. Raises FormatError if Lightning's Trainer did not save the file, and TypeError for
    another kind of class, or for `hparams_file`.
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
    tree.update(children(tree.pop(hyperparameters.EXACT, None)))
    checkpoint = dict(values.read(index, tree, modules=[base.__module__ for base in kind.__mro__]))
    contents.warn_of_unbuilt(checkpoint, index.name)
    return checkpoint


def _prepare_arguments(checkpoint: dict[str, Any], kind: Any, overrides: dict[str, Any], file: str) -> None:
    saved = hyperparameters.as_dicts(checkpoint.get(kind.CHECKPOINT_HYPER_PARAMS_KEY, {}))
    saved_type = checkpoint.pop(kind.CHECKPOINT_HYPER_PARAMS_TYPE, None)
    if isinstance(saved_type, Opaque) and saved_type.type_name.endswith(".DictConfig"):
        config_type = importlib.import_module("omegaconf").DictConfig
        saved = saved if isinstance(saved, config_type) else config_type(saved)
        checkpoint[kind.CHECKPOINT_HYPER_PARAMS_TYPE] = config_type
    checkpoint[kind.CHECKPOINT_HYPER_PARAMS_KEY] = saved
    if isinstance(saved, dict):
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
        saved[name] = values.or_default(value, default)
        is_code = any(values.unbuilt(saved[name], name)) or (is_from_cli and _names_a_class(value))
        if is_code and name not in overrides:
            lost.append(name)
    if lost:
        raise UnsupportedError(
            f"{file}: the hyperparameters {listing(lost)} are code, or of classes that have not been imported, and "
            f"reading a file runs no code. Pass them: load_from_checkpoint({kind.__name__}, path, {lost[0]}=...)."
        )


def _names_a_class(value: Any) -> bool:
    is_named_here = isinstance(value, dict) and "class_path" in value
    return is_named_here or any(_names_a_class(child) for _, child in children(value))


def _device_for(index: Index, location: Any) -> Any:
    """As in Lightning, the model goes where its first tensor was, unless that device is missing."""
    if isinstance(location, (str, torch.device)):
        return location
    first = next(tensors_in(index.top_level.get("state_dict")), None)
    saved = "cpu" if first is None or callable(location) else str(first.traits.device)
    device = torch.device(location.get(saved, saved) if isinstance(location, dict) else saved)
    present = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return device if present is not None and present.type == device.type else "cpu"
