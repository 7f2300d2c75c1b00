"""Chooses how a loader is gone through, and draws its seeds."""

from __future__ import annotations

from typing import Any

from warmstart.frameworks.arrays import is_a
from warmstart.frameworks.data.course import Course, Held
from warmstart.frameworks.data.cursor import Cursor
from warmstart.frameworks.data.parts import is_a_stream, length_of
from warmstart.frameworks.data.private import Private
from warmstart.frameworks.data.streamed import Streamed
from warmstart.frameworks.streams import Stream, accelerator_streams, global_streams, host_streams, stream_of

_HOMES = ("torch.utils.data.dataloader", "torchdata.stateful_dataloader.stateful_dataloader")


def is_stock(loader: Any, *methods: str) -> bool:
    """Tell a DataLoader that has these methods as torch or torchdata wrote them, and whose dataset is no DataPipe."""
    kind = type(loader)
    if not is_a(kind, "torch.utils.data", "DataLoader") or "DataPipe" in type(loader.dataset).__name__:
        return False
    return all(getattr(kind, method).__module__ in _HOMES for method in methods)


def seeding_streams(loader: Any) -> dict[str, Stream]:
    """A DataLoader's seeds on the host all follow from one of torch's. Any other iterable may draw from any library."""
    if not is_a(type(loader), "torch.utils.data", "DataLoader"):
        return global_streams()
    torchs = host_streams()["torch"] if loader.generator is None else stream_of(loader.generator)
    return {"torch": torchs, **accelerator_streams()}


def cursor_within(loader: Any, *, is_told: bool) -> Cursor:
    """Go through a DataLoader's dataset with its options, in the place of its own iterator."""
    seeds = _drawn_seeds(loader)
    if is_a_stream(loader.dataset):
        stream = Streamed(loader.dataset, f"the {type(loader.dataset).__name__}", loader)
        return Cursor(stream, seeds, is_told=is_told)
    from warmstart.frameworks.data.indexed import Indexed

    course: Course = Indexed(loader)
    return Cursor(course, seeds, is_told=is_told, batches=_batches_in(loader))


def cursor_around(
    source: Any, name: str, inner: Cursor | None = None, *, is_told: bool, held: dict[str, Held] | None = None
) -> Cursor:
    """Go through any iterable by its own iterator. That takes its batches from `inner`, if it has been adopted."""
    course = Streamed(source, name, held=held)
    if inner is not None and inner.course.has_workers:
        course.has_workers, course.close_inner = True, inner.close
    return Cursor(course, _drawn_seeds(source), is_told=is_told, batches=_batches_in(source))


def _drawn_seeds(loader: Any) -> dict[str, int]:
    return {name: stream.draw_seed() for name, stream in seeding_streams(loader).items()}


def _batches_in(loader: Any) -> int | None:
    with Private(global_streams(), goes_on=False):  # a sampler may shuffle in order to count
        return length_of(loader)
