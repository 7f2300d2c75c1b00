"""Gives a model the names, the ties and the dtype that its library would store it with."""

from __future__ import annotations

import dataclasses
from typing import Any

from msgspec.structs import replace

from warmstart.core.dtype import DType
from warmstart.core.model_record import ModelRecord, Weights
from warmstart.core.patterns import Patterns
from warmstart.core.tensor import view_key
from warmstart.errors import UnsupportedError, parsing, require, warn
from warmstart.frameworks.pretrained import table
from warmstart.frameworks.pretrained.contracts import Library
from warmstart.models.source import Model
from warmstart.transforms import casting
from warmstart.transforms.encodings import quantized_parts


def as_stored(model: Model) -> Model:
    if model.record.is_stored:
        return Model(model.record, _first_of_each_tie(model.weights, model.record), model.source)
    record, weights = _without_ties(model)
    weights = {name: tensor for name, tensor in weights.items() if name not in record.unsaved}
    model = Model(replace(record, is_stored=True), weights, model.source)
    return _converted(model) if record.conversions else model


def _first_of_each_tie(weights: Weights, record: ModelRecord) -> Weights:
    """A file of ours has all the names of a tie, of which other readers see the first."""
    if record.adapters or record.config.get("tie_word_embeddings") is False:
        return weights
    firsts: dict[object, str] = {}
    return {
        name: each
        for name, each in weights.items()
        if not each.nbytes or firsts.setdefault(view_key(each), name) == name
    }


def _without_ties(model: Model) -> tuple[ModelRecord, Weights]:
    """Some formats store a tie twice. If training or a merge has undone one, the config must say so."""
    record, weights, digest = model.record, dict(model.weights), model.source.digest
    for name, kept in record.ties.items():
        if name in weights:
            tensor = weights.pop(name)
            other = weights.setdefault(kept, tensor)
            if view_key(tensor) != view_key(other) and digest(tensor) != digest(other):
                library = table.installed(record.library)
                config = record.config if library is None else library.untied(record.class_name, record.config)
                return replace(record, config=config, parameters=0), model.weights
    return record, weights


def _converted(model: Model) -> Model:
    record, source = model.record, model.source
    require(record.library, record.library)
    if (skeleton := skeleton_of(model)) is None:
        warn(
            f"{record.library} does not have the class of the model in {source.name}, so its weights keep their names."
        )
        return model
    from warmstart.frameworks.torch.tracing import Trace

    library = table.installed(record.library)
    assert library is not None
    with parsing(source.name, "its model"):
        groups = library.as_stored(skeleton, record, model.weights, Trace(source.name, source.read))
    stored = {name: tensor for group in groups for name, tensor in group.items()}
    quantized = set(map(view_key, quantized_parts(model.weights.values())))
    if not quantized <= set(map(view_key, stored.values())):
        raise UnsupportedError(
            f"{source.name}: {record.library} stores this model's weights in other shapes, and they are quantized. "
            "Restore the model and call its save_pretrained. Nothing was written."
        )
    return Model(record, stored, source, [group.keys() for group in groups])


def skeleton_of(model: Model) -> Any:
    """Give None if the library, or the model's class in it, is not there."""
    record = model.record
    if (library := table.installed(record.library)) is None or not record.class_name:
        return None
    from warmstart.frameworks.pretrained.skeletons import skeleton

    return skeleton(library, record.class_name, record.config, model.source.name, len(model.weights))


def record_of(library: Library, skeleton: Any, given: ModelRecord) -> ModelRecord:
    """Describe a skeleton, but keep the config as it was given, which has settings that the skeleton was spared."""
    record = library.describe(skeleton)
    names = {key: record.config[key] for key in record.config.keys() & {"architectures"}}
    return replace(record, config=given.config | names, generation_config=given.generation_config)


def described(model: Model) -> Model:
    """Ask the library about a model that came with nothing but its config."""
    given, library = model.record, table.installed(model.record.library)
    if library is None or given.class_name or not given.is_stored:
        return model
    named = replace(given, class_name=next(library.class_names(given.config), ""))
    if (skeleton := skeleton_of(dataclasses.replace(model, record=named))) is None:
        return model
    return dataclasses.replace(model, record=replace(given, in_float32=library.describe(skeleton).in_float32))


def in_dtype(model: Model, dtype: DType) -> Model:
    """Round the weights, but for those that the library would load in float32 all the same."""
    is_precise = Patterns(model.record.in_float32.get(dtype.name, ())).cover
    spared = {tensor for tensor in model.weights.values() if is_precise(tensor.name) and tensor.dtype.name == "float32"}
    named = {name: replace(tensor, name=name) for name, tensor in model.weights.items() if tensor not in spared}
    cast: Any = casting.cast_tree(dict(named), dtype, is_written=True)
    return dataclasses.replace(model, weights=model.weights | cast)
