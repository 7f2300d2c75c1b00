"""An open checkpoint with the folder around it, and a model that has been found there."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from warmstart.core.fields import optimizers_in
from warmstart.core.index import Index
from warmstart.core.model_record import ModelRecord, Recorded, Weights, entries_under, records_in
from warmstart.core.patterns import Patterns
from warmstart.core.tensor import ReadRequest, Tensor
from warmstart.core.tree import Node, is_mapping, map_tensors, name_tensors, tensors_in
from warmstart.engine import fill
from warmstart.engine.digests import digest_of
from warmstart.engine.gather import Gatherer
from warmstart.engine.reader import Reader
from warmstart.errors import MismatchError, UnsupportedError, listing, parsing
from warmstart.formats.model_files import ADAPTER_CONFIG, CONFIG
from warmstart.models.folders import ModelFolder, home_of
from warmstart.series.names import OF_ACCELERATE
from warmstart.series.opening import Opened
from warmstart.stores.paths import ReadablePath
from warmstart.transforms import selection, unwrapping

_OF_TORCHAO = "tensor_names"  # lists the other keys of the metadata that say how to put its tensors together


def is_flat(tree: Node) -> bool:
    return is_mapping(tree) and bool(tree) and all(type(each) is Tensor for each in tree.values())


@dataclass(frozen=True)
class Model:
    record: ModelRecord
    weights: Weights  # each tensor's own name is the one that it has in the live model, if that is known
    source: Source
    groups: Sequence[Collection[str]] = ()  # of names that go in one shard


@dataclass
class Source:
    index: Index
    opened: Opened
    part: str | None = None  # of a pipeline, if the index has only that

    @classmethod
    def of(cls, opened: Opened) -> Source:
        return cls(opened.index, opened)

    @property
    def name(self) -> str:
        return self.index.name

    @cached_property
    def home(self) -> ModelFolder | None:
        home = home_of(self.opened.place, self.opened.folders)
        return home.below(self.part) if home and self.part else home

    @cached_property
    def records(self) -> list[Recorded]:
        with parsing(self.name, "the record of its model"):
            return list(records_in(self.index.tree))

    @property
    def is_a_models_folder(self) -> bool:
        """Tell whether it is all the weights of the model whose config lies beside it."""
        home = self.home
        if home is None or not is_flat(self.index.tree) or home.has(OF_ACCELERATE):  # which saves the live names
            return False
        return home.has(CONFIG) or home.has(ADAPTER_CONFIG)

    @property
    def is_one_model(self) -> bool:
        if any(each.path == "" for each in self.records):
            return True
        return self.is_a_models_folder or (
            is_flat(self.index.tree) and self.home is not None and self.home.is_a_trainers
        )

    def branch_for(self, at: str | None) -> str | None:
        """`model` means the model, though one that is stored alone may also have a submodule of that name."""
        return None if not at or (at == "model" and self.is_one_model) else at

    def of_part(self, part: str) -> Source:
        tree = map_tensors(selection.branch(self.index.tree, part, self.name), replace)
        details = replace(self.index.details, parts=None)
        return Source(
            dataclasses.replace(self.index, tree=tree, tensors=name_tensors(tree), details=details), self.opened, part
        )

    def outside_optimizers(self) -> Weights:
        of_optimizers = {each for node in optimizers_in(self.index.tree) for each in tensors_in(node["state"])}
        return {name: each for name, each in self.index.tensors.items() if each not in of_optimizers}

    def weights_at(self, path: str, excluded: Patterns) -> Weights:
        return self.weights_of(dict(entries_under(self.index.tensors, path)), path, excluded)

    def weights_of(self, entries: dict[str, Node], path: str, excluded: Patterns) -> Weights:
        """Give the entries of the model at a path as tensors of their own, without the names of its wrappers."""
        bare: Any = unwrapping.unwrapped(entries, path, self._verdicts, self.name, guesses=False)
        kept = {name: node for name, node in bare.items() if not excluded.cover(name)}
        if others := [name for name, node in kept.items() if type(node) is not Tensor]:
            raise UnsupportedError(
                f"{self.name}: {listing(others)} are not plain tensors, and only their library can write them to a "
                "model's file. Restore the model and call its save_pretrained. Nothing was written."
            )
        return {name: replace(tensor, name=name) for name, tensor in kept.items()}

    @cached_property
    def _verdicts(self) -> dict[str, bool]:
        return unwrapping.verdicts_in(self.index.tree)

    def lies_in(self, folder: ReadablePath) -> bool:
        places = [*self.opened.folders, *([self.home.place] if self.home else [])]
        return folder.identity() in {place.identity() for place in places}

    def read(self, jobs: list[ReadRequest]) -> None:
        fill.read(jobs, Reader(self.index))

    def digest(self, tensor: Tensor) -> str:
        return digest_of(tensor, Gatherer(Reader(self.index)))

    def metadata_of_the_weights(self) -> dict[str, str]:
        """Give the part of the metadata without which the weights cannot be read."""
        metadata = self.index.metadata
        if _OF_TORCHAO not in metadata:
            return {}
        with parsing(self.name, "its metadata"):
            keys = {_OF_TORCHAO, *json.loads(metadata[_OF_TORCHAO])}
        return {key: text for key, text in metadata.items() if key in keys}


def several_models(source: Source, paths: Iterable[str]) -> MismatchError:
    return MismatchError(
        f"{source.name} holds several models: {listing(paths)}. Name one with `at`. Nothing was written."
    )
