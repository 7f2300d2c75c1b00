"""Names tensors by their contents, to tell which are equal across steps, ranks or files."""

from __future__ import annotations

from collections.abc import Mapping

import xxhash

from warmstart.core import workers
from warmstart.core.index import Index
from warmstart.core.storage import Storage
from warmstart.core.tensor import Tensor, is_contiguous
from warmstart.engine.gather import Gatherer
from warmstart.engine.reader import Reader
from warmstart.memory.addresses import host_memory
from warmstart.transforms.casting import cast_tensor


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


def has_weights_of(index: Index, export: Index) -> bool:
    """Tell whether each tensor of an export is in a checkpoint, be it under a longer name or yet to be rounded."""
    by_ending: dict[str, list[Tensor]] = {}
    for name, tensor in index.tensors.items():
        parts = name.split(".")
        for start in range(len(parts)):
            by_ending.setdefault(".".join(parts[start:]), []).append(tensor)
    ours, theirs = Gatherer(Reader(index)), Gatherer(Reader(export))

    def is_there(name: str, wanted: Tensor) -> bool:
        alike = [each for each in by_ending.get(name, ()) if each.shape == wanted.shape]
        return bool(alike) and digest_of(wanted, theirs) in (digest_of(_as(wanted, each), ours) for each in alike)

    smallest_first = sorted(export.tensors.items(), key=lambda item: item[1].nbytes)
    return bool(smallest_first) and all(is_there(name, tensor) for name, tensor in smallest_first)


def _as(wanted: Tensor, tensor: Tensor) -> Tensor:
    is_rounded = tensor.dtype.itemsize > wanted.dtype.itemsize and wanted.dtype.name in ("float16", "bfloat16")
    return cast_tensor(tensor, wanted.dtype) if is_rounded and tensor.dtype.name == "float32" else tensor
