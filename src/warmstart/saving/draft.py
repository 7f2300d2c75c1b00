"""A checkpoint that is being written: what a save asks of one, and the kind that is a single file."""

from __future__ import annotations

import abc
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import msgspec

from warmstart.core.tensor import Tensor
from warmstart.engine.progress import ProgressCounter
from warmstart.engine.writer import FileWrite
from warmstart.formats.native import file as native
from warmstart.formats.native import folder_index
from warmstart.formats.native.folder_index import FolderManifest, Shard
from warmstart.ranks.coordinator import Coordinator
from warmstart.ranks.neighbours import Nodes
from warmstart.saving import ownership
from warmstart.saving.content import Content, SaveOptions
from warmstart.saving.finite import FiniteCheck
from warmstart.stores import locate


def unique_suffix() -> str:
    return f"-g{10**11 + secrets.randbelow(9 * 10**11)}"


class Claim(msgspec.Struct, array_like=True):
    """What a leader has found in its folder, for the ranks that write there."""

    suffix: str = ""  # makes names of shards that nothing there has
    previous: str | None = None  # the folder beside it whose unchanged shards can be linked
    displaced: list[int] = []  # a run's steps that do not lead up to the new one
    replaced: str | None = None  # a file of the checkpoint that was there, whose permissions the new files get


@dataclass(slots=True)
class Part:
    """What one rank writes."""

    content: Content
    claim: Claim
    tree: msgspec.Raw
    entries: Mapping[str, Tensor]
    listed: Collection[str]  # the entries that go in the weight map
    frozen: Collection[str]
    rank: int | None = None  # a lone process has none
    own: dict[str, Tensor] | None = None  # the entries that go with its tree, if that is not the index's
    is_tree_wanted: bool = True  # by the index
    block_bytes: int = 0  # for each checksum, if not the usual
    replicated: dict[str, Tensor] = field(default_factory=dict)  # the entries of which each other node keeps a copy
    copies: list[dict[str, Tensor]] = field(default_factory=list)  # such entries of other ranks

    @property
    def nbytes(self) -> int:
        tables = (self.entries, self.own or {}, self.content.job.layout.entries if self.content.job else {})
        return sum([tensor.nbytes for entries in tables for tensor in entries.values()])


class Written(msgspec.Struct, array_like=True):
    """What one rank has put in the folder."""

    shards: dict[str, Shard] = {}
    weight_map: dict[str, str] = {}
    nbytes: int = 0
    folder: str = ""  # as that rank names it
    has_declined: bool = False  # it could make no delta
    block_sums: bytes = b""  # of the data, if that is in one file and not in shards


class NewIndex(msgspec.Struct):
    manifest: FolderManifest
    written: list[Written]
    in_pieces: list[str] = []

    def shards(self) -> dict[str, Shard]:
        return {name: shard for rank in self.written for name, shard in rank.shards.items()}

    def encoded(self) -> bytes:
        manifest = msgspec.structs.replace(self.manifest, shards=self.shards())
        weight_map = {entry: name for rank in self.written for entry, name in rank.weight_map.items()}
        return folder_index.encode(manifest, weight_map, sum(rank.nbytes for rank in self.written), self.in_pieces)


class Draft(abc.ABC):
    """Nothing that a reader can see changes before `commit`.

    A *leader* is the lowest of the ranks that share a folder, and alone calls `begin`, `commit` and `tidy`.
    """

    topic = "save"  # ranks whose topics differ are not making the same save
    leaders: Sequence[int] = ()  # by rank, where the nodes have their own folders
    nodes: Nodes | None = None  # in whose memory it is kept, if it is a snapshot that goes to no store
    links = False  # it shares the shards that have not changed with an earlier checkpoint
    checks_finite = False  # it counts the bytes of the entries that hold NaN or infinity
    not_finite: int | None = None  # that count over all ranks, once this rank has committed
    is_overtaken = False  # a signal handler has since saved to the same place, and that save is to stand

    def __init__(self, target: object, options: SaveOptions) -> None:
        self.target, self.options = locate.place_of(target), options
        self.about = FolderManifest(metadata=options.metadata)  # with a run's step, metrics and time
        self.counter = ProgressCounter(options.progress)

    def leader_of(self, rank: int) -> int:
        return self.leaders[rank] if self.leaders else 0

    def confer(self, ranks: Coordinator) -> None:  # noqa: B027
        """Settle among all the ranks what the index is to say about the checkpoint."""

    def begin(self) -> Claim:
        return Claim()

    @abc.abstractmethod
    def write(self, part: Part) -> Written:
        """Put this rank's part on stable storage."""

    @abc.abstractmethod
    def commit(self, index: NewIndex) -> None: ...

    def tidy(self) -> None:  # noqa: B027
        """Remove what the new checkpoint has outdated."""

    def finish(self) -> None:
        """Take note, on every rank, that the save has succeeded."""
        self.counter.finish()

    @abc.abstractmethod
    def close(self) -> None:
        """Let go of the target, and remove what was not committed. It may be called at any stage, and again."""


class FileDraft(Draft):
    """One file or stream, by one process. Its header is its index, and a rename commits it."""

    def __init__(self, target: object, options: SaveOptions) -> None:
        super().__init__(target, options)
        self._location = target
        self._file: FileWrite | None = None

    def write(self, part: Part) -> Written:
        manifest = native.Manifest(part.tree, part.content.traits)
        plan = native.plan_file(part.entries, manifest, self.options.metadata, compress=self.options.compress)
        gatherer = part.content.gatherer()
        check = FiniteCheck(part.content.layout, gatherer) if self.checks_finite else None
        if check:
            check.watch(plan)
        self._file = FileWrite(plan, self._location, gatherer, self.counter)
        self._file.write()
        self.not_finite = check.count(plan, part.entries) if check else None
        return Written(block_sums=plan.block_sums)

    def commit(self, index: NewIndex) -> None:
        assert self._file is not None
        if not self.is_overtaken or self.target is None:
            self._file.commit()

    def tidy(self) -> None:
        ownership.uncover(self.target)

    def close(self) -> None:
        if self._file is not None:
            self._file.abort()
