"""Megatron's checkpoints: Megatron-Core's distributed ones, over DCP or zarr, and the older kind with a file per rank.

A distributed one has a *sharded* part, under flat names, and a *common* part: the arguments, the iteration, the
scheduler and whatever else all ranks share. The tree has both at its top.
"""

from __future__ import annotations

import math
import operator
import re

import msgspec
from msgspec.structs import replace

from warmstart.core import pieces
from warmstart.core.bases import Sharded
from warmstart.core.index import Index
from warmstart.core.tensor import Box, Shape, Tensor, Traits, boxes_of_range, checked_shape, is_contiguous, run_of
from warmstart.core.tree import (
    Node,
    NodeMapping,
    as_ints,
    as_mapping,
    as_sequence,
    children,
    expect,
    has_tensors,
    is_mapping,
    join,
)
from warmstart.errors import CorruptError, FormatError, UnsupportedError, listing, printable
from warmstart.formats import sharded
from warmstart.formats.contracts import File, Folder, FolderListing
from warmstart.formats.jax.zarr import Arrays
from warmstart.formats.model_files import DCP_INDEX
from warmstart.formats.torch import dcp

_COMMON_FILE, _CONFIG_FILE = "common.pt", "metadata.json"
_COMMON_ITEM = "common_state/shard_0_1"  # where newer versions keep the common part, among the sharded one's items
_OBJECT_FILE = re.compile(r"shard_[\d.]+_(?P<grid>[\d.]+)\.pt")
_RANK_FOLDER = re.compile(r"mp_rank_\d+(_\d+)*")
_RANK_FILE = "model_optim_rng.pt"
_OPTIMIZER_FILE = re.compile(r"(distrib_optim|layer_wise_optimizer_\d+)\.pt")
_DEGREES = (*(f"{kind}_model_parallel_size" for kind in ("tensor", "pipeline", "expert")), "model_parallel_size")
_MOST_LOOKED_INTO = 16
_COPY_AGAIN = "Copy the whole folder again, or use an earlier iteration."


def is_distributed(folder: FolderListing) -> bool:
    """Tell a folder with `common.pt` for Megatron-Core's, even if its save did not finish."""
    if _CONFIG_FILE in folder.files:
        head = folder.place.child(_CONFIG_FILE).read_with(lambda file: bytes(file.read(0, min(file.size_bytes, 999))))
        if b'"sharded_backend"' in head:
            return True
    below = map(folder.below, folder.folders[:_MOST_LOOKED_INTO])
    return any(name.endswith(".distcp") for name in folder.files) or any(".zarray" in each.files for each in below)


def is_of_one_rank(folder: FolderListing) -> bool:
    ranks = list(filter(_RANK_FOLDER.fullmatch, folder.folders))
    return len(ranks) == 1 and _RANK_FILE in folder.below(ranks[0]).files


def read_beside(file: File) -> Index:
    """Read the folder of DCP's metadata, which has a file beside it that may be Megatron's."""
    place = file.folder("its tensors are in other files").place
    folder = Folder(place, place.entries() if place.can_list else {}, file.opener)
    has_common = place.child(_COMMON_FILE).is_file()
    if not has_common and b'"sharded_backend"' not in folder.small_file(_CONFIG_FILE):
        return dcp.read_beside(file)
    index = dcp.read_items(folder, [file.source], _unflattened)
    return _with_common(folder, index, has_common=has_common)


def read_distributed(folder: Folder) -> Index:
    if DCP_INDEX in folder.files:
        return folder.opener.read_place(folder.place.child(DCP_INDEX))
    if _CONFIG_FILE not in folder.files:
        raise CorruptError(f"it lacks {_CONFIG_FILE}, which Megatron writes last. {_COPY_AGAIN}")
    backend = msgspec.json.decode(folder.small_file(_CONFIG_FILE))["sharded_backend"]
    if backend == "torch_dist":
        raise CorruptError(f"it lacks {DCP_INDEX}, which says where its tensors are. {_COPY_AGAIN}")
    if backend != "zarr":
        raise UnsupportedError(f"its tensors are kept by the backend {printable(backend)!r}. Read it with Megatron.")
    arrays = Arrays(folder, has_every_chunk=True)
    # An array's folder that has lost its description still has its numbered chunks.
    names = [
        name for name in folder.folders if any(re.match(r"\.zarray|\d", each) for each in folder.below(name).files)
    ]
    if not names:
        raise CorruptError(f"it has none of the folders that hold its tensors. {_COPY_AGAIN}")
    index = Index.of(folder.name, "zarr", {name: arrays.tensor(name, Traits("torch")) for name in names})
    index.contents, index.sequential = arrays.contents, True
    return _with_common(folder, index, has_common=True)


def _with_common(folder: Folder, tensors: Index, *, has_common: bool) -> Index:
    objects = sharded.read_all(folder, _object_files(folder))
    parts = [tensors, *objects.values()]
    items: NodeMapping = {**tensors.top_level, **{name[: -len(".pt")]: [each.tree] for name, each in objects.items()}}
    if has_common:
        parts.append(folder.read(_COMMON_FILE))
        common = parts[-1].top_level
    elif _COMMON_ITEM in items:
        common = as_mapping(as_sequence(items.pop(_COMMON_ITEM))[0])
    else:
        raise CorruptError(
            f"it lacks {_COMMON_FILE}, which has the iteration and the optimizer's options. {_COPY_AGAIN}"
        )
    index = Index.of(folder.name, "megatron", _merged(items, common, None), *parts)
    index.extras = frozenset(key for key, item in common.items() if key not in items and not has_tensors([item]))
    known = {_COMMON_FILE, _CONFIG_FILE, DCP_INDEX, *(str(name).partition("/")[0] for name in items)}
    index.details.unread = sorted(name for name in folder.entries.keys() - known if ".distcp" not in name) or None
    return index


def _object_files(folder: Folder) -> list[str]:
    """Without DCP, each rank's part of an object, such as its random state, is a file in the object's folder."""
    files = []
    for name in folder.folders:
        found = [each for each in map(_OBJECT_FILE.fullmatch, folder.below(name).files) if each]
        if found and len(found) != math.prod(map(int, found[0]["grid"].split("."))):
            raise CorruptError(f"it lacks some ranks' parts of {printable(name)!r}. {_COPY_AGAIN}")
        files += [f"{name}/{each[0]}" for each in found]
    return files


def _merged(items: NodeMapping, common: NodeMapping, path: str | None) -> NodeMapping:
    merged = dict(items)
    for key, value in common.items():
        if key not in items:
            merged[key] = value
        elif is_mapping(value) and is_mapping(other := items[key]):
            merged[key] = _merged(other, value, join(path, key))
        else:
            raise FormatError(
                f"{printable(join(path, key))!r} is both among its tensors and in {_COMMON_FILE}. "
                "If that file is from another save, move it away."
            )
    return merged


def _unflattened(tensor: Tensor, name: str, metadata: dict[str, Node]) -> Tensor:
    """Give its shape back to a tensor of the distributed optimizer.

    A tensor (X, Y) that the ranks hold in cells of (x, y) is stored as (X / x, Y / y, x * y).
    """
    about = as_mapping(as_mapping(metadata.get("mcore_data") or {}).get(name) or {})
    if (saved := about.get("nd_reformulated_orig_global_shape")) is None:
        return tensor
    shape, stored = checked_shape(as_ints(saved), tensor.dtype.itemsize), expect(tensor.base, Sharded)
    cell = tuple(size // count for size, count in zip(shape, tensor.shape[:-1], strict=True))
    if math.prod(cell) != tensor.shape[-1] or math.prod(shape) != math.prod(tensor.shape):
        raise CorruptError(f"{printable(name)!r} is stored as {tensor.shape}, which cannot be its {shape} flattened.")
    boxes, runs = list[Box](), list[tuple[int, int]]()  # for each box, its stored piece and its start in that
    for number, (starts, sizes) in enumerate(stored.boxes):
        if math.prod(sizes[:-1]) != 1:
            raise UnsupportedError(f"a piece of {printable(name)!r} spans several ranks' cells. Read it with Megatron.")
        corner, used = tuple(map(operator.mul, starts, cell)), 0
        for part in boxes_of_range(cell, starts[-1], starts[-1] + sizes[-1]):
            boxes.append(Box(tuple(map(operator.add, corner, part.starts)), part.sizes))
            runs.append((number, used))
            used += math.prod(part.sizes)

    def piece(at: int) -> Tensor:
        number, start = runs[at]
        return _run_as(stored.values(number), start, boxes[at].sizes, name)

    whole = pieces.lazily_joined(tensor.dtype, shape, boxes, piece)
    whole.traits = tensor.traits
    return whole


def _run_as(flat: Tensor, start: int, shape: Shape, name: str) -> Tensor:
    if not is_contiguous(flat):
        raise CorruptError(f"a piece of {printable(name)!r} is not flat. {_COPY_AGAIN}")
    return replace(run_of(flat, start, math.prod(shape)), shape=shape)


def read_one_rank(folder: Folder) -> Index:
    """The older kind is a whole model only if one rank held all of it. Its optimizer may have files of its own."""
    rank = folder.below(next(filter(_RANK_FOLDER.fullmatch, folder.folders)))
    parts = sharded.read_all(rank, [_RANK_FILE, *filter(_OPTIMIZER_FILE.fullmatch, rank.files)])
    saved, args = parts[_RANK_FILE].top_level, dict(children(parts[_RANK_FILE].top_level.get("args")))
    split = [f"{name}={args[name]!r}" for name in _DEGREES if type(args.get(name)) is int and args[name] != 1]
    if split or rank.place.base_name != "mp_rank_00":
        raise CorruptError(
            f"it has only {printable(rank.place.base_name)} of a model that several ranks share"
            f"{f' ({listing(split)})' if split else ''}. Name that folder to read the one rank's part."
        )
    optimizers: NodeMapping = {name[: -len(".pt")]: part.tree for name, part in parts.items() if name != _RANK_FILE}
    index = Index.of(folder.name, "megatron", _merged(optimizers, saved, None), *parts.values())
    index.details.unread = [f"{rank.place.base_name}/{name}" for name in rank.entries if name not in parts] or None
    return index
