"""Turns the state of ZeRO's flat partitions into that of a plain torch optimizer, keyed by the parameters' names.

DeepSpeed's Adam decays as AdamW does, unless `ds_config` has `adam_w_mode: false`. If the script set that in its own
code, nothing records it, and AdamW is assumed. State that belongs to a whole partition, such as an 8-bit optimizer's
scales, cannot be divided among the parameters.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from warmstart.core import pieces
from warmstart.core.dtype import to_numpy
from warmstart.core.fields import SavedOptimizer, is_optimizer_state
from warmstart.core.tensor import Tensor, Traits
from warmstart.core.tree import Node, NodeMapping, as_mapping, children, has_tensors
from warmstart.errors import CorruptError, printable, warn
from warmstart.formats.deepspeed.partitions import FlatGroup, Partitions
from warmstart.formats.torch.archive import read_scalar


class _NotByElement(Exception):
    """An entry of the state belongs to a flat partition as a whole."""


def branch(partitions: Partitions, name: str) -> dict[str, Node]:
    try:
        return {"optim": _optimizer(partitions)}
    except _NotByElement as error:
        warn(f"{name}: `optim` is left out, because {error} cannot be divided among the parameters.")
        return {}


def record_decay(saved: SavedOptimizer, config: Node) -> None:
    """Have Adam's groups say, as torch's now do, whether they decay weights as AdamW does.

    DeepSpeed's own Adam does unless it is told not to, which only the config records. Without decay the two are alike.
    """
    groups = saved["param_groups"]
    if not any(group.get("weight_decay") for group in groups) or "decoupled_weight_decay" in groups[0]:
        return
    about = dict(children(dict(children(config)).get("optimizer")))
    kind, options = str(about.get("type")).lower(), dict(children(about.get("params")))
    is_deepspeeds = groups[0].keys() >= {"betas", "bias_correction"} and "max_coeff" not in groups[0]  # or it is LAMB
    if is_deepspeeds or kind == "adamw" or (kind == "adam" and options.get("torch_adam")):
        for group in groups:
            group["decoupled_weight_decay"] = kind != "adam" or bool(options.get("adam_w_mode", True))


def count_for_each_parameter(saved: SavedOptimizer) -> None:
    """Some fused optimizers count the steps for a whole group, and torch's for each parameter."""
    for group in saved["param_groups"]:
        for key in group["params"] if "step" in group else ():
            if state := as_mapping(saved["state"].get(key, {})):
                step = group["step"]
                state.setdefault("step", read_scalar(step) if type(step) is Tensor else step)


def _saved(rank: dict[str, Node]) -> SavedOptimizer:
    """Give one rank's optimizer. Its parameters are the flat partitions, by number."""
    inner = rank.get("base_optimizer_state", rank.get("optimizer_state_dict"))
    if type(inner) is list:  # an elastic checkpoint, which has no hyperparameters
        step = {"step": rank["base_optimizer_state_step"]} if "base_optimizer_state_step" in rank else {}
        return {"state": dict(enumerate(inner)), "param_groups": [{**step, "params": [at]} for at in range(len(inner))]}
    if not is_optimizer_state(inner):
        raise _NotByElement("the state of its kind of optimizer")
    return inner


def _optimizer(partitions: Partitions) -> dict[str, Node]:
    ranks = list(map(_saved, partitions.ranks))
    numbers = [number for group in ranks[0]["param_groups"] for number in group["params"]]
    if len(numbers) != len(partitions.groups):
        raise _NotByElement("the state of its kind of optimizer")
    flats = dict(zip(numbers, partitions.groups))
    state: dict[str, NodeMapping] = {}
    groups: list[Node] = []
    for saved in ranks[0]["param_groups"]:
        names: Node = [each.name for number in saved["params"] for each in flats[number].parameters]
        options = {key: value for key, value in saved.items() if key != "param_names" and not key.startswith("_ds_")}
        groups.append({**options, "params": names})
        for number in saved["params"]:
            entries = [as_mapping(rank["state"].get(number, {})) for rank in ranks]
            if "step" in saved and entries[0]:  # some fused optimizers count for the whole group
                entries = [{"step": saved["step"], **each} for each in entries]
            for key in entries[0]:
                for name, value in _divided(partitions, flats[number], key, [each[key] for each in entries]).items():
                    state.setdefault(name, {})[key] = value
    return {"state": dict(state), "param_groups": groups}


def _divided(partitions: Partitions, group: FlatGroup, key: str, by_rank: list[Node]) -> Mapping[str, Node]:
    first = by_rank[0]
    if key != "step" and (flats := partitions.fitting(by_rank, group.count)) and flats[0].dtype.is_floating:
        return partitions.split(group, flats)
    if first is None:
        return {each.name: None for each in group.parameters}
    if has_tensors([first]) and not (type(first) is Tensor and first.nbytes == first.dtype.itemsize):
        raise _NotByElement(f"its entry {printable(key)!r}")
    values = [read_scalar(each) if type(each) is Tensor else each for each in by_rank]
    if any(value != values[0] for value in values):
        if key == "step":
            raise CorruptError("its ranks' files are from different steps. Use another copy, or an earlier tag.")
        raise _NotByElement(f"its entry {printable(key)!r}")
    if type(first) is not Tensor and key != "step":
        return {each.name: first for each in group.parameters}
    # Torch counts in a tensor, and in place, so each parameter needs one of its own.
    counter = np.array(values[0], to_numpy(first.dtype) if type(first) is Tensor else np.float32)
    counters = {each.name: pieces.of_array(key, counter) for each in group.parameters}
    for tensor in counters.values():
        tensor.traits = Traits("torch")
    return counters
