"""Gives the ranks that a job has gained random streams of their own, derived from the saved ones.

A stream that was equal on all ranks stays equal, and so does one that neighbouring ranks shared. After a single rank,
it stays equal only among the ranks that the script has seeded alike.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from warmstart.core import pieces
from warmstart.core.job import is_a_jax_host
from warmstart.frameworks import rng
from warmstart.frameworks.contracts import Carried
from warmstart.frameworks.plan.plan import Plan
from warmstart.frameworks.plan.records import FillArray, NewArray
from warmstart.frameworks.streams import Stream, global_streams, seed_from, stream_of
from warmstart.ranks.coordinator import Coordinator
from warmstart.restoring.planning import live_array


class _Digests(NamedTuple):
    as_seeded: dict[str, int]
    restored: dict[str, int]


def streams_in(holders: Mapping[str, Any]) -> dict[str, Stream]:
    """Each of `holders` is a generator, or an object of our own."""
    found: dict[str, Stream] = {}
    for name, holder in holders.items():
        own = holder.streams() if isinstance(holder, Carried) else {"": stream_of(holder)}
        found |= {f"{name}/{key}": stream for key, stream in own.items()}
    return found


@contextlib.contextmanager
def deriving(ranks: Coordinator, saved_ranks: int, streams: Callable[[], dict[str, Stream]]) -> Iterator[None]:
    """Surround a restore in which rank r gets the streams of saved rank r % `saved_ranks`, within `together`."""
    if ranks.size <= saved_ranks:
        yield
        return
    as_seeded = {name: seed_from(stream.as_seeded()) for name, stream in (global_streams() | streams()).items()}
    with rng.from_any_rank():
        yield
    restored = streams()
    own = _Digests(as_seeded, {name: seed_from(stream.state()) for name, stream in restored.items()})
    for name, salt in ranks.scatter(_salts(ranks.gather(own, _Digests), saved_ranks), dict[str, int]).items():
        restored[name].seed(seed_from(own.restored[name], salt))


def derive_keys(plan: Plan, ranks: Coordinator, saved_ranks: int) -> None:
    """Do the same for each host's own keys of JAX's. They are immutable, so the plan is given other values to read."""
    if ranks.size <= saved_ranks or not is_a_jax_host():
        return
    from warmstart.frameworks.jax.arrays import own_key_bytes

    own, saved = _Digests({}, {}), {}
    for each in plan.records:
        if isinstance(each, (FillArray, NewArray)) and (live := own_key_bytes(live_array(each))) is not None:
            own.as_seeded[each.name], saved[each.name] = seed_from(live), each.source
            own.restored[each.name] = seed_from(plan.request.contents.digest(each.source))
    for name, salt in ranks.scatter(_salts(ranks.gather(own, _Digests), saved_ranks), dict[str, int]).items():
        key, generator = saved[name], np.random.default_rng(seed_from(own.restored[name], salt))
        derived = pieces.of_array(name, generator.integers(2**32, size=key.shape, dtype=np.uint32))
        key.base, key.offset, key.strides = derived.base, derived.offset, derived.strides


def _salts(views: Sequence[_Digests], saved_ranks: int) -> list[dict[str, int]]:
    """Give each rank a number for each stream that it is to derive. Those that get equal numbers stay equal.

    So do groups of ranks that shared a stream, as those of one tensor-parallel model do.
    """
    salts: list[dict[str, int]] = [{} for _ in views]
    names = {name for view in views[saved_ranks:] for name in view.restored}
    for name in names:
        differs = len({view.restored.get(name) for view in views[:saved_ranks]}) > 1
        first_alike: dict[int | None, int] = {}
        for rank, view in enumerate(views):
            seeded = view.as_seeded.get(name, view.as_seeded.get("torch"))  # if it was made by the restore
            salt = first_alike.setdefault(seeded, rank) if saved_ranks == 1 else differs * (rank // saved_ranks)
            if salt and name in view.restored:
                salts[rank][name] = salt
    return salts
