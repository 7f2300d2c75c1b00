"""Turns the state of ZeRO's flat partitions into that of a plain torch optimizer, keyed by the parameters' names."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from warmstart.core.dtype import to_numpy
from warmstart.core.tensor import Tensor, Traits
from warmstart.core.tree import MAPPINGS, Node, has_tensors
from warmstart.errors import CorruptError, printable, warn
from warmstart.formats import pieces
from warmstart.formats.deepspeed.partitions import FlatGroup, Partitions
from warmstart.formats.torch.archive import read_scalar


class _NotByElement(Exception):
    """An entry of the state belongs to a flat partition as a whole."""


@dataclass(frozen=True, slots=True)
class _RankOptimizer:
    """One rank's optimizer. Its parameters are the flat partitions, by number."""

    states: dict[int, dict[str, Node]]
    groups: list[dict[str, Node]]


def branch(partitions: Partitions, name: str) -> dict[str, Node]:
    try:
        return {"optim": _optimizer(partitions)}
    except _NotByElement as error:
        warn(f"{name}: `optim` is left out, because {error} cannot be divided among the parameters.")
        return {}


def _saved(rank: dict[str, Node]) -> _RankOptimizer:
    inner: Node = rank.get("base_optimizer_state", rank.get("optimizer_state_dict"))
    if type(inner) is list:  # an elastic checkpoint, which has no hyperparameters
        step = {"step": rank["base_optimizer_state_step"]} if "base_optimizer_state_step" in rank else {}
        return _RankOptimizer(dict(enumerate(inner)), [{**step, "params": [at]} for at in range(len(inner))])
    if type(inner) not in MAPPINGS or not inner.keys() >= {"state", "param_groups"}:
        raise _NotByElement("the state of its kind of optimizer")
    return _RankOptimizer(inner["state"], inner["param_groups"])


def _optimizer(partitions: Partitions) -> dict[str, Node]:
    ranks = list(map(_saved, partitions.ranks))
    numbers = [number for group in ranks[0].groups for number in group["params"]]
    if len(numbers) != len(partitions.groups):
        raise _NotByElement("the state of its kind of optimizer")
    flats = dict(zip(numbers, partitions.groups))
    state: dict[str, dict[str, Node]] = {}
    groups = []
    for saved in ranks[0].groups:
        names = [each.name for number in saved["params"] for each in flats[number].parameters]
        options = {key: value for key, value in saved.items() if key != "param_names" and not key.startswith("_ds_")}
        groups.append({**options, "params": names})
        for number in saved["params"]:
            entries = [dict(rank.states.get(number, {})) for rank in ranks]
            if "step" in saved and entries[0]:  # some fused optimizers count for the whole group
                entries = [{"step": saved["step"], **each} for each in entries]
            for key in entries[0]:
                for name, value in _divided(partitions, flats[number], key, [each[key] for each in entries]).items():
                    state.setdefault(name, {})[key] = value
    return {"state": state, "param_groups": groups}


def _divided(partitions: Partitions, group: FlatGroup, key: str, by_rank: list[Node]) -> dict[str, Node]:
    first = by_rank[0]
    is_tensor = type(first) is Tensor
    if key != "step" and partitions.fit(group, by_rank) and first.dtype.is_floating:
        return partitions.split(group, by_rank)
    if first is None:
        return {each.name: None for each in group.parameters}
    if has_tensors([first]) and not (is_tensor and first.nbytes == first.dtype.itemsize):
        raise _NotByElement(f"its entry {printable(key)!r}")
    values = [read_scalar(each) if is_tensor else each for each in by_rank]
    if any(value != values[0] for value in values):
        if key == "step":
            raise CorruptError("its ranks' files are from different steps. Use another copy, or an earlier tag.")
        raise _NotByElement(f"its entry {printable(key)!r}")
    if not is_tensor and key != "step":
        return {each.name: first for each in group.parameters}
    # Torch counts in a tensor, and in place, so each parameter needs one of its own.
    counter = np.array(values[0], to_numpy(first.dtype) if is_tensor else np.float32)
    counters = {each.name: pieces.of_array(key, counter) for each in group.parameters}
    for tensor in counters.values():
        tensor.traits = Traits("torch")
    return counters
