"""The gradients that a later optimizer's step will use, as in the middle of an accumulation.

Most scripts leave the last step's gradients in place until the next begins. Those are spent, and are not saved.
"""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from warmstart.errors import MismatchError, printable
from warmstart.runtime import cuda, steps

_UNREDUCED = "#unreduced"  # ends the name of a gradient that FSDP holds back while its reduction is switched off
_IN_ONE_REPLICA = "#replica"  # and that of a group's first parameter, for their sum within one of HSDP's replicas


@dataclass(slots=True)
class _LastStep:
    """An optimizer's first and last gradient as its step left them. They stand for all, so that a step stays quick."""

    parameters: list[Any]
    clearings: int
    gradients: list[tuple[weakref.ref[Any], int]] = field(default_factory=list)  # each with its count of writes
    keeps_tensors: bool = False  # the step before had the same ones
    was_cleared: bool = False  # since the step before, so the script does not add to spent gradients

    def is_untouched(self) -> bool:
        pairs = zip([each.grad for each in self.parameters], self.gradients)
        return all(grad is not None and grad is old() and _writes(grad) == writes for grad, (old, writes) in pairs)


_last_steps: weakref.WeakKeyDictionary[Any, _LastStep] = weakref.WeakKeyDictionary()


def _local(tensor: Any) -> Any:
    return getattr(tensor, "_local_tensor", tensor)


def _writes(grad: Any) -> int:
    local = _local(grad)
    return 0 if local.is_inference() else int(grad._version + local._version)


def _parameters_of(optimizer: Any) -> list[Any]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def _note_step(optimizer: Any) -> None:
    if cuda.is_capturing():  # replays are not heard, so nothing will tell which gradients are spent
        _last_steps.pop(optimizer, None)
        return
    last = _last_steps.get(optimizer)
    now = [None] if last is None else [each.grad for each in last.parameters]
    if last is None or now[0] is None or now[-1] is None:
        used = [each for each in _parameters_of(optimizer) if each.grad is not None]
        if not used:
            return
        last = _last_steps[optimizer] = _LastStep([used[0], used[-1]], 0 if last is None else last.clearings)
        now = [each.grad for each in last.parameters]
    if last.gradients and last.is_untouched():  # it has stepped twice, as a subclass does through its base class
        return
    last.keeps_tensors = bool(last.gradients) and last.gradients[0][0]() is now[0]
    last.was_cleared = last.clearings != steps.counts.clearings or (bool(last.gradients) and not last.keeps_tensors)
    last.clearings, last.gradients = steps.counts.clearings, [(weakref.ref(grad), _writes(grad)) for grad in now]


steps.after_optimizer.append(_note_step)


def pending(parameters: Mapping[str, Any], modules: Mapping[str, Any]) -> dict[str, Any]:
    """Give this rank's pending gradients by name. For one of zeros, give None."""
    held_back = {name: _held_back(name, holder) for name, holder, _ in _of_fsdp(parameters, modules)}
    present = {name: each for name, each in parameters.items() if each.grad is not None}
    spent: dict[int, _LastStep] = {}
    for optimizer, last in list(_last_steps.items()) if present else ():
        if last.was_cleared and last.is_untouched():
            spent.update(dict.fromkeys(map(id, _parameters_of(optimizer)), last))
    found: dict[str, Any] = {name: _stored(grad) for name, grad in held_back.items() if grad is not None}
    for name, parameter in present.items():
        if id(parameter) not in spent:
            found[name] = None if _is_zero(_local(parameter.grad)) else _stored(parameter.grad)
        elif spent[id(parameter)].keeps_tensors:  # which are cleared in place, and an optimizer tells zeros from None
            found[name] = None
    return found


def _is_zero(local: Any) -> bool:
    return not (local.is_sparse or local.reshape(-1)[:64].any() or local.any())


def _stored(grad: Any) -> dict[str, Any]:
    """A DTensor's local part goes with its place in the whole, unless it is a term of a sum."""
    if not hasattr(grad, "_local_tensor"):
        return {"values": grad.detach()}
    from warmstart.frameworks.torch.sharding import local_boxes

    partial = [axis for axis, placement in enumerate(grad.placements) if placement.is_partial()]
    boxes = None if partial else [(box.starts, box.sizes, box.local_starts) for box in local_boxes(grad)]
    return {"values": grad._local_tensor.detach(), "boxes": boxes, "partial": partial, "shape": tuple(grad.shape)}


def _of_fsdp(parameters: Mapping[str, Any], modules: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Give each of FSDP's own objects that may hold a gradient back, with a name and a parameter."""
    states = [module._get_fsdp_state() for module in modules.values() if hasattr(type(module), "_get_fsdp_state")]
    names = {id(each): name for name, each in parameters.items()} if states else {}
    groups = [getattr(each, "_fsdp_param_groups", None) or [each._fsdp_param_group] for each in states]
    for group in filter(None, itertools.chain(*groups)):
        for position, each in enumerate(group.fsdp_params):
            whole = getattr(each, "_unsharded_param", None)
            if (name := names.get(id(each.sharded_param), names.get(id(whole)))) is not None:
                yield name + _UNREDUCED, each, each.sharded_param
                yield from [] if position else [(name + _IN_ONE_REPLICA, group, each.sharded_param)]


def _held_back(name: str, holder: Any) -> Any:
    if name.endswith(_IN_ONE_REPLICA):
        return holder._partial_reduce_output
    accumulated = holder.unsharded_accumulated_grad
    return getattr(getattr(holder, "_unsharded_param", None), "grad", None) if accumulated is None else accumulated


def restore(parameters: Mapping[str, Any], modules: Mapping[str, Any], saved: Sequence[Mapping[str, Any]]) -> None:
    """`saved` has this rank's own `pending`, or else that of every rank of a job that had another number."""
    import torch

    def gradient(name: str, like: Any) -> Any:
        parts = [each[name] for each in saved if each.get(name) is not None]
        return _joined(name, parts, len(saved), like) if parts else None

    names = {name for each in saved for name in each}
    graphs_memory = cuda.graphs_memory() if any(map(_has_a_gradient_on_a_gpu, parameters.values())) else []
    for name, parameter in parameters.items():
        grad = gradient(name, parameter)
        if name in names and (grad is None or grad.shape == parameter.shape):  # or its layer was not restored either
            dtype = getattr(parameter, "grad_dtype", parameter.dtype)
            _give(parameter, torch.zeros_like(parameter) if grad is None else grad.to(dtype or grad.dtype))
        elif _has_a_gradient_on_a_gpu(parameter) and any(parameter.grad.data_ptr() in each for each in graphs_memory):
            parameter.grad.detach().zero_()
        elif parameter.grad is not None:
            parameter.grad = None
    for name, holder, parameter in _of_fsdp(parameters, modules):
        grad = gradient(name, torch.empty(0, device=parameter.device))
        if name.endswith(_IN_ONE_REPLICA):
            holder._partial_reduce_output = grad
        else:
            holder.unsharded_accumulated_grad = grad if grad is None or grad.shape == parameter.shape else None
            with contextlib.suppress(AttributeError):
                holder._unsharded_param.grad = None


def _has_a_gradient_on_a_gpu(parameter: Any) -> bool:
    grad = parameter.grad
    return grad is not None and grad.is_cuda and not grad.is_sparse and _local(grad) is grad


def _give(parameter: Any, grad: Any) -> None:
    """A CUDA graph goes on writing to the gradient that it was captured with, so that one is filled."""
    if _has_a_gradient_on_a_gpu(parameter) and not grad.is_sparse and parameter.grad.dtype == grad.dtype:
        parameter.grad.detach().copy_(grad)
    else:
        parameter.grad = grad


def _joined(name: str, parts: list[dict[str, Any]], ranks: int, like: Any) -> Any:
    """Ranks average their gradients in the end, so each of another number of them can go on from the mean."""
    import torch

    first = parts[0]
    if "boxes" not in first and (ranks == 1 or not name.endswith(_IN_ONE_REPLICA)):
        mean = first["values"] if ranks == 1 else sum((part["values"] for part in parts[1:]), first["values"]) / ranks
        return _placed_as(mean.to(like.device), like)
    if first.get("shape", like.shape) != like.shape and like.numel():
        return first["values"].new_empty(0)
    if ranks == 1 and hasattr(like, "_local_tensor") and like._local_tensor.shape == first["values"].shape:
        placements = list(like.placements)
        for axis in first["partial"]:
            placements[axis] = torch.distributed.tensor.Partial()
        local = first["values"].to(like.device)
        return type(like).from_local(local, like.device_mesh, placements, shape=like.shape, stride=like.stride())
    if ranks == 1 or name.endswith((_UNREDUCED, _IN_ONE_REPLICA)) or first["partial"]:
        raise MismatchError(
            f"the step was saved between two updates, and the gradient of {printable(name)} cannot be laid out as the "
            "model now is. Resume once with the saved layout and stop at an update, or resume an earlier step."
        )
    whole = torch.zeros(like.shape, dtype=first["values"].dtype, device="cpu")
    for part in parts:
        for starts, sizes, local_starts in part["boxes"]:
            whole[_box(starts, sizes)] = part["values"][_box(local_starts, sizes)]
    return _placed_as(whole.to(like.device), like)


def _placed_as(whole: Any, like: Any) -> Any:
    if not hasattr(like, "_local_tensor") or whole.shape != like.shape:
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)


def _box(starts: Sequence[int], sizes: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(start, start + size) for start, size in zip(starts, sizes))
