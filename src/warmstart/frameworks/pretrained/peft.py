"""peft's adapters: their configs, and the names that they are stored under."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping
from typing import Any

import peft
import torch
from msgspec.structs import replace

from warmstart.core.model_record import ADAPTED, Config, ModelRecord
from warmstart.frameworks.pretrained import table
from warmstart.runtime.quiet import without_warnings

_PROMPT = "prompt_embeddings"


def with_adapters(record: ModelRecord, model: Any) -> ModelRecord:
    base = model.get_base_model() if table.is_peft_model(model) else model
    adapters = {name: _as_saved(config, base) for name, config in model.peft_config.items()}
    origin = next(iter(adapters.values()))["base_model_name_or_path"]
    resized = _has_resized_embeddings(base, origin)
    return replace(
        record,
        adapters=adapters,
        merged_adapters=merged_in(model),
        active_adapters=active_in(model),
        has_resized_embeddings=resized,
    )


def active_in(model: Any) -> list[str]:
    active = model.active_adapters
    return list(active() if callable(active) else active)


def merged_in(model: Any) -> list[str]:
    layers = (each for each in model.modules() if isinstance(each, peft.tuners.tuners_utils.BaseTunerLayer))
    return list(getattr(next(layers, None), "merged_adapters", ()))


def _as_saved(config: Any, base: Any) -> Config:
    settings: Config = json.loads(json.dumps(config.to_dict(), default=sorted))  # sets, in one order on every rank
    settings["inference_mode"] = True
    settings["base_model_name_or_path"] = config.base_model_name_or_path or vars(base).get("name_or_path") or None
    if config.task_type is None:
        kind = table.own_class(base)
        settings["auto_mapping"] = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    return settings


def _has_resized_embeddings(base: Any, origin: str | None) -> bool:
    """peft then stores them with the adapter. The job's own machine has the first config, so no server is asked."""
    size = getattr(getattr(base, "config", None), "vocab_size", None)
    with contextlib.suppress(OSError, ValueError):
        return bool(
            size and origin and size != type(base.config).from_pretrained(origin, local_files_only=True).vocab_size
        )
    return False


def live_names(model: Any, live: Mapping[str, Any], adapter: str) -> dict[str, str]:
    """Give the name in a state_dict for each name in an adapter's file, where the two hold the same values."""
    tensors = {name: value for name, value in live.items() if isinstance(value, torch.Tensor)}
    stand_ins = {name: torch.empty(value.shape, device="meta") for name, value in tensors.items()}
    by_identity = {id(value): name for name, value in stand_ins.items()}
    if model.peft_config[adapter].is_prompt_learning:
        own = [name for name in tensors if name.startswith(f"prompt_encoder.{adapter}.")]
        return {_PROMPT: own[0]} if len(own) == 1 else {}  # or the file has the encoder's output, and not its weights
    with without_warnings():
        stored = peft.get_peft_model_state_dict(model, dict(stand_ins), adapter, save_embedding_layers=False)
    prefix = "" if table.is_peft_model(model) else ADAPTED
    return {prefix + name: by_identity[id(value)] for name, value in stored.items() if id(value) in by_identity}
