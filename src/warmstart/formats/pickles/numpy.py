"""Rules for NumPy's arrays, scalars, dtypes and generators."""

from __future__ import annotations

from typing import Any

import numpy as np

from warmstart.core import dtype as dtypes
from warmstart.core import values
from warmstart.core.bases import DataFile, Extent, extent_of
from warmstart.core.source import BytesSource
from warmstart.core.tensor import SWAPPED, Tensor, Traits, checked_shape, checked_view, row_major
from warmstart.core.tree import Node, Opaque, as_sequence, expect, is_mapping, map_tensors
from warmstart.errors import FormatError
from warmstart.formats.pickles.graph import Global, OldString, PickledCall
from warmstart.formats.pickles.rebuild import Rebuilder, Rule
from warmstart.formats.pickles.standard import raw_bytes

_NUMPY = Traits("numpy")


def numpy_dtype(rebuilder: Rebuilder, raw: Any) -> np.dtype[Any]:
    if (key := ("dtype", id(raw))) not in rebuilder.shared:
        rebuilder.shared[key] = _new_dtype(rebuilder, raw)
    return rebuilder.shared[key]  # type: ignore[no-any-return]


def _new_dtype(rebuilder: Rebuilder, raw: Any) -> np.dtype[Any]:
    code, state = raw.args[0], raw.state
    if type(code) is Global:  # ml_dtypes names its scalar class
        return dtypes.to_numpy(dtypes.from_json(code.name.rpartition(".")[2]))
    code, order = (part.text() if type(part) is OldString else part for part in (code, state[1]))
    if not ((code.isalnum() and code[1:].isdecimal()) or code == "O"):
        raise FormatError("its pickle has an unknown NumPy dtype.")
    subarray, names, fields, itemsize = state[2:6]
    if code[0] == "O":
        return np.dtype(object)
    if subarray is not None:
        return np.dtype((numpy_dtype(rebuilder, subarray[0]), checked_shape(subarray[1], 1)))
    if names is not None:
        found = {rebuilder.value(key): entry for key, entry in zip(fields.pairs[::2], fields.pairs[1::2])}
        names = list(as_sequence(rebuilder.value(names)))
        formats = [numpy_dtype(rebuilder, found[name][0]) for name in names]
        rebuilder.spend(sum(len(str(part)) for part in formats if part.names))  # nesting is paid for
        offsets = [found[name][1] for name in names]
        return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": itemsize})
    if code[0] in "mM" and len(state) > 8:
        unit, count = raw_bytes(state[8][1][0]).decode(), int(state[8][1][1])
        code += "" if unit == "generic" else f"[{count}{unit}]"
    return dtypes.from_descr(order + code)


def array_of(rebuilder: Rebuilder, shape: Any, kind: Any, fortran: bool, data: Any) -> Node:
    dtype = numpy_dtype(rebuilder, kind)
    if dtype.hasobject:
        return Opaque(values.OBJECT_ARRAY, (checked_shape(shape, 8), rebuilder.value(data)))
    if (key := ("array", id(data))) not in rebuilder.shared:
        rebuilder.shared[key] = DataFile(BytesSource(rebuilder.name, raw_bytes(data)))
    file = rebuilder.shared[key]
    rebuilder.spend(file.source.size_bytes >> 10)  # each use of the bytes costs memory of its own
    return array_view(Extent(file, 0, file.source.size_bytes), dtype, shape, fortran)


def array_view(extent: Extent, dtype: np.dtype[Any], shape: Any, fortran: bool, offset_bytes: int = 0) -> Tensor:
    shape = checked_shape(shape, dtype.itemsize)
    strides = row_major(shape[::-1], dtype.itemsize)[::-1] if fortran else None
    tensor = checked_view(extent, dtypes.from_numpy(dtype), shape, strides, offset_bytes, unit_bytes=1)
    tensor.traits, tensor.encoding = _NUMPY, SWAPPED * dtypes.is_big_endian(dtype)
    return tensor


def reconstruct(rebuilder: Rebuilder, call: PickledCall) -> Node:
    if type(call.state) is not tuple or len(call.state) not in (4, 5):
        return None
    shape, kind, fortran, data = call.state[-4:]
    return array_of(rebuilder, shape, kind, bool(fortran), data)


def _from_buffer(rebuilder: Rebuilder, call: PickledCall) -> Node:
    data, kind, shape, order, *axes = call.args
    tensor = array_of(rebuilder, shape, kind, order == "F", data)
    if axes and axes[0] is not None:  # stored in memory order, with the permutation that undoes it
        tensor = expect(tensor, Tensor)
        steps = row_major(tensor.shape, tensor.dtype.itemsize)
        if sorted(axes[0]) != list(range(len(steps))):
            raise FormatError("its pickle has an array whose axes are no permutation.")
        tensor.shape, tensor.strides = (tuple(each[axis] for axis in axes[0]) for each in (tensor.shape, steps))
    return tensor


def _scalar(rebuilder: Rebuilder, call: PickledCall) -> Node:
    dtype = numpy_dtype(rebuilder, call.args[0])
    if dtype.hasobject:
        return None
    data = expect(rebuilder.value(raw_bytes(call.args[1])), bytes)
    return values.encode(np.frombuffer(data, dtype, 1)[0] if dtype.itemsize else dtype.type())


def _listed(tensor: Tensor) -> Node:
    source = extent_of(tensor.base).file.source
    if type(source) is not BytesSource or tensor.dtype.name not in ("uint32", "uint64") or len(tensor.shape) != 1:
        raise FormatError("its pickle has a random generator with an unexpected state.")
    kind = np.dtype(tensor.dtype.name).newbyteorder(">" if tensor.encoding else "<")
    return as_sequence(np.frombuffer(source.read(0, tensor.nbytes), kind).tolist())


def _generator(name: str) -> Rule:
    def rule(rebuilder: Rebuilder, call: PickledCall) -> Node:
        inner = rebuilder.value(call.args[0]) if call.args and type(call.args[0]) is PickledCall else None
        state = map_tensors(rebuilder.value(call.state), _listed)
        if state is None and type(inner) is Opaque:
            return Opaque(name, inner.args)
        state, seeds = state if type(state) is tuple and len(state) == 2 else (state, None)
        if not is_mapping(state):
            return None
        if name.endswith("RandomState"):
            return Opaque(name, (state,))
        fields = ("entropy", "n_children_spawned", "pool", "pool_size", "spawn_key")
        parts = seeds.state if type(seeds) is Opaque and type(seeds.state) is tuple else ()
        known = len(parts) == len(fields)
        return Opaque(name, (state, {k: v for k, v in zip(fields, parts) if k != "pool"} if known else None))

    return rule


RULES: dict[str, Rule] = {
    "numpy.dtype": lambda rebuilder, call: values.encode(numpy_dtype(rebuilder, call)),
    "numpy.random._pickle.__generator_ctor": _generator("numpy.random.Generator"),
    "numpy.random._pickle.__bit_generator_ctor": _generator("numpy.random.BitGenerator"),
    "numpy.random._pickle.__randomstate_ctor": _generator("numpy.random.RandomState"),
}
for _core in ("numpy.core", "numpy._core"):
    RULES[f"{_core}.multiarray._reconstruct"] = reconstruct
    RULES[f"{_core}.multiarray.scalar"] = _scalar
    RULES[f"{_core}.numeric._frombuffer"] = _from_buffer
