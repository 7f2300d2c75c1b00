"""The libraries of models. One is imported only if a live model is of it, or to work on a folder of its own."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from typing import Any

from warmstart.core.model_record import DIFFUSERS, TRANSFORMERS
from warmstart.frameworks.arrays import is_a, is_installed
from warmstart.frameworks.pretrained.contracts import Library

_BASE_CLASSES = {
    TRANSFORMERS: ("transformers.modeling_utils", "PreTrainedModel"),
    DIFFUSERS: ("diffusers.models.modeling_utils", "ModelMixin"),
}
_PEFT_MODEL = ("peft.peft_model", "PeftModel")
MODULES = [module for module, _ in (*_BASE_CLASSES.values(), _PEFT_MODEL)]


def _named(name: str) -> Library:
    library: Library = importlib.import_module(f"warmstart.frameworks.pretrained.{name}").LIBRARY
    return library


def installed(name: str) -> Library | None:
    return _named(name) if name in _BASE_CLASSES and is_installed(name) and is_installed("torch") else None


def library_of(module: Any) -> Library | None:
    return next((_named(name) for name, base in _BASE_CLASSES.items() if is_a(type(module), *base)), None)


def own_class(model: Any) -> Any:
    """FSDP gives a model a class of its own making."""
    return next(kind for kind in type(model).__mro__ if not kind.__name__.startswith("FSDP"))


def is_peft_model(module: Any) -> bool:
    return is_a(type(module), *_PEFT_MODEL)


def models_of_a_pipeline(value: Any) -> dict[str, Any] | None:
    """Give the parts of a diffusers pipeline that its folder has weights for, or None for any other value."""
    if not is_a(type(value), "diffusers.pipelines.pipeline_utils", "DiffusionPipeline"):
        return None
    return {name: part for name, part in value.components.items() if is_a(type(part), "torch.nn", "Module")}


def has_adapters(module: Any) -> bool:
    """Adapters are either wrapped around a model, or have been put into it."""
    return is_peft_model(module) or bool(vars(module).get("peft_config"))


def models_in(module: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the outermost submodules that have a `save_pretrained` of these libraries, with their names."""
    if is_peft_model(module) or library_of(module) is not None:
        yield name, module
        return
    for key, child in module._modules.items():
        if child is not None and child._modules:
            yield from models_in(child, f"{name}.{key}" if name else key)
