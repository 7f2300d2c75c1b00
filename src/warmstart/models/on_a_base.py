"""Puts an adapter's files together with the weights of the model that it was trained on."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec.structs import replace

from warmstart.core.model_record import ADAPTED, TRANSFORMERS, Config, ModelRecord, StoredAdapter, Weights
from warmstart.errors import MismatchError, listing, parsing
from warmstart.frameworks.pretrained import table
from warmstart.models import naming
from warmstart.models.source import Model

_ON_AN_EMBEDDING = re.compile(r"(.*?)\.(lora_embedding_A|token_adapter)\b")


class Together(NamedTuple):
    peft_model: Any  # a skeleton
    weights: Weights  # under its names
    record: ModelRecord  # of the model beneath


class _Misfit(Exception):
    def __init__(self, faults: list[str], sizes: dict[int, int] | None = None) -> None:
        self.faults = faults
        self.sizes = sizes or {}  # of the first axis, by the skeleton's, where the adapter has a tensor of another size


def on_its_base(adapter: Model, stored: dict[str, StoredAdapter], base: Model) -> Together:
    """An adapter may have been put on another class than the base's own, as a classifier's on a language model."""
    misfits = []
    for record in records_for(adapter, base.record):
        try:
            return _with_its_sizes(adapter, stored, Model(record, base.weights, base.source))
        except _Misfit as misfit:
            misfits.append(misfit)
    raise MismatchError(
        f"the adapter in {adapter.source.name} does not fit {base.source.name}: {listing(misfits[0].faults)}. Pass as "
        "`base` the model that it was trained on. Nothing was written."
    )


def records_for(adapter: Model, record: ModelRecord) -> Iterator[ModelRecord]:
    """Yield a base's record with each class that the adapter may have been put on."""
    from warmstart.frameworks.pretrained import adapted

    if adapter.record.class_name:
        config = {key: item for key, item in adapter.record.config.items() if key != "quantization_config"}
        yield replace(adapter.record, config=config)
        return
    settings = next(iter(adapter.record.adapters.values()))
    library = table.installed(record.library)
    known = [] if library is None else list(library.class_names(record.config))
    names = [(settings.get("auto_mapping") or {}).get("base_model_class"), *(record.config.get("architectures") or ())]
    if known and record.library == TRANSFORMERS:
        names.append(adapted.class_for_the_task(settings, str(record.config.get("model_type"))))
    for name in dict.fromkeys(name for name in (*names, *known[:1]) if name in known):
        yield replace(record, class_name=name)
    if not known:
        yield record


def _with_its_sizes(adapter: Model, stored: dict[str, StoredAdapter], base: Model) -> Together:
    try:
        return _together(adapter, stored, base)
    except _Misfit as misfit:
        if (config := _resized(base.record.config, misfit.sizes)) == base.record.config:
            raise
    return _together(adapter, stored, Model(replace(base.record, config=config), base.weights, base.source))


def _resized(config: Config, sizes: dict[int, int]) -> Config:
    """An adapter that has its own embeddings or classifier may have more tokens, or other labels."""
    config, labels = dict(config), len(config.get("id2label") or range(2))
    if config.get("vocab_size") in sizes:
        config["vocab_size"] = sizes[config["vocab_size"]]
    if labels in sizes:
        config["id2label"] = {str(number): f"LABEL_{number}" for number in range(sizes[labels])}
        config["label2id"] = {label: int(number) for number, label in config["id2label"].items()}
    return config


def _together(adapter: Model, stored: dict[str, StoredAdapter], base: Model) -> Together:
    from warmstart.frameworks.pretrained import adapted, peft

    skeleton, record, beneath = _skeleton_of(base, adapter)
    own = skeleton.state_dict(keep_vars=True)  # these stay the same objects when peft wraps their layers
    try:
        peft_model = adapted.adapted(skeleton, adapter.record.adapters, adapter.record.active_adapters)
    except Exception as error:
        raise _Misfit([f"{type(error).__name__}: {error}"]) from error
    live = peft_model.state_dict(keep_vars=True)
    needed = set(map(id, own.values()))  # what peft never stores of an adapter, it has just made
    named: Weights = {}
    for name, (_, tensors) in stored.items():
        live_names = peft.live_names(peft_model, live, name)
        needed.update(id(live[each]) for each in live_names.values())
        named.update({live_names.get(key, key): tensor for key, tensor in tensors.items()})
    by_identity = {id(own[name]): tensor for name, tensor in beneath.items() if name in own}
    by_identity.update({id(live[name]): tensor for name, tensor in named.items() if name in live})
    weights = {name: by_identity[id(value)] for name, value in live.items() if id(value) in by_identity} | named
    _check({name: tuple(value.shape) for name, value in live.items() if id(value) in needed or name in named}, weights)
    return Together(peft_model, weights, record)


def _check(shapes: dict[str, tuple[int, ...]], weights: Weights) -> None:
    replaced = {name.partition(".modules_to_save.")[0] for name in shapes if ".modules_to_save." in name}
    faults, sizes = [], dict[int, int]()
    for name in {**weights, **shapes}:
        if name.partition(".original_module.")[0] in replaced:
            continue
        if name not in weights:
            faults.append(f"neither has {name}")
        elif name not in shapes:
            faults.append(f"the model has no {name}")
        elif weights[name].shape != shapes[name]:
            faults.append(f"{name} is {weights[name].shape} and not {shapes[name]}")
            sizes.update(zip(shapes[name][:1], weights[name].shape[:1]))
    if faults:
        raise _Misfit(faults, sizes)


def _skeleton_of(base: Model, adapter: Model) -> tuple[Any, ModelRecord, Weights]:
    """Give the base's skeleton, its record, and its weights under the skeleton's names."""
    from warmstart.frameworks.torch.tracing import Trace

    library, skeleton = table.installed(base.record.library), naming.skeleton_of(base)
    if library is None or skeleton is None:
        record = replace(base.record, adapters={}, active_adapters=[], is_stored=True)
        return of_plain_layers(base.weights, adapter), record, base.weights
    trace = Trace(base.source.name, base.source.read)
    weights = library.as_live(skeleton, skeleton.state_dict(), base.weights, trace, has_prefix=False)
    return skeleton, naming.record_of(library, skeleton, base.record), weights


def of_plain_layers(weights: Weights, adapter: Model) -> Any:
    """Make a skeleton for the weights beneath an adapter, whose class no library has."""
    from warmstart.frameworks.pretrained import adapted

    embeddings = {found[1].removeprefix(ADAPTED) for found in map(_ON_AN_EMBEDDING.match, adapter.weights) if found}
    are_transposed = any(each.get("fan_in_fan_out") for each in adapter.record.adapters.values())
    with parsing(adapter.source.name, "its model"):
        return adapted.of_plain_layers(weights, embeddings, are_transposed=are_transposed)
