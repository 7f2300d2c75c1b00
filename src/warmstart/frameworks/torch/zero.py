"""ZeroRedundancyOptimizer, whose ranks each keep the state of some parameters. It can be imported without torch.

It is saved and restored as the optimizer that it wraps would be, had that all the parameters. So its state is stored by
their names, and fits any number of ranks, or an optimizer that is not sharded.

A save without `group` needs `consolidate_state_dict()` just before it, and `overlap_with_ddp` is refused.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from warmstart.errors import UnsupportedError
from warmstart.frameworks.arrays import is_a

CLASS_NAME = "ZeroRedundancyOptimizer"
PARTS = "sharded_over"  # a key beside `state`: the saved ranks that between them have all of it
_SAVE_HOOKS, _LOAD_HOOKS = "_optimizer_state_dict_post_hooks", "_optimizer_load_state_dict_post_hooks"

_savers: ContextVar[tuple[int, ...] | None] = ContextVar("savers", default=None)


@contextlib.contextmanager
def saved_by(members: tuple[int, ...]) -> Iterator[None]:
    """Say which ranks of the job take part in the save whose state is captured in this block."""
    token = _savers.set(members)
    try:
        yield
    finally:
        _savers.reset(token)


def is_zero(value: Any) -> bool:
    return is_a(type(value), "torch.distributed.optim", CLASS_NAME)


def is_kept_here(optimizer: Any, parameter: Any) -> bool:
    """Tell whether an optimizer keeps a parameter's state on this rank, as any but a view of a sharded one does."""
    zero = optimizer._view_of() if hasattr(optimizer, "_view_of") else None
    return zero is None or bool(zero._param_to_rank[parameter] == zero.rank)


def whole_view(zero: Any) -> Any:
    """Give a twin of this rank's inner optimizer that shares its state, and has the groups of all the parameters."""
    if zero._overlap_with_ddp:
        raise UnsupportedError(
            f"is a {CLASS_NAME} with overlap_with_ddp=True, which can be given no state before its third step. "
            "Make it without that option"
        )
    view = object.__new__(type(zero.optim))
    own = vars(zero.optim)
    vars(view).update(own, param_groups=zero.param_groups, _view_of=weakref.ref(zero))  # or it would be a wrapper
    vars(view)[_SAVE_HOOKS] = OrderedDict(own[_SAVE_HOOKS], view=functools.partial(_complete, _others(zero)))
    vars(view)[_LOAD_HOOKS] = OrderedDict(own[_LOAD_HOOKS], view=_hand_back)
    return view


def _others(zero: Any) -> dict[str, Any]:
    """Give what a state_dict needs beside this rank's part: where the other parts will be, or those parts."""
    savers = _savers.get()
    if savers is None or zero.world_size == 1:
        return {}
    places = {member: place for place, member in enumerate(savers)}
    holders = sys.modules["torch.distributed"].get_process_group_ranks(zero.process_group)
    if places.keys() >= set(holders):
        return {PARTS: [places[holder] for holder in holders] if len(holders) < len(savers) else "all"}
    if not zero._all_state_dicts or _is_stale(zero):
        raise UnsupportedError(
            f"is a {CLASS_NAME}, and this process holds only part of its present state. On every rank, pass "
            "group=torch.distributed.group.WORLD. Or call consolidate_state_dict() before each save from one rank"
        )
    return {"state": zero.state_dict()["state"]}


def _is_stale(zero: Any) -> bool:
    """Tell whether it has stepped since it was consolidated, where its state has counters that show that."""

    def most_steps(states: Any) -> float | None:
        return max((float(state["step"]) for state in states if "step" in state), default=None)

    others = (part for rank, part in enumerate(zero._all_state_dicts) if rank != zero.rank)
    theirs = most_steps(state for part in others for state in part["state"].values())
    ours = most_steps(zero.optim.state.values())
    return theirs is not None and ours is not None and theirs < ours


def _complete(others: dict[str, Any], view: Any, state_dict: dict[str, Any]) -> None:
    state_dict.update(others)


def _hand_back(view: Any) -> None:
    """A loader may have put new objects in the view, where the optimizer and its scheduler hold the old ones."""
    zero, states = view._view_of(), {key: state for key, state in view.state.items() if state}
    inner = zero.optim
    zero._sync_param_groups(view.param_groups, zero.param_groups)
    zero._sync_param_groups(view.param_groups, inner.param_groups)
    inner.state.clear()
    inner.state.update(states)
    of_the_view = ("state", "param_groups", "_view_of", _SAVE_HOOKS, _LOAD_HOOKS)
    vars(inner).update({name: value for name, value in vars(view).items() if name not in of_the_view})
    zero._all_state_dicts = []
