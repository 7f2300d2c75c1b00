"""The checksums of a file's blocks."""

from __future__ import annotations

import xxhash


def block_digest(first: bytearray | memoryview, *rest: bytearray | memoryview) -> int:
    hasher = xxhash.xxh3_64(first)  # not xxh3_64_intdigest, which before xxhash 4 keeps other threads waiting
    for part in rest:
        hasher.update(part)
    return hasher.intdigest()


class BlockHasher:
    """Hashes data that arrives in runs, from any thread and in any order. A block may lie in two runs."""

    def __init__(self, total_bytes: int, block_bytes: int) -> None:
        self._total_bytes, self._block_bytes = total_bytes, block_bytes
        self._halves: dict[int, bytearray] = {}
        self.digests = [0] * -(-total_bytes // block_bytes)

    def add(self, start_bytes: int, data: memoryview) -> None:
        unit = self._block_bytes
        for low in range(start_bytes - start_bytes % unit, start_bytes + len(data), unit):
            part = data[max(low - start_bytes, 0) : low + unit - start_bytes]
            if len(part) == min(unit, self._total_bytes - low):
                self.digests[low // unit] = block_digest(part)
                continue
            mine = bytearray(part)
            if (other := self._halves.setdefault(low, mine)) is not mine:
                del self._halves[low]
                self.digests[low // unit] = (
                    block_digest(other, mine) if low < start_bytes else block_digest(mine, other)
                )
