"""transformers' models."""

from __future__ import annotations

import copy
import importlib
import json
import types
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
import transformers
import xxhash
from transformers import conversion_mapping, core_model_loading

from warmstart.core.model_record import TRANSFORMERS, Config, ModelRecord, Weights
from warmstart.frameworks.pretrained.contracts import Library
from warmstart.frameworks.pretrained.table import own_class
from warmstart.frameworks.torch.tracing import Trace

# These can make a model download weights, or download and run kernels. None changes its names.
_NOT_FOR_A_SKELETON = ("_implementation", "_implementation_internal", "quantization_config", "use_pretrained_backbone")


def _class_named(name: str) -> Any:
    """Give one of the library's own architectures, or None."""
    kind = getattr(transformers, name, None) if name[:1].isupper() and "PreTrained" not in name else None
    return kind if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel) else None


def _harmless(config: Any) -> Any:
    if isinstance(config, dict):
        return {key: _harmless(item) for key, item in config.items() if not key.endswith(_NOT_FOR_A_SKELETON)}
    return list(map(_harmless, config)) if isinstance(config, list) else config


def _config_of(kind: Any, config: Config) -> Any:
    settings = _harmless(config)
    if hasattr(kind.config_class, "_decode_special_floats"):
        settings = kind.config_class._decode_special_floats(settings)
    return kind.config_class.from_dict(settings)


def _rules_for_saving(model: Any) -> list[Any]:
    """A model that was loaded is saved by the rules that its files needed."""
    if (used := getattr(model, "_weight_conversions", None)) is not None:
        return list(used)
    rules = conversion_mapping.get_model_conversion_mapping(model, add_legacy=False)
    return [rule for rule in rules if type(rule).__name__ != "PrefixChange"]


def _signature(rule: Any) -> str:
    return xxhash.xxh32_hexdigest(f"{rule.source_patterns} {rule.target_patterns}".encode())


class _Transformers(Library):
    def describe(self, model: Any) -> ModelRecord:
        config = json.loads(model.config.to_json_string())
        config.update(architectures=[own_class(model).__name__], dtype=str(model.dtype).removeprefix("torch."))
        config.pop("transformers_weights", None)
        generation = json.loads(model.generation_config.to_json_string()) if model.can_generate() else None
        plans = {name: model._get_dtype_plan(getattr(torch, name)) for name in ("float16", "bfloat16")}
        return ModelRecord(
            library=TRANSFORMERS,
            class_name=next((kind.__name__ for kind in type(model).__mro__ if _class_named(kind.__name__) is kind), ""),
            config=config,
            generation_config=generation and {key: item for key, item in generation.items() if key != "compile_config"},
            ties=dict(getattr(model, "all_tied_weights_keys", {})),
            unsaved=sorted(model._keys_to_ignore_on_save or ()),
            in_float32={name: sorted(f"*{part}*" for part in plan) for name, plan in plans.items() if plan},
            conversions=sorted(set(map(_signature, _rules_for_saving(model)))),
            parameters=model.num_parameters(),
        )

    def settings_of(self, model: Any) -> object:
        return [vars(each) for each in (model.config, getattr(model, "generation_config", None)) if each is not None]

    def class_names(self, config: Config) -> Iterator[str]:
        named = [name for name in config.get("architectures") or () if type(name) is str]
        yield from named
        if config.get("model_type") not in transformers.CONFIG_MAPPING:
            return
        config_class = transformers.CONFIG_MAPPING[config["model_type"]]
        package = importlib.import_module(config_class.__module__.rpartition(".")[0])
        for name in sorted(set(package.__all__) - set(named)):
            is_a_model = "For" in name or name.endswith(("Model", "Projection"))  # asking for any name imports it
            if is_a_model and (kind := _class_named(name)) is not None and kind.config_class is config_class:
                yield name

    def build(self, class_name: str, config: Config) -> Any:
        if (kind := _class_named(class_name)) is None:
            return None
        settings = _config_of(kind, config)
        settings._attn_implementation = "eager"
        return kind(settings)

    def build_again(self, model: Any) -> Any:
        return own_class(model)(copy.deepcopy(model.config))

    def as_live(
        self, model: Any, live: Mapping[str, Any], weights: Weights, trace: Trace, *, has_prefix: bool
    ) -> Weights:
        rules = conversion_mapping.get_model_conversion_mapping(model)
        renamings = [rule for rule in rules if isinstance(rule, core_model_loading.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, core_model_loading.WeightConverter)]
        by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        prefix = None if has_prefix else model.base_model_prefix
        found: Weights = {}
        conversions: dict[str, Any] = {}
        inputs: dict[str, list[str]] = {}
        for name in sorted(weights, key=core_model_loading.dot_natural_key):
            new_name, pattern = core_model_loading.rename_source_key(name, renamings, converters, prefix, live)
            if new_name not in live or (pattern is None and (name in live or new_name in weights or new_name in found)):
                found[name] = weights[name]
            elif pattern is None:
                found[new_name] = weights[name]
            else:
                if new_name not in conversions:
                    conversions[new_name] = copy.deepcopy(by_pattern[pattern])
                conversions[new_name].add_tensor(new_name, name, pattern, trace.stand_in(weights[name]))
                inputs.setdefault(new_name, []).append(name)
        for new_name, conversion in conversions.items():
            try:
                with trace.following():
                    results = conversion.convert(new_name, model=model, config=model.config)
                made = {
                    key: trace.tensor_of(each[0] if isinstance(each, list) else each) for key, each in results.items()
                }
            except Exception:  # the tensors do not fit one another, and are reported as they are in the file
                made = {}
            is_sound = made and not made.keys() & found.keys()
            found.update(made if is_sound else {name: weights[name] for name in inputs[new_name]})
        return found

    def as_stored(self, model: Any, record: ModelRecord, weights: Weights, trace: Trace) -> list[Weights]:
        rules = [
            rule
            for rule in conversion_mapping.get_model_conversion_mapping(model)
            if _signature(rule) in record.conversions
        ]
        is_known = set(map(_signature, rules)) == set(record.conversions)  # or another release has saved it
        model._weight_conversions = rules if is_known else None
        stand_ins = {name: trace.stand_in(tensor) for name, tensor in weights.items()}
        with trace.following():
            stored = core_model_loading.revert_weight_conversion(model, stand_ins)
        groups: dict[int, Weights] = {}
        for name, value in stored.items():
            groups.setdefault(value.untyped_storage()._cdata, {})[name] = trace.tensor_of(value)
        return list(groups.values())

    def leftovers(self, model: Any, names: Collection[str]) -> set[str]:
        report = types.SimpleNamespace(missing_keys=set(), unexpected_keys=set(names))
        model._adjust_missing_and_unexpected_keys(report)
        return set(names).difference(report.unexpected_keys)

    def unstored(self, model: Any, names: Collection[str]) -> set[str]:
        """A class also lets a file lack layers that it would draw at random. Those are missing all the same."""
        if not names:
            return set()
        buffers = {name for name, _ in model.named_buffers()}.intersection(names)
        report = types.SimpleNamespace(missing_keys=set(buffers), unexpected_keys=set())
        model._adjust_missing_and_unexpected_keys(report)
        return buffers.difference(report.missing_keys) | set(model._keys_to_ignore_on_save or ()).intersection(names)

    def initialise(self, model: Any, part: Any) -> None:
        model._init_weights(part.to_empty(device="cpu", recurse=False))

    def untied(self, class_name: str, config: Config) -> Config:
        """To some classes the setting means more than the tie. Those leave two weights untied if they differ."""
        if (kind := _class_named(class_name)) is None:
            return config
        untied = _without_ties(config) | {"tie_word_embeddings": False}
        before, after = (_without_ties(_config_of(kind, each).to_dict()) for each in (config, untied))
        return untied if before == after else config


def _without_ties(config: Config) -> Config:
    inner = {key: _without_ties(item) for key, item in config.items() if isinstance(item, dict)}
    return config | inner | dict.fromkeys(config.keys() & {"tie_word_embeddings"}, False)


LIBRARY = _Transformers()
