"""What a save notes of a transformers, diffusers or peft model, so that its folder can be written without the model.

The note lies in the `_metadata` of the model's state_dict. It adds no name, and goes wherever that branch goes.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import msgspec
import xxhash

from warmstart.core.tensor import Tensor
from warmstart.core.tree import Node, NodeMapping, children, is_mapping, join

RECORD, NAMES = "warmstart.model", "warmstart.names"  # keys of a submodule's entry in the metadata
TRANSFORMERS, DIFFUSERS, PEFT = "transformers", "diffusers", "peft"
ADAPTED = "base_model.model."  # starts the adapted model's names, in a PeftModel and in an adapter's file

T = TypeVar("T")
Config = dict[str, Any]
Weights = dict[str, Tensor]


class ModelRecord(msgspec.Struct, omit_defaults=True, frozen=True):
    """With adapters, the other fields describe the model beneath them. If that is of no library, they are empty."""

    library: str = ""
    class_name: str = ""  # the library's own class that the model is or extends, if there is one
    config: Config = {}
    generation_config: Config | None = None
    ties: dict[str, str] = {}  # each name that is not stored, with the one that is stored for it
    unsaved: list[str] = []
    in_float32: dict[str, list[str]] = {}  # by dtype, globs of the names that the library does not round to it
    conversions: list[str] = []  # stand for the library's rules that give the stored names
    parameters: int = 0
    adapters: dict[str, Config] = {}
    active_adapters: list[str] = []
    merged_adapters: list[str] = []  # the weights had these in them already
    has_resized_embeddings: bool = False
    is_stored: bool = False  # the names are already those of the library's files

    def encoded(self) -> str:
        return json.dumps(msgspec.to_builtins(self), separators=(",", ":"))  # which, unlike msgspec, keeps infinity


class StoredAdapter(NamedTuple):
    config: Config
    weights: Weights


class Recorded(NamedTuple):
    """A model in a tree."""

    branch: str  # the dotted name of the state_dict that it lies in
    within: str  # and its own name there
    state_dict: NodeMapping
    record: ModelRecord
    is_unchanged: bool  # it has the names and shapes that it was recorded with

    @property
    def path(self) -> str:
        return ".".join(filter(None, [self.branch, self.within]))


def entries_under(state_dict: Mapping[Any, T], within: str) -> dict[str, T]:
    prefix = f"{within}." if within else ""
    return {
        key[len(prefix) :]: value for key, value in state_dict.items() if type(key) is str and key.startswith(prefix)
    }


def digest_of_names(entries: Mapping[str, Node]) -> str:
    lines = sorted(f"{name} {value.shape if type(value) is Tensor else ''}" for name, value in entries.items())
    return xxhash.xxh3_64_hexdigest("\n".join(lines).encode(errors="replace"))


def records_in(node: Node, branch: str | None = None) -> Iterator[Recorded]:
    metadata: Any = getattr(node, "_metadata", None)
    if is_mapping(node) and is_mapping(metadata):
        for within, entry in metadata.items():
            if type(within) is str and type(entry) is dict and type(text := entry.get(RECORD)) is str:
                record = msgspec.convert(json.loads(text), ModelRecord)
                if entries := entries_under(node, within):
                    yield Recorded(branch or "", within, node, record, entry.get(NAMES) == digest_of_names(entries))
        return
    for key, child in children(node):
        if type(child) is not Tensor:
            yield from records_in(child, join(branch, key))
