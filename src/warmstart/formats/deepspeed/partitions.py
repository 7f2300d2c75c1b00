"""Where each parameter's elements lie in the flat partitions that ZeRO's ranks save.

In stages 1 and 2, a group's parameters are laid end to end, and that is cut into one partition for each rank. In stage
3, each parameter is cut into equal parts, and a rank's partition is its parts end to end.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from warmstart.core.limits import round_up
from warmstart.core.tensor import Shape, Tensor, checked_shape, is_contiguous, run_of
from warmstart.core.tree import Node, Opaque
from warmstart.errors import CorruptError, UnsupportedError
from warmstart.formats import pieces


def shape_of(saved: Node) -> Shape:
    return checked_shape(saved.args[0] if type(saved) is Opaque else saved, 4)


def spread_over(name: str, shape: Shape, parts: Sequence[Tensor]) -> Tensor:
    """Join one part from each rank, less the padding at the end."""
    runs, left = [], math.prod(shape)
    for part in parts:
        runs.append(run_of(_checked(part), 0, min(left, math.prod(part.shape))))
        left -= runs[-1].shape[0]
    return pieces.from_runs(name, shape, runs)


def _checked(flat: Node) -> Tensor:
    if type(flat) is not Tensor or not is_contiguous(flat):
        raise CorruptError("it has something other than a flat tensor where a partition should be.")
    return flat


@dataclass(frozen=True, slots=True)
class FlatParameter:
    name: str
    shape: Shape
    start: int  # in all the partitions end to end, or in stage 3 in each one
    count: int


@dataclass(frozen=True, slots=True)
class FlatGroup:
    """Parameters that share one flat tensor on each rank."""

    parameters: list[FlatParameter]
    masters: list[Tensor]  # by rank
    count: int  # of elements, padding between the parameters included


class Partitions:
    def __init__(self, ranks: list[dict[str, Node]], model_states: dict[str, Node]) -> None:
        self.ranks = ranks  # each one's optimizer_state_dict
        stage = ranks[0].get("zero_stage", 1)  # the bfloat16 optimizer partitions as stage 1 does
        self.stage: int = stage.args[0] if type(stage) is Opaque else stage
        shapes = model_states.get("param_shapes")
        if self.stage not in (1, 2, 3) or type(shapes) is not list:
            raise UnsupportedError("it is from a DeepSpeed before 0.6, or one newer than this release knows.")
        counts = ranks[0]["partition_count"]
        if set(counts if type(counts) is list else [counts]) != {len(ranks)}:
            raise CorruptError(
                f"it was partitioned over {counts} ranks, and has the optimizer files of {len(ranks)}. Some are "
                "missing, or are left from another save. MiCS checkpoints are not read."
            )
        key = "fp32_flat_groups" if self.stage == 3 else "single_partition_of_fp32_groups"
        flats = list(zip(*(rank[key] for rank in ranks), strict=True))
        paddings = ranks[0].get("param_alignment_paddings") or [[0] * len(group) for group in shapes]
        self.groups = [self._group(*each) for each in zip(shapes, paddings, flats, strict=True)]

    def _group(self, shapes: dict[str, Node], paddings: list[int], masters: Sequence[Tensor]) -> FlatGroup:
        parameters, start = [], 0
        for (name, saved), padding in zip(shapes.items(), paddings, strict=True):
            shape = shape_of(saved)
            count = -(-math.prod(shape) // len(self.ranks)) if self.stage == 3 else math.prod(shape)
            parameters.append(FlatParameter(name, shape, start, count))
            start += count + abs(padding)
        group = FlatGroup(parameters, list(masters), start)
        if not self.fit(group, masters):
            raise CorruptError("its partitions do not add up to its parameters, so its files are from different saves.")
        return group

    def fit(self, group: FlatGroup, flats: Sequence[Node]) -> bool:
        """Tell whether these, one from each rank, hold a value for each element of a group."""
        if not all(type(flat) is Tensor and len(flat.shape) == 1 and is_contiguous(flat) for flat in flats):
            return False
        if self.stage == 3:
            return all(flat.shape[0] == group.count for flat in flats)
        total = sum(flat.shape[0] for flat in flats)
        return group.count <= total <= round_up(group.count, 2 * len(flats))

    def split(self, group: FlatGroup, flats: Sequence[Tensor]) -> dict[str, Tensor]:
        """Give each parameter's values, from flat tensors that fit."""
        if self.stage == 3:
            return {
                each.name: spread_over(each.name, each.shape, [run_of(flat, each.start, each.count) for flat in flats])
                for each in group.parameters
            }
        starts = [0, *itertools.accumulate(flat.shape[0] for flat in flats)]
        found = {}
        for each in group.parameters:
            stop = each.start + each.count
            runs = [run_of(flats[0], 0, 0)]
            for rank in range(bisect.bisect_right(starts, each.start) - 1, bisect.bisect_left(starts, stop)):
                low, high = max(each.start, starts[rank]), min(stop, starts[rank + 1])
                runs.append(run_of(flats[rank], low - starts[rank], high - low))
            found[each.name] = pieces.from_runs(each.name, each.shape, runs)
        return found

    def weights(self) -> dict[str, Tensor]:
        return {name: tensor for group in self.groups for name, tensor in self.split(group, group.masters).items()}
