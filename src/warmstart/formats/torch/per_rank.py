"""Folders with one torch.save file for each rank, as in `model_world_size_4_rank_0.pt`, whose DTensors are joined."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from warmstart.core import pieces
from warmstart.core.index import Index
from warmstart.core.tensor import Box, Shape, Tensor, checked_shape
from warmstart.core.tree import Node, Opaque, as_ints, children, expect, is_mapping, is_sequence, join, like
from warmstart.errors import CorruptError, FormatError, UnsupportedError, listing, printable
from warmstart.formats import sharded
from warmstart.formats.contracts import Folder
from warmstart.formats.torch.sameness import are_same, differing_names

_FILE = re.compile(r"(.+)_world_size_(\d+)_rank_(\d+)\.pt")


def read_index(folder: Folder) -> Index:
    """Each kind of file becomes a branch. Of what is no DTensor, this process gets its own rank's."""
    found = [each for each in map(_FILE.fullmatch, folder.files) if each]
    sizes = sorted({int(each[2]) for each in found})
    if len(sizes) > 1:
        raise FormatError(f"it holds saves by {listing(sizes)} ranks. Move each save to a folder of its own.")
    ranks, kinds = sizes[0], dict.fromkeys(each[1] for each in found)
    files = {(each[1], int(each[3])): each[0] for each in found}
    if len(files) != ranks * len(kinds) or any(rank >= ranks for _, rank in files):
        raise CorruptError(f"it lacks the files of some of its {ranks} ranks. Copy the whole folder again.")
    parts = sharded.read_all(folder, list(files.values()))
    joiner = _Joiner((folder.opener.rank or 0) % ranks)
    tree = {kind: joiner.join(kind, [parts[files[kind, rank]].tree for rank in range(ranks)]) for kind in kinds}
    index = Index.of(folder.name, "torch per rank", tree, *parts.values())
    index.details.ranks, index.details.per_rank_state = ranks, bool(joiner.names_by_rank)
    index.names_by_rank = joiner.names_by_rank
    index.extras = frozenset(kinds.keys() & {"extra_state"})
    return index


def _is(node: Node, class_name: str) -> bool:
    return type(node) is Opaque and node.type_name.startswith("torch.") and node.type_name.endswith(f".{class_name}")


def _has_shards(node: Node) -> bool:
    is_shard = _is(node, "DTensor") or _is(node, "ShardedTensor")
    return is_shard or any(_has_shards(child) for _, child in children(node))


class _Joiner:
    def __init__(self, rank: int) -> None:
        self._rank, self.names_by_rank = rank, list[str]()
        self._joined: dict[object, Tensor] = {}

    def join(self, name: str, nodes: list[Node]) -> Node:
        own = nodes[self._rank]
        if not any(map(_has_shards, nodes)):
            self.names_by_rank += differing_names(name, nodes)
            return own
        if all(_is(node, "DTensor") for node in nodes):
            return self._tensor(name, [expect(node, Opaque) for node in nodes])
        if _is(own, "ShardedTensor"):
            raise UnsupportedError(f"{printable(name)!r} is a ShardedTensor. Only DTensors are joined.")
        parts = [dict(children(node)) for node in nodes]
        keys = parts[self._rank].keys()
        if any(type(node) is not type(own) for node in nodes) or any(each.keys() != keys for each in parts):
            raise UnsupportedError(f"its ranks saved different names in {printable(name)!r}, as pipeline stages do.")
        if not (is_mapping(own) or is_sequence(own)):
            raise UnsupportedError(f"{printable(name)!r} has DTensors inside {own!r}. Save its state_dict instead.")
        joined = {key: self.join(join(name, key), [each[key] for each in parts]) for key in keys}
        return like(own, joined if is_mapping(own) else list(joined.values()))

    def _tensor(self, name: str, nodes: list[Opaque]) -> Tensor:
        shards = [_shard(name, node) for node in nodes]
        if len({(shard.shape, shard.splits) for shard in shards}) > 1:
            raise CorruptError(
                f"its ranks disagree about {printable(name)!r}, so their files are from different saves."
            )
        members = [shard for shard in shards if shard.coordinate is not None]
        mesh = tuple(max(axis) + 1 for axis in zip(*(shard.coordinate or () for shard in members), strict=True))
        found: dict[Shape, Tensor] = {}
        for shard in members:
            starts, sizes = _box(name, shard, mesh)
            if math.prod(sizes) and sizes != shard.local.shape:
                raise UnsupportedError(
                    f"a shard of {printable(name)!r} has the shape {shard.local.shape}, and an even split gives "
                    f"{sizes}. Redistribute it before you save it."
                )
            if math.prod(sizes) and not are_same(found.setdefault(starts, shard.local), shard.local):
                raise UnsupportedError(f"the ranks that should hold copies of {printable(name)!r} hold other values.")
        parts = [pieces.PlacedTensor(*item) for item in found.items()] or [pieces.PlacedTensor((), shards[0].local)]
        key = tuple((each.values.base, each.values.offset, each.values.strides, each.values.dtype) for each in parts)
        tensor = pieces.joined(name, shards[0].shape, parts)
        tensor.base = self._joined.setdefault((key, tensor.shape), tensor).base  # so that tied weights stay tied
        return tensor


@dataclass(frozen=True, slots=True)
class _Split:
    dimension: int
    factor: int  # how many parts the later dimensions of the mesh had cut it into already


@dataclass(frozen=True, slots=True)
class _DTensor:
    local: Tensor
    shape: Shape
    splits: tuple[_Split | None, ...]  # for each dimension of the mesh; None is a copy
    coordinate: Shape | None


def _shard(name: str, node: Opaque) -> _DTensor:
    state = {**(node.state[0] or {}), **node.state[1]} if type(node.state) is tuple else node.state
    spec, local, size = state["_spec"].state, state["_local_tensor"], node.args[1]
    if type(local) is not Tensor:
        raise UnsupportedError(f"{printable(name)!r} is a DTensor of {local!r}. Only plain tensors are joined.")
    shape = checked_shape(as_ints(size), local.dtype.itemsize)
    coordinate = spec["mesh"].state["_coordinate_on_dim"]
    splits = tuple(_split(name, placement, len(shape)) for placement in spec["placements"])
    return _DTensor(local, shape, splits, None if coordinate is None else checked_shape(coordinate, 1))


def _split(name: str, placement: Opaque, dimensions: int) -> _Split | None:
    """Torch's placements were dataclasses, and are now compiled classes, which pickle their fields in order."""
    if _is(placement, "Replicate"):
        return None
    if not (_is(placement, "Shard") or _is(placement, "_StridedShard")):
        raise UnsupportedError(f"{printable(name)!r} is placed as {placement!r}. Redistribute it before you save it.")
    state = placement.state
    if type(state) is dict:
        state = (state["dim"], state.get("split_factor", 1))
    dimension, factor, *_ = (*state, 1) if is_sequence(state) else (state, 1)
    return _Split(range(dimensions)[dimension], int(factor))


def _box(name: str, shard: _DTensor, mesh: Shape) -> Box:
    """Cut as torch.chunk does. Under tensor parallelism, FSDP's dimension comes first in the mesh but cuts last."""
    assert shard.coordinate is not None
    cuts = {axis: split for axis, split in enumerate(shard.splits) if split is not None}
    for axis, split in cuts.items():
        later = math.prod(mesh[at] for at, other in cuts.items() if at > axis and other.dimension == split.dimension)
        if split.factor not in (1, later):
            raise UnsupportedError(f"the shards of {printable(name)!r} interleave, which warmstart does not join.")
    in_order = [axis for axis, split in cuts.items() if split.factor == 1]
    in_order += [axis for axis, split in reversed(cuts.items()) if split.factor > 1]
    starts, sizes = [0] * len(shard.shape), list(shard.shape)
    for axis in in_order:
        dimension = cuts[axis].dimension
        size = sizes[dimension]
        step = -(-size // mesh[axis])
        low = min(size, step * shard.coordinate[axis])
        starts[dimension] += low
        sizes[dimension] = min(step, size - low)
    return Box(tuple(starts), tuple(sizes))
