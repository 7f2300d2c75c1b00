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

from warmstart.core import pieces
from warmstart.core.limits import round_up
from warmstart.core.tensor import Shape, Tensor, checked_shape, is_contiguous, run_of
from warmstart.core.tree import Node, Opaque, as_ints, as_mapping, as_sequence, expect
from warmstart.errors import CorruptError, UnsupportedError, printable

_STAGES_BY_NAME = {"disabled": 0, "optimizer_states": 1, "gradients": 2, "weights": 3, "max_stage": 3}


def _number_of(stage: Node) -> int:
    """A stage is a number, or a member of an enum, which was pickled by its value or by its name."""
    if type(stage) is not Opaque:
        return expect(stage, int)
    return expect(stage.args[0], int) if stage.args else _STAGES_BY_NAME[stage.state]


def spread_over(name: str, shape: Shape, parts: Sequence[Node]) -> Tensor:
    """Join one part from each rank, less the padding at the end."""
    runs, left = [], math.prod(shape)
    for part in map(_checked, parts):
        runs.append(run_of(part, 0, min(left, math.prod(part.shape))))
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
        self.stage = _number_of(ranks[0].get("zero_stage", 1))  # the bfloat16 optimizer partitions as stage 1 does
        shapes = model_states.get("param_shapes")
        if self.stage not in (1, 2, 3) or type(shapes) is not list:
            raise UnsupportedError("it is from a DeepSpeed before 0.6, or one newer than this release knows.")
        counts = ranks[0]["partition_count"]
        if set(counts if type(counts) is list else [counts]) != {len(ranks)}:
            raise CorruptError(
                f"it was partitioned over {printable(counts)} ranks, and has the optimizer files of {len(ranks)}. "
                "Some are missing, or are left from another save. MiCS checkpoints are not read."
            )
        key = "fp32_flat_groups" if self.stage == 3 else "single_partition_of_fp32_groups"
        flats = list(zip(*(as_sequence(rank[key]) for rank in ranks), strict=True))
        groups = list(map(as_mapping, shapes))
        paddings = as_sequence(ranks[0].get("param_alignment_paddings") or [(0,) * len(group) for group in groups])
        self.groups = [self._group(*each) for each in zip(groups, map(as_ints, paddings), flats, strict=True)]

    def _group(self, shapes: dict[str, Node], paddings: Shape, masters: Sequence[Node]) -> FlatGroup:
        parameters, start = [], 0
        for (name, saved), padding in zip(shapes.items(), paddings, strict=True):
            shape = checked_shape(as_ints(saved), 4)
            count = -(-math.prod(shape) // len(self.ranks)) if self.stage == 3 else math.prod(shape)
            parameters.append(FlatParameter(name, shape, start, count))
            start += count + abs(padding)
        if (flats := self.fitting(masters, start)) is None:
            raise CorruptError("its partitions do not add up to its parameters, so its files are from different saves.")
        return FlatGroup(parameters, flats, start)

    def fitting(self, nodes: Sequence[Node], count: int) -> list[Tensor] | None:
        """Return the nodes, one from each rank, if they are flat tensors that hold a group of `count` elements."""
        flats = [node for node in nodes if type(node) is Tensor and len(node.shape) == 1 and is_contiguous(node)]
        sizes = [flat.shape[0] for flat in flats]
        fits = set(sizes) == {count} if self.stage == 3 else count <= sum(sizes) <= round_up(count, 2 * len(nodes))
        return flats if fits and len(flats) == len(nodes) else None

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
