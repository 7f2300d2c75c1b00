"""Names tensors by their contents, to tell which are equal across steps or ranks."""

from __future__ import annotations

from collections.abc import Mapping

import xxhash

from warmstart.core import workers
from warmstart.core.storage import Storage
from warmstart.core.tensor import Tensor, is_contiguous
from warmstart.engine.gather import Gatherer
from warmstart.memory.addresses import host_memory


def digest_of(tensor: Tensor, gatherer: Gatherer) -> str:
    hasher, base = xxhash.xxh3_128(f"{tensor.dtype} {tensor.shape}".encode()), tensor.base
    is_plain = not tensor.encoding and is_contiguous(tensor) and not gatherer.guards(tensor)
    if type(base) is Storage and base.address is not None and is_plain:
        hasher.update(host_memory(base, tensor.offset, tensor.nbytes) if tensor.nbytes else b"")
    else:
        for chunk in gatherer.chunks(tensor):
            hasher.update(chunk)
    return hasher.hexdigest()


def digest_each(entries: Mapping[str, Tensor], gatherer: Gatherer) -> dict[str, str]:
    found = dict.fromkeys(entries, "")

    def digest(name: str) -> None:
        found[name] = digest_of(entries[name], gatherer)

    largest_first = sorted(entries, key=lambda name: -entries[name].nbytes)
    workers.run_tasks(digest, largest_first, min(workers.cores(), workers.THREADS))
    return found
