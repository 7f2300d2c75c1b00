"""Takes a snapshot of a live state, and hands its writing to the background."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from warmstart.engine import background
from warmstart.engine.background import Pending
from warmstart.engine.saving import Content, check_whole
from warmstart.engine.snapshot import Snapshot
from warmstart.frameworks.torch.frozen import frozen_names
from warmstart.frameworks.torch.guard import StepGuard
from warmstart.model.storage import NOWHERE
from warmstart.model.tree import map_tensors
from warmstart.state.capture import capture

Store = Callable[[Callable[[], Content]], None]  # asks for the content, which may raise, and stores it


def start_save(state: Any, write: Store, name: str, *, overlap: bool, alone: bool, queued: bool = False) -> Pending:
    """If queued, the snapshot is taken at once, even though an earlier one is still in memory."""
    with background.turn(queued=queued):
        try:
            work = _take_snapshot(state, write, overlap, alone)
        except Exception as error:
            if not alone:  # the other ranks are waiting to hear from this one
                with contextlib.suppress(Exception):
                    write(_raiser(error))
            raise
        try:
            return background.start(work.run, name)
        except BaseException:
            work.abandon()
            raise


def _raiser(error: Exception) -> Callable[[], Content]:
    def fail() -> Content:
        raise error

    return fail


class _Work:
    def __init__(self, content: Content, snapshot: Snapshot, guard: StepGuard | None, write: Store) -> None:
        self._content, self._snapshot, self._guard, self._write = content, snapshot, guard, write
        self._abandoned = False

    def abandon(self) -> None:
        """Let the optimizer go on after Ctrl-C, whether or not the background thread has started."""
        if self._guard is not None:
            self._abandoned = True
            self._guard.release()

    def run(self) -> None:
        with self._snapshot.in_use():
            try:
                self._finish_snapshot()
            except Exception as error:
                self._write(_raiser(error))
                raise
            self._write(lambda: self._content)

    def _finish_snapshot(self) -> None:
        if self._guard is not None:
            try:
                self._snapshot.copy()
                self._guard.check()
                if self._abandoned:
                    raise InterruptedError("the save was interrupted before its snapshot was whole")
            finally:
                self._guard.release()


def _take_snapshot(state: Any, write: Store, overlap: bool, alone: bool) -> _Work:
    captured = capture(state)
    content = Content.of(captured.tree, captured.tensors)
    if alone:
        check_whole(content)
    content.frozen = frozen_names(captured)
    guard = StepGuard(captured) if overlap else None
    snapshot = Snapshot(content.layout.entries)
    snapshot.copy(skip=guard.deferred if guard else ())
    # The tree only names the entries from here on, and must not keep the live memory.
    content.tree = map_tensors(content.tree, lambda tensor: replace(tensor, base=NOWHERE, lease=None))
    if guard is not None:
        guard.hold()
    return _Work(content, snapshot, guard, write)
