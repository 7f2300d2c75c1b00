"""StorageWriter."""

from __future__ import annotations

import contextlib
import io
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from warmstart.api.loading import load
from warmstart.core import dtype as dtypes
from warmstart.core.tensor import NO_TRAITS, Shape, Tensor, Traits
from warmstart.dcp import objects
from warmstart.dcp.common import HasPath, checkpoint, finished, torch
from warmstart.engine.folder import FolderWrite, Written, unique_suffix
from warmstart.engine.gather import Gatherer
from warmstart.engine.progress import ProgressCounter
from warmstart.engine.saving import Content
from warmstart.engine.shards import ShardWriter
from warmstart.errors import UnsupportedError
from warmstart.formats.native import codec
from warmstart.formats.native.file import SMALLEST_BLOCK_BYTES
from warmstart.formats.native.folder import piece_name
from warmstart.formats.native.folder_index import FolderManifest, Piece
from warmstart.formats.torch.dcp import nest
from warmstart.restoring.capture import capture
from warmstart.stores import locate, underway


class _Chunk(NamedTuple):
    name: str
    dtype: object  # as JSON
    starts: Shape
    sizes: Shape
    slot: int


class _InPieces(NamedTuple):
    dtype: object  # as JSON
    pieces: list[Piece]


@dataclass
class _Contribution:
    """What one rank tells the coordinator."""

    written: Written | None = None
    values: dict[str, bytes] = field(default_factory=dict)  # encoded branches of the tree
    chunks: list[_Chunk] = field(default_factory=list)


class StorageWriter(HasPath, checkpoint.StorageWriter):  # type: ignore[misc]
    """Writes a warmstart folder: atomic, checksummed and free of pickle.

    `path` is the folder, or a bucket's URL. Leave it out if `dcp.save` is given a `checkpoint_id`. `compress` packs the
    shards without loss. A save fails with UnsupportedError under `use_collectives=False`, or if two entries of the
    state have one name.
    """

    # torch tells a writer nothing when a save fails, so no lock is held between its calls. Nor is anything put in
    # the plans, which a caching planner hands out again. Each rank picks names that no other save can have.

    def __init__(self, path: Any = None, *, compress: bool = False) -> None:
        self.path, self._compress = path, compress

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """Wait for this process's own saves to the path. Raises UnsupportedError for `use_collectives=False`."""
        if not kwargs.get("use_collectives", True):
            raise UnsupportedError("the index is the commit of all ranks, so it needs use_collectives=True.")
        underway.settle(locate.folder_of(self.path))

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        """Clear what failed saves have left in the folder, and return `plans` as they are."""
        with contextlib.closing(FolderWrite(locate.folder_of(self.path))) as write:
            write.begin()
        return plans

    def write_data(self, plan: Any, planner: Any) -> Any:
        """Write this rank's shards durably, under names that no other save has. The future is already done."""
        report = _Contribution()
        entries: dict[str, Tensor] = {}
        shared: set[str] = set()  # the entries that are whole tensors
        slots: Counter[str] = Counter()  # how many pieces of each tensor this rank has had so far
        for item in plan.items:
            name, about = item.index.fqn, item.tensor_data
            if about is not None and about.chunk.sizes != about.size:
                tensor = entries[piece_name(name, slots[name])] = capture(planner.resolve_data(item)).tree
                starts, sizes = tuple(about.chunk.offsets), tuple(about.chunk.sizes)
                report.chunks.append(_Chunk(name, dtypes.to_json(tensor.dtype), starts, sizes, slots[name]))
                slots[name] += 1
                continue
            value = planner.resolve_data(item).detach() if about else _value_of(item, planner)
            captured = objects.captured(name, value)
            content = Content.of(captured.tree, captured.tensors)
            report.values[name] = bytes(codec.encode(captured.tree[name], content.layout.notes, NO_TRAITS))
            entries.update(content.layout.entries)
            shared.update(content.layout.entries)
        block_bytes = SMALLEST_BLOCK_BYTES if report.chunks else 0
        folder = locate.folder_of(self.path)
        writer = ShardWriter(folder, Gatherer(), ProgressCounter(), self._compress, None, block_bytes)
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        report.written = writer.write(writer.group(entries, None, ()), shared, unique_suffix(), rank)
        first = plan.items[0].index if plan.items else checkpoint.metadata.MetadataIndex("")
        return finished([checkpoint.storage.WriteResult(first, report.written.nbytes, report)])

    def finish(self, metadata: Any, results: list[list[Any]]) -> None:
        """Commit the folder by writing our index, in place of a pickled `metadata`."""
        reports: list[_Contribution] = [result.storage_data for each in results for result in each]
        written = [report.written for report in reports if report.written is not None]
        for rank, each in enumerate(written):
            for shard in each.shards.values():
                shard.rank = rank  # within the group
        counts = Counter(name for each in written for name in each.weight_map)
        if clashes := [name for name, count in counts.items() if count > 1]:
            raise UnsupportedError(f"two entries of the state are both named {clashes[0]!r}. Rename one.")
        nodes = {name: msgspec.Raw(text) for report in reports for name, text in report.values.items()}
        tilings: dict[tuple[Piece, ...], int] = {}
        in_pieces = {name: found for name, found in _pieces(reports).items() if name not in nodes}  # or one has it all
        for name, (dtype, pieces) in in_pieces.items():
            shape = tuple(metadata.state_dict_metadata[name].size)
            tiling = tilings.setdefault(tuple(pieces), len(tilings))
            note = {"dtype": dtype, "shape": shape, "tiling": tiling, "traits": Traits("torch")}
            nodes[name] = msgspec.Raw(msgspec.json.encode(("tensor", name, note)))
        tree = nest({name: nodes[name] for name in metadata.state_dict_metadata}, metadata.planner_data)
        manifest = FolderManifest(codec.encode(tree, {}, NO_TRAITS), tilings=[list(pieces) for pieces in tilings])
        with contextlib.closing(FolderWrite(locate.folder_of(self.path))) as write:
            write.begin(tidy=False)
            write.commit(manifest, written, in_pieces)


def _pieces(reports: list[_Contribution]) -> dict[str, _InPieces]:
    """Give each sharded tensor's dtype and pieces."""
    found: dict[str, _InPieces] = {}
    for rank, report in enumerate(reports):
        for chunk in report.chunks:
            pieces = found.setdefault(chunk.name, _InPieces(chunk.dtype, [])).pieces
            if 0 not in chunk.sizes:
                pieces.append(Piece(rank, chunk.starts, chunk.sizes, chunk.slot))
    return found


def _value_of(item: Any, planner: Any) -> Any:
    """Take a value before the planner pickles it, where the planner allows that."""
    default, own = checkpoint.DefaultSavePlanner, type(planner)
    if own.resolve_data is default.resolve_data and own.transform_object is default.transform_object:
        return planner.lookup_object(item.index)
    return load(io.BytesIO(planner.resolve_data(item).getvalue()))
