"""What a Run's parts share, so that none of them keeps the Run itself alive."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(slots=True, eq=False)
class Holder:
    state: Any
    left_out: tuple[Any, ...]  # live objects, or classes of them
    is_used: bool = False  # the program has read or assigned `run.state`
    is_read: bool = False  # it has read that since the last resume

    def leaves_out(self, value: object) -> bool:
        return any(each is value or (isinstance(each, type) and isinstance(value, each)) for each in self.left_out)
