"""The process's global random generators."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from warmstart.core.job import rank_in_job
from warmstart.core.tree import Node
from warmstart.errors import printable, warn
from warmstart.frameworks.arrays import is_installed
from warmstart.frameworks.contracts import Carried
from warmstart.frameworks.plan.records import Stage
from warmstart.frameworks.streams import Stream, global_streams, host_streams, set_states, states_of

_is_from_any_rank = ContextVar("is_from_any_rank", default=False)


@contextlib.contextmanager
def from_any_rank() -> Iterator[None]:
    """Within this, a rank takes another's state, from which the caller then derives its own."""
    token = _is_from_any_rank.set(True)
    try:
        yield
    finally:
        _is_from_any_rank.reset(token)


class RandomState(Carried):
    """Stands in a state for the global generators of Python, NumPy and torch (the CPU's, and each accelerator's).

    They are read at each save, not when this object is made, and are restored after everything else. In a job of
    several processes, only the rank that saved them takes them back. With `group`, a new rank derives its own.
    """

    stage = Stage.RANDOM

    def state_dict(self) -> dict[str, Any]:
        """Return the generators' present states. Torch's are included only if it has been imported."""
        state = {"rank": rank_in_job() or 0, **states_of(host_streams())}
        if "torch" in state:
            from warmstart.frameworks.torch.accelerators import accelerator_states

            state |= accelerator_states()
        return state

    def fits(self, saved: dict[Any, Node]) -> bool:
        """Tell whether `saved`, the top-level entries of a file's branch, is the state of a RandomState."""
        return "python" in saved and "numpy" in saved

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Set the generators to a `state` from `state_dict`, or leave them with a warning if it is another rank's.

        Torch's are skipped if it is not installed, and those of accelerators that this process lacks are skipped with
        a warning. A state that a generator rejects raises that generator's error.
        """
        rank = rank_in_job()
        if rank is not None and state.get("rank", rank) != rank and not _is_from_any_rank.get():
            warn(
                f"rank {rank} keeps its own random state, because the saved one is rank {printable(state['rank'])}'s. "
                "To repeat exactly, a job saves with `group` and resumes on as many ranks."
            )
            return
        if "torch" in state and is_installed("torch"):
            from warmstart.frameworks.torch.accelerators import set_accelerator_states

            set_accelerator_states(state)
        set_states(host_streams(), state)

    def streams(self) -> dict[str, Stream]:
        """Give the global generators, with that of the accelerator in use."""
        return global_streams()

    def __repr__(self) -> str:
        return "RandomState()"
