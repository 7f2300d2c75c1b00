"""Runs a pickle's opcodes into an inert graph: calls are recorded, and no key is hashed yet."""

from __future__ import annotations

import codecs
import struct
import warnings
from _compat_pickle import IMPORT_MAPPING
from collections.abc import Callable
from typing import Any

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
from warmstart.model.allowance import Allowance
from warmstart.model.limits import MAX_DEPTH
from warmstart.model.source import Source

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
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return OldString(codecs.escape_decode(line[1:-1])[0])


# Opcodes that push one value, by the shape of their argument.
_CONSTANTS: dict[int, Any] = {ord("N"): None, 0x88: True, 0x89: False, ord(")"): ()}
_FIXED: dict[int, tuple[int, Callable[[bytes], Any]]] = {
    ord("K"): (1, ord),
    ord("M"): (2, lambda data: int.from_bytes(data, "little")),
    ord("J"): (4, _signed),
    ord("G"): (8, lambda data: struct.unpack(">d", data)[0]),
}
_COUNTED: dict[int, tuple[int, Callable[[bytes], Any]]] = {
    0x8C: (1, _text),
    ord("X"): (4, _text),
    0x8D: (8, _text),
    ord("C"): (1, bytes),
    ord("B"): (4, bytes),
    0x8E: (8, bytes),
    0x96: (8, bytearray),
    ord("U"): (1, OldString),
    ord("T"): (4, OldString),
    0x8A: (1, _signed),
    0x8B: (4, _signed),
}
_LINES: dict[int, Callable[[bytes], Any]] = {
    ord("I"): lambda line: line == b"01" if line in (b"00", b"01") else int(line),
    ord("L"): lambda line: int(line.removesuffix(b"L")),
    ord("F"): float,
    ord("S"): _quoted,
    ord("V"): lambda line: line.decode("raw-unicode-escape"),
    ord("P"): lambda line: Persistent(line.decode()),
}
_PUT = {ord("q"): 1, ord("r"): 4, ord("p"): 0, 0x94: -1}
_GET = {ord("h"): 1, ord("j"): 4, ord("g"): 0}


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
        if nbytes:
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
        allowance = self._allowance
        while (code := self._take(1)[0]) != 0x2E:
            self.opcodes += 1
            if not self.opcodes & 0xFFF and (self.opcodes > allowance.steps or self.objects > allowance.objects):
                allowance.spend(objects=self.objects, steps=self.opcodes)
            if code in _PUT:
                memo[len(memo) if code == 0x94 else self._number(_PUT[code])] = self._stack[-1]
            elif code in _GET:
                self._stack.append(memo[self._number(_GET[code])])
            elif code in _FIXED:
                self._stack.append(_FIXED[code][1](self._take(_FIXED[code][0])))
            elif code in _COUNTED:
                self._stack.append(_COUNTED[code][1](self._take(self._number(_COUNTED[code][0]))))
            elif code in _CONSTANTS:
                self._stack.append(_CONSTANTS[code])
            elif code in _LINES:
                self._stack.append(_LINES[code](self._line()))
            elif (made := self._build(chr(code))) is not None:
                self._stack.append(made)
                self.objects += 1
            else:
                self._change(chr(code))
        return self._stack.pop()

    def _build(self, code: str) -> Any:
        """Run an opcode that leaves a new object on the stack."""
        if code == "t":
            return tuple(self._marked())
        if code in "\x85\x86\x87":
            return tuple(self._popped(ord(code) - 0x84))
        if code in "R\x81\x92":
            callee, args, *keywords = self._popped(3 if code == "\x92" else 2)
            if type(args) is not tuple:
                raise TypeError("arguments are not a tuple")
            if type(callee) is Global and callee.name == _DILL_BUILTIN and type(args[0]) is str:
                return Global(f"builtins.{args[0]}")
            return PickledCall(callee, (*args, *keywords))
        if code == "Q":
            return Persistent(self._stack.pop())
        if code in "]l":
            return self._marked() if code == "l" else []
        if code in "}d":
            return PickledCall(DICT, (), pairs=self._marked() if code == "d" else [])
        if code in "\x8f\x91":
            return PickledCall(SET, ()) if code == "\x8f" else PickledCall(FROZENSET, (), elements=self._marked())
        if code in "ci":
            callee = self._global(self._line().decode(), self._line().decode())
            return callee if code == "c" else PickledCall(callee, tuple(self._marked()))
        if code == "\x93":
            module, name = self._popped(2)
            if type(module) is not str or type(name) is not str:
                raise TypeError("a global's name is not text")
            return self._global(module, name)
        if code == "o":
            callee, *args = self._marked()
            return PickledCall(callee, tuple(args))
        if code in "\x82\x83\x84":
            return self._global("copyreg", f"extension_{self._number(1 << ord(code) - 0x82)}")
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

    def _change(self, code: str) -> None:
        if code == "(":
            self._outer.append(self._stack)
            self._stack = []
            self.objects += len(self._outer) > MAX_DEPTH  # marks that are closed again cost nothing
        elif code in "su":
            pairs = self._popped(2) if code == "s" else self._marked()
            self._stack[-1].pairs += pairs
        elif code in "ae\x90":
            items = self._popped(1) if code == "a" else self._marked()
            target = self._stack[-1]
            (target if type(target) is list else target.elements).extend(items)
        elif code == "b":
            state = self._stack.pop()
            self._stack[-1].state = state
            if self._stack[-1].callee in JOBLIB_ARRAYS:
                self._take_array(self._stack[-1])
        elif code == "0" and self._stack:
            self._stack.pop()
        elif code in "01":
            self._marked()
        elif code == "2":
            self._stack.append(self._stack[-1])
        elif code == "\x80":
            self._protocol = protocol = self._number(1)
            if protocol > 5:
                raise UnsupportedError(f"pickle protocol {protocol} is unknown to this release. Upgrade warmstart.")
        elif code == "\x95":
            self._take(8)
        elif code == "\x97":
            raise UnsupportedError("its pickle keeps buffers outside the file. Save it again without them.")
        elif code != "\x98":
            raise ValueError("unknown opcode")
