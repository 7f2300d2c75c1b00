"""Random generators of the user's own, which a restore sets in place."""

from __future__ import annotations

import random
from typing import Any

import numpy as np

from warmstart.frameworks import arrays


def is_generator(value: Any) -> bool:
    kind = type(value)
    return (
        kind is random.Random
        or (kind.__module__.startswith("numpy.random") and not kind.__name__.endswith("Sequence"))
        or arrays.is_a(kind, "torch", "Generator")
    )


def set_generator(live: Any, saved: Any) -> bool:
    """Give a live generator a saved one's state, or return False if their algorithms or devices differ."""
    if isinstance(live, random.Random):
        live.setstate(saved.getstate())
    elif isinstance(live, np.random.RandomState):
        live.set_state(saved.get_state(legacy=False))
    elif hasattr(live, "get_state"):
        if live.device.type != saved.device.type:
            return False
        live.set_state(saved.get_state())
    else:
        ours, theirs = (getattr(each, "bit_generator", each) for each in (live, saved))
        if type(ours) is not type(theirs):
            return False
        ours.__setstate__(theirs.__getstate__())
    return True
