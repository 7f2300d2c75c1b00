"""Gives a model's adapters as their files hold them, or folds them into the model."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from warmstart.core.dtype import DType
from warmstart.core.model_record import TRANSFORMERS, Config, ModelRecord, StoredAdapter, Weights
from warmstart.errors import Error, MismatchError, UnsupportedError, listing, parsing, printable, require
from warmstart.frameworks.pretrained import table
from warmstart.models import naming
from warmstart.models.source import Model
from warmstart.transforms.encodings import quantized_parts

_PREFIX = "base_model.model."
_BENEATH = re.compile(r"\.(base_layer|original_module|token_adapter\.base_layer)(?=\.)")
_WRAPPED = re.compile(r"(.*?)\.(base_layer|original_module|token_adapter)\.")
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


def stored_adapters(model: Model) -> dict[str, StoredAdapter]:
    record = model.record
    if record.is_stored:
        return {name: StoredAdapter(config, model.weights) for name, config in record.adapters.items()}
    require("peft", "peft")
    from warmstart.frameworks.pretrained import adapted

    peft_model, weights, own = _around_its_skeleton(model)
    with parsing(model.source.name, "its adapter"):
        return adapted.stored_adapters(peft_model, record, weights, own, model.source.name, model.source.read)


def _around_its_skeleton(model: Model) -> tuple[Any, Weights, list[str]]:
    """Give a PeftModel on meta, the live model's weights under its names, and the names of its adapters' tensors."""
    from warmstart.frameworks.pretrained import adapted

    is_wrapped = any(name.startswith("base_model.") for name in model.weights)
    weights = model.weights if is_wrapped else {_PREFIX + name: each for name, each in model.weights.items()}
    is_quantized = bool(quantized_parts(weights.values()))
    faults: list[str] = []
    for skeleton in _skeletons_of(model, weights):
        beneath = skeleton.state_dict(keep_vars=True)
        with parsing(model.source.name, "its adapter's config"):
            peft_model = adapted.adapted(skeleton, model.record.adapters, model.record.active_adapters)
        live, known = peft_model.state_dict(keep_vars=True), set(map(id, beneath.values()))
        own = [name for name, value in live.items() if id(value) not in known]
        faults = [name for name in own if name not in weights or weights[name].shape != tuple(live[name].shape)]
        faults += [] if is_quantized else list(live.keys() ^ weights.keys())
        if not faults:
            return peft_model, weights, own
    raise MismatchError(
        f"{model.source.name}: its adapter's config does not account for {listing(faults)}. Restore the model and call "
        "its save_pretrained. Nothing was written."
    )


def _skeletons_of(model: Model, weights: Weights) -> Iterator[Any]:
    if (skeleton := naming.skeleton_of(model)) is not None:
        yield skeleton
    inner = {name.removeprefix(_PREFIX): each for name, each in weights.items() if name.startswith(_PREFIX)}
    beneath = {
        _BENEATH.sub("", name): each for name, each in inner.items() if _WRAPPED.match(name) and _BENEATH.search(name)
    }
    wrapped = tuple({f"{found[1]}." for found in map(_WRAPPED.match, inner) if found})
    yield _of_plain_layers(
        {name: each for name, each in inner.items() if not name.startswith(wrapped)} | beneath, model
    )


def _of_plain_layers(weights: Weights, adapter: Model) -> Any:
    from warmstart.frameworks.pretrained import adapted

    marked = (re.match(r"(.*?)\.(lora_embedding_A|token_adapter)\b", name) for name in adapter.weights)
    embeddings = {found[1].removeprefix(_PREFIX) for found in marked if found}
    are_transposed = any(each.get("fan_in_fan_out") for each in adapter.record.adapters.values())
    with parsing(adapter.source.name, "its model"):
        return adapted.of_plain_layers(weights, embeddings, are_transposed=are_transposed)


def needs_its_base(model: Model) -> bool:
    """An adapter was trained on the weights that are saved with it, unless those are absent or quantized."""
    return model.record.is_stored or bool(quantized_parts(model.weights.values()))


def merged(model: Model, base: Model | None, dtype: DType | None) -> Model:
    require("peft", "peft")
    from warmstart.frameworks.pretrained import adapted

    _check_can_merge(model, base)
    if base is None:
        peft_model, weights, _ = _around_its_skeleton(model)
        record = replace(model.record, adapters={}, active_adapters=[], parameters=0)
    else:
        peft_model, weights, record = _around_the_base(model, base)

    return Model(record, adapted.merged(peft_model, weights, dtype, model.source.name, model.source.read), model.source)


def _check_can_merge(model: Model, base: Model | None) -> None:
    name = model.source.name
    for adapter in map(model.record.adapters.__getitem__, model.record.active_adapters):
        if adapter.get("num_virtual_tokens") or adapter.get("layer_replication"):
            raise UnsupportedError(
                f"{name}: its adapter adds tokens or layers, which no weight can take up. Export it without merge."
            )
        if base is not None and str(adapter.get("init_lora_weights")).lower().startswith(_CHANGES_THE_BASE):
            raise UnsupportedError(
                f"{name}: its adapter began by {printable(adapter['init_lora_weights'])}, which changes the weights "
                "beneath it, so it does not fit the base as that is stored. Export a checkpoint that has those "
                "weights too, or load it with peft and merge it there. Nothing was written."
            )
    if base is not None and quantized_parts(base.weights.values()):
        raise UnsupportedError(
            f"{base.source.name} is quantized, and so cannot take up an adapter. Pass as `base` the model that it was "
            "quantized from. Nothing was written."
        )


def _around_the_base(model: Model, base: Model) -> tuple[Any, Weights, ModelRecord]:
    """An adapter may have been put on another class than the base's own, as a classifier's on a language model."""
    stored, first_faults = stored_adapters(model), None
    for record in _records_for(model, base):
        attempt = _Attempt(model, stored, Model(record, base.weights, base.source))
        if attempt.faults and (config := attempt.resized_config()) is not None:
            attempt = _Attempt(model, stored, Model(replace(record, config=config), base.weights, base.source))
        if not attempt.faults:
            return attempt.peft_model, attempt.weights, attempt.record
        first_faults = first_faults or attempt.faults
    raise MismatchError(
        f"the adapter in {model.source.name} does not fit {base.source.name}: {listing(first_faults or ())}. Pass as "
        "`base` the model that it was trained on. Nothing was written."
    )


def _records_for(model: Model, base: Model) -> Iterator[ModelRecord]:
    from warmstart.frameworks.pretrained import adapted

    if model.record.class_name:
        config = {key: item for key, item in model.record.config.items() if key != "quantization_config"}
        yield replace(model.record, config=config)
        return
    record, adapter = base.record, next(iter(model.record.adapters.values()))
    library = table.installed(record.library)
    names = [(adapter.get("auto_mapping") or {}).get("base_model_class"), *(record.config.get("architectures") or ())]
    if library is not None and record.library == TRANSFORMERS:
        names.append(adapted.class_for_the_task(adapter, str(record.config.get("model_type"))))
    known = [] if library is None else list(library.class_names(record.config))
    for name in dict.fromkeys(name for name in (*names, *known[:1]) if name in known):
        yield replace(record, class_name=name)
    if not known:
        yield record


class _Attempt:
    """Adapters' files and a base's weights, put together as one class."""

    def __init__(self, adapter: Model, stored: dict[str, StoredAdapter], base: Model) -> None:
        self.faults: list[str] = []
        self._stored_names: set[str] = set()
        self._config = base.record.config
        self._sizes: dict[int, int] = {}  # of the first axis, where the adapter has its own of the base's tensors
        skeleton, beneath = self._base(adapter, base)
        # The tensors stay the same objects when peft wraps their layers, though their names change.
        own = skeleton.state_dict(keep_vars=True)
        by_identity = {id(own[name]): tensor for name, tensor in beneath.items() if name in own}
        self._wrap(skeleton, adapter)
        if self.faults:
            return
        live = self.peft_model.state_dict(keep_vars=True)
        named = self._named(stored, live)
        by_identity.update({id(live[name]): tensor for name, tensor in named.items()})
        self.weights = {
            name: named.get(name) or by_identity[id(value)] for name, value in live.items() if id(value) in by_identity
        }
        self._check(live, set(map(id, own.values())))

    def _base(self, adapter: Model, base: Model) -> tuple[Any, Weights]:
        from warmstart.frameworks.torch.tracing import Trace

        library, skeleton = table.installed(base.record.library), naming.skeleton_of(base)
        if library is None or skeleton is None:
            self.record = replace(base.record, adapters={}, active_adapters=[], is_stored=True)
            return _of_plain_layers(base.weights, adapter), base.weights
        described = library.describe(skeleton)
        config = base.record.config | {
            key: described.config[key] for key in ("architectures",) if key in described.config
        }
        self.record = replace(described, config=config, generation_config=base.record.generation_config, parameters=0)
        trace = Trace(base.source.name, base.source.read)
        return skeleton, library.as_live(skeleton, skeleton.state_dict(), base.weights, trace, has_prefix=False)

    def _wrap(self, skeleton: Any, adapter: Model) -> None:
        from warmstart.frameworks.pretrained import adapted

        try:
            self.peft_model = adapted.adapted(skeleton, adapter.record.adapters, adapter.record.active_adapters)
        except Error:
            raise
        except Exception as error:
            self.faults.append(f"{type(error).__name__}: {error}")

    def _named(self, stored: dict[str, StoredAdapter], live: dict[str, Any]) -> Weights:
        from warmstart.frameworks.pretrained import peft

        found = {}
        for adapter, (_, weights) in stored.items():
            names = peft.live_names(self.peft_model, live, adapter)
            self._stored_names.update(names.values())
            found.update({names.get(name, name): tensor for name, tensor in weights.items()})
        self.faults += [f"the model has no {name}" for name in found if name not in live]
        return {name: tensor for name, tensor in found.items() if name in live}

    def _check(self, live: dict[str, Any], of_the_base: set[int]) -> None:
        """What peft never stores of an adapter, it has just made."""
        replaced = {name.partition(".modules_to_save.")[0] for name in live if ".modules_to_save." in name}
        for name, value in live.items():
            tensor, shape = self.weights.get(name), tuple(value.shape)
            if name.partition(".original_module.")[0] in replaced:
                continue
            if tensor is None:
                if id(value) in of_the_base or name in self._stored_names:
                    self.faults.append(f"neither has {name}")
            elif tensor.shape != shape:
                self.faults.append(f"{name} is {tensor.shape} and not {shape}")
                self._sizes.update(zip(shape[:1], tensor.shape[:1]))

    def resized_config(self) -> Config | None:
        """An adapter that has its own embeddings or classifier may have more tokens, or other labels."""
        config, labels = dict(self._config), len(self._config.get("id2label") or range(2))
        if config.get("vocab_size") in self._sizes:
            config["vocab_size"] = self._sizes[config["vocab_size"]]
        if labels in self._sizes:
            config["id2label"] = {str(number): f"LABEL_{number}" for number in range(self._sizes[labels])}
            config["label2id"] = {label: int(number) for number, label in config["id2label"].items()}
        return None if config == self._config else config
