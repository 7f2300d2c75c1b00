"""What is left of an epoch of one of torch's random samplers, in a StatefulDataLoader that no Run has adopted.

Such a sampler has drawn its order before we first see the loader. So the indices themselves are saved.
"""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from warmstart.frameworks.data.order import has_a_stock_sampler
from warmstart.frameworks.data.parts import own_streams
from warmstart.frameworks.streams import set_states, states_of

KEY = "warmstart.left_over"


def can_be_told(loader: Any) -> bool:
    """Workers have been given indices of which no record is kept."""
    return not loader.num_workers and loader.batch_size is not None and has_a_stock_sampler(loader)


def state_of(loader: Any, *, is_under_way: bool) -> dict[str, Any]:
    indices = None
    if is_under_way:
        batches = list(loader._iterator._sampler_iter)
        loader._iterator._sampler_iter = iter(batches)
        indices = np.array(list(itertools.chain.from_iterable(batches)), np.int64)
    return {KEY: {"indices": indices, "generators": states_of(own_streams(loader._index_sampler))}}


def put_back(loader: Any, state: dict[str, Any]) -> None:
    if state["indices"] is not None:
        loader.state_dict()  # builds the iterator, if that had to wait
        indices, size = state["indices"].tolist(), loader.batch_size
        loader._iterator._sampler_iter = (indices[at : at + size] for at in range(0, len(indices), size))
    set_states(own_streams(loader._index_sampler), state["generators"])
