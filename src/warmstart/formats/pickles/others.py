"""Rules for how JAX, joblib and dill pickle arrays, and for OmegaConf's configs."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from warmstart.core.allowance import Allowance
from warmstart.core.tensor import Tensor, Traits, checked_shape
from warmstart.core.tree import Node, Opaque, as_mapping
from warmstart.formats.pickles import numpy
from warmstart.formats.pickles.graph import JOBLIB_ARRAYS, OldString, Pickle, PickledCall
from warmstart.formats.pickles.rebuild import Rebuilder, Rule

_CONFIGS = ("omegaconf.dictconfig.DictConfig", "omegaconf.listconfig.ListConfig", "omegaconf.tupleconfig.TupleConfig")


def _attributes(call: PickledCall) -> dict[Any, Any]:
    """Give an object's attributes as they are in the graph, so that those that are not wanted are never built."""
    pairs = call.state.pairs if type(call.state) is PickledCall else []
    keys = [key.text() if type(key) is OldString else key for key in pairs[::2]]
    return {key: item for key, item in zip(keys, pairs[1::2]) if type(key) is str}


def _from_state(rebuilder: Rebuilder, call: PickledCall) -> Node:
    """JAX and dill pass NumPy's own three parts to a function of theirs."""
    return numpy.reconstruct(rebuilder, PickledCall(call.args[0], (), call.args[2]))


def _jax_array(rebuilder: Rebuilder, call: PickledCall) -> Node:
    tensor = _from_state(rebuilder, call)
    if type(tensor) is Tensor:
        tensor.traits = Traits("jax", weak_type=as_mapping(rebuilder.value(call.args[3])).get("weak_type") is True)
    return tensor


@dataclass(frozen=True, slots=True)
class JoblibLayout:
    nbytes: int
    is_padded: bool
    is_pickled: bool  # an array of objects is a pickle within the pickle


def joblib_layout(wrapper: PickledCall, allowance: Allowance) -> JoblibLayout:
    about = _attributes(wrapper)
    rebuilder = Rebuilder("", Pickle(None, 0, 0, frozenset(), allowance), {}, lambda rebuilder, key: None)
    dtype = numpy.numpy_dtype(rebuilder, about["dtype"])
    nbytes = math.prod(checked_shape(about["shape"], dtype.itemsize)) * dtype.itemsize
    return JoblibLayout(nbytes, about.get("numpy_array_alignment_bytes") is not None, dtype.hasobject)


def _joblib_array(rebuilder: Rebuilder, call: PickledCall) -> Node:
    about, (data,) = _attributes(call), call.elements
    if type(data) is not bytes:
        return rebuilder.value(data)
    return numpy.array_of(rebuilder, about["shape"], about["dtype"], rebuilder.value(about["order"]) == "F", data)


def _config(rebuilder: Rebuilder, call: PickledCall) -> Node:
    """Give what a config holds, with its interpolations as they are written."""
    content: Any = _attributes(call).get("_content")
    if type(content) is PickledCall:
        items = [_setting(rebuilder, item) for item in content.pairs[1::2]]
        return dict(zip(rebuilder.keys(content.pairs[::2]), items))
    if type(content) not in (list, tuple):
        return None
    items = [_setting(rebuilder, item) for item in content]
    return tuple(items) if rebuilder.callee(call).endswith("TupleConfig") else items


def _config_object(rebuilder: Rebuilder, call: PickledCall) -> Node:
    items = _config(rebuilder, call)
    return Opaque(rebuilder.callee(call), items=items) if type(items) in (dict, list) else items


def _setting(rebuilder: Rebuilder, node: Any) -> Node:
    if type(node) is not PickledCall or not rebuilder.callee(node).startswith("omegaconf."):
        return rebuilder.value(node)
    about = _attributes(node)
    if type(about.get("_content")) in (PickledCall, list, tuple):
        if rebuilder.callee(node) in _CONFIGS:
            return rebuilder.value(node)
        return rebuilder.value(about["_content"])  # a union holds a node of the type that it has now
    return rebuilder.value(about.get("_content", about.get("_val", node)))


def _value_node(rebuilder: Rebuilder, call: PickledCall) -> Node:
    return rebuilder.value(_attributes(call).get("_val"))


CONFIGS_AS_OBJECTS: dict[str, Rule] = dict.fromkeys(_CONFIGS, _config_object)
RULES: dict[str, Rule] = {
    "jax._src.array._reconstruct_array": _jax_array,
    "jax._src.device_array.reconstruct_device_array": _jax_array,
    "dill._dill._create_array": _from_state,
    **{wrapper.name: _joblib_array for wrapper in JOBLIB_ARRAYS},
    **dict.fromkeys(_CONFIGS, _config),
    **{
        f"omegaconf.nodes.{kind}Node": _value_node
        for kind in ("String", "Integer", "Float", "Boolean", "Bytes", "Path")
    },
}
