"""Finds the model in a checkpoint: by what the save recorded, or else by the names that a config gives it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from warmstart.core.fields import optimizers_in
from warmstart.core.index import Index
from warmstart.core.model_record import ModelRecord, Recorded, Weights, entries_under
from warmstart.core.patterns import WRAPPERS, Patterns, parents
from warmstart.core.tensor import Tensor, view_key
from warmstart.core.tree import Node, children, key_text, tensors_in
from warmstart.errors import MismatchError, UnsupportedError, listing, printable, warn
from warmstart.frameworks.pretrained import table
from warmstart.frameworks.pretrained.contracts import Library
from warmstart.models.folders import ModelFolder
from warmstart.models.ranks import check_ranks
from warmstart.models.source import Model, Source, is_flat
from warmstart.transforms import selection, unwrapping
from warmstart.transforms.encodings import quantized_parts

_DEEPEST_BRANCH = 4


def find_model(source: Source, at: str | None, base: ModelFolder | None, excluded: Patterns) -> Model:
    at = source.branch_for(at)
    if at is not None:
        selection.branch(source.index.tree, at, source.name)
    recorded = _the_recorded_one(source, at)
    if recorded is not None and recorded.is_unchanged:
        return recorded_model(source, recorded, excluded)
    if recorded is None and at is None and source.is_a_models_folder:
        assert source.home is not None
        return Model(source.home.record(), _weights_at(source, "", excluded), source)
    if recorded is not None:
        return _fitting(source, recorded.path, recorded.record, source.name, excluded)
    for folder in filter(None, (source.home, base)):
        if folder.library_of_the_config or (folder is base and folder.config):
            return _fitting(
                source,
                at or "",
                ModelRecord(folder.library_of_the_config, config=folder.config),
                folder.place.name,
                excluded,
            )
    raise MismatchError(
        f"{source.name} does not say what model it is of. Pass `base`, the folder of the model that it started from, "
        "or any folder that has its config.json. For the weights alone, use convert. Nothing was written."
    )


def _bare(path: str) -> str:
    """Spell the name of a model as its user would, who does not think of DDP or torch.compile."""
    parts = [part for part in path.split(".") if part not in WRAPPERS]
    while parts[-1:] == ["module"]:
        parts.pop()
    return ".".join(parts)


def recorded_at(source: Source, at: str | None) -> Recorded | None:
    """Give the recorded model that is all of a branch."""
    for each in source.records:
        if each.path == (at or "") or (_bare(each.path) == (at or "") and not _beside(each)):
            return each
    return None


def _beside(model: Recorded) -> list[str]:
    """Name the other weights of the module that has a model as a part. A count, as an average's, is none."""
    prefix = f"{model.within}." if model.within else ""
    others = {key: each for key, each in model.state_dict.items() if not key_text(key).startswith(prefix)}
    return [
        key_text(key)
        for key, node in others.items()
        if any(each.dtype.is_floating and each.shape for each in tensors_in(node))
    ]


def _the_recorded_one(source: Source, at: str | None) -> Recorded | None:
    if at is not None and (named := next((each for each in source.records if _bare(each.path) == _bare(at)), None)):
        if named.within and at == named.branch and _beside(named):
            raise _is_a_part(source, named)
        return named
    inside = [each for each in source.records if at is None or _bare(each.path).startswith(f"{at}.")]
    distinct: dict[object, Recorded] = {}
    for each in sorted(inside, key=lambda each: bool(_beside(each))):  # an average may hold the model that it follows
        tensors = tensors_in(entries_under(each.state_dict, each.within))
        distinct.setdefault(frozenset(map(view_key, tensors)), each)
    if len(distinct) > 1:
        raise _several(source, [_bare(each.path) for each in distinct.values()])
    found = next(iter(distinct.values()), None)
    if found is not None and _beside(found):
        raise _is_a_part(source, found)
    return found


def _is_a_part(source: Source, model: Recorded) -> MismatchError:
    return MismatchError(
        f"in {source.name}, the module around {printable(model.path)} also has {listing(_beside(model))}, which that "
        f"model's folder has no place for. To export it without those, pass at={printable(model.path)!r}. To keep "
        "them, use convert. Nothing was written."
    )


def _several(source: Source, paths: Iterable[str]) -> MismatchError:
    return MismatchError(
        f"{source.name} holds several models: {listing(paths)}. Name one with `at`. Nothing was written."
    )


def recorded_model(source: Source, recorded: Recorded, excluded: Patterns) -> Model:
    _check_ranks(source, recorded.path, excluded)
    entries = entries_under(recorded.state_dict, recorded.within)
    return Model(recorded.record, _tensors_of(source, entries, recorded.path, excluded), source)


def _weights_at(source: Source, path: str, excluded: Patterns) -> Weights:
    _check_ranks(source, path, excluded)
    return _tensors_of(source, _entries_at(source, path), path, excluded)


def _entries_at(source: Source, path: str) -> dict[str, Node]:
    return dict(entries_under(source.index.tensors, path))


def _check_ranks(source: Source, path: str, excluded: Patterns) -> None:
    prefix = f"{path}." if path else ""
    check_ranks(
        source.index, lambda name: name.startswith(prefix) and not excluded.cover(name[len(prefix) :]), is_a_model=True
    )


def _tensors_of(source: Source, entries: dict[str, Node], path: str, excluded: Patterns) -> Weights:
    bare: Any = unwrapping.unwrapped(
        entries, path, unwrapping.verdicts_in(source.index.tree), source.name, guesses=False
    )
    kept = {name: node for name, node in bare.items() if not excluded.cover(name)}
    if others := [name for name, node in kept.items() if type(node) is not Tensor]:
        raise UnsupportedError(
            f"{source.name}: {listing(others)} are not plain tensors, and only their library can write them to a "
            "model's file. Restore the model and call its save_pretrained. Nothing was written."
        )
    return {name: replace(tensor, name=name) for name, tensor in kept.items()}


@dataclass(frozen=True)
class _Fit:
    """How the tensors of one branch fit one class."""

    path: str
    class_name: str
    is_named: bool  # by the config
    model: Model
    missing: list[str]
    unexpected: list[str]
    misshapen: list[str]

    @property
    def placed(self) -> int:
        return len(self.model.weights) - len(self.unexpected)

    @property
    def faults(self) -> int:
        return len(self.missing) + len(self.unexpected) + len(self.misshapen)


def _fitting(source: Source, at: str, given: ModelRecord, origin: str, excluded: Patterns) -> Model:
    library = table.installed(given.library)
    class_names = (
        []
        if library is None
        else list(dict.fromkeys([*filter(None, [given.class_name]), *library.class_names(given.config)]))
    )
    fits: list[_Fit] = []
    for class_name in class_names:
        assert library is not None
        fits += _fits_of(source, at, library, class_name, given, origin, excluded)
        if class_name == class_names[0] and _is_named(given, class_name) and _sound_ones(fits):
            break
    if not fits:
        if given.library and library is None:
            warn(f"{given.library} is not installed, so the weights of {source.name} keep their names, unchecked.")
        return Model(replace(given, is_stored=True), _weights_at(source, at or _only_branch(source), excluded), source)
    sound = _sound_ones(fits)
    if not sound:
        raise _misfit(
            source, max((fit for fit in fits if fit.faults), key=lambda fit: (fit.placed, fit.is_named)), origin
        )
    if len(paths := dict.fromkeys(fit.path for fit in sound)) > 1:
        raise _several(source, paths)
    if len(sound) > 1:
        raise MismatchError(
            f"{source.name} could be any of {listing(fit.class_name for fit in sound)}, and the config in {origin} "
            "names none of them. Set `architectures` there. Nothing was written."
        )
    _check_ranks(source, sound[0].path, excluded)
    return sound[0].model


def _is_named(given: ModelRecord, class_name: str) -> bool:
    return class_name in (given.class_name, *(given.config.get("architectures") or ()), given.config.get("_class_name"))


def _sound_ones(fits: list[_Fit]) -> list[_Fit]:
    """A model without its head fits too, inside the branch of one that has a head. It must not pass for that."""

    def is_inside(fit: _Fit, other: _Fit) -> bool:
        is_below = fit.path != other.path and fit.path.startswith(f"{other.path}." if other.path else "")
        has_as_many = other.placed == fit.placed and (other.is_named or not other.faults)
        return is_below and (other.placed > fit.placed or has_as_many)

    return [fit for fit in fits if not fit.faults and not any(is_inside(fit, other) for other in fits)]


def _fits_of(
    source: Source, at: str, library: Library, class_name: str, given: ModelRecord, origin: str, excluded: Patterns
) -> list[_Fit]:
    from warmstart.frameworks.pretrained.skeletons import skeleton
    from warmstart.frameworks.torch.tracing import Trace

    if (model := skeleton(library, class_name, given.config, origin, len(source.opened.index.tensors))) is None:
        return []
    live, described = model.state_dict(), library.describe(model)
    config = given.config | {key: described.config[key] for key in ("architectures",) if key in described.config}
    record = replace(described, config=config, generation_config=given.generation_config)
    fits = []
    for path in _branches(source, at):
        weights = _tensors_of(source, _entries_at(source, path), path, excluded)
        weights = library.as_live(model, live, weights, Trace(source.name, source.read), has_prefix=True)
        if weights.keys() & live.keys() or path == at:
            harmless = library.leftovers(model, weights.keys() - live.keys())
            order = [*(name for name in live if name in weights), *(name for name in weights if name not in live)]
            weights = {name: replace(weights[name], name=name) for name in order if name not in harmless}
            fits.append(
                _Fit(
                    path,
                    class_name,
                    _is_named(given, class_name),
                    Model(record, weights, source),
                    *faults_of(library, model, record, weights),
                )
            )
    return fits


def faults_of(
    library: Library, model: Any, record: ModelRecord, weights: Weights
) -> tuple[list[str], list[str], list[str]]:
    """Name what a skeleton has and the weights lack, the reverse, and what has another shape."""
    live, quantized = model.state_dict(), {each.name.rpartition(".")[0] for each in quantized_parts(weights.values())}
    stored = {record.ties.get(name, name) for name in weights}
    lacking = {name for name in live if record.ties.get(name, name) not in stored}
    lacking -= library.unstored(model, lacking)

    def is_plain(name: str) -> bool:
        return quantized.isdisjoint(parents(name))

    misshapen = [
        f"{name} is {tensor.shape} and not {tuple(live[name].shape)}"
        for name, tensor in weights.items()
        if name in live and is_plain(name) and tensor.shape != tuple(live[name].shape)
    ]
    unexpected = [name for name in weights if name not in live and is_plain(name)]
    return [name for name in live if name in lacking and is_plain(name)], unexpected, misshapen


def lacking(model: Model) -> list[str]:
    """Name what the class of a model's config needs and its weights lack, as far as the library can tell."""
    library, source = table.installed(model.record.library), model.source
    alone = Source(Index(source.name, "", dict(model.weights), model.weights), source.opened)
    class_name = "" if library is None else next(library.class_names(model.record.config), "")
    fits = [] if library is None else _fits_of(alone, "", library, class_name, model.record, source.name, Patterns(()))
    return fits[0].missing if fits else []


def _branches(source: Source, at: str) -> list[str]:
    """List `at` and the branches in it that may be a whole model. A layer has a number in its name, and is none."""
    of_optimizers = {each for node in optimizers_in(source.index.tree) for each in tensors_in(node["state"])}
    names = entries_under({name: each for name, each in source.index.tensors.items() if each not in of_optimizers}, at)
    sizes: dict[str, int] = {}
    for name in names:
        for parent in parents(name)[:_DEEPEST_BRANCH]:
            sizes[parent] = sizes.get(parent, 0) + 1
    inside = [path for path, count in sizes.items() if count > 1 and not any(map(str.isdecimal, path.split(".")[1:]))]
    inside = [path for path in inside if path.rpartition(".")[2] not in WRAPPERS]
    return [at, *(f"{at}.{path}" if at else path for path in inside)]


def _only_branch(source: Source) -> str:
    if is_flat(source.index.tree):
        return ""
    of_optimizers = {each for node in optimizers_in(source.index.tree) for each in tensors_in(node["state"])}

    def has_weights(node: Node) -> bool:
        return any(
            each.dtype.is_floating and math.prod(each.shape) > 1 for each in set(tensors_in(node)) - of_optimizers
        )

    keys = [key_text(key) for key, node in children(source.index.tree) if has_weights(node)]
    if len(keys) != 1:
        raise _several(source, keys)
    return keys[0]


def _misfit(source: Source, fit: _Fit, origin: str) -> MismatchError:
    lines = [
        f"It lacks {listing(fit.missing)}." if fit.missing else "",
        f"It has {listing(fit.unexpected)}, which that lacks." if fit.unexpected else "",
        f"{listing(fit.misshapen)}." if fit.misshapen else "",
    ]
    where = f" at {printable(fit.path)!r}" if fit.path else ""
    return MismatchError(
        f"{source.name}{where} is not the {printable(fit.class_name)} that the config in {origin} describes (nothing "
        f"was written):{''.join(f'{chr(10)}  {line}' for line in lines if line)}\n"
        "Pass a `base` that has the trained model's own config, as `model.config.save_pretrained` writes it. Leave "
        "out what is no part of the model with `exclude`."
    )
