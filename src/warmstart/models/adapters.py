"""Gives a model's adapters as their files hold them, or folds them into the model."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from warmstart.core.dtype import DType
from warmstart.core.model_record import ADAPTED, StoredAdapter, Weights
from warmstart.errors import MismatchError, UnsupportedError, listing, parsing, printable, require
from warmstart.models import naming
from warmstart.models.on_a_base import of_plain_layers, on_its_base
from warmstart.models.source import Model
from warmstart.transforms.encodings import quantized_parts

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
    weights = model.weights if is_wrapped else {ADAPTED + name: each for name, each in model.weights.items()}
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
    inner = {name.removeprefix(ADAPTED): each for name, each in weights.items() if name.startswith(ADAPTED)}
    beneath = {
        _BENEATH.sub("", name): each for name, each in inner.items() if _WRAPPED.match(name) and _BENEATH.search(name)
    }
    wrapped = tuple({f"{found[1]}." for found in map(_WRAPPED.match, inner) if found})
    yield of_plain_layers({name: each for name, each in inner.items() if not name.startswith(wrapped)} | beneath, model)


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
        peft_model, weights, record = on_its_base(model, stored_adapters(model), base)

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
