"""Finds the model in a checkpoint: by what the save recorded, or else by a config."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from warmstart.core.model_record import ADAPTED, ModelRecord, Recorded, entries_under
from warmstart.core.patterns import WRAPPERS, Patterns, parents
from warmstart.core.tensor import view_key
from warmstart.core.tree import Node, children, has_tensors, key_text, tensors_in
from warmstart.errors import MismatchError, listing, printable, require
from warmstart.formats.model_files import ADAPTER_CONFIG, USUAL_NAMES
from warmstart.frameworks.pretrained import table
from warmstart.models import adapters, fitting
from warmstart.models.folders import DEFAULT_ADAPTER, ModelFolder
from warmstart.models.ranks import check_ranks
from warmstart.models.source import Model, Source, is_flat, several_models
from warmstart.series.names import OF_ACCELERATE
from warmstart.series.opening import Opened
from warmstart.transforms import selection

NOTHING = Patterns(())
_OF_ACCELERATE = re.compile(r"(pytorch_)?model(_\d+)?\.(safetensors|bin)")


def find_model(source: Source, at: str | None, base: ModelFolder | None, excluded: Patterns = NOTHING) -> Model:
    at = source.branch_for(at)
    if at is not None:
        selection.branch(source.index.tree, at, source.name)
    _refuse_one_of_accelerates(source)
    recorded = _the_recorded_one(source, at)
    if recorded is not None and recorded.is_unchanged and (recorded.record.adapters or not excluded):
        return recorded_model(source, recorded, excluded)
    if recorded is None and at is None and source.is_a_models_folder and source.home is not None:
        own = source.home.record()
        if own.adapters or not excluded:
            return Model(own, source.weights_at("", excluded), source)
    if recorded is None and (path := _adapted_branch(source, at)) is not None:
        return _with_its_adapter(source, path, base, excluded)
    errors, branch = [], (at or "") if recorded is None else recorded.path
    for given, origin in _configs(source, recorded, base):
        try:
            return _by_its_config(source, branch, given, origin, base, excluded)
        except MismatchError as error:
            errors.append(error)
    if errors:
        raise errors[0]
    raise MismatchError(
        f"{source.name} does not say what model it is of. Pass `base`, the folder of the model that it started from, "
        "or any folder that has its config.json. For the weights alone, use convert. Nothing was written."
    )


def recorded_model(source: Source, recorded: Recorded, excluded: Patterns = NOTHING) -> Model:
    _check_ranks(source, recorded.path, excluded)
    entries = entries_under(recorded.state_dict, recorded.within)
    return Model(recorded.record, source.weights_of(entries, recorded.path, excluded), source)


def recorded_at(source: Source, at: str | None) -> Recorded | None:
    """Give the recorded model that is all of a branch."""
    for each in source.records:
        if each.path == (at or "") or (bare(each.path) == (at or "") and not _beside(source.index.tree, each.path)):
            return each
    return None


def _the_recorded_one(source: Source, at: str | None) -> Recorded | None:
    named = [each for each in source.records if at is not None and bare(each.path) == bare(at)]
    inside = named or [each for each in source.records if at is None or bare(each.path).startswith(f"{at}.")]
    distinct: dict[object, Recorded] = {}
    for each in sorted(inside, key=lambda each: bool(_beside(source.index.tree, each.path))):
        views = frozenset(map(view_key, tensors_in(entries_under(each.state_dict, each.within))))
        distinct.setdefault(views, each)  # an average may also hold the model that it follows
    if len(distinct) > 1:
        raise several_models(source, [bare(each.path) for each in distinct.values()])
    found = next(iter(distinct.values()), None)
    if found is not None and not (named and at != found.branch):
        _refuse_a_part(source, found.path)
    return found


def _configs(source: Source, recorded: Recorded | None, base: ModelFolder | None) -> Iterator[tuple[ModelRecord, str]]:
    if recorded is not None:
        yield recorded.record, source.name
    for folder in filter(None, (source.home, base)):
        if folder.library_of_the_config or (folder is base and folder.config):
            yield ModelRecord(folder.library_of_the_config, config=folder.config), folder.place.name
    if recorded is None:  # the branch may be a plain copy of another's weights, as an average's is
        yield from ((each.record, source.name) for each in source.records if not each.record.adapters)


def _refuse_one_of_accelerates(source: Source) -> None:
    """Its folder stands for the first of its models."""
    home = source.home
    if home is None or not source.opened.folders or not home.has(OF_ACCELERATE):
        return
    if len(models := list(filter(_OF_ACCELERATE.fullmatch, home.listing.files))) > 1:
        raise MismatchError(f"{home.place.name} holds several models: {listing(models)}. Name one of those files.")


def _adapted_branch(source: Source, at: str | None) -> str | None:
    """Find a peft model by its names, where nothing was recorded."""
    names = entries_under(source.outside_optimizers(), at or "")
    starts = {name.partition(ADAPTED)[0] for name in names if ADAPTED in name and ".base_layer." in name}
    paths = sorted(".".join(filter(None, [at, start.removesuffix(".")])) for start in starts)
    if len(paths) > 1:
        raise several_models(source, paths)
    return paths[0] if paths else None


def _with_its_adapter(source: Source, path: str, base: ModelFolder | None, excluded: Patterns) -> Model:
    folders = list(filter(None, (source.home, base)))
    if not (settings := next(filter(None, (each.json_in(ADAPTER_CONFIG) for each in folders)), None)):
        raise MismatchError(
            f"{source.name} has a peft model, but not its adapter's config. Write that to the folder that you pass as "
            "`base`, with model.peft_config['default'].save_pretrained(folder). Nothing was written."
        )
    _check_ranks(source, path, excluded)
    folder = next((each for each in folders if each.library_of_the_config), None)
    given = ModelRecord(folder.library_of_the_config, config=folder.config) if folder else ModelRecord()
    model = Model(
        replace(given, adapters={DEFAULT_ADAPTER: settings}, active_adapters=[DEFAULT_ADAPTER]),
        source.weights_at(path, excluded),
        source,
    )
    return adapters.with_its_class(model)


def _by_its_config(
    source: Source, at: str, given: ModelRecord, origin: str, base: ModelFolder | None, excluded: Patterns
) -> Model:
    if (fit := fitting.best_fit(source, at, given, origin, excluded)) is not None:
        path, model = fit.path, fit.model
    else:
        if given.library and table.installed(given.library) is None:
            require(given.library, given.library)  # or nothing would tell that these weights are that model's
        path = _named_as_in(base, source, at or _only_branch(source))
        model = Model(replace(given, is_stored=True), source.weights_at(path, excluded), source)
    if path != at:
        _refuse_a_part(source, path)
    _check_ranks(source, path, excluded)
    return model


def _named_as_in(base: ModelFolder | None, source: Source, path: str) -> str:
    """For a class with its own code, only the base's weights show that the model lies deeper, inside another module."""
    if base is None or not any(map(base.has, USUAL_NAMES)):
        return path
    with Opened(base.place) as index:
        stored = set(index.tensors)
    names = entries_under(source.outside_optimizers(), path)
    starts = [(name, start) for name in names for start in ("", *(f"{each}." for each in parents(name)))]
    counts = Counter(start for name, start in starts if name.removeprefix(start) in stored)
    best = max(counts, key=counts.__getitem__, default="")
    return ".".join(filter(None, [path, best.removesuffix(".")]))


def _only_branch(source: Source) -> str:
    if is_flat(source.index.tree):
        return ""
    weights = {
        each for each in source.outside_optimizers().values() if each.dtype.is_floating and math.prod(each.shape) > 1
    }
    keys = [key_text(key) for key, node in children(source.index.tree) if not weights.isdisjoint(tensors_in(node))]
    if len(keys) != 1:
        raise several_models(source, keys)
    return keys[0]


def bare(path: str) -> str:
    """Spell the name of a model as its user would, who does not think of DDP or torch.compile."""
    parts = [part for part in path.split(".") if part not in WRAPPERS]
    while parts[-1:] == ["module"]:
        parts.pop()
    return ".".join(parts)


def _beside(node: Node, path: str) -> list[str]:
    """Name the other weights in the state_dict that has a model as a part. A count, as an average's, is none."""
    entries = {key_text(key): child for key, child in children(node)}
    if not path or path in entries:
        return []
    for key, child in entries.items():
        if path.startswith(f"{key}.") and has_tensors(child):
            return _beside(child, path[len(key) + 1 :])
    others = {key: child for key, child in entries.items() if not key.startswith(f"{path}.")}
    return [
        key for key, child in others.items() if any(each.dtype.is_floating and each.shape for each in tensors_in(child))
    ]


def _refuse_a_part(source: Source, path: str) -> None:
    if others := _beside(source.index.tree, path):
        raise MismatchError(
            f"in {source.name}, the module around {printable(path)} also has {listing(others)}, which that model's "
            f"folder has no place for. To export it without those, pass at={printable(path)!r}. To keep them, use "
            "convert. Nothing was written."
        )


def _check_ranks(source: Source, path: str, excluded: Patterns) -> None:
    prefix = f"{path}." if path else ""

    def is_taken(name: str) -> bool:
        return name.startswith(prefix) and not excluded.cover(name.removeprefix(prefix))

    check_ranks(source.index, is_taken, is_a_model=True)
