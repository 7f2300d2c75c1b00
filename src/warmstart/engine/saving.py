"""What a save is given: a tree whose tensors may be live, a snapshot or in another file, and where it goes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from warmstart.core.bases import Sharded, check_tiling
from warmstart.core.tensor import Tensor, Traits
from warmstart.core.tree import Node
from warmstart.engine import shards
from warmstart.engine.folder import FolderWrite
from warmstart.engine.progress import Progress
from warmstart.engine.reader import Reader
from warmstart.errors import FormatError, UnsupportedError, printable
from warmstart.formats.native import codec
from warmstart.formats.native import file as native
from warmstart.formats.native.folder_index import FolderManifest
from warmstart.formats.native.layout import Layout, plan_layout
from warmstart.stores import locate
from warmstart.stores.locks import Lock


@dataclass(slots=True)
class Content:
    """What is saved. The entries may be swapped for copies; the tree only names them."""

    tree: Node
    layout: Layout
    traits: Traits
    frozen: frozenset[str] = frozenset()  # entries that training is not expected to change
    reader: Reader | None = None  # serves the entries that lie in a file

    @classmethod
    def of(cls, tree: Node, tensors: Mapping[str, Tensor]) -> Content:
        return cls(tree, plan_layout(tensors), codec.usual_traits(tensors))

    def encoded_tree(self) -> msgspec.Raw:
        return codec.encode(self.tree, self.layout.notes, self.traits)


@dataclass(slots=True)
class SaveRequest:
    """Where and how it is saved."""

    target: Any
    metadata: dict[str, str] = field(default_factory=dict)
    compress: bool = False
    shard_bytes: int | None = None
    progress: Progress | None = None
    about: FolderManifest = field(default_factory=FolderManifest)  # a run's step, metrics and time
    linking: shards.Linking | None = None
    lock: Lock | None = None  # a run's, which stands for that of its step's folder
    # A feed writes and commits its folders in ways of its own.
    shard_writer: Callable[..., shards.ShardWriter] = shards.ShardWriter
    folder_write: FolderWrite | None = None

    def __post_init__(self) -> None:
        self.metadata = native.checked_metadata(self.metadata)
        if self.shard_bytes is None and locate.ends_in_slash(self.target):
            self.shard_bytes = shards.SHARD_BYTES
        if self.shard_bytes is not None:
            locate.folder_of(self.target)
            if not isinstance(self.shard_bytes, int) or self.shard_bytes <= 0:
                raise ValueError(f"shard_bytes is a positive number of bytes, not {self.shard_bytes!r}")
        locate.place_of(self.target)

    def manifest(self, tree: msgspec.Raw, traits: Traits) -> FolderManifest:
        return msgspec.structs.replace(self.about, tree=tree, traits=traits, metadata=self.metadata)


def check_whole(content: Content) -> None:
    """Refuse to pass one process's part of a sharded tensor off as all of it."""
    for name, tensor in content.layout.entries.items():
        if type(tensor.base) is Sharded and tensor.base.origin is None:
            try:
                check_tiling(name, tensor.shape, tensor.base.boxes)
            except FormatError:
                raise UnsupportedError(
                    f"{printable(name)!r} is sharded, and this process holds only part of it. On every rank, pass "
                    "group=torch.distributed.group.WORLD, or for a JAX array group='jax'. Nothing was written."
                ) from None
