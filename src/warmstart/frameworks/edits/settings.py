"""Describes settings as plain values, which are alike from one start of an unchanged script to the next."""

from __future__ import annotations

import functools
import inspect
import math
import types
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xxhash

from warmstart.errors import printable
from warmstart.frameworks.arrays import is_a

Plain = Any  # None, a number or text, or a list or a dict of those
Settings = dict[str, Plain]

DIGEST = "<digest>"  # the key that marks a function or a table, which cannot be rebuilt from its description
_MOST_ITEMS = 1024
_DEEPEST = 5
_MOST_SHOWN = 60  # characters of a value
# What a script draws or reads from a clock differs at each start, and must come back.
_DRAWN = frozenset({"seed", "time", "timestamp", "clock", "id", "uuid", "pid"})
_TIMESTAMPS = (1e9, 1e10)


class _NoSetting(Exception):
    pass


def is_tensor(value: Any) -> bool:
    return is_a(type(value), "torch", "Tensor")


def plain(value: Any, depth: int = _DEEPEST) -> Plain:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if not depth:
        raise _NoSetting
    if isinstance(value, Counter):
        value = sorted(value.elements())
    if isinstance(value, (list, tuple, range)):
        items = [plain(item, depth - 1) for item in value]
        return items if len(items) <= _MOST_ITEMS else {DIGEST: digest(items)}
    if type(value) is dict and all(type(key) is str for key in value):
        return {key: plain(item, depth - 1) for key, item in value.items()}
    if isinstance(value, np.ndarray) and value.ndim and value.dtype.kind in "fiu":
        return {DIGEST: xxhash.xxh3_64_hexdigest(value.tobytes())}
    if isinstance(value, np.number) or (is_tensor(value) and value.numel() == 1 and not value.is_meta):
        return plain(value.item(), depth - 1)
    if is_function(value):
        return _Function(value).description()
    raise _NoSetting


def settings_of(values: Mapping[Any, Any]) -> Settings:
    """Describe those of an object's attributes, or a group's options, that can be settings."""
    settings = {}
    for name, value in values.items():
        if type(name) is str and not _is_drawn(name, value):
            try:
                settings[name] = plain(value)
            except Exception:  # whatever cannot be described is restored as it was saved, and never stops a job
                continue
    return settings


def _is_drawn(name: str, value: Any) -> bool:
    is_timestamp = type(value) is float and _TIMESTAMPS[0] < value < _TIMESTAMPS[1] and not value.is_integer()
    return is_timestamp or name.rpartition("_")[2] in _DRAWN


def digest(value: Plain) -> str:
    return xxhash.xxh3_64_hexdigest(repr(value).encode())


def is_same(one: Plain, other: Plain) -> bool:
    return bool(one == other or repr(one) == repr(other))  # so that NaN is itself


def is_number(value: Plain) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def is_opaque(value: Plain) -> bool:
    return any(map(is_opaque, value)) if type(value) is list else type(value) is dict and DIGEST in value


def edited(then: Settings, now: Settings) -> list[str]:
    """Name the settings that differ. One that only one side has comes from another version of its library."""
    return [name for name, value in now.items() if name in then and not is_same(then[name], value)]


def changes(name: str, then: Plain, now: Plain) -> Iterator[str]:
    """Say in words how a setting differs."""
    if type(then) is type(now) is list and len(then) == len(now) and (is_opaque(now) or len(now) == 1):
        for one, other in zip(then, now):
            yield from changes(name, one, other)
    elif is_same(then, now):
        return
    elif type(then) is type(now) is dict and (inner := [key for key in edited(then, now) if key != DIGEST]):
        for key in inner:
            yield from changes(f"{name}.{key}", then[key], now[key])
    elif is_opaque(then) or is_opaque(now) or len(f"{then}{now}") > 2 * _MOST_SHOWN:
        yield f"{printable(name)} has changed"
    else:
        yield f"{printable(name)} was {printable(repr(then))}, is {printable(repr(now))}"


def shaped_like(live: Any, value: Plain) -> Any:
    """Give a plain value the types that a live one has. A tensor is filled, since a compiled step may hold on to it."""
    if is_tensor(live) and type(value) in (int, float):
        live.detach().fill_(value)
        return live
    if isinstance(live, Counter) and type(value) is list:
        return Counter(value)
    if isinstance(live, (list, tuple)) and type(value) is list:
        items = list(map(shaped_like, live, value)) if len(live) == len(value) else list(value)
        return tuple(items) if isinstance(live, tuple) else items
    return value


def is_function(value: Any) -> bool:
    """A module can be called too, but is no setting."""
    return callable(value) and not isinstance(value, type) and not hasattr(value, "state_dict")


def is_callable_object(value: Any) -> bool:
    """Tell a function that has attributes, which a restore gives their saved values."""
    is_code = inspect.isroutine(value) or isinstance(value, functools.partial)
    return is_function(value) and not is_code and hasattr(value, "__dict__")


class _Function:
    """Describes a function by its code and by the numbers that it can reach. It is never called, as that may count."""

    def __init__(self, function: Any) -> None:
        self._numbers: Settings = {}
        self._rest: list[object] = []  # text may be a secret, so it goes only into the digest
        self._seen: set[int] = set()
        self._reach("", function, (), _DEEPEST)

    def description(self) -> Settings:
        return {**self._numbers, DIGEST: digest(self._rest)}

    def _reach(self, name: str, value: Any, words: tuple[str, ...], depth: int) -> None:
        """`words` are the names and the strings in the code, by which it may look into an object."""
        if isinstance(value, np.number):
            value = value.item()
        if _is_drawn(name.rpartition(".")[2], value):
            return
        if type(value) in (bool, int, float) and name not in self._numbers and len(self._numbers) < _MOST_SHOWN:
            self._numbers[name] = value
        elif value is None or type(value) in (bool, int, float, str):
            self._rest.append(value)
        elif isinstance(value, np.ndarray) and value.dtype.kind in "fiu":
            self._rest.append(xxhash.xxh3_64_hexdigest(value.tobytes()))
        elif isinstance(value, (list, tuple)) and all(type(item) in (int, float) for item in value):
            self._rest.append(digest(value))
        elif depth and id(value) not in self._seen and not is_tensor(value):
            if isinstance(value, types.FunctionType):
                self._seen.add(id(value))
            parts, words = self._parts(value, words)
            for key, part in parts:
                self._reach(f"{name}.{key}" if name and key else name or key, part, words, depth - 1)

    def _parts(self, value: Any, words: tuple[str, ...]) -> tuple[list[tuple[str, Any]], tuple[str, ...]]:
        if isinstance(value, functools.partial):
            return [("", value.func), ("args", value.args), *value.keywords.items()], words
        if isinstance(value, types.FunctionType):
            words = tuple(dict.fromkeys(self._words_of(value.__code__)))
            return _variables_of(value, words), words
        if isinstance(value, types.MethodType):
            return [("", value.__func__), ("self", value.__self__)], _names_in(value.__func__)
        if isinstance(value, (list, tuple)):
            return [(str(at), item) for at, item in enumerate(value[:_MOST_SHOWN])], words
        if is_callable_object(value):
            call = type(value).__call__
            return [*vars(value).items(), ("", call)], _names_in(call)
        if isinstance(value, Mapping):
            return [(str(key), value[key]) for key in _keys_to_follow(value, words)], words
        attributes = getattr(value, "__dict__", {})
        if isinstance(value, types.ModuleType):  # of constants, as a config may be. Its functions are a library's
            return [(word, attributes[word]) for word in words if is_number(attributes.get(word))], words
        return [(word, attributes[word]) for word in words if word in attributes], words

    def _words_of(self, code: types.CodeType) -> Iterator[str]:
        self._rest.append(code.co_code)
        yield from code.co_names
        for constant in code.co_consts:
            if isinstance(constant, types.CodeType):
                yield from self._words_of(constant)
            elif type(constant) is str:
                yield constant
            else:
                self._rest.append(sorted(map(repr, constant)) if type(constant) is frozenset else constant)


def _keys_to_follow(mapping: Mapping[Any, Any], words: tuple[str, ...]) -> list[Any]:
    """A config is looked into by name, and a table by the step."""
    keys = [key for key in mapping if key in words or type(key) is int][:_MOST_ITEMS]
    return [key for key in keys if key in mapping]  # OmegaConf lists a key whose value is missing


def _names_in(function: Any) -> tuple[str, ...]:
    code = getattr(function, "__code__", None)
    return () if code is None else (*code.co_names, *(each for each in code.co_consts if type(each) is str))


def _variables_of(function: types.FunctionType, words: tuple[str, ...]) -> list[tuple[str, Any]]:
    code = function.__code__
    variables = list(zip(reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ())))
    variables += (function.__kwdefaults__ or {}).items()
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        try:
            variables.append((name, cell.cell_contents))
        except ValueError:  # the script has yet to assign it
            continue
    return variables + [(word, function.__globals__[word]) for word in words if word in function.__globals__]
