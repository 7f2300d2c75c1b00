"""The ways in which a state and a file can differ."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from warmstart.core.fields import is_optimizer_state
from warmstart.core.tensor import Tensor
from warmstart.core.tree import Node, Opaque
from warmstart.core.values import class_name
from warmstart.errors import printable

AN_OPTIMIZER = "an optimizer's state"
WHOLE_STATE = "the state"  # the name of the root, which has no dotted one


class Difference(enum.Enum):
    MISSING = "in the state, but not in the file"
    UNEXPECTED = "in the file, but not in the state"
    MISMATCHED = "in both, but not alike"


@dataclass(frozen=True, slots=True)
class DtypeNames:
    saved: str
    live: str


@dataclass(frozen=True, slots=True)
class Finding:
    name: str
    difference: Difference
    detail: str = ""
    dtypes: DtypeNames | None = None  # set only if a cast is all that it needs
    clause: str = ""  # why an unexpected name has no place, where that is not plain
    is_conflict: bool = False  # its live memory is another name's too
    is_echo: bool = False  # it follows from another finding, as a moment does from its parameter


def summary(node: Node) -> str:
    """Say in a few words what a file holds at one place."""
    if type(node) is Tensor:
        return f"{node.dtype} {node.shape}"
    if is_optimizer_state(node):
        return AN_OPTIMIZER
    return printable(class_name(node)) if type(node) is Opaque else type(node).__name__
