"""Starts the save of a live state: now, or from a snapshot in the background."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Concatenate, ParamSpec, TypeVar

from warmstart import log
from warmstart.core.tensor import NO_TRAITS
from warmstart.core.tree import Node, name_tensors
from warmstart.engine.making import make_now
from warmstart.engine.snapshot import Snapshot
from warmstart.formats.native.layout import plan_layout
from warmstart.frameworks.contracts import Captured
from warmstart.frameworks.torch import zero
from warmstart.frameworks.torch.frozen import frozen_names
from warmstart.frameworks.torch.guard import StepGuard
from warmstart.ranks.coordinator import SOLO, Coordinator
from warmstart.runtime import exiting
from warmstart.runtime.threads import Latch
from warmstart.saving.background import Saver, names_of
from warmstart.saving.capture import capture
from warmstart.saving.content import Content, SaveOptions, check_whole
from warmstart.saving.draft import Draft, FileDraft
from warmstart.saving.folder_draft import FolderDraft
from warmstart.saving.own_share import OwnShare
from warmstart.saving.pending import Pending
from warmstart.saving.shares import inventory_of
from warmstart.saving.taken import Taken
from warmstart.saving.write import write_checkpoint
from warmstart.stores import locate, underway

P = ParamSpec("P")
T = TypeVar("T")
SHARED_SAVER = Saver()  # of `save` and `save_async`


def draft_for(target: object, options: SaveOptions, ranks: Coordinator = SOLO, *, is_for_later: bool = False) -> Draft:
    is_file = ranks is SOLO and options.shard_bytes is None and not locate.ends_in_slash(target)
    return (FileDraft if is_file else FolderDraft)(locate.anchored(target) if is_for_later else target, options)


class _Here(threading.local):
    def __init__(self) -> None:
        self.saves: list[Save] = []  # more than one only while a signal handler or a callback saves


_here = _Here()


def _noted_here(method: Callable[Concatenate[Save, P], T]) -> Callable[Concatenate[Save, P], T]:
    """Let a save that interrupts this call know of it."""

    def call(save: Save, /, *args: P.args, **kwargs: P.kwargs) -> T:
        def leave() -> None:
            for each in save.in_order():
                each.saver.end_turn(each.turn)
            del _here.saves[depth:]

        depth = len(_here.saves)
        try:
            try:
                _here.saves.append(save)
                return method(save, *args, **kwargs)
            finally:
                leave()
        finally:
            leave()  # again, in case Ctrl-C came in the first

    return call


@dataclass(eq=False)
class Save:
    """No method raises the saver's earlier failures. Callers do, once this save is safe from them."""

    draft: Draft
    ranks: Coordinator = SOLO
    saver: Saver = SHARED_SAVER
    started: float = field(default_factory=time.monotonic)
    cast: Callable[[Node], Node] | None = None  # is applied before the snapshot
    write: Callable[[Content, Draft, Coordinator], None] = write_checkpoint
    job_state: Callable[[], Any] | None = None  # is called last, since capturing a state can draw random numbers
    first: Save | None = None  # is written before this, from the same snapshot, and by a saver that has its memory
    turn: Latch = field(default_factory=Latch)

    def in_order(self) -> list[Save]:
        return [self] if self.first is None else [self.first, self]

    @_noted_here
    def now(self, state: Any, *, streams: bool = False) -> None:
        """`state` may be Content. `streams` says that tensors need be made only as they are written."""
        self.saver.settle()
        underway.settle(self.draft.target)
        with self._telling_the_others():
            content = state if isinstance(state, Content) else self._content_of(self._capture(state, streams=streams))
        self.write(content, self.draft, self.ranks)
        self._note_success(stall_s=time.monotonic() - self.started)

    @_noted_here
    def later(self, state: Any, *, overlap: bool = False, queued: bool = False) -> Pending:
        """If queued, the snapshot is taken at once, even though an earlier one is still in memory."""
        if exiting.has_begun or len(_here.saves) > 1 or underway.is_in_background():
            # Nothing would wait for a background save, or it would need what the interrupted call holds.
            return self.saver.run_here(lambda: self.now(state), self.draft.target)
        with contextlib.ExitStack() as telling:
            for save in reversed(self.in_order()):
                save.saver.begin_turn(save.turn)
                if not queued:
                    save.saver.settle()
            for save in reversed(self.in_order()):
                telling.enter_context(save._telling_the_others(raises_its_own=True))
            taken = self._take_snapshot(state, overlap=overlap, may_wait=not (overlap or queued))
        ahead: Pending | None = None

        def in_the_background() -> None:
            try:
                if ahead is not None:
                    ahead._wait()
                self._write_from(taken)
            finally:
                taken.close()

        try:
            taken.hold_the_step()
            if (first := self.first) is not None:
                ahead = first.saver.submit(lambda: first._write_from(taken), first.draft.target)
            pending = self.saver.submit(in_the_background, self.draft.target)
            taken.wait_for_own_share()
            return pending
        except BaseException:
            taken.abandon()
            raise

    def _write_from(self, taken: Taken) -> None:
        with self._telling_the_others():
            taken.complete()
        self.write(taken.content, self.draft, self.ranks)
        self._note_success(taken.stalled_until - self.started)

    @contextlib.contextmanager
    def _telling_the_others(self, *, raises_its_own: bool = False) -> Iterator[None]:
        """A rank that fails before the ranks have met still comes, since the others are waiting to hear from it."""
        try:
            yield
        except Exception as error:
            unheard = [Exception] if raises_its_own else []
            with contextlib.suppress(*unheard), self.ranks.together(self.draft.topic):
                raise error
            raise

    def _capture(self, state: Any, *, streams: bool) -> Captured:
        """If it streams, the writer makes each promised tensor, except the empty ones, which it never comes to."""
        with zero.saved_by(self.ranks.members):
            captured = capture(state, takes_lazy=True)
        make_now(tensor for tensor in captured.tensors.values() if not (streams and tensor.nbytes))
        if self.cast is not None:
            captured.tree = self.cast(captured.tree)
            captured.tensors = name_tensors(captured.tree)
        return captured

    def _content_of(self, captured: Captured) -> Content:
        content = Content.of(captured.tree, captured.tensors)
        content.collectives = self.ranks.collectives()
        if self.ranks is SOLO:
            check_whole(content)
        if self.draft.links:
            content.frozen = frozen_names(captured)
        if self.job_state is not None and (parts := self.job_state()):
            job = capture(parts)
            content.job = Content(job.tree, plan_layout(job.tensors), NO_TRAITS)
        return content

    def _take_snapshot(self, state: Any, *, overlap: bool, may_wait: bool) -> Taken:
        captured = self._capture(state, streams=False)
        content, saver = self._content_of(captured), self.in_order()[0].saver
        taken = Taken(content, Snapshot(saver.buffers), saver.sharing, StepGuard(captured) if overlap else None)
        content.snapshot, content.wait_for_copy = taken.snapshot, taken.note_assignment
        if may_wait and self.ranks.size > 1 and saver.sharing.is_worth_a_wait(content):
            inventory_of(content, self.ranks)
            taken.own_share = OwnShare(taken.copy)
        else:
            taken.copy()
        return taken

    def _note_success(self, stall_s: float) -> None:
        target = self.draft.target
        where = target.name if target else "a file object"
        event = "snapshot" if self.draft.nodes else "save"
        log.done(event, f"to {where}", self.draft.counter.total_bytes, time.monotonic() - self.started, stall_s)
        names = names_of(target)
        underway.forget_failures(names)
        for outer in _here.saves:
            if outer is not self and names & names_of(outer.draft.target):
                outer.draft.is_overtaken = True
