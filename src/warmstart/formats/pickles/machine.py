"""Runs a pickle's opcodes into an inert graph: calls are recorded, and no key is hashed yet."""

from __future__ import annotations

import codecs
import pickle  # for the names of its opcodes only
import struct
from _compat_pickle import IMPORT_MAPPING
from collections.abc import Callable
from typing import Any, NamedTuple

from warmstart.core.allowance import Allowance
from warmstart.core.limits import MAX_DEPTH
from warmstart.core.source import Source
from warmstart.errors import FormatError, UnsupportedError
from warmstart.formats.pickles.graph import (
    DICT,
    FROZENSET,
    JOBLIB_ARRAYS,
    SET,
    Global,
    OldString,
    Persistent,
    Pickle,
    PickledCall,
)
from warmstart.formats.pickles.others import joblib_layout
from warmstart.runtime.quiet import without_warnings

_DILL_BUILTIN = "dill._dill._load_type"  # a call of which is how dill names a built-in type


class _NeedsMore(Exception):
    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes


def read_pickle(source: Source, start_bytes: int = 0, first_bytes: int = 512) -> Pickle:
    """Read the pickle that starts here, without reading much past its end."""
    left, window = source.size_bytes - start_bytes, first_bytes
    while True:
        machine = _Machine(bytes(source.read(start_bytes, max(0, min(window, left)))), source.allowance)
        try:
            graph = machine.run()
        except _NeedsMore as need:
            if need.nbytes > left:
                raise source.cut_short(start_bytes + need.nbytes) from None
            window = max(8 * window, 2 * need.nbytes)
        except (IndexError, KeyError, ValueError, TypeError, AttributeError) as error:
            raise FormatError(
                f"its pickle is malformed near byte {start_bytes + machine.at} ({type(error).__name__}). "
                "Fetch the file again, or use another copy."
            ) from None
        else:
            source.allowance.spend(objects=machine.objects, steps=machine.opcodes)
            return Pickle(graph, start_bytes + machine.at, machine.opcodes, frozenset(machine.names), source.allowance)


def _text(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def _signed(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)


def _quoted(line: bytes) -> OldString:
    if len(line) < 2 or line[0] != line[-1] or line[:1] not in b"'\"":
        raise ValueError("a string is not quoted")
    with without_warnings():
        return OldString(codecs.escape_decode(line[1:-1])[0])


class _Operand(NamedTuple):
    nbytes: int  # of the value itself, or in `_COUNTED` of its length
    decode: Callable[[bytes], Any]


# Opcodes that push one value, by the shape of their argument.
_CONSTANTS: dict[bytes, Any] = {pickle.NONE: None, pickle.NEWTRUE: True, pickle.NEWFALSE: False, pickle.EMPTY_TUPLE: ()}
_FIXED = {
    pickle.BININT1: _Operand(1, ord),
    pickle.BININT2: _Operand(2, lambda data: int.from_bytes(data, "little")),
    pickle.BININT: _Operand(4, _signed),
    pickle.BINFLOAT: _Operand(8, lambda data: struct.unpack(">d", data)[0]),
}
_COUNTED = {
    pickle.SHORT_BINUNICODE: _Operand(1, _text),
    pickle.BINUNICODE: _Operand(4, _text),
    pickle.BINUNICODE8: _Operand(8, _text),
    pickle.SHORT_BINBYTES: _Operand(1, bytes),
    pickle.BINBYTES: _Operand(4, bytes),
    pickle.BINBYTES8: _Operand(8, bytes),
    pickle.BYTEARRAY8: _Operand(8, bytearray),
    pickle.SHORT_BINSTRING: _Operand(1, OldString),
    pickle.BINSTRING: _Operand(4, OldString),
    pickle.LONG1: _Operand(1, _signed),
    pickle.LONG4: _Operand(4, _signed),
}
_LINES: dict[bytes, Callable[[bytes], Any]] = {
    pickle.INT: lambda line: line == b"01" if line in (b"00", b"01") else int(line),
    pickle.LONG: lambda line: int(line.removesuffix(b"L")),
    pickle.FLOAT: float,
    pickle.STRING: _quoted,
    pickle.UNICODE: lambda line: line.decode("raw-unicode-escape"),
    pickle.PERSID: lambda line: Persistent(line.decode()),
}
# Opcodes that a number follows, with its length in bytes.
_AS_A_LINE = 0  # the number is a line of text
_PUT = {pickle.BINPUT: 1, pickle.LONG_BINPUT: 4, pickle.PUT: _AS_A_LINE}
_GET = {pickle.BINGET: 1, pickle.LONG_BINGET: 4, pickle.GET: _AS_A_LINE}
_EXTENSIONS = {pickle.EXT1: 1, pickle.EXT2: 2, pickle.EXT4: 4}
# Opcodes that take items off the stack, with how many.
_SHORT_TUPLES = {pickle.TUPLE1: 1, pickle.TUPLE2: 2, pickle.TUPLE3: 3}
_CALLS = {pickle.REDUCE: 2, pickle.NEWOBJ: 2, pickle.NEWOBJ_EX: 3}

_NEWEST_PROTOCOL = 5
_OPCODES_PER_CHECK = 4096  # of the allowance


class _Machine:
    def __init__(self, data: bytes, allowance: Allowance) -> None:
        self._data, self._allowance = data, allowance
        self._stack: list[Any] = []
        self._outer: list[list[Any]] = []
        self.at = self.opcodes = self.objects = self._protocol = 0
        self.names: set[str] = set()

    def _take(self, nbytes: int) -> bytes:
        start, self.at = self.at, self.at + nbytes
        if self.at > len(self._data):
            raise _NeedsMore(self.at)
        return self._data[start : self.at]

    def _number(self, nbytes: int) -> int:
        if nbytes != _AS_A_LINE:
            return int.from_bytes(self._take(nbytes), "little")
        return int(self._line()) & 0xFFFFFFFF  # longer keys of the memo could be made to collide

    def _line(self) -> bytes:
        end = self._data.find(b"\n", self.at)
        return self._take((len(self._data) if end < 0 else end) + 1 - self.at)[:-1]

    def _marked(self) -> list[Any]:
        items, self._stack = self._stack, self._outer.pop()
        return items

    def _popped(self, count: int) -> list[Any]:
        if len(self._stack) < count:
            raise IndexError("the stack is empty")
        items = self._stack[-count:]
        del self._stack[-count:]
        return items

    def _global(self, module: str, name: str) -> Global:
        whole = (IMPORT_MAPPING.get(module, module) if self._protocol < 3 else module) + "." + name
        self.names.add(whole)
        return Global(whole)

    def run(self) -> Any:
        memo: dict[int, Any] = {}
        data = self._data
        while True:
            # This is `_take(1)`, written out because a call for each opcode is slow.
            opcode = data[self.at : self.at + 1]
            self.at += 1
            if not opcode:
                raise _NeedsMore(self.at)
            if opcode == pickle.STOP:
                return self._stack.pop()
            self.opcodes += 1
            if not self.opcodes % _OPCODES_PER_CHECK:
                self._check_allowance()
            if opcode in _PUT:
                memo[self._number(_PUT[opcode])] = self._stack[-1]
            elif opcode in _GET:
                self._stack.append(memo[self._number(_GET[opcode])])
            elif opcode in _FIXED:
                operand = _FIXED[opcode]
                self._stack.append(operand.decode(self._take(operand.nbytes)))
            elif opcode in _COUNTED:
                operand = _COUNTED[opcode]
                length = self._number(operand.nbytes)
                self._stack.append(operand.decode(self._take(length)))
            elif opcode == pickle.MEMOIZE:
                memo[len(memo)] = self._stack[-1]
            elif opcode == pickle.MARK:
                self._outer.append(self._stack)
                self._stack = []
                self.objects += len(self._outer) > MAX_DEPTH  # marks that are closed again cost nothing
            elif opcode in _CONSTANTS:
                self._stack.append(_CONSTANTS[opcode])
            elif opcode in _LINES:
                self._stack.append(_LINES[opcode](self._line()))
            elif (made := self._build(opcode)) is not None:
                self._stack.append(made)
                self.objects += 1
            else:
                self._change(opcode)

    def _check_allowance(self) -> None:
        """Spend early only to raise. A run may start again with more bytes, and must be paid for once."""
        if self.opcodes > self._allowance.steps or self.objects > self._allowance.objects:
            self._allowance.spend(objects=self.objects, steps=self.opcodes)

    def _build(self, opcode: bytes) -> Any:
        """Run an opcode that leaves a new object on the stack, and give the object. Give None for any other."""
        if opcode in _SHORT_TUPLES:
            return tuple(self._popped(_SHORT_TUPLES[opcode]))
        if opcode in _CALLS:
            callee, args, *keywords = self._popped(_CALLS[opcode])
            if type(args) is not tuple:
                raise TypeError("arguments are not a tuple")
            if type(callee) is Global and callee.name == _DILL_BUILTIN and type(args[0]) is str:
                return Global(f"builtins.{args[0]}")
            return PickledCall(callee, (*args, *keywords))
        match opcode:
            case pickle.TUPLE:
                return tuple(self._marked())
            case pickle.BINPERSID:
                return Persistent(self._stack.pop())
            case pickle.EMPTY_LIST:
                return []
            case pickle.EMPTY_DICT:
                return PickledCall(DICT, ())
            case pickle.EMPTY_SET:
                return PickledCall(SET, ())
            case pickle.LIST:
                return self._marked()
            case pickle.DICT:
                return PickledCall(DICT, (), pairs=self._marked())
            case pickle.FROZENSET:
                return PickledCall(FROZENSET, (), elements=self._marked())
            case pickle.GLOBAL | pickle.INST:
                callee = self._global(self._line().decode(), self._line().decode())
                return callee if opcode == pickle.GLOBAL else PickledCall(callee, tuple(self._marked()))
            case pickle.STACK_GLOBAL:
                module, name = self._popped(2)
                if type(module) is not str or type(name) is not str:
                    raise TypeError("a global's name is not text")
                return self._global(module, name)
            case pickle.OBJ:
                callee, *args = self._marked()
                return PickledCall(callee, tuple(args))
        if opcode in _EXTENSIONS:
            return self._global("copyreg", f"extension_{self._number(_EXTENSIONS[opcode])}")
        return None

    def _take_array(self, wrapper: PickledCall) -> None:
        """joblib writes an array's bytes between the opcodes, right after its description."""
        layout = joblib_layout(wrapper, self._allowance)
        if layout.is_pickled:
            outer = self._stack, self._outer
            self._stack, self._outer = [], []
            wrapper.elements = [self.run()]
            self._stack, self._outer = outer
        else:
            self._take(self._number(1) if layout.is_padded else 0)
            wrapper.elements = [self._take(layout.nbytes)]

    def _change(self, opcode: bytes) -> None:
        """Run an opcode that builds nothing."""
        match opcode:
            case pickle.SETITEM | pickle.SETITEMS:
                pairs = self._popped(2) if opcode == pickle.SETITEM else self._marked()
                self._stack[-1].pairs += pairs
            case pickle.APPEND | pickle.APPENDS | pickle.ADDITEMS:
                items = self._popped(1) if opcode == pickle.APPEND else self._marked()
                target = self._stack[-1]
                (target if type(target) is list else target.elements).extend(items)
            case pickle.BUILD:
                state = self._stack.pop()
                self._stack[-1].state = state
                if self._stack[-1].callee in JOBLIB_ARRAYS:
                    self._take_array(self._stack[-1])
            case pickle.POP if self._stack:
                self._stack.pop()
            case pickle.POP | pickle.POP_MARK:
                self._marked()
            case pickle.DUP:
                self._stack.append(self._stack[-1])
            case pickle.PROTO:
                self._protocol = protocol = self._number(1)
                if protocol > _NEWEST_PROTOCOL:
                    raise UnsupportedError(f"pickle protocol {protocol} is unknown to this release. Upgrade warmstart.")
            case pickle.FRAME:
                self._take(8)  # its length, which only helps a reader to buffer
            case pickle.NEXT_BUFFER:
                raise UnsupportedError("its pickle keeps buffers outside the file. Save it again without them.")
            case pickle.READONLY_BUFFER:
                pass
            case _:
                raise ValueError("unknown opcode")
