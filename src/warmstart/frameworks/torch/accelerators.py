"""The generators of torch's accelerators. A stream follows the job's work, whichever index its device has now."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

import torch

from warmstart.errors import warn
from warmstart.frameworks.streams import ACCELERATORS
from warmstart.frameworks.torch.values import state_bytes, state_tensor
from warmstart.runtime import cuda


class _Usage(NamedTuple):
    current: int
    in_use: list[int]  # the devices on which the process holds memory, as far as the backend tells


def accelerator_states() -> dict[str, Any]:
    """Give a list of states for each backend that has started, and under "devices" how the process uses them."""
    cuda.renew_cudnns_dropout()  # as a restore of these states does
    states: dict[str, Any] = {}
    for name in ACCELERATORS:
        backend: Any = getattr(torch, name, None)
        if backend is None or not getattr(backend, "is_initialized", backend.is_available)():
            continue
        count = backend.device_count()
        states[name] = [state_bytes(backend.get_rng_state(index)) for index in range(count)]
        states.setdefault("devices", {})[name] = _usage_of(backend, count)._asdict()
    return states


def set_accelerator_states(saved: dict[str, Any]) -> None:
    for name in ACCELERATORS:
        if states := saved.get(name):
            usage = saved.get("devices", {}).get(name)
            _set_states(getattr(torch, name, None), states, _Usage(**usage) if usage else None)


def _set_states(backend: Any, states: list[bytes], then: _Usage | None) -> None:
    count = 0 if backend is None else backend.device_count()
    sources = {index: index for index in range(min(count, len(states)))}
    if count and hasattr(backend, "init"):
        backend.init()  # a state that is set before this is queued, and an earlier manual_seed would run after it
    if count and then is not None:
        sources |= _moves(then, _usage_of(backend, count), count)
    needed = range(len(states)) if then is None else then.in_use or [then.current]
    if not set(needed) <= set(sources.values()):
        warn(
            f"the random state covers {len(needed)} GPUs and this process has {count}; the rest is skipped, so "
            "random draws will differ from the saved job's."
        )
    for index, source in sources.items():
        backend.set_rng_state(state_tensor(states[source]), index)


def _usage_of(backend: Any, count: int) -> _Usage:
    if count == 1:
        return _Usage(0, [0])
    in_use = []
    with contextlib.suppress(AttributeError):
        in_use = [index for index in range(count) if backend.memory_reserved(index)]
    return _Usage(backend.current_device(), in_use)


def _moves(then: _Usage, now: _Usage, count: int) -> dict[int, int]:
    """Give, by device, the saved device whose work it has taken over."""
    if len(then.in_use) == 1 and not now.in_use:  # the program has yet to choose its one device
        return dict.fromkeys(range(count), then.in_use[0])
    if then.in_use and len(then.in_use) == len(now.in_use):
        return dict(zip(now.in_use, then.in_use))
    if len(then.in_use) == 1:
        return {now.current: then.in_use[0]}
    return {now.current: then.current} if now.in_use or not then.in_use else {}
