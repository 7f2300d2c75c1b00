"""Which elements of a DTensor this rank holds."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import Any

import torch

from warmstart.core.tensor import Shape
from warmstart.errors import UnsupportedError


@dataclass(frozen=True, slots=True)
class LocalBox:
    starts: Shape  # in the whole tensor
    sizes: Shape
    local_starts: Shape  # in this rank's part


@dataclass(frozen=True, slots=True)
class _IndexRun:
    start: int
    size: int
    local_start: int


def local_boxes(value: Any) -> list[LocalBox]:
    """Give the boxes that make up this rank's part. A strided shard has several, and any other has one or none."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    if any(placement.is_partial() for placement in value.placements):
        raise UnsupportedError("is a DTensor of partial sums. Redistribute it to Shard or Replicate")
    local_shape = tuple(value._local_tensor.shape)
    if not math.prod(local_shape):
        return []
    if any(hasattr(placement, "split_factor") for placement in value.placements):
        axes = [_runs(_held_indices(value, axis)) for axis in range(value.ndim)]
    else:
        sizes, starts = compute_local_shape_and_global_offset(value.shape, value.device_mesh, value.placements)
        if not math.prod(sizes):
            return []
        axes = [[_IndexRun(start, size, 0)] for start, size in zip(starts, sizes)]
    if tuple(sum(run.size for run in runs) for runs in axes) != local_shape:
        raise UnsupportedError("is a DTensor whose local part is not what its placements say. Redistribute it")
    return [_box(runs) for runs in itertools.product(*axes)]


def _box(runs: tuple[_IndexRun, ...]) -> LocalBox:
    starts, sizes = tuple(run.start for run in runs), tuple(run.size for run in runs)
    return LocalBox(starts, sizes, tuple(run.local_start for run in runs))


def _held_indices(value: Any, axis: int) -> Any:
    """Split the indices along one axis with the placements' own code, as they would split the tensor."""
    mesh = value.device_mesh
    indices = torch.arange(value.shape[axis], device="cpu").view(*[1] * axis, -1)
    for mesh_axis, placement in enumerate(value.placements):
        if getattr(placement, "dim", None) in (axis, axis - value.ndim):
            chunks, _ = placement._split_tensor(indices, mesh.size(mesh_axis), with_padding=False, contiguous=False)
            indices = chunks[mesh.get_coordinate()[mesh_axis]]
    return indices.reshape(-1)


def _runs(indices: Any) -> list[_IndexRun]:
    breaks = ((indices.diff() != 1).nonzero().view(-1) + 1).tolist()
    edges = itertools.pairwise([0, *breaks, len(indices)]) if len(indices) else ()
    return [_IndexRun(int(indices[low]), high - low, low) for low, high in edges]
