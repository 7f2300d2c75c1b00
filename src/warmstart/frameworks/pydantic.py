"""pydantic's models. Values are set as they were saved: validating them again could change them."""

from __future__ import annotations

from typing import Any

from warmstart.frameworks.arrays import is_a
from warmstart.frameworks.contracts import Decoder, Framework, Parts


def _is_model(kind: type) -> bool:
    return hasattr(kind, "model_construct") and is_a(kind, "pydantic", "BaseModel")


def _set_fields(model: Any, contents: dict[str, Any]) -> Any:
    declared = type(model).model_fields
    for name, value in contents.items():
        if name in model.__private_attributes__:
            model.__pydantic_private__[name] = value
        elif name in declared:
            if _differs(value, vars(model).get(name)):
                model.__pydantic_fields_set__.add(name)
            vars(model)[name] = value
        elif model.__pydantic_extra__ is not None:
            model.__pydantic_fields_set__.add(name)
            model.__pydantic_extra__[name] = value
    return model


def _differs(new: Any, old: Any) -> bool:
    return new is not old and (type(new) is not type(old) or (new == old) is not True)  # an array's == is no bool


class _ModelParts(Parts):
    def __init__(self, live: Any) -> None:
        declared = {name: value for name, value in vars(live).items() if name in type(live).model_fields}
        super().__init__(live, {**declared, **(live.__pydantic_extra__ or {}), **(live.__pydantic_private__ or {})})
        self.is_mutable = not live.model_config.get("frozen")
        self.has_fixed_keys = live.__pydantic_extra__ is None

    def rebuilt(self, contents: dict[str, Any], *, in_place: bool) -> Any:
        target = self.live if in_place and self.is_mutable else self.live.model_copy()
        for name in (target.__pydantic_extra__ or {}).keys() - contents.keys():
            del target.__pydantic_extra__[name]
        return _set_fields(target, contents)


class _Pydantic(Framework):
    def split(self, value: Any) -> Parts | None:
        return _ModelParts(value) if _is_model(type(value)) else None

    def decoder_for(self, kind: Any) -> Decoder | None:
        return (lambda node: _set_fields(kind.model_construct(), node.state or {})) if _is_model(kind) else None


FRAMEWORK = _Pydantic()
