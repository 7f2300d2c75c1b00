"""What a file may make us build, in proportion to its size on disk. Whatever is packed inside it shares that."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable

from warmstart.core.limits import MIB
from warmstart.errors import LimitError

LIFTING = "If you trust it, set WARMSTART_LIMITS=off."
_MOST_COLLISIONS = 500  # among one container's keys
_UNLIMITED = 1 << 62


def are_limits_off() -> bool:
    return os.environ.get("WARMSTART_LIMITS") == "off"


class Allowance:
    """A container costs an object, and any value costs a step. A real file that is not compressed stays inside."""

    def __init__(self, size_bytes: int) -> None:
        lift = _UNLIMITED if are_limits_off() else 0
        self.objects = 250_000 + size_bytes // 2 + lift
        self.steps = 500_000 + 2 * size_bytes + lift
        self.unpacked_bytes = 1024 * MIB + 1100 * size_bytes + lift  # deflate's best ratio is 1032

    def spend(self, *, objects: int = 0, steps: int = 0) -> None:
        self.objects -= objects
        self.steps -= steps
        if self.objects < 0 or self.steps < 0:
            raise LimitError(f"it would build far more objects than a file of its size can hold. {LIFTING}")

    def spend_on_json(self, text: bytes | bytearray) -> None:
        """JSON is parsed by compiled code, at a fraction of the cost."""
        self.spend(objects=(text.count(b"[") + text.count(b"{")) // 4, steps=text.count(b",") // 8)

    def unpack(self, nbytes: int) -> None:
        self.unpacked_bytes -= nbytes
        if self.unpacked_bytes < 0:
            raise LimitError(f"it unpacks to over a thousand times its size. {LIFTING}")


def check_keys(keys: Iterable[object]) -> None:
    """Refuse keys that were chosen to share one hash, which makes a dict or a set take quadratic time."""
    hashes = Counter(hash(key) for key in keys if type(key) is not str)
    if max(hashes.values(), default=0) > _MOST_COLLISIONS and not are_limits_off():
        raise LimitError(f"over {_MOST_COLLISIONS} keys of one of its dicts or sets share a hash. {LIFTING}")


def check_repeats(values_bytes: int, stored_bytes: int) -> None:
    """Refuse to go through views that repeat a few stored bytes without end."""
    if values_bytes > 64 * MIB + 16 * stored_bytes and not are_limits_off():
        raise LimitError(
            f"its tensors repeat {stored_bytes} stored bytes to make {values_bytes}, which would take too long to go "
            f"through. Leave the expanded ones out with --select. {LIFTING}"
        )
