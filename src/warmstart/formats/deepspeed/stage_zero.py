"""Stage 0, which partitions nothing: the optimizer lies beside the module, in one file.

In float32 it is torch's own state. In 16 bits a wrapper adds float32 master weights: one flat tensor for each group
around DeepSpeed's fused Adam, and one for each parameter around any other optimizer.
"""

from __future__ import annotations

from typing import NamedTuple

from msgspec.structs import replace

from warmstart.core.fields import SavedOptimizer, is_optimizer_state, rekey_optimizer
from warmstart.core.tensor import Tensor, Traits
from warmstart.core.tree import Node, NodeMapping, as_sequence, expect, is_mapping
from warmstart.errors import CorruptError
from warmstart.formats.deepspeed import masters, optimizer
from warmstart.formats.deepspeed.partitions import Partitions

_INNER, _FLAT, _BY_PARAMETER = "optimizer_state_dict", "fp32_groups_flat", "fp32_groups"


class Unwrapped(NamedTuple):
    masters: dict[str, Tensor]  # by their parameters' names
    branches: NodeMapping  # `optim`, if there is one
    extras: NodeMapping


def unwrapped(saved: Node, weights: dict[str, Tensor], folder: str) -> Unwrapped:
    """`weights` are the module's tensors that may be parameters, each under only its first name."""
    if not (is_mapping(saved) and saved.keys() & {_FLAT, _BY_PARAMETER}):
        if is_optimizer_state(plain := saved):
            optimizer.count_for_each_parameter(plain)
        return Unwrapped({}, {} if saved is None else {"optim": saved}, {})
    if not is_optimizer_state(inner := saved[_INNER]):
        raise CorruptError("it has master weights, but no optimizer's state with them. Use another copy.")
    scaling: NodeMapping = {key: item for key, item in saved.items() if key not in (_INNER, _FLAT, _BY_PARAMETER)}
    if _FLAT in saved:
        partitions = _as_one_partition(_tensors(saved[_FLAT]), saved[_INNER], weights)
        return Unwrapped(partitions.weights(), optimizer.branch(partitions, folder), {"loss_scaling": scaling})
    found = _name_state(list(map(_tensors, as_sequence(saved[_BY_PARAMETER]))), inner, weights)
    return Unwrapped(found, {"optim": saved[_INNER]}, {"loss_scaling": scaling})


def _tensors(node: Node) -> list[Tensor]:
    return [expect(each, Tensor) for each in as_sequence(node)]


def _detached(master: Tensor) -> Tensor:
    """A master requires gradients, and a tensor of a state_dict does not."""
    return replace(master, traits=Traits(master.traits.framework, master.traits.device))


def _as_one_partition(flats: list[Tensor], inner: Node, weights: dict[str, Tensor]) -> Partitions:
    """Flat groups are what stage 1 saves on a single rank."""
    shapes: Node = [{name: weights[name].shape for name in names} for names in masters.in_flat_groups(flats, weights)]
    rank: NodeMapping = {"partition_count": 1, "single_partition_of_fp32_groups": list(flats), _INNER: inner}
    return Partitions([rank], {"param_shapes": shapes})


def _name_state(groups: list[list[Tensor]], inner: SavedOptimizer, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Key an optimizer's state by its parameters' names, in place, and give their masters."""
    found, names_by_number = dict[str, Tensor](), dict[Node, str]()
    for names, tensors, group in zip(masters.one_by_one(groups, weights), groups, inner["param_groups"], strict=True):
        found.update(zip(names, map(_detached, tensors)))
        names_by_number.update(zip(group["params"], names, strict=True))
        group.pop("param_names", None)  # which still lists the frozen parameters that the wrapper took out
    rekey_optimizer(inner, names_by_number)
    optimizer.count_for_each_parameter(inner)
    return found
