"""Rules for the calls with which torch pickles its tensors."""

from __future__ import annotations

import math

from msgspec.structs import replace

from warmstart.core.dtype import BY_NAME
from warmstart.core.source import BytesSource
from warmstart.core.tensor import CONJUGATED, NEGATED, Tensor, Traits, checked_shape
from warmstart.core.tree import Node, Opaque, as_ints, as_mapping, as_sequence, expect
from warmstart.core.values import QUANTIZED, SPARSE
from warmstart.errors import UnsupportedError
from warmstart.formats.pickles import numpy, others, standard
from warmstart.formats.pickles.graph import PickledCall
from warmstart.formats.pickles.rebuild import Rebuilder, Rule
from warmstart.formats.torch import legacy
from warmstart.formats.torch.storages import element_name, view


def _arguments(rebuilder: Rebuilder, call: PickledCall) -> list[Node]:
    return [rebuilder.value(arg) for arg in call.args]


def _trainable(tensor: Node, requires_grad: Node, parameter: bool = False) -> Node:
    if type(tensor) is not Tensor or not (requires_grad or parameter):
        return tensor
    return replace(tensor, traits=replace(tensor.traits, requires_grad=bool(requires_grad), parameter=parameter))


def _tensor(typed: bool) -> Rule:
    def rule(rebuilder: Rebuilder, call: PickledCall) -> Node:
        flat, offset, shape, strides, *rest = _arguments(rebuilder, call)
        # The rest are requires_grad, the hooks, the dtype if it is typed, and flags. Older files end sooner.
        dtype = None
        if typed:
            named = expect(rest.pop(2), Opaque)
            if named.type_name != "torch.dtype" or named.args[0] not in BY_NAME:
                raise UnsupportedError(f"it has a tensor of the unknown dtype {named!r}. Upgrade warmstart.")
            dtype = BY_NAME[named.args[0]]
        tensor = view(flat, offset, shape, strides, dtype)
        flags = as_mapping(rest[2]) if len(rest) > 2 and rest[2] else {}
        if flags.get("conj") and tensor.dtype.is_complex:
            tensor.encoding |= CONJUGATED
        if flags.get("neg"):
            if not (tensor.dtype.is_complex or tensor.dtype.is_floating):
                raise UnsupportedError("it has a lazily negated integer tensor. Save it with resolve_neg().")
            tensor.encoding |= NEGATED
        return _trainable(tensor, rest and rest[0])

    return rule


def _parameter(rebuilder: Rebuilder, call: PickledCall) -> Node:
    data, requires_grad, *_ = _arguments(rebuilder, call)
    return _trainable(data, requires_grad, parameter=True)


def _variable(parameter: bool) -> Rule:
    """Before 0.4, a Variable or Parameter was an object with its tensor in its arguments or its state."""

    def rule(rebuilder: Rebuilder, call: PickledCall) -> Node:
        state, args = rebuilder.value(call.state), _arguments(rebuilder, call)
        if type(state) is dict:
            state = (state.get("data", state.get("_data")), state.get("requires_grad", parameter), None)
        state = state if type(state) is tuple else ()
        data = next((part for part in (*state[:1], *args[:1]) if type(part) is Tensor), None)
        flags = [part for part in (*state, *args[1:]) if type(part) is bool]
        return _trainable(data, flags[0] if flags else parameter, parameter)

    return rule


def _subclass(rebuilder: Rebuilder, call: PickledCall) -> Node:
    """A tensor with attributes, or of a subclass, wraps the call that rebuilds the plain one."""
    inner = PickledCall(call.args[0], call.args[2])
    name = rebuilder.callee(inner)
    if name in RULES and not name.startswith("torch._tensor."):
        return RULES[name](rebuilder, inner)
    wrapper = rebuilder.callee(PickledCall(call.args[1], ()))
    return rebuilder.opaque(PickledCall(call.callee, (), call.args[3]), wrapper, call.args[2][1:])


def _sparse(rebuilder: Rebuilder, call: PickledCall) -> Node:
    layout, parts = _arguments(rebuilder, call)
    state = {"layout": expect(layout, Opaque).args[0]}
    if state["layout"] == "sparse_coo":
        indices, data, shape, *coalesced = as_sequence(parts)
        state.update(indices=indices, values=data, coalesced=bool(coalesced and coalesced[0]))
    else:
        compressed, plain, data, shape = as_sequence(parts)
        state.update(compressed_indices=compressed, plain_indices=plain, values=data)
    return Opaque(SPARSE, state={**state, "shape": checked_shape(as_ints(shape), 0), "requires_grad": False})


def _quantized(rebuilder: Rebuilder, call: PickledCall) -> Node:
    flat, offset, shape, strides, scheme, *_ = _arguments(rebuilder, call)
    shape, (_, *numbers) = as_ints(shape), as_sequence(scheme)
    name = element_name(call.args[0].key[1])
    if name in ("quint4x2", "quint2x4"):
        per_byte = 2 if name == "quint4x2" else 4
        raw = view(flat, 0, (-(-math.prod(checked_shape(shape, 1)) // per_byte),), (1,))
    else:
        raw = view(flat, offset, shape, strides)
    keys = ("scale", "zero_point") if len(numbers) == 2 else ("scales", "zero_points", "axis")
    return Opaque(QUANTIZED, state={"dtype": name, "shape": shape, "int_repr": raw, **dict(zip(keys, numbers))})


def _from_other_device(rebuilder: Rebuilder, call: PickledCall) -> Node:
    data, dtype, device, requires_grad = _arguments(rebuilder, call)
    data = expect(data, Tensor)
    if data.dtype.name != expect(dtype, Opaque).args[0]:  # NumPy stood in with a wider type
        return None
    return _trainable(replace(data, traits=Traits("torch", str(device))), requires_grad)


def _bare_storage(rebuilder: Rebuilder, call: PickledCall) -> Node:
    """Outside torch.save, a storage pickles itself as the bytes of a whole legacy file."""
    if (key := ("storage", id(call.args[0]))) not in rebuilder.shared:
        inner = BytesSource(rebuilder.name, standard.raw_bytes(call.args[0]))
        inner.allowance = rebuilder.allowance
        rebuilder.shared[key] = legacy.read_stream(inner, {}).tree
    flat = rebuilder.shared[key]
    return replace(flat) if type(flat) is Tensor else None


def _first_argument(rebuilder: Rebuilder, call: PickledCall) -> Node:
    return rebuilder.value(call.args[0])


def _constant(type_name: str) -> Rule:
    def rule(rebuilder: Rebuilder, call: PickledCall) -> Node:
        return Opaque(type_name, (":".join(map(str, _arguments(rebuilder, call))).removeprefix("torch."),))

    return rule


RULES: dict[str, Rule] = {
    **standard.RULES,
    **numpy.RULES,
    **others.RULES,
    "torch._utils._rebuild_tensor": _tensor(typed=False),
    "torch._utils._rebuild_tensor_v2": _tensor(typed=False),
    "torch._utils._rebuild_tensor_v3": _tensor(typed=True),
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch._utils._rebuild_qtensor": _quantized,
    "torch._utils._rebuild_device_tensor_from_numpy": _from_other_device,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _from_other_device,
    "torch._tensor._rebuild_from_type": _subclass,
    "torch._tensor._rebuild_from_type_v2": _subclass,
    "torch.nn.parameter.Parameter": _variable(parameter=True),
    "torch.autograd.variable.Variable": _variable(parameter=False),
    "torch.storage._load_from_bytes": _bare_storage,
    "torch.serialization._get_layout": _constant("torch.layout"),
    "torch.device": _constant("torch.device"),
    "torch.torch_version.TorchVersion": _constant("torch.TorchVersion"),
    "torch.Size": lambda rebuilder, call: Opaque("torch.Size", (tuple(as_sequence(_first_argument(rebuilder, call))),)),
    "torch.jit._pickle.restore_type_tag": _first_argument,
    **{f"torch.jit._pickle.build_{kind}list": _first_argument for kind in ("int", "tensor", "double", "bool")},
}
