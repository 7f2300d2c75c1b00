"""What a format's reader gives the engine: a checked tree, and where each tensor's bytes lie."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from warmstart.model.bases import Extent
from warmstart.model.tensor import Tensor


@dataclass(slots=True)
class Index:
    name: str
    format: str
    tree: Any
    tensors: dict[str, Tensor]
    metadata: dict[str, str] = field(default_factory=dict)
    # Each gives bytes that `verify` reads. Between them they hold all the data of the checkpoint.
    contents: list[Callable[[], Extent]] = field(default_factory=list)
    checksummed: bool = False
    classes: list[str] = field(default_factory=list)  # what a pickle names
    details: dict[str, Any] = field(default_factory=dict)
    sequential: bool = False  # some of its data is slow to read out of order
    writers: list[int] = field(default_factory=list)  # the rank that wrote each of `contents`, if that is known
