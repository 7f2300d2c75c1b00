"""Tells the floating tensors that count or steer from those that are weights. A cast leaves them exact.

In bfloat16, 256 + 1 is 256: a step counter that was cast along with its weights would stand still for ever.
"""

from __future__ import annotations

import math
import re
from typing import Any

from warmstart.core.tensor import Tensor
from warmstart.core.tree import key_text

_COUNTER = re.compile(
    r"(.*_)?(steps?|count|counter|epoch|iter|iterations?|updates|lrs?|learning_rate)|num_batches_tracked|n_averaged|mu_product"
)
# What torch's optimizers keep in their parameter's shape, which may itself be a single number.
MOMENTS = frozenset(
    {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "sum", "square_avg", "acc_delta"}
    | {"grad_avg", "ax", "prev", "step_size", "variance"}
)


def is_counter(name: str, tensor: Tensor) -> bool:
    """Tell from its dotted name whether a tensor of one element is a counter or an optimizer's option."""
    if math.prod(tensor.shape) != 1 or tensor.traits.parameter:
        return False
    parts = [part for part in name.split(".") if not part.isdecimal()]
    return is_setting(name) or any(map(_COUNTER.fullmatch, parts[-1:]))


def is_setting(name: str) -> bool:
    """Tell where optax keeps its options, and Lightning the scores of its best files."""
    return "hyperparams" in name.split(".") or "callbacks.ModelCheckpoint" in name


def is_optimizer_counter(key: Any, tensor: Tensor) -> bool:
    """Tell whether an entry of a parameter's state is the optimizer's bookkeeping, and not a moment."""
    return key == "step" or (not tensor.shape and key not in MOMENTS) or is_counter(key_text(key), tensor)
