"""A DeepSpeed checkpoint as one tree: `model`, `optim`, and whatever else DeepSpeed or its user saved beside them."""

from __future__ import annotations

import re

from msgspec.structs import replace

from warmstart.core.dtype import BY_NAME
from warmstart.core.fields import is_optimizer_state
from warmstart.core.index import Index
from warmstart.core.tensor import Tensor, checked_shape, view_key
from warmstart.core.tree import Node, NodeMapping, as_ints, as_mapping, as_sequence, children, expect, is_mapping
from warmstart.errors import CorruptError, UnsupportedError, listing, warn
from warmstart.formats import sharded
from warmstart.formats.contracts import Folder
from warmstart.formats.deepspeed import optimizer, stage_zero
from warmstart.formats.deepspeed.partitions import Partitions, spread_over
from warmstart.transforms.casting import cast_tensor

_OPTIMIZER_FILE = re.compile(r"(?:bf16_)?zero_pp_rank_(\d+)_mp_rank_00_optim_states\.pt")
_MODEL_FILE = re.compile(r"zero_pp_rank_(\d+)_mp_rank_00_model_states\.pt")
_ONE_MODEL_FILE = "mp_rank_00_model_states.pt"
_OTHER_PARALLELISM = {
    "expert": r"layer_\d+_expert_.*|expp_rank_.*|expert_\d+_mp_rank.*",
    "pipeline": r"layer_\d+-model.*",
    "tensor": r".*mp_rank_(?!00_)\d+_.*",
}
_LAYOUT_KEYS = (
    *("module", "optimizer", "buffer_names", "param_shapes", "shared_params"),
    *("frozen_param_shapes", "frozen_param_fragments"),
)
_FLOAT32 = BY_NAME["float32"]


def read_index(folder: Folder) -> Index:
    _refuse_other_layouts(folder)
    optimizer_files, model_files = _by_rank(folder, _OPTIMIZER_FILE), _by_rank(folder, _MODEL_FILE)
    if not optimizer_files:
        if model_files:
            raise _lacks_partitions()
        return _read_stage_zero(folder)
    parts = sharded.read_all(folder, [*optimizer_files, *(model_files or [_ONE_MODEL_FILE])])
    saved = [part.top_level for name, part in parts.items() if name not in optimizer_files]
    _refuse_other_parallelism(saved[0])
    partitions = Partitions(
        [as_mapping(parts[name].top_level["optimizer_state_dict"]) for name in optimizer_files], saved[0]
    )
    if partitions.stage == 3 and len(saved) != len(optimizer_files):
        raise CorruptError("it lacks some rank's *_model_states.pt. Copy the whole folder again.")
    if len({each.get("global_steps") for each in saved}) > 1:
        raise CorruptError("its ranks' files are from different steps. Use another copy, or an earlier tag.")
    model = _model(partitions.weights(), partitions.stage, saved, folder.name)
    index = _index_of(folder, {"model": model, **optimizer.branch(partitions, folder.name)}, saved[0], *parts.values())
    index.details.ranks, index.details.zero_stage = len(optimizer_files), partitions.stage
    return index


def _read_stage_zero(folder: Folder) -> Index:
    part = folder.read(_ONE_MODEL_FILE)
    if "module" not in dict(children(part.tree)):  # another tool has only borrowed the file's name
        return part
    saved = part.top_level
    _refuse_other_parallelism(saved)
    zero = dict(children(dict(children(saved.get("ds_config"))).get("zero_optimization")))
    if saved.get("optimizer") is None and (saved.get("param_shapes") or zero.get("stage")):
        raise _lacks_partitions()
    module, buffers = as_mapping(saved["module"]), set(as_sequence(saved.get("buffer_names") or ()))
    firsts = {name: expect(module[name], Tensor) for name in _ties_in(module).values() if name not in buffers}
    weights = {name: tensor for name, tensor in firsts.items() if tensor.dtype.is_floating}
    found = stage_zero.unwrapped(saved.get("optimizer"), weights, folder.name)
    model = _model(found.masters, 0, [saved], folder.name) if found.masters else module
    index = _index_of(folder, {"model": model, **found.branches}, {**found.extras, **saved}, part)
    index.details.zero_stage = 0
    return index


def _index_of(folder: Folder, branches: NodeMapping, saved: dict[str, Node], *parts: Index) -> Index:
    """Put the rest of what rank 0 saved beside the model and the optimizer."""
    if is_optimizer_state(optim := branches.get("optim")):
        optimizer.record_decay(optim, saved.get("ds_config"))
    extras = {key: value for key, value in saved.items() if key not in _LAYOUT_KEYS}
    extras = {f"client_{key}" if key in ("model", "optim") else key: value for key, value in extras.items()}
    index = Index.of(folder.name, "deepspeed", {**branches, **extras}, *parts)
    index.extras = frozenset(extras)
    return index


def _lacks_partitions() -> CorruptError:
    return CorruptError(
        "it lacks the *_optim_states.pt files, which hold ZeRO's weights. Copy the whole folder again, or for "
        f"stages 1 and 2 open {_ONE_MODEL_FILE}, which has them in the dtype that they trained in."
    )


def _by_rank(folder: Folder, pattern: re.Pattern[str]) -> list[str]:
    found = sorted((int(each[1]), each[0]) for each in map(pattern.fullmatch, folder.files) if each)
    if [rank for rank, _ in found] != list(range(len(found))):
        raise CorruptError(
            f"it should have one file for each rank from 0, and has those of ranks {listing(at for at, _ in found)}. "
            "Copy the whole folder again."
        )
    return [name for _, name in found]


def _unhandled(kind: str) -> UnsupportedError:
    return UnsupportedError(
        f"it was saved with {kind} parallelism, which warmstart does not join. Use DeepSpeed's ds_to_universal.py."
    )


def _refuse_other_layouts(folder: Folder) -> None:
    if "zero" in folder.folders:
        raise UnsupportedError("it is one of DeepSpeed's universal checkpoints. Open the one that it was made from.")
    if "offloaded_tensors" in folder.folders:
        raise UnsupportedError("it was saved with ZeRO's NVMe offload, whose swap files warmstart does not read.")
    for kind, pattern in _OTHER_PARALLELISM.items():
        if any(re.fullmatch(pattern, name) for name in folder.files):
            raise _unhandled(kind)


def _refuse_other_parallelism(saved: dict[str, Node]) -> None:
    degrees = as_mapping(saved.get("checkpoint_parallel_dimensions") or {"tp_degree": saved.get("mp_world_size", 1)})
    if saved.get("ds_autoep_layers") or saved.get("autoep_layers") or saved.get("num_experts"):
        raise _unhandled("expert")
    if expect(degrees.get("pp_degree", 1), int) > 1 or saved["module"] is None:
        raise _unhandled("pipeline")
    if expect(degrees.get("tp_degree", 1), int) > 1:
        raise _unhandled("tensor")


def _model(whole: dict[str, Tensor], stage: int, saved: list[dict[str, Node]], folder: str) -> dict[str, Node]:
    """`module` has the names and their order. In it a weight is of lower precision, or in stage 3 an empty stand-in."""
    module = as_mapping(saved[0]["module"])
    if stage == 3:
        shared = saved[0].get("shared_params") or {}  # older versions have a list of pairs
        ties = dict(expect(shared, dict) if is_mapping(shared) else expect(shared, list))
        for name, shape in as_mapping(saved[0].get("frozen_param_shapes") or {}).items():
            fragments = [as_mapping(each["frozen_param_fragments"])[name] for each in saved]
            whole[name] = _widened(spread_over(name, checked_shape(as_ints(shape), 4), fragments))
        ties = _shared_modules(module, whole, ties) | ties
    else:
        ties = _ties_in(module)
    families: dict[str, Tensor] = {ties.get(name, name): tensor for name, tensor in whole.items()}
    model: NodeMapping = {}
    absent = []
    for name, value in {**module, **whole}.items():
        family: str = ties.get(name) or name
        if type(value) is Tensor and family not in families:
            if stage == 3 and value.shape == (0,) and name not in as_sequence(saved[0]["buffer_names"]):
                absent.append(name)
                continue
            families[family] = _widened(value)
        model[name] = replace(families[family]) if type(value) is Tensor else value
    if absent:
        warn(f"{folder}: `model` lacks {listing(absent)}. ZeRO-3 saved no values, as it did not train them.")
    return model


def _shared_modules(module: dict[str, Node], whole: dict[str, Tensor], ties: dict[str, str]) -> dict[str, str]:
    """Stage 3 does not list the second name of a shared module, but its stand-ins share their empty storage."""
    owners: dict[object, set[str]] = {}
    for name in whole.keys() & module.keys():
        owners.setdefault(expect(module[name], Tensor).base, set()).add(ties.get(name, name))
    others = {name: value for name, value in module.items() if type(value) is Tensor and name not in whole}
    return {name: min(owners[value.base]) for name, value in others.items() if len(owners.get(value.base, ())) == 1}


def _ties_in(module: dict[str, Node]) -> dict[str, str]:
    """Give each tensor the first name of the same view. Older versions did not list the ties."""
    firsts: dict[object, str] = {}
    tensors = {name: value for name, value in module.items() if type(value) is Tensor and value.nbytes}
    return {name: firsts.setdefault(view_key(tensor), name) for name, tensor in tensors.items()}


def _widened(tensor: Tensor) -> Tensor:
    """Bring a frozen weight or a buffer to the master weights' dtype, which changes no value."""
    return cast_tensor(tensor, _FLOAT32) if tensor.dtype.name in ("float16", "bfloat16") else tensor
