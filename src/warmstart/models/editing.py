"""What `convert` and `average` do about a model: they keep it whole, and keep its config and its files with it."""

from __future__ import annotations

import dataclasses
import re
from collections import OrderedDict
from dataclasses import dataclass

from msgspec.structs import replace

from warmstart.core.dtype import DType
from warmstart.core.fields import TEXT_KEYS, WHOLE_MODULE
from warmstart.core.index import Index
from warmstart.core.model_record import NAMES, PEFT, RECORD, ModelRecord, Weights, digest_of_names
from warmstart.core.tree import Node, name_tensors
from warmstart.errors import MismatchError, listing, printable, warn
from warmstart.formats.model_files import ADAPTER_CONFIG, CONFIG, OF_PEFT, USUAL_NAMES
from warmstart.models import adapters, finding, fitting, naming
from warmstart.models.folders import Files, folder_at
from warmstart.models.ranks import check_ranks
from warmstart.models.release import Release, WeightFiles, as_json, release_of, with_dtype
from warmstart.models.source import Model, Source, is_flat
from warmstart.stores.paths import ReadablePath
from warmstart.transforms.stage import Transform

_ABOUT_THE_TREE = ("format", *TEXT_KEYS, *WHOLE_MODULE)  # keys of the metadata that any branch of it needs
_A_LAYER = re.compile(r"\w+\.weight")  # at the top, it shows that all the names are one module's
_NAME_A_FILE = "To take a part, make the target a file such as part.safetensors. Nothing was written."


@dataclass(frozen=True)
class Destination:
    """What matters about a target."""

    is_a_folder: bool
    file_name: str
    is_safetensors: bool
    has_ties: bool  # as a file of ours does, of which other readers see only the first name

    @property
    def passes_for_a_model(self) -> bool:
        return self.is_a_folder or self.file_name in USUAL_NAMES


@dataclass(frozen=True)
class Edited:
    source: Source
    index: Index
    record: ModelRecord | None  # if the result is one whole model


def edited(source: Source, transform: Transform, destination: Destination) -> Edited:
    is_published = bool(transform.at)
    if transform.at in (source.index.details.parts or ()):
        source, transform = source.of_part(str(transform.at)), dataclasses.replace(transform, at=None)
    transform = dataclasses.replace(transform, at=source.branch_for(transform.at))
    index = source.index
    check_ranks(index, transform.takes, is_a_model=is_published)
    if index.details.unread and not transform.narrows:
        warn(f"{index.name} also holds {listing(index.details.unread)}, which this does not read or convert.")
    if destination.passes_for_a_model and transform.at:
        _refuse_a_part(source, transform.at)
    if is_published:
        metadata = {key: text for key, text in index.metadata.items() if key in _ABOUT_THE_TREE}
        index = dataclasses.replace(index, metadata=metadata | source.metadata_of_the_weights())
    takes_stored_names = destination.passes_for_a_model or (is_published and destination.is_safetensors)
    recorded = finding.recorded_at(source, transform.at) if takes_stored_names else None
    if recorded and recorded.is_unchanged and transform.drops_wrappers and not transform.edits_names:
        model = _for(destination, finding.recorded_model(source, recorded))
        tree, tensors = Transform(dtype=transform.dtype, is_written=True).apply(*_state_dict_of(model), index.name)
        return Edited(source, dataclasses.replace(index, tree=tree, tensors=tensors), model.record)
    is_a_model = not transform.at and destination.passes_for_a_model and source.is_a_models_folder
    before = (
        {name: replace(tensor) for name, tensor in index.tensors.items()} if is_a_model or index.details.parts else {}
    )
    tree, tensors = transform.apply(index.tree, index.tensors, index.name)
    index = dataclasses.replace(index, tree=tree, tensors=tensors)
    if destination.passes_for_a_model and not transform.at and not before.keys() <= tensors.keys():
        _refuse_a_loss(source, before, tensors)
    return Edited(source, index, source.home.record() if is_a_model and source.home else None)


def _for(destination: Destination, model: Model) -> Model:
    """Only an adapter's own file has no place for the weights beneath it. A folder gets that file later."""
    if not model.record.adapters:
        stored = naming.as_stored(model)
        return _with_its_ties(stored) if destination.has_ties else stored
    if destination.file_name not in OF_PEFT or len(model.record.adapters) > 1:
        return model
    (adapter,) = adapters.stored_adapters(model).values()
    return Model(replace(model.record, is_stored=True), adapter.weights, model.source)


def _with_its_ties(model: Model) -> Model:
    """`load_state_dict` needs both names."""
    weights = model.weights
    ties = {name: weights[kept] for name, kept in model.record.ties.items() if kept in weights and name not in weights}
    return Model(model.record, weights | ties, model.source)


def _state_dict_of(model: Model) -> tuple[Node, Weights]:
    tree: OrderedDict[str, Node] = OrderedDict((name, replace(tensor)) for name, tensor in model.weights.items())
    vars(tree)["_metadata"] = OrderedDict({"": {RECORD: model.record.encoded(), NAMES: digest_of_names(tree)}})
    return tree, name_tensors(tree)


def _refuse_a_part(source: Source, at: str) -> None:
    has_a_head = is_flat(source.index.tree) and any(map(_A_LAYER.fullmatch, source.index.tensors))
    paths = [""] if source.is_one_model or has_a_head else [each.path for each in source.records]
    for prefix in (f"{path}." if path else "" for path in paths):
        lost = [
            name for name in source.index.tensors if name.startswith(prefix) and not f"{name}.".startswith(f"{at}.")
        ]
        if lost and at.startswith(prefix) and any(name.startswith(f"{at}.") for name in source.index.tensors):
            raise MismatchError(
                f"{source.name}: {printable(at)!r} is only a part of the model, which would lose {listing(lost)}. "
                f"{_NAME_A_FILE}"
            )


def _refuse_a_loss(source: Source, before: Weights, after: Weights) -> None:
    """Only the model's class can tell a weight from a leftover."""
    if source.index.details.parts or (source.home is not None and source.home.record().adapters):
        lost = [name for name in before if name not in after]
    else:
        assert source.home is not None
        lacked, lacks = (fitting.lacking(Model(source.home.record(), each, source)) for each in (before, after))
        lost = [name for name in lacks if name not in lacked]
    if lost:
        raise MismatchError(
            f"{source.name}: the model that its config describes would lose {listing(lost)}. {_NAME_A_FILE}"
        )


def release_for(edited: Edited, dtype: DType | None) -> Release | None:
    """Give the folder that the result is, or None if it is only tensors."""
    source, index = edited.source, edited.index
    if edited.record is not None:
        return release_of(
            Model(edited.record, index.tensors, source), dtype, source.home.other_files() if source.home else {}
        )
    parts = index.details.parts or ()
    if source.home is None or not parts or source.part or index.top_level.keys() != set(parts):
        return None
    release = Release(files=source.home.other_files())
    for part in parts:
        of_part, folder = Source(index, source.opened).of_part(part), source.home.below(part)
        release.add(
            part, release_of(Model(folder.record(), of_part.index.tensors, of_part), dtype, folder.other_files())
        )
    return release


def release_beside(place: ReadablePath, index: Index, dtype: DType | None) -> Release:
    """Take tensors that go to a model's folder for that model's new weights, so its config must have their dtype."""
    if not any(place.child(name).is_file() for name in (CONFIG, ADAPTER_CONFIG)) or not is_flat(index.tree):
        return Release()
    folder = folder_at(place)
    config = with_dtype(folder.config, index.tensors.values(), dtype)
    files: Files = {} if config == folder.config or not folder.library_of_the_config else {CONFIG: as_json(config)}
    is_an_adapter = folder.library == PEFT and any(name.startswith("base_model.") for name in index.tensors)
    library = PEFT if is_an_adapter else folder.library_of_the_config
    return Release({"": WeightFiles(library, index.tensors)} if library else {}, {} if is_an_adapter else files)


def check_are_of_one_adapter(sources: list[Source]) -> None:
    """The same tensors make another change under another scale."""
    scales = set()
    for source in sources:
        records = [each.record for each in source.records]
        records += [source.home.record()] if source.is_a_models_folder and source.home else []
        configs = [config for record in records for config in record.adapters.values()]
        if configs:
            scales.add(
                repr([[config.get(key) for key in ("lora_alpha", "alpha_pattern", "use_rslora")] for config in configs])
            )
    if len(scales) > 1:
        raise MismatchError(
            "the sources' adapters are scaled differently, so their tensors have no mean. Export each source with "
            "merge=True, and average those. Nothing was written."
        )
