"""What a model's folder is to hold, as plain data."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from warmstart.core.dtype import DType
from warmstart.core.model_record import ADAPTED, DIFFUSERS, PEFT, TRANSFORMERS, Config, Weights
from warmstart.core.tensor import Tensor
from warmstart.formats.model_files import ADAPTER_CONFIG, CONFIG
from warmstart.formats.native.folder_index import check_inside
from warmstart.models import adapters, naming
from warmstart.models.folders import DEFAULT_ADAPTER, GENERATION_CONFIG, Files
from warmstart.models.source import Model
from warmstart.transforms.encodings import quantized_parts

PIPELINE_LORA = "diffusers' LoRA"
_DTYPE_KEYS = ("dtype", "torch_dtype")  # transformers 4 has the second


@dataclass(frozen=True)
class WeightFiles:
    library: str  # which says what they are called
    weights: Weights
    metadata: dict[str, str] = field(default_factory=dict)
    parameters: int = 0
    groups: Sequence[Collection[str]] = ()  # of names that go in one shard
    again: WeightFiles | None = None  # the same weights for another reader


@dataclass
class Release:
    weights: dict[str, WeightFiles] = field(default_factory=dict)  # by subfolder, where "" is the folder itself
    files: Files = field(default_factory=dict)

    def add(self, subfolder: str, other: Release) -> None:
        self.weights.update({inside(subfolder, name): each for name, each in other.weights.items()})
        self.files.update({inside(subfolder, name): each for name, each in other.files.items()})


def inside(folder: str, name: str) -> str:
    return "/".join(filter(None, [folder, name]))


def as_json(config: Config) -> bytes:
    return (json.dumps(config, indent=2, sort_keys=True) + "\n").encode()


def release_of(model: Model, dtype: DType | None, other_files: Files) -> Release:
    home, files = model.source.home, dict(other_files)
    if model.record.adapters:
        return _of_adapters(model, dtype, files)
    files.pop(ADAPTER_CONFIG, None)
    model = naming.as_stored(model)
    if dtype is not None:
        model = naming.in_dtype(model, dtype)
    record = model.record
    is_untouched = dtype is None and home is not None and record.config == home.config
    config = record.config if is_untouched else with_dtype(record.config, model.weights.values(), dtype)
    config = {key: item for key, item in config.items() if key != "transformers_weights"}  # which names another file
    if config and (home is None or config != home.config or CONFIG not in files):
        files[CONFIG] = as_json(config)
    if record.generation_config is not None:
        files[GENERATION_CONFIG] = as_json(record.generation_config)
    library, metadata = record.library or TRANSFORMERS, model.source.metadata_of_the_weights()
    return Release({"": WeightFiles(library, model.weights, metadata, record.parameters, model.groups)}, files)


def _of_adapters(model: Model, dtype: DType | None, files: Files) -> Release:
    release = Release(files={name: each for name, each in files.items() if name not in (CONFIG, GENERATION_CONFIG)})
    stored = adapters.stored_adapters(model)
    adapters.refuse_to_drop_trained_weights(model, stored)
    for name, (config, weights) in stored.items():
        check_inside(name, model.source.name)
        if dtype is not None:
            weights = naming.in_dtype(Model(model.record, weights, model.source), dtype).weights
        own = Release(
            {"": WeightFiles(PEFT, weights, again=_for_a_pipeline(model, config, weights))},
            {ADAPTER_CONFIG: as_json(config)},
        )
        release.add("" if name == DEFAULT_ADAPTER else name, own)
    return release


def _for_a_pipeline(model: Model, config: Config, weights: Weights) -> WeightFiles | None:
    """Give LoRA that was put into a diffusers model as a pipeline's `load_lora_weights` reads it."""
    is_wrapped = any(name.startswith(ADAPTED) for name in model.weights)
    if model.record.library != DIFFUSERS or is_wrapped or config.get("peft_type") != "LORA":
        return None
    part = "unet" if model.record.class_name.startswith("UNet") else "transformer"
    settings = {f"{part}.{key}": item for key, item in config.items()}
    named = {f"{part}.{name.removeprefix(ADAPTED)}": tensor for name, tensor in weights.items()}
    return WeightFiles(PIPELINE_LORA, named, {"lora_adapter_metadata": json.dumps(settings, indent=2, sort_keys=True)})


def with_dtype(config: Config, tensors: Iterable[Tensor], dtype: DType | None) -> Config:
    """transformers rounds the weights to the config's dtype as it loads them, so that must be theirs."""
    name = usual_dtype(tensors) if dtype is None else dtype.name
    is_of_transformers = "model_type" in config or any(key in config for key in _DTYPE_KEYS)
    if name is None or name.startswith("float8") or not is_of_transformers:
        return config
    if dtype is None and name in map(config.get, _DTYPE_KEYS):
        return config
    has_a_dtype = any(key in config for key in _DTYPE_KEYS)
    return _retyped(config if has_a_dtype else config | {"dtype": name}, name, is_top=True)


def _retyped(config: Config, name: str, *, is_top: bool) -> Config:
    def changed(key: str, item: Any) -> Any:
        if key in _DTYPE_KEYS and (is_top or isinstance(item, str)):
            return name
        is_a_config = (
            isinstance(item, dict)
            and key != "quantization_config"
            and ("model_type" in item or key.endswith("_config"))
        )
        return _retyped(item, name, is_top=False) if is_a_config else item

    return {key: changed(key, item) for key, item in config.items()}


def usual_dtype(tensors: Iterable[Tensor]) -> str | None:
    every = list(tensors)
    counts: Counter[str] = Counter()
    for tensor in set(every) - quantized_parts(every):
        if tensor.dtype.is_floating:
            counts[tensor.dtype.name] += math.prod(tensor.shape)
    return max(sorted(counts), key=counts.__getitem__, default=None)
