"""Rules for the standard library's and NumPy's types. A rule that returns None leaves its call Opaque."""

from __future__ import annotations

import datetime as dt
import decimal
import fractions
import pathlib
import uuid
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

import numpy as np

from warmstart.errors import FormatError
from warmstart.formats.pickles.machine import Call, Global, OldString
from warmstart.formats.pickles.rebuild import Rebuilder, Rule
from warmstart.model import dtype as dtypes
from warmstart.model import values
from warmstart.model.index import DataFile, Extent
from warmstart.model.source import BytesSource
from warmstart.model.tensor import SWAPPED, Tensor, Traits, checked_shape, checked_view, row_major
from warmstart.model.tree import FACTORIES, MAPPINGS, Opaque, has_tensors, map_tensors

_NUMPY = Traits("numpy")


def raw_bytes(raw: Any) -> bytes:
    """Take bytes from any of the forms that Python 2 and the five protocols give them."""
    if type(raw) is Call and type(raw.callee) is Global:
        if raw.callee.name in ("_codecs.encode", "builtins.bytearray", "builtins.bytes"):
            return raw_bytes(raw.args[0]) if raw.args else b""
    elif isinstance(raw, (bytes, bytearray)):
        return raw if type(raw) is bytes else bytes(raw)
    elif type(raw) is str:
        return raw.encode("latin-1")
    raise FormatError("its pickle has something else where bytes should be.")


def _mapping(rebuilder: Rebuilder, call: Call) -> dict[Any, Any]:
    pairs = call.pairs
    if call.args and type(call.args[0]) is Call:
        pairs = call.args[0].pairs + pairs
    elif call.args and type(call.args[0]) is list:  # Python 2's OrderedDict
        pairs = [part for pair in call.args[0] for part in (pair[0], pair[1])] + pairs
    return rebuilder.items(pairs)


def _ordered_dict(rebuilder: Rebuilder, call: Call) -> Any:
    made: Any = OrderedDict(_mapping(rebuilder, call))
    state = rebuilder.value(call.state)
    if type(state) is dict and state.get("_metadata") is not None and not has_tensors([state["_metadata"]]):
        made._metadata = state["_metadata"]
    return made


def _default_dict(rebuilder: Rebuilder, call: Call) -> Any:
    name = call.args[0].name if call.args and type(call.args[0]) is Global else ""
    module, _, short = name.partition(".")
    factory = (
        FACTORIES.get({"long": "int", "unicode": "str"}.get(short, short))
        if module in ("builtins", "collections")
        else None
    )
    return defaultdict(factory, rebuilder.items(call.pairs))


def _elements(call: Call) -> list[Any]:
    return [*(call.args[0] if call.args and type(call.args[0]) in (list, tuple) else ()), *call.elements]


def _set(kind: Any) -> Rule:
    def rule(rebuilder: Rebuilder, call: Call) -> Any:
        members = [rebuilder.value(raw) for raw in _elements(call)]
        return members if has_tensors(members) else kind([rebuilder.key(raw) for raw in _elements(call)])

    return rule


def _deque(rebuilder: Rebuilder, call: Call) -> Any:
    return deque([rebuilder.value(raw) for raw in _elements(call)], call.args[1] if len(call.args) > 1 else None)


def _reconstructor(rebuilder: Rebuilder, call: Call) -> Any:
    """Protocols 0 and 1 make an object through this helper, from its class and its built-in base's value."""
    name, base = rebuilder.callee(Call(call.args[0], ())), call.args[2]
    if name in RULES and base is None:
        return RULES[name](rebuilder, Call(call.args[0], (), call.state, call.pairs, call.elements))
    if type(base) is Call and base.pairs:
        return rebuilder.opaque(Call(call.callee, (), call.state, base.pairs), name)
    if type(base) is list:
        return rebuilder.opaque(Call(call.callee, (), call.state, elements=base), name)
    return rebuilder.opaque(call, name, base if type(base) is tuple else () if base is None else (base,))


def _standard(build: Callable[..., Any]) -> Rule:
    """Build the real value from plain arguments, and store it as any other of its type is stored."""

    def rule(rebuilder: Rebuilder, call: Call) -> Any:
        return values.encode(build(*[rebuilder.value(arg) for arg in call.args]))

    return rule


def _named(name: str) -> Rule:
    return lambda rebuilder, call: rebuilder.opaque(call, name)


def _moment(kind: Any) -> Rule:
    def rule(rebuilder: Rebuilder, call: Call) -> Any:
        node = values.encode(kind(raw_bytes(call.args[0])))
        assert node is not None
        if len(call.args) > 1:
            zone = rebuilder.value(call.args[1])
            if zone is not None and zone.type_name not in ("datetime.timezone", "zoneinfo.ZoneInfo"):
                return Opaque(f"{node.type_name} with a foreign zone", (node.args[0], zone))
            node.args = (node.args[0], zone, node.args[2])
        return node

    return rule


def _path(name: str, kind: type) -> Rule:
    return lambda rebuilder, call: Opaque(f"pathlib.{name}", (str(kind(*map(rebuilder.value, call.args))),))


def _indirect(rebuilder: Rebuilder, call: Call) -> Any:
    """A ZoneInfo is pickled as a call of getattr(ZoneInfo, '_unpickle')."""
    maker = call.callee
    if type(maker) is Call and maker.args == (Global("zoneinfo.ZoneInfo"), "_unpickle"):
        return Opaque("zoneinfo.ZoneInfo", (rebuilder.value(call.args[0]),))
    return None


def _fraction(*parts: Any) -> fractions.Fraction:
    top, _, bottom = "/".join(map(str, parts)).partition("/")
    return fractions.Fraction(int(top), int(bottom or 1))


def _numpy_dtype(rebuilder: Rebuilder, raw: Any) -> np.dtype[Any]:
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
        return np.dtype((_numpy_dtype(rebuilder, subarray[0]), checked_shape(subarray[1], 1)))
    if names is not None:
        found = {rebuilder.value(key): entry for key, entry in zip(fields.pairs[::2], fields.pairs[1::2])}
        names = list(rebuilder.value(names))
        formats = [_numpy_dtype(rebuilder, found[name][0]) for name in names]
        rebuilder.spend(sum(len(str(part)) for part in formats if part.names))  # nesting is paid for
        offsets = [found[name][1] for name in names]
        return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": itemsize})
    if code[0] in "mM" and len(state) > 8:
        unit, count = raw_bytes(state[8][1][0]).decode(), int(state[8][1][1])
        code += "" if unit == "generic" else f"[{count}{unit}]"
    return dtypes.from_descr(order + code)


def _array(rebuilder: Rebuilder, shape: Any, kind: Any, fortran: bool, data: Any) -> Any:
    dtype = _numpy_dtype(rebuilder, kind)
    if dtype.hasobject:
        return Opaque(values.OBJECT_ARRAY, (checked_shape(shape, 8), rebuilder.value(data)))
    if (key := ("array", id(data))) not in rebuilder.shared:
        rebuilder.shared[key] = DataFile(BytesSource(rebuilder.name, raw_bytes(data)))
    file = rebuilder.shared[key]
    rebuilder.spend(file.source.size_bytes >> 10)  # each use of the bytes costs memory of its own
    return array_view(Extent(file, 0, file.source.size_bytes), dtype, shape, fortran)


def array_view(extent: Any, dtype: np.dtype[Any], shape: Any, fortran: bool, offset_bytes: int = 0) -> Tensor:
    shape = checked_shape(shape, dtype.itemsize)
    strides = row_major(shape[::-1], dtype.itemsize)[::-1] if fortran else None
    tensor = checked_view(extent, dtypes.from_numpy(dtype), shape, strides, offset_bytes, unit_bytes=1)
    tensor.traits, tensor.encoding = _NUMPY, SWAPPED * dtypes.is_big_endian(dtype)
    return tensor


def _reconstruct(rebuilder: Rebuilder, call: Call) -> Any:
    if type(call.state) is not tuple or len(call.state) not in (4, 5):
        return None
    shape, kind, fortran, data = call.state[-4:]
    return _array(rebuilder, shape, kind, bool(fortran), data)


def _from_buffer(rebuilder: Rebuilder, call: Call) -> Any:
    data, kind, shape, order, *axes = call.args
    tensor = _array(rebuilder, shape, kind, order == "F", data)
    if axes and axes[0] is not None:  # stored in memory order, with the permutation that undoes it
        steps = row_major(tensor.shape, tensor.dtype.itemsize)
        if sorted(axes[0]) != list(range(len(steps))):
            raise FormatError("its pickle has an array whose axes are no permutation.")
        tensor.shape, tensor.strides = (tuple(each[axis] for axis in axes[0]) for each in (tensor.shape, steps))
    return tensor


def _scalar(rebuilder: Rebuilder, call: Call) -> Any:
    dtype = _numpy_dtype(rebuilder, call.args[0])
    if dtype.hasobject:
        return None
    data = rebuilder.value(raw_bytes(call.args[1]))
    return values.encode(np.frombuffer(data, dtype, 1)[0] if dtype.itemsize else dtype.type())


def _listed(tensor: Tensor) -> Any:
    source = tensor.base.file.source
    if type(source) is not BytesSource or tensor.dtype.name not in ("uint32", "uint64") or len(tensor.shape) != 1:
        raise FormatError("its pickle has a random generator with an unexpected state.")
    kind = np.dtype(tensor.dtype.name).newbyteorder(">" if tensor.encoding else "<")
    return np.frombuffer(source.read(0, tensor.nbytes), kind).tolist()


def _generator(name: str) -> Rule:
    def rule(rebuilder: Rebuilder, call: Call) -> Any:
        inner = rebuilder.value(call.args[0]) if call.args and type(call.args[0]) is Call else None
        state = map_tensors(rebuilder.value(call.state), _listed)
        if state is None and type(inner) is Opaque:
            return Opaque(name, inner.args)
        state, seeds = state if type(state) is tuple and len(state) == 2 else (state, None)
        if type(state) not in MAPPINGS:
            return None
        if name.endswith("RandomState"):
            return Opaque(name, (state,))
        fields = ("entropy", "n_children_spawned", "pool", "pool_size", "spawn_key")
        parts: Any = seeds.state if type(seeds) is Opaque else None
        known = type(parts) is tuple and len(parts) == len(fields)
        return Opaque(name, (state, {k: v for k, v in zip(fields, parts) if k != "pool"} if known else None))

    return rule


RULES: dict[str, Rule] = {
    "builtins.dict": _mapping,
    "builtins.list": lambda rebuilder, call: [rebuilder.value(raw) for raw in _elements(call)],
    "builtins.set": _set(set),
    "builtins.frozenset": _set(frozenset),
    "builtins.complex": lambda rebuilder, call: complex(*map(float, call.args)),
    "builtins.bytes": lambda rebuilder, call: rebuilder.value(raw_bytes(call)),
    "builtins.bytearray": lambda rebuilder, call: rebuilder.value(bytearray(raw_bytes(call))),
    "builtins.range": _standard(range),
    "builtins.xrange": _standard(range),
    "builtins.slice": _named("slice"),
    "callable": _indirect,
    "_codecs.encode": lambda rebuilder, call: (
        rebuilder.value(raw_bytes(call)) if rebuilder.value(call.args[1]) in ("latin1", "latin-1") else None
    ),
    "copyreg._reconstructor": _reconstructor,
    "copyreg.__newobj__": lambda rebuilder, call: rebuilder.opaque(
        call, rebuilder.callee(Call(call.args[0], ())), call.args[1:]
    ),
    "collections.OrderedDict": _ordered_dict,
    "collections.Counter": lambda rebuilder, call: Counter(_mapping(rebuilder, call)),
    "collections.defaultdict": _default_dict,
    "collections.deque": _deque,
    "datetime.datetime": _moment(dt.datetime),
    "datetime.date": _moment(dt.date),
    "datetime.time": _moment(dt.time),
    "decimal.Decimal": _standard(lambda text: decimal.Decimal(str(text))),
    "fractions.Fraction": _standard(_fraction),
    "uuid.UUID": lambda rebuilder, call: values.encode(uuid.UUID(int=rebuilder.value(call.state)["int"])),
    "random.Random": lambda rebuilder, call: Opaque("random.Random", (rebuilder.value(call.state),)),
    "numpy.dtype": lambda rebuilder, call: values.encode(_numpy_dtype(rebuilder, call)),
    "numpy.random._pickle.__generator_ctor": _generator("numpy.random.Generator"),
    "numpy.random._pickle.__bit_generator_ctor": _generator("numpy.random.BitGenerator"),
    "numpy.random._pickle.__randomstate_ctor": _generator("numpy.random.RandomState"),
}
for _core in ("numpy.core", "numpy._core"):
    RULES[f"{_core}.multiarray._reconstruct"] = _reconstruct
    RULES[f"{_core}.multiarray.scalar"] = _scalar
    RULES[f"{_core}.numeric._frombuffer"] = _from_buffer
for _module in ("pathlib", "pathlib._local"):
    for _name in ("PosixPath", "PurePosixPath", "WindowsPath", "PureWindowsPath"):
        RULES[f"{_module}.{_name}"] = _path(
            _name, pathlib.PurePosixPath if "Posix" in _name else pathlib.PureWindowsPath
        )
