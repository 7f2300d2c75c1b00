"""diffusers' models."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import diffusers

from warmstart.core.model_record import DIFFUSERS, Config, ModelRecord, Weights
from warmstart.frameworks.pretrained.contracts import Library
from warmstart.frameworks.pretrained.table import own_class
from warmstart.frameworks.torch.tracing import Trace


def _class_named(name: str) -> Any:
    kind = getattr(diffusers.models, name, None) if name[:1].isupper() and name != "ModelMixin" else None
    return kind if isinstance(kind, type) and issubclass(kind, diffusers.ModelMixin) else None


class _Diffusers(Library):
    def describe(self, model: Any) -> ModelRecord:
        in_float32 = [glob for part in sorted(model._keep_in_fp32_modules or ()) for glob in (part, f"*.{part}")]
        return ModelRecord(
            library=DIFFUSERS,
            class_name=next((kind.__name__ for kind in type(model).__mro__ if _class_named(kind.__name__) is kind), ""),
            config=json.loads(model.to_json_string()) | {"_class_name": own_class(model).__name__},
            in_float32=dict.fromkeys(("float16", "bfloat16") if in_float32 else (), in_float32),
        )

    def settings_of(self, model: Any) -> object:
        return dict(model.config)

    def class_names(self, config: Config) -> Iterator[str]:
        yield str(config.get("_class_name"))

    def build(self, class_name: str, config: Config) -> Any:
        kind = _class_named(class_name)
        return kind and kind.from_config({key: item for key, item in config.items() if key != "quantization_config"})

    def build_again(self, model: Any) -> Any:
        return own_class(model).from_config(model.config)

    def as_live(
        self, model: Any, live: Mapping[str, Any], weights: Weights, trace: Trace, *, has_prefix: bool
    ) -> Weights:
        model._fix_state_dict_keys_on_load(renamed := dict(weights))
        return renamed

    def leftovers(self, model: Any, names: Collection[str]) -> set[str]:
        patterns = model._keys_to_ignore_on_load_unexpected or ()
        return {name for name in names if any(re.search(pattern, name) for pattern in patterns)}


LIBRARY = _Diffusers()
