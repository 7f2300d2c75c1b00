"""A storage layer for torch.distributed.checkpoint: pass these as `storage_writer` and `storage_reader`."""

from __future__ import annotations

import dataclasses
import io
from typing import Any

import msgspec

from warmstart.api.loading import load, read_tree
from warmstart.engine import fill
from warmstart.engine.folder import FolderWrite, Written
from warmstart.engine.gather import Gatherer
from warmstart.engine.progress import ProgressCounter
from warmstart.engine.reader import Reader
from warmstart.engine.saving import Content
from warmstart.engine.shards import ShardWriter
from warmstart.errors import MismatchError, UnsupportedError, printable, require
from warmstart.formats.native import codec
from warmstart.formats.native.file import SMALLEST_BLOCK_BYTES
from warmstart.formats.native.folder import piece_name
from warmstart.formats.native.folder_index import FolderManifest, Piece
from warmstart.formats.opening import Opened
from warmstart.formats.torch.dcp import nest
from warmstart.frameworks import arrays
from warmstart.frameworks.allocate import Allocation
from warmstart.model import dtype as dtypes
from warmstart.model.bases import part_of
from warmstart.model.tensor import NO_TRAITS, Tensor, Traits
from warmstart.model.tree import map_tensors, tensors_in
from warmstart.state.capture import capture
from warmstart.stores import locate

require("torch", "torch")

import torch  # noqa: E402
import torch.distributed.checkpoint as checkpoint  # noqa: E402
from torch.distributed.checkpoint._nested_dict import flatten_state_dict  # noqa: E402
from torch.distributed.checkpoint.metadata import TensorProperties  # noqa: E402
from torch.distributed.checkpoint.storage import WriteResult  # noqa: E402

from warmstart.frameworks.torch.tensors import TO_TORCH  # noqa: E402

__all__ = ["StorageReader", "StorageWriter"]


def _finished(result: Any) -> Any:
    future = torch.futures.Future()
    future.set_result(result)
    return future


@dataclasses.dataclass
class _Report:
    """What one rank tells the coordinator."""

    values: dict[str, bytes]  # encoded branches of the tree
    pieces: list[tuple[str, Any, Piece]]
    written: Written


class _Located:
    def reset(self, checkpoint_id: Any = None) -> None:
        if checkpoint_id:
            self.path = checkpoint_id

    @property
    def checkpoint_id(self) -> Any:
        return self.path

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return bool(checkpoint_id)

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan


class StorageWriter(_Located, checkpoint.StorageWriter):  # type: ignore[misc]
    """Writes a warmstart folder: atomic, checksummed and free of pickle. `path` may be a bucket's URL."""

    def __init__(self, path: Any = None, *, compress: bool = False) -> None:
        self.path, self._compress = path, compress

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise UnsupportedError("the index is the commit of all ranks, so it needs use_collectives=True.")

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        folder = locate.folder_of(self.path)
        folder.make_folder()
        self._write = FolderWrite(folder)
        return [dataclasses.replace(plan, storage_data=(rank, self._write.suffix)) for rank, plan in enumerate(plans)]

    def write_data(self, plan: Any, planner: Any) -> Any:
        rank, suffix = plan.storage_data
        values, pieces, entries, shared = {}, [], dict[str, Tensor](), set[str]()
        for item in plan.items:
            name, about = item.index.fqn, item.tensor_data
            if about is not None and about.chunk.sizes != about.size:
                tensor = capture(planner.resolve_data(item)).tree
                slot = next(at for at in range(len(entries) + 1) if piece_name(name, at) not in entries)
                entries[piece_name(name, slot)] = tensor
                piece = Piece(rank, tuple(about.chunk.offsets), tuple(about.chunk.sizes), slot)
                pieces.append((name, dtypes.to_json(tensor.dtype), piece))
                continue
            captured = capture({name: planner.resolve_data(item).detach() if about else _value_of(item, planner)})
            content = Content.of(captured.tree, captured.tensors)
            values[name] = bytes(codec.encode(captured.tree[name], content.layout.notes, NO_TRAITS))
            entries.update(content.layout.entries)
            shared.update(content.layout.entries)
        block_bytes = SMALLEST_BLOCK_BYTES if pieces else 0
        writer = ShardWriter(
            locate.folder_of(self.path), Gatherer(), ProgressCounter(), self._compress, None, block_bytes
        )
        written = writer.write(writer.group(entries, None, ()), shared, suffix, rank)
        first = plan.items[0].index if plan.items else checkpoint.metadata.MetadataIndex("")
        return _finished([WriteResult(first, written.nbytes, _Report(values, pieces, written))])

    def finish(self, metadata: Any, results: list[list[Any]]) -> None:
        ranks: list[_Report] = [result.storage_data for each in results for result in each]
        nodes = {name: msgspec.Raw(text) for each in ranks for name, text in each.values.items()}
        pieces: dict[str, tuple[Any, list[Piece]]] = {}
        for name, dtype, piece in (entry for each in ranks for entry in each.pieces):
            pieces.setdefault(name, (dtype, []))[1].extend([piece] * (0 not in piece.sizes))
        tilings: dict[tuple[Piece, ...], int] = {}
        for name, (dtype, parts) in pieces.items():
            if name in nodes:  # one rank holds all of it, and the others' pieces are empty
                continue
            shape, tiling = (
                tuple(metadata.state_dict_metadata[name].size),
                tilings.setdefault(tuple(parts), len(tilings)),
            )
            note = {"dtype": dtype, "shape": shape, "tiling": tiling, "traits": Traits("torch")}
            nodes[name] = msgspec.Raw(msgspec.json.encode(("tensor", name, note)))
        tree = nest({name: nodes[name] for name in metadata.state_dict_metadata}, metadata.planner_data)
        manifest = FolderManifest(codec.encode(tree, {}, NO_TRAITS), tilings=[list(parts) for parts in tilings])
        self._write.commit(manifest, [each.written for each in ranks])


def _value_of(item: Any, planner: Any) -> Any:
    """Take a value before the planner pickles it, where the planner allows that."""
    if type(planner).resolve_data is checkpoint.DefaultSavePlanner.resolve_data:
        return planner.lookup_object(item.index)
    return load(io.BytesIO(planner.resolve_data(item).getvalue()))


class StorageReader(_Located, checkpoint.StorageReader):  # type: ignore[misc]
    """Reads any checkpoint that warmstart reads, the stock writer's folders too, and runs none of its code."""

    def __init__(self, path: Any = None) -> None:
        self.path = path

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        self._opened = Opened(self.path)

        def stand_in(tensor: Tensor) -> Any:
            return torch.empty(tensor.shape, dtype=TO_TORCH.get(tensor.dtype, torch.uint8), device="meta")

        flat, paths = flatten_state_dict(map_tensors(self._opened.index.tree, stand_in))
        self._nodes, described = {}, {}
        for name, value in flat.items():
            node = self._opened.index.tree
            for key in paths[name]:
                node = node[key] if not isinstance(node, dict) or key in node else node[int(key)]
            self._nodes[name], described[name] = node, checkpoint.BytesStorageMetadata()
            if type(node) is Tensor:
                whole = checkpoint.ChunkStorageMetadata(torch.Size([0] * value.ndim), value.shape)
                described[name] = checkpoint.TensorStorageMetadata(TensorProperties(value.dtype), value.shape, [whole])
        return checkpoint.Metadata(described, planner_data=paths)

    def set_up_storage_reader(self, metadata: Any, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        return plans

    def read_data(self, plan: Any, planner: Any) -> Any:
        adapter, memo, jobs, targets = arrays.named("torch"), arrays.Memo(), [], []
        with self._opened as index:
            reader = Reader(index)

            def fresh(node: Any, framework: str | None = None) -> Any:
                return read_tree(index, reader, node, tensors_in(node), Allocation(framework))

            for item in plan.items:
                node = self._nodes[item.storage_index.fqn]
                if item.type.name == "BYTE_IO":
                    # The planner unpickles what it is given, so it gets our pickle of inert values.
                    data = io.BytesIO()
                    torch.save(fresh(node), data)
                    data.seek(0)
                    planner.load_bytes(item, data)
                    continue
                src, target = (part_of(node, item.storage_offsets, item.lengths), planner.resolve_tensor(item).detach())
                if tuple(target.shape) != src.shape:
                    raise MismatchError(
                        f"{index.name}: {printable(node.name)} has {src.shape}, not {tuple(target.shape)}."
                    )
                if adapter.describe(target) == (src.dtype, src.shape):
                    jobs += adapter.fill(target, src, memo)[0]
                else:  # the stock reader converts dtypes too
                    target.copy_(fresh(src, "torch"))
                targets.append((item, target))
            fill.read(jobs, reader)
        for item, target in targets:
            planner.commit_tensor(item, target)
        return _finished(None)
