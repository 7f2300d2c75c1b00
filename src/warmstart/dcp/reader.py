"""StorageReader."""

from __future__ import annotations

import io
from typing import Any, NamedTuple

from warmstart.api.loading import read_tree
from warmstart.core.bases import Sharded, part_of
from warmstart.core.index import warn_of_other_ranks
from warmstart.core.tensor import ReadRequest, Tensor
from warmstart.core.tree import Node, as_sequence, children, expect, is_mapping, map_tensors, tensors_in
from warmstart.dcp.common import HasPath, checkpoint, finished, torch
from warmstart.dcp.objects import LiveClasses, state_being_loaded
from warmstart.engine import fill
from warmstart.engine.reader import Reader
from warmstart.errors import MismatchError, printable, warn
from warmstart.frameworks import arrays
from warmstart.frameworks.allocate import Allocation
from warmstart.frameworks.classes import Classes
from warmstart.frameworks.torch.guard import wait_for_snapshots
from warmstart.frameworks.torch.tensors import TO_TORCH
from warmstart.series.opening import Opened


class _Target(NamedTuple):
    """A read item of torch's plan, and the live tensor that it fills."""

    item: Any
    tensor: Any


class _Described(dict[str, Any]):
    """Lists the leaves, as the flattening planner names them. One that does not flatten may ask for a branch too."""

    def __init__(self, nodes: dict[str, Node]) -> None:
        self._nodes = nodes

    def __contains__(self, name: object) -> bool:
        return name in self._nodes

    def __missing__(self, name: str) -> Any:
        if name not in self._nodes:
            raise KeyError(name)
        return checkpoint.BytesStorageMetadata()


class StorageReader(HasPath, checkpoint.StorageReader):  # type: ignore[misc]
    """Reads any checkpoint that warmstart reads, the stock writer's folders too, and runs none of its code.

    `path` is its file, folder or URL. Leave it out if `dcp.load` is given a `checkpoint_id`. A load fails with
    CorruptError if the checkpoint is damaged, and MismatchError if a tensor does not fit. torch wraps either in its
    CheckpointException.
    """

    def __init__(self, path: Any = None) -> None:
        self.path = path

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        """Open the checkpoint, and describe each tensor as one chunk, however it is stored."""
        self._opened = Opened(self.path)
        warn_of_other_ranks(self._opened.index)
        tree = self._opened.index.tree
        self._classes = LiveClasses(state_being_loaded() if Classes().obstacle(tree) else None)

        def stand_in(tensor: Tensor) -> Any:
            if tensor.traits.framework == "numpy":  # to the planner an array is an object like any other
                return None
            return torch.empty(tensor.shape, dtype=TO_TORCH.get(tensor.dtype, torch.uint8), device="meta")

        flat, paths = checkpoint._nested_dict.flatten_state_dict(map_tensors(tree, stand_in))
        self._nodes: dict[str, Node] = {}
        self._name_branches(tree, "")
        described = _Described(self._nodes)
        for name, value in flat.items():
            node = tree
            for key in paths[name]:
                node = _by_text(node, key) if is_mapping(node) else as_sequence(node)[key]
            self._nodes[name], described[name] = node, checkpoint.BytesStorageMetadata()
            if isinstance(value, torch.Tensor):
                whole = checkpoint.ChunkStorageMetadata(torch.Size([0] * value.ndim), value.shape)
                properties = checkpoint.metadata.TensorProperties(value.dtype)
                described[name] = checkpoint.TensorStorageMetadata(properties, value.shape, [whole])
        return checkpoint.Metadata(described, planner_data=paths)

    def _name_branches(self, node: Node, prefix: str) -> None:
        if not is_mapping(node) and type(node) is not list:
            return
        for key, item in children(node):
            self._nodes[f"{prefix}{key}"] = item
            self._name_branches(item, f"{prefix}{key}.")

    def set_up_storage_reader(self, metadata: Any, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """Do nothing, since `read_metadata` has opened the checkpoint."""

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        """Return `plans` as they are."""
        return plans

    def read_data(self, plan: Any, planner: Any) -> Any:
        """Fill the tensors of `plan` in place, and check what is read. The future is already done."""
        wait_for_snapshots()
        self._memo = arrays.Memo()
        jobs: list[ReadRequest] = []
        targets: list[_Target] = []
        with self._opened as self._index:
            self._reader = Reader(self._index)
            for item in plan.items:
                node = self._nodes[item.storage_index.fqn]
                if item.type.name == "BYTE_IO":
                    jobs += self._load_value(item, node, planner)
                    continue
                target = planner.resolve_tensor(item).detach()
                jobs += self._fill(target, part_of(expect(node, Tensor), item.storage_offsets, item.lengths))
                targets.append(_Target(item, target))
            fill.read(jobs, self._reader)
        for item, target in targets:
            planner.commit_tensor(item, target)
        return finished(None)

    def _fill(self, target: Any, source: Tensor) -> list[ReadRequest]:
        adapter = arrays.named("torch")
        if type(source.base) is Sharded and source.base.ranks is not None:
            raise MismatchError(
                f"{self._index.name} has a {printable(source.name)!r} for each of several sub-meshes, which DCP "
                "cannot tell apart. Use warmstart.restore with group."
            )
        if tuple(target.shape) != source.shape:
            shapes = f"{source.shape}, not {tuple(target.shape)}"
            raise MismatchError(f"{self._index.name}: {printable(source.name)} has {shapes}.")
        if adapter.describe(target) == (source.dtype, source.shape):
            return adapter.fill(target, source, self._memo)[0]
        if hasattr(target, "device_mesh"):
            raise MismatchError(f"{self._index.name}: {printable(source.name)} is a NumPy array of {source.dtype}.")
        saved = read_tree(self._index, self._reader, source, [source], Allocation("torch"))
        target.copy_(saved)  # which casts, as the stock reader does
        return []

    def _load_value(self, item: Any, node: Node, planner: Any) -> list[ReadRequest]:
        name = item.dest_index.fqn
        live = getattr(planner, "state_dict", {}).get(name)
        if type(node) is Tensor and isinstance(live, torch.Tensor):
            return self._fill(live.detach(), node)
        classes = self._classes
        if (obstacle := classes.obstacle(node)) is not None:
            warn(f"{self._index.name}: {printable(name)!r} comes back with an Opaque in it. The {obstacle}.")
        value = read_tree(self._index, self._reader, node, tensors_in(node), Allocation(None), known=classes)
        # The planner unpickles what it is given, so it gets our own pickle of what we have built.
        data = io.BytesIO()
        torch.save(value, data)
        data.seek(0)
        planner.load_bytes(item, data)
        return []


def _by_text(node: dict[Any, Node], text: str) -> Node:
    """The planner turns every key into text."""
    return node[text] if text in node else next(item for key, item in node.items() if str(key) == text)
