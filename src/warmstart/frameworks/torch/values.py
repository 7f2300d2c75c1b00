"""Torch's small values and its tensors that are made of parts, to and from Opaque nodes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from warmstart.core.tree import Opaque
from warmstart.core.values import QUANTIZED, SPARSE, from_args
from warmstart.errors import UnsupportedError

_COMPRESSED_ROWS = ("sparse_csr", "sparse_bsr")
_MOST_ELEMENTS_PER_BYTE = 4  # quint2x4 packs the most


def _short(value: object) -> str:
    return str(value).removeprefix("torch.")


def encode(value: Any) -> Opaque | None:
    for kind in (torch.dtype, torch.layout, torch.memory_format, torch.qscheme, torch.device):
        if isinstance(value, kind):
            return Opaque(f"torch.{kind.__name__}", (_short(value),))
    if isinstance(value, torch.Size):
        return Opaque("torch.Size", (tuple(value),))
    if isinstance(value, torch.Generator):
        return Opaque("torch.Generator", (str(value.device), state_bytes(value.get_state())))
    if isinstance(value, torch.torch_version.TorchVersion):
        return Opaque("torch.TorchVersion", (str.__str__(value),))
    return None


def state_bytes(state: Any) -> bytes:
    return bytes(state.numpy())


def state_tensor(data: bytes) -> Any:
    return torch.frombuffer(bytearray(memoryview(data)), dtype=torch.uint8)


def encode_tensor(value: Any) -> Opaque:
    state: dict[str, Any]
    if value.is_quantized:
        return Opaque(QUANTIZED, state=_quantized_parts(value))
    layout, data = _short(value.layout), value.detach()
    if value.is_nested or not layout.startswith("sparse"):
        raise UnsupportedError("is a nested or MKL-DNN tensor. Save .unbind() or .to_dense()")
    state = {"layout": layout, "shape": tuple(value.shape), "requires_grad": value.requires_grad}
    if layout == "sparse_coo":
        state.update(indices=data._indices(), values=data._values(), coalesced=data.is_coalesced())
    elif layout in _COMPRESSED_ROWS:
        state.update(compressed_indices=data.crow_indices(), plain_indices=data.col_indices(), values=data.values())
    else:
        state.update(compressed_indices=data.ccol_indices(), plain_indices=data.row_indices(), values=data.values())
    return Opaque(SPARSE, state=state)


def _quantized_parts(value: Any) -> dict[str, Any]:
    state = {"dtype": _short(value.dtype), "shape": tuple(value.shape), "int_repr": value.int_repr()}
    if value.qscheme() == torch.per_tensor_affine:
        return {**state, "scale": value.q_scale(), "zero_point": value.q_zero_point()}
    scales, zero_points = value.q_per_channel_scales(), value.q_per_channel_zero_points()
    return {**state, "scales": scales, "zero_points": zero_points, "axis": value.q_per_channel_axis()}


def _sparse(node: Opaque) -> Any:
    state = node.state
    if not isinstance(state["values"], torch.Tensor):
        return node
    # The indices come from a file, and torch's kernels trust them.
    options = {"check_invariants": True, "device": state["values"].device}
    if state["layout"] == "sparse_coo":
        made = torch.sparse_coo_tensor(
            state["indices"], state["values"], state["shape"], is_coalesced=state["coalesced"], **options
        )
    else:
        parts = [state[part].contiguous() for part in ("compressed_indices", "plain_indices")]
        layout = _constant(torch.layout)(state["layout"])
        made = torch.sparse_compressed_tensor(*parts, state["values"], state["shape"], layout=layout, **options)
    return made.requires_grad_(bool(state.get("requires_grad")))


def _quantized(node: Opaque) -> Any:
    state = node.state
    raw, shape = state["int_repr"], state["shape"]
    if not isinstance(raw, torch.Tensor):
        return node
    dtype = _constant(torch.dtype)(state["dtype"])
    if torch.Size(shape).numel() > _MOST_ELEMENTS_PER_BYTE * raw.untyped_storage().nbytes():
        raise ValueError("a quantized tensor is larger than its data")
    if "scale" in state:
        made = torch._empty_affine_quantized(
            shape, scale=state["scale"], zero_point=state["zero_point"], dtype=dtype, device=raw.device
        )
    else:
        scales, zero_points = (torch.as_tensor(state[part], device=raw.device) for part in ("scales", "zero_points"))
        if not scales.shape == zero_points.shape == (shape[state["axis"]],) or state["axis"] < 0:
            raise ValueError("a quantized tensor's scales do not fit its shape")
        made = torch._empty_per_channel_affine_quantized(
            shape, scales=scales, zero_points=zero_points, axis=state["axis"], dtype=dtype, device=raw.device
        )
    flat = torch.empty(0, dtype=torch.uint8, device=raw.device).set_(made.untyped_storage())
    flat.copy_(raw.contiguous().view(-1).view(torch.uint8))
    return made


def _constant(kind: type) -> Callable[[str], Any]:
    def look_up(name: str) -> Any:
        value = vars(torch).get(name)  # not getattr, which imports torch's lazy modules
        if not isinstance(value, kind):
            raise UnsupportedError(f"this version of torch has no {kind.__name__} {name!r}. Upgrade torch.")
        return value

    return look_up


def _generator(device: str, data: bytes) -> Any:
    return torch.Generator(device).set_state(state_tensor(data))


def decoder_for(node: Opaque) -> Callable[[Opaque], Any] | None:
    is_gpu_generator = node.type_name == "torch.Generator" and node.args[:1] != ("cpu",)
    return None if is_gpu_generator and not torch.accelerator.is_available() else _DECODERS[node.type_name]


_DECODERS: dict[str, Callable[[Opaque], Any]] = {
    **{
        f"torch.{kind.__name__}": from_args(_constant(kind))
        for kind in (torch.dtype, torch.layout, torch.memory_format, torch.qscheme)
    },
    "torch.device": from_args(lambda text: torch.device(str(text))),
    "torch.Size": from_args(torch.Size),
    "torch.Generator": from_args(_generator),
    "torch.TorchVersion": from_args(torch.torch_version.TorchVersion),
    SPARSE: _sparse,
    QUANTIZED: _quantized,
}
