"""StorageWriter."""

from __future__ import annotations

import contextlib
import io
import traceback
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from warmstart.api.loading import load
from warmstart.core import dtype as dtypes
from warmstart.core.tensor import NO_TRAITS, Shape, Tensor, Traits
from warmstart.core.tree import as_mapping, expect
from warmstart.dcp import objects
from warmstart.dcp.common import HasPath, checkpoint, finished, torch
from warmstart.engine.gather import Gatherer
from warmstart.engine.progress import ProgressCounter
from warmstart.errors import Error, UnsupportedError
from warmstart.formats.native import codec, folder_index
from warmstart.formats.native.file import SMALLEST_BLOCK_BYTES
from warmstart.formats.native.folder import piece_name
from warmstart.formats.native.folder_index import INDEX_NAME, SHARD_NAME, FolderManifest, Piece
from warmstart.formats.torch.dcp import nest
from warmstart.saving import ownership
from warmstart.saving.capture import capture
from warmstart.saving.content import Content
from warmstart.saving.draft import NewIndex, Written, unique_suffix
from warmstart.saving.folder_draft import FolderDraft
from warmstart.saving.shards import ShardWriter
from warmstart.stores import locate, underway
from warmstart.stores.paths import StorePath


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

    suffix: str = field(default_factory=unique_suffix)  # of its shards' names
    failure: BaseException | None = None
    written: Written | None = None
    values: dict[str, bytes] = field(default_factory=dict)  # encoded branches of the tree
    chunks: list[_Chunk] = field(default_factory=list)


class StorageWriter(HasPath, checkpoint.StorageWriter):  # type: ignore[misc]
    """Writes a warmstart folder: atomic, checksummed and free of pickle.

    `path` is the folder, or a bucket's URL. Leave it out if `dcp.save` is given a `checkpoint_id`. `compress` packs the
    shards without loss. A save fails with UnsupportedError under `use_collectives=False`, or if two entries of the
    state have one name.

    If DTensors on different sub-meshes share a name, torch's planner keeps only one, whichever writer you use.
    `warmstart.save` keeps them all.
    """

    # torch tells a writer nothing when a save fails, so no lock is held between its calls. Nor is anything put in
    # the plans, which a caching planner hands out again. Each rank picks names that no other save can have.

    _is_new_folder = False

    def __init__(self, path: Any = None, *, compress: bool = False) -> None:
        self.path, self._compress = path, compress

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """Wait for this process's own saves to the path. Raises UnsupportedError for `use_collectives=False`."""
        if not kwargs.get("use_collectives", True):
            raise UnsupportedError("the index is the commit of all ranks, so it needs use_collectives=True.")
        underway.settle(locate.folder_of(self.path))

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        """Clear what failed saves have left in the folder, and return `plans` as they are."""
        folder = locate.folder_of(self.path)
        self._is_new_folder = not folder.is_folder()
        with contextlib.closing(FolderDraft(folder)) as write:
            write.begin()
        return plans

    def write_data(self, plan: Any, planner: Any) -> Any:
        """Write this rank's shards durably, under names that no other save has. The future is already done.

        A failure is passed to `finish`, which raises it. If it were raised here, torch would call nothing that could
        remove the other ranks' shards.
        """
        report = _Contribution()
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        try:
            report.written = self._write(plan, planner, report, rank)
        except BaseException as error:  # torch too hands Ctrl-C to the coordinator
            report.failure = error
            if hasattr(error, "add_note"):
                error.add_note(f"This was on rank {rank}, at\n{''.join(traceback.format_tb(error.__traceback__))}")
        first = plan.items[0].index if plan.items else checkpoint.metadata.MetadataIndex("")
        return finished([checkpoint.storage.WriteResult(first, report.written.nbytes if report.written else 0, report)])

    def _write(self, plan: Any, planner: Any, report: _Contribution, rank: int) -> Written:
        entries: dict[str, Tensor] = {}
        shared: set[str] = set()  # the entries that are whole tensors
        slots: Counter[str] = Counter()  # how many pieces of each tensor this rank has had so far
        for item in plan.items:
            name, about = item.index.fqn, item.tensor_data
            if about is not None and about.chunk.sizes != about.size:
                tensor = entries[piece_name(name, slots[name])] = expect(
                    capture(planner.resolve_data(item)).tree, Tensor
                )
                starts, sizes = tuple(about.chunk.offsets), tuple(about.chunk.sizes)
                report.chunks.append(_Chunk(name, dtypes.to_json(tensor.dtype), starts, sizes, slots[name]))
                slots[name] += 1
                continue
            value = planner.resolve_data(item).detach() if about else _value_of(item, planner)
            captured = objects.captured(name, value)
            content = Content.of(captured.tree, captured.tensors)
            report.values[name] = bytes(codec.encode(as_mapping(captured.tree)[name], content.layout.notes, NO_TRAITS))
            entries.update(content.layout.entries)
            shared.update(content.layout.entries)
        block_bytes = SMALLEST_BLOCK_BYTES if report.chunks else 0
        folder = locate.folder_of(self.path)
        writer = ShardWriter(folder, Gatherer(), ProgressCounter(), self._compress, None, block_bytes)
        writer.replaced = next(iter(ownership.listed_shards(folder) or ()), None)
        return writer.write(writer.group(entries, None, ()), shared, report.suffix, rank)

    def finish(self, metadata: Any, results: list[list[Any]]) -> None:
        """Commit the folder by writing our index, in place of a pickled `metadata`. A failure leaves no shards."""
        reports: list[_Contribution] = [result.storage_data for each in results for result in each]
        folder = locate.folder_of(self.path)
        write = FolderDraft(folder)
        try:
            with contextlib.closing(write):
                self._commit(write, metadata, reports)
        except BaseException:
            if not write.may_yet_commit:
                self._remove_shards(folder, reports)
            raise

    def _commit(self, write: FolderDraft, metadata: Any, reports: list[_Contribution]) -> None:
        for report in reports:
            if report.failure is not None:
                raise report.failure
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
        manifest.ranks = len(written)
        write.begin(sweeps=False)
        write.commit(NewIndex(manifest, written, list(in_pieces)))

    def _remove_shards(self, folder: StorePath, reports: list[_Contribution]) -> None:
        """Remove this save's shards, unless it failed only after its index was in place, or that cannot be told."""
        with contextlib.suppress(OSError, Error):  # the next save tries again
            present = folder.entries()
            manifest = folder_index.read(folder.child(INDEX_NAME)).manifest if INDEX_NAME in present else None
            committed = manifest.shards if manifest else ()
            suffixes = {report.suffix for report in reports}
            for name in present:
                if (match := SHARD_NAME.fullmatch(name)) and match[2] in suffixes and name not in committed:
                    folder.child(name).remove()
            if self._is_new_folder:
                folder.remove_folder()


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
