"""What a pickle says, as inert records. The machine makes them, and the rebuilder turns them into a tree."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from warmstart.core.allowance import Allowance


@dataclass(frozen=True, slots=True)
class Global:
    name: str


@dataclass(slots=True, eq=False)
class PickledCall:
    callee: Any
    args: tuple[Any, ...]
    state: Any = None
    pairs: list[Any] = field(default_factory=list)  # keys and values in turn
    elements: list[Any] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class Persistent:
    key: Any


class OldString(bytes):
    """A Python 2 str, which may be text or bytes."""

    def text(self) -> str:
        try:
            return self.decode()
        except UnicodeDecodeError:
            return self.decode("latin-1")


DICT, SET, FROZENSET = Global("builtins.dict"), Global("builtins.set"), Global("builtins.frozenset")
JOBLIB_ARRAYS = tuple(Global(f"{home}joblib.numpy_pickle.NumpyArrayWrapper") for home in ("", "sklearn.externals."))


@dataclass(frozen=True, slots=True)
class Pickle:
    graph: Any
    stop_bytes: int
    opcodes: int
    names: frozenset[str]
    allowance: Allowance
