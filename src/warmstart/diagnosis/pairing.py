"""Decides what `diff` compares: a model under the names of its release, and each rank's own state."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from warmstart.api.loading import Checkpoint
from warmstart.core.index import Index
from warmstart.core.model_record import PEFT, Config
from warmstart.core.tensor import view_key
from warmstart.core.tree import Node, NodeMapping, join, map_tensors, name_tensors
from warmstart.errors import Error, UnsupportedError
from warmstart.formats.model_files import ADAPTER_CONFIG, CONFIG
from warmstart.models import adapters, naming
from warmstart.models.finding import NOTHING, bare, find_model
from warmstart.models.folders import GENERATION_CONFIG, ModelFolder
from warmstart.models.pipelines import trained_parts
from warmstart.models.ranks import by_rank
from warmstart.models.release import inside
from warmstart.models.source import Model, Source, is_flat
from warmstart.transforms import casting

_FOLLOW_THE_FILES = (
    "dtype",
    "torch_dtype",
    "transformers_version",
    "_diffusers_version",
    "peft_version",
    "_name_or_path",
    "_from_model_config",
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
        if _is_a_release(release) and not _is_a_release(trained) and (models := _as_released(trained, release, at)):
            sides = [
                _of_models(checkpoint, models, release, dtype)
                if source is trained
                else _of_a_release(checkpoint, release, models, dtype)
                for checkpoint, source in zip(checkpoints, sources)
            ]
            yield Pair((sides[0], sides[1]))
            return
    have_configs = all(source.is_a_models_folder and not source.branch_for(at) for source in sources)

    def pair(rank: int, names: set[str] | None) -> Pair:
        sides = []
        for checkpoint, source in zip(checkpoints, sources):
            index = source.index if not rank or source.index.of_rank is None else source.index.of_rank(rank)
            may_be_wrapped = not source.is_a_models_folder and (bool(at) or hasattr(index.tree, "_metadata"))
            view, unseen = _showing(checkpoint, index, index.tree, dtype), list(index.names_by_rank)
            values = _configs_beside(source) if have_configs else {}
            sides.append(Side(view, source.branch_for(at), values, unseen=unseen, may_be_wrapped=may_be_wrapped))
        return Pair((sides[0], sides[1]), rank, names)

    yield pair(0, None)
    differing = [source.index for source in sources if source.index.of_rank and source.index.details.per_rank_state]
    names = {name for index in differing for name in by_rank(index)}
    for rank in range(1, max((index.details.ranks or 1 for index in differing), default=1)):
        yield pair(rank, names)


def _is_a_release(source: Source) -> bool:
    if source.records:
        return is_flat(source.index.tree) and all(each.record.is_stored for each in source.records)
    return source.is_a_models_folder or bool(source.index.details.parts)


def _as_released(trained: Source, release: Source, at: str | None) -> dict[str, Model]:
    """Give the checkpoint's model under "", or its parts of a pipeline. If none is known, tensors are compared."""
    home = release.home if release.is_a_models_folder or release.index.details.parts else None
    if not trained.records and (home is None or not (home.library_of_the_config or home.is_a_pipeline)):
        return {}
    try:
        if home is None or not home.is_a_pipeline:
            return {"": _as_stored_in(home, find_model(trained, at, home))}
        parts = trained_parts(trained, at, home, NOTHING)
        return {part: _as_stored_in(home.below(part), model) for part, model in parts.items()}
    except Error as error:
        if trained.records and not (at and at not in {bare(each.path) for each in trained.records}):
            error.args = (str(error).removesuffix(" Nothing was written."),)
            raise
    return {}


def _as_stored_in(folder: ModelFolder | None, model: Model) -> Model:
    adapted = model.record.adapters
    if not adapted:
        return naming.as_stored(model)
    if folder is not None and folder.library != PEFT:
        if adapters.needs_its_base(model):
            raise UnsupportedError(
                f"{model.source.name} is quantized, and lacks the weights that were merged into {folder.place.name}. "
                "Export it to another folder with the same base, and compare the two."
            )
        return naming.as_stored(adapters.merged(model, None, None))
    name = folder.place.base_name if folder and folder.place.base_name in adapted else next(iter(adapted))
    config, weights = adapters.stored_adapters(model)[name]
    return Model(replace(model.record, adapters={name: config}), weights, model.source)


def _of_models(checkpoint: Checkpoint, models: dict[str, Model], release: Source, dtype: object) -> Side:
    tree: NodeMapping = {}
    values = {}
    for part, model in models.items():
        tree.update({join(part or None, name): tensor for name, tensor in model.weights.items()})
        record = model.record
        if record.adapters:
            configs = {ADAPTER_CONFIG: next(iter(record.adapters.values()))}
        else:
            configs = {CONFIG: record.config, GENERATION_CONFIG: record.generation_config or {}}
        values.update({inside(part, name): _settings(config) for name, config in configs.items() if config})
    has_configs = release.is_a_models_folder or release.index.details.parts
    view = _showing(checkpoint, checkpoint._index, tree, dtype)
    return Side(view, None, values if has_configs else {}, is_its_model=True)


def _of_a_release(checkpoint: Checkpoint, release: Source, models: dict[str, Model], dtype: object) -> Side:
    tree: NodeMapping = {}
    values = {}
    for part, model in models.items():
        source = release.of_part(part) if part else release
        tree.update({join(part or None, name): tensor for name, tensor in source.index.tensors.items()})
        configs = _configs_beside(source)
        if model.record.generation_config is None or model.record.adapters:  # the base may have given one
            configs.pop(GENERATION_CONFIG, None)
        values.update({inside(part, name): config for name, config in configs.items()})
    return Side(_showing(checkpoint, release.index, tree, dtype), None, values)


def _configs_beside(source: Source) -> dict[str, Config]:
    if (home := source.home) is None or not source.is_a_models_folder:
        return {}
    configs = {
        name: _settings(home.json_in(name)) for name in (CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG) if home.has(name)
    }
    loaded_as = home.config.get("dtype") or home.config.get("torch_dtype")
    if loaded_as and loaded_as not in {each.dtype.name for each in source.index.tensors.values()}:
        configs[CONFIG]["dtype"] = loaded_as  # which is not that of the weights
    return configs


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
