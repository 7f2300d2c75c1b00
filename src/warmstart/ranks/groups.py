"""Turns the `group` and `timeout` that a caller passed into a coordinator."""

from __future__ import annotations

import math
from datetime import timedelta
from typing import Any

from warmstart.errors import require
from warmstart.ranks.coordinator import SOLO, Coordinator
from warmstart.ranks.network import Network

Timeout = float | timedelta | None


def coordinator_for(
    group: Any, timeout: Timeout = None, *, own_lane: bool = False, is_quiet: bool = False
) -> Coordinator:
    """With `own_lane`, its meetings neither wait for nor mix with those of any other on the same group.

    One that `is_quiet` does not log whom it waits for, because long waits are usual there.
    """
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if seconds is not None and not (isinstance(seconds, (int, float)) and 0 < seconds < math.inf):
        raise ValueError(f"timeout is a positive number of seconds or a timedelta, not {timeout!r}")
    if group is None:
        return SOLO
    from warmstart.ranks.star import StarCoordinator

    return StarCoordinator(_network_of(group), seconds, own_lane=own_lane, is_quiet=is_quiet)


def _network_of(group: Any) -> Network:
    if isinstance(group, str) and group == "jax":
        require("jax", "jax")
        from warmstart.ranks import jax_network

        return jax_network.JaxNetwork()
    require("torch", "torch")
    from warmstart.ranks.torch_network import TorchNetwork

    return TorchNetwork(group)
