"""Asks what CUDA is doing in this process, without importing torch or starting CUDA."""

from __future__ import annotations

import sys
from typing import Any


def started() -> Any:
    """Give `torch.cuda` if the process uses it. A forked child cannot."""
    cuda = sys.modules.get("torch.cuda")
    return cuda if cuda is not None and cuda.is_initialized() else None


def is_capturing() -> bool:
    """Tell whether this thread's kernels are being recorded in a graph. They do not run, and nothing may wait."""
    return (cuda := started()) is not None and bool(cuda.is_current_stream_capturing())


def wait_for_copies(host_tensor: Any) -> None:
    """A copy to or from pinned memory may still be queued on this thread's stream."""
    if (cuda := started()) is not None and not is_capturing() and host_tensor.is_pinned():
        cuda.current_stream().synchronize()


def graphs_memory() -> list[range]:
    """Give the addresses of what was allocated during captures. A replay writes there, whatever tensor views it."""
    if (cuda := started()) is None or cuda.get_allocator_backend() != "native":  # no other tells
        return []
    private = [segment for segment in cuda.memory_snapshot() if any(segment["segment_pool_id"])]
    return [range(segment["address"], segment["address"] + segment["total_size"]) for segment in private]


def renew_cudnns_dropout() -> None:
    """cuDNN's recurrent layers have a random state that cannot be saved. This has them draw it anew from torch's."""
    if (cuda := started()) is not None and not is_capturing():
        for generator in cuda.default_generators:
            generator.set_state(generator.get_state())
