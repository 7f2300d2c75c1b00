"""Where a new tensor goes that is restored beside a live one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from warmstart.core.storage import host_storage
from warmstart.core.tensor import Tensor, dense
from warmstart.frameworks.arrays import named
from warmstart.frameworks.torch.tensors import TO_TORCH, describe, is_distributed, is_lazy


@dataclass(frozen=True, slots=True)
class Beside:
    """A tensor on a device. If it has a parameter's shape it is laid out and sharded as that is, as torch would."""

    parameter: Any
    device: Any

    def make(self, source: Tensor) -> Any:
        parameter, dtype, device = self.parameter, TO_TORCH[source.dtype], self.device
        if device.type == "meta":  # it was when this was planned, and has been given memory since
            device = torch.device("cpu") if parameter is None or parameter.is_meta else parameter.device
        is_twin = parameter is not None and not is_lazy(parameter) and source.shape == tuple(parameter.shape)
        is_twin = is_twin and device == parameter.device and describe(parameter) is not None
        if is_twin and (device.type != "cpu" or is_distributed(parameter)):
            return torch.empty_like(parameter, dtype=dtype, requires_grad=False)
        if device.type != "cpu":
            return torch.empty(source.shape, dtype=dtype, device=device)
        view = dense(host_storage(source.nbytes), source.dtype, source.shape)  # on huge pages
        if is_twin and not parameter.is_contiguous():
            steps = torch.empty_like(parameter, device="meta").stride()
            view.strides = tuple(step * source.dtype.itemsize for step in steps)
        return named("torch").wrap(view, {})


def where_it_was(tensor: Tensor) -> Beside | None:
    """Put a tensor back on the kind of device that it was saved from, if this machine has one."""
    kind, _, number = str(tensor.traits.device).partition(":")
    if tensor.traits.framework != "torch" or kind not in ("cuda", "xpu", "mps") or tensor.dtype not in TO_TORCH:
        return None
    count = getattr(torch, kind).device_count() if hasattr(torch, kind) else 0
    # A rank may have been given another device than it had, and works on its current one.
    is_a_rank = torch.distributed.is_available() and torch.distributed.is_initialized()
    keeps_number = number.isdecimal() and int(number) < count and not is_a_rank
    return Beside(None, torch.device(f"{kind}:{int(number)}" if keeps_number else kind)) if count else None
