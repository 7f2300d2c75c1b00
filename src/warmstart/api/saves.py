"""Carries out one save of a live state: now, or from a snapshot in the background."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from msgspec.structs import replace

from warmstart import exiting, log
from warmstart.core.storage import NOWHERE
from warmstart.core.threads import Latch
from warmstart.core.tree import map_tensors
from warmstart.engine.jobs import FileJob, FolderJob, SaveJob
from warmstart.engine.making import make_now
from warmstart.engine.pending import Pending
from warmstart.engine.saver import Saver, is_in_background, names_of
from warmstart.engine.saving import Content, SaveRequest, check_whole
from warmstart.engine.snapshot import Snapshot
from warmstart.frameworks.contracts import Captured
from warmstart.frameworks.torch.frozen import frozen_names
from warmstart.frameworks.torch.guard import StepGuard
from warmstart.ranks.coordinator import SOLO, Coordinator
from warmstart.ranks.job import RanksJob
from warmstart.restoring.capture import capture
from warmstart.stores import underway

T = TypeVar("T")

SHARED_SAVER = Saver()  # of `save` and `save_async`


def job_for(request: SaveRequest, coordinator: Coordinator) -> SaveJob:
    is_file = coordinator is SOLO and request.shard_bytes is None
    return FileJob(request) if is_file else folder_job(request, coordinator)


def folder_job(request: SaveRequest, coordinator: Coordinator) -> FolderJob:
    return FolderJob(request) if coordinator is SOLO else RanksJob(request, coordinator)


class _Here(threading.local):
    def __init__(self) -> None:
        self.saves: list[Save] = []  # more than one only while a signal handler or a callback saves


_here = _Here()


@dataclass(eq=False)
class Save:
    """No method raises the saver's earlier failures. Callers do, once this save is safe from them."""

    job: SaveJob
    coordinator: Coordinator
    saver: Saver
    started: float = field(default_factory=time.monotonic)
    _stall_s: float | None = None  # None while the caller still waits
    _turn: Latch = field(default_factory=Latch)

    def now(self, state: Any, *, streams: bool = False) -> None:
        """`streams` says that the job reads tensors only as it writes them, and so need not have them all at once."""

        def write() -> None:
            self._wait_for_earlier()
            try:
                content: Content | Exception = self._content_of(self._capture(state, streams=streams))
            except Exception as error:
                content = error
            self._carry_out(content)

        self._in_this_thread(write)

    def now_from(self, content: Content) -> None:
        self._wait_for_earlier()
        self._in_this_thread(lambda: self._carry_out(content))

    def later(self, state: Any, *, overlap: bool = False, queued: bool = False) -> Pending:
        """If queued, the snapshot is taken at once, even though an earlier one is still in memory."""
        if exiting.has_begun or _here.saves or is_in_background():
            # Nothing would wait for a background save, or it would need what the interrupted call holds.
            return self.saver.run_here(lambda: self.now(state), self.job.target)
        return self._in_this_thread(lambda: self._start(state, overlap, queued))

    def _wait_for_earlier(self) -> None:
        self.saver.settle()
        underway.settle(self.job.target)

    def _in_this_thread(self, action: Callable[[], T]) -> T:
        def leave() -> None:
            self.saver.end_turn(self._turn)
            del _here.saves[depth:]

        depth = len(_here.saves)
        try:
            try:
                _here.saves.append(self)
                return action()
            finally:
                leave()
        finally:
            leave()  # again, in case Ctrl-C came in the first

    def _capture(self, state: Any, *, streams: bool) -> Captured:
        """If it streams, the writer makes each promised tensor, except the empty ones, which it never comes to."""
        captured = capture(state, takes_lazy=True)
        make_now(tensor for tensor in captured.tensors.values() if not (streams and tensor.nbytes))
        return captured

    def _content_of(self, captured: Captured) -> Content:
        content = Content.of(captured.tree, captured.tensors)
        if self.coordinator is SOLO:
            check_whole(content)
        if self.job.request.linking is not None:
            content.frozen = frozen_names(captured)
        return content

    def _carry_out(self, content: Content | Exception) -> None:
        self.coordinator.carry_out(self.job, content)
        self._note_success()

    def _note_success(self) -> None:
        self._log()
        names = names_of(self.job.target)
        underway.forget_failures(names)
        for outer in _here.saves:
            if outer is not self and names & names_of(outer.job.target):
                outer.job.is_overtaken = True

    def _log(self) -> None:
        duration_s = time.monotonic() - self.started
        stall_s = duration_s if self._stall_s is None else self._stall_s
        where = self.job.target.name if self.job.target else "a file object"
        log.done("save", f"to {where}", self.job.counter.total_bytes, duration_s, stall_s)

    def _start(self, state: Any, overlap: bool, queued: bool) -> Pending:
        self.saver.begin_turn(self._turn)
        if not queued:
            self.saver.settle()
        try:
            work = self._take_snapshot(state, overlap)
        except Exception as error:
            if self.coordinator is not SOLO:  # the other ranks are waiting to hear from this one
                with contextlib.suppress(Exception):
                    self._carry_out(error)
            raise
        try:
            work.hold_the_step()
            self._stall_s = time.monotonic() - self.started
            return self.saver.submit(work.run, self.job.target)
        except BaseException:
            work.abandon()
            raise

    def _take_snapshot(self, state: Any, overlap: bool) -> _Background:
        captured = self._capture(state, streams=False)
        content = self._content_of(captured)
        guard = StepGuard(captured) if overlap else None
        snapshot = Snapshot(content.layout.entries, self.saver.buffers)
        snapshot.copy(skip=guard.deferred if guard else ())
        # The tree only names the entries from here on, and must not keep the live memory.
        content.tree = map_tensors(content.tree, lambda tensor: replace(tensor, base=NOWHERE, lease=None))
        return _Background(self, content, snapshot, guard)


@dataclass(slots=True)
class _Background:
    """What is left of a save when the call returns."""

    save: Save
    content: Content
    snapshot: Snapshot
    guard: StepGuard | None
    is_abandoned: bool = False

    def hold_the_step(self) -> None:
        if self.guard is not None:
            self.guard.hold()

    def abandon(self) -> None:
        """Let the optimizer go on after Ctrl-C, whether or not the background thread has started."""
        if self.guard is not None:
            self.is_abandoned = True
            self.guard.release()

    def run(self) -> None:
        try:
            self.save._carry_out(self._finish_snapshot())
        finally:
            self.snapshot.give_back()

    def _finish_snapshot(self) -> Content | Exception:
        if self.guard is None:
            return self.content
        try:
            self.snapshot.copy()
            self.guard.check()
            if self.is_abandoned:
                raise InterruptedError("the save was interrupted before its snapshot was whole")
        except Exception as error:
            return error
        finally:
            self.guard.release()
        return self.content
