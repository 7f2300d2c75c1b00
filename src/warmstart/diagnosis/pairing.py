"""Decides what `diff` compares: a model under the names of its release, and each rank's own state."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from warmstart.api.loading import Checkpoint
from warmstart.core.index import Index
from warmstart.core.model_record import PEFT, Config
from warmstart.core.tensor import view_key
from warmstart.core.tree import Node, map_tensors, name_tensors
from warmstart.errors import Error
from warmstart.formats.model_files import ADAPTER_CONFIG, CONFIG
from warmstart.models import adapters, naming
from warmstart.models.finding import find_model
from warmstart.models.ranks import by_rank
from warmstart.models.source import Model, Source, is_flat
from warmstart.transforms import casting

_FOLLOW_THE_FILES = (
    "dtype",
    "torch_dtype",
    "transformers_version",
    "_diffusers_version",
    "peft_version",
    "_name_or_path",
)


@dataclass(frozen=True)
class Side:
    checkpoint: Checkpoint
    at: str | None  # the branch that is still to be taken
    values: dict[str, Any] = field(default_factory=dict)  # besides the checkpoint's own
    unseen: list[str] = field(default_factory=list)  # other ranks' values under these names cannot be read
    is_its_model: bool = False
    may_be_wrapped: bool = False  # in a release, the names of torch.compile or DDP are a fault

    @property
    def ties(self) -> list[list[str]]:
        groups: dict[object, list[str]] = {}
        for name, tensor in self.checkpoint._index.tensors.items():
            groups.setdefault(view_key(tensor), []).append(name)
        return [names for names in groups.values() if len(names) > 1]


@dataclass(frozen=True)
class Pair:
    sides: tuple[Side, Side]
    rank: int = 0
    names: set[str] | None = None  # the only ones to compare, as the checkpoints spell them


def pairs_of(first: Checkpoint, second: Checkpoint, at: str | None, dtype: object) -> Iterator[Pair]:
    """Yield the pair that a single process sees, and then one for each other rank that saved something of its own."""
    checkpoints = first, second
    one, other = sources = [Source.of(each._opened) for each in checkpoints]
    for trained, release in ((one, other), (other, one)):
        if _is_a_release(release) and not _is_a_release(trained) and (model := _as_released(trained, release, at)):
            sides = [
                _of_a_model(checkpoint, model, release, dtype)
                if source is trained
                else _of_a_release(checkpoint, release, model, dtype)
                for checkpoint, source in zip(checkpoints, sources)
            ]
            yield Pair((sides[0], sides[1]))
            return

    def pair(rank: int, names: set[str] | None) -> Pair:
        sides = []
        for checkpoint, source in zip(checkpoints, sources):
            index = source.index if not rank or source.index.of_rank is None else source.index.of_rank(rank)
            may_be_wrapped = not source.is_a_models_folder and (bool(at) or hasattr(index.tree, "_metadata"))
            view, unseen = _showing(checkpoint, index, index.tree, dtype), list(index.names_by_rank)
            sides.append(Side(view, source.branch_for(at), unseen=unseen, may_be_wrapped=may_be_wrapped))
        return Pair((sides[0], sides[1]), rank, names)

    yield pair(0, None)
    differing = [source.index for source in sources if source.index.of_rank and source.index.details.per_rank_state]
    names = {name for index in differing for name in by_rank(index)}
    for rank in range(1, max((index.details.ranks or 1 for index in differing), default=1)):
        yield pair(rank, names)


def _is_a_release(source: Source) -> bool:
    if source.records:
        return is_flat(source.index.tree) and all(each.record.is_stored for each in source.records)
    return source.is_a_models_folder


def _as_released(trained: Source, release: Source, at: str | None) -> Model | None:
    """Give None if no export could be made of it. Its tensors are then compared as they are."""
    home = release.home if release.is_a_models_folder else None
    with contextlib.suppress(Error):
        if not trained.records and (home is None or not home.library_of_the_config):
            return None
        model = find_model(trained, at, home)
        if not model.record.adapters:
            return naming.as_stored(model)
        if home is not None and home.library != PEFT and not adapters.needs_its_base(model):
            return naming.as_stored(adapters.merged(model, None, None))
        name = (
            home.place.base_name
            if home and home.place.base_name in model.record.adapters
            else next(iter(model.record.adapters))
        )
        config, weights = adapters.stored_adapters(model)[name]
        return Model(replace(model.record, adapters={name: config}), weights, trained)
    return None


def _of_a_model(checkpoint: Checkpoint, model: Model, release: Source, dtype: object) -> Side:
    config = next(iter(model.record.adapters.values()), model.record.config)
    values = {_config_name(model): _settings(config)} if release.is_a_models_folder else {}
    return Side(_showing(checkpoint, model.source.index, dict(model.weights), dtype), None, values, is_its_model=True)


def _of_a_release(checkpoint: Checkpoint, release: Source, model: Model, dtype: object) -> Side:
    name, home = _config_name(model), release.home
    values = {name: _settings(home.json_in(name))} if home and release.is_a_models_folder else {}
    return Side(_showing(checkpoint, release.index, release.index.tree, dtype), None, values)


def _config_name(model: Model) -> str:
    return ADAPTER_CONFIG if model.record.adapters else CONFIG


def _settings(config: Config) -> Config:
    def plain(key: str, item: Any) -> Any:
        is_a_set = key.endswith(("_modules", "_parameters")) and isinstance(item, list)
        return _settings(item) if isinstance(item, dict) else sorted(item, key=str) if is_a_set else item

    return {key: plain(key, item) for key, item in config.items() if key not in _FOLLOW_THE_FILES}


def _showing(checkpoint: Checkpoint, index: Index, tree: Node, dtype: object) -> Checkpoint:
    if tree is checkpoint._index.tree and dtype is None:
        return checkpoint
    name_tensors(tree := map_tensors(tree, replace))
    if dtype is not None:
        tree = casting.cast_tree(tree, casting.floating_dtype(dtype), is_written=True)
    return checkpoint._showing(dataclasses.replace(index, tree=tree, tensors=name_tensors(tree)))
