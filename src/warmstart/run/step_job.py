"""The save of one step, into one folder or into one on each node."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from warmstart.engine.jobs import FolderJob, SaveJob
from warmstart.engine.saving import Content
from warmstart.engine.shards import Linking
from warmstart.errors import Error
from warmstart.formats.native.run_folder import COMMITTED, NO_INDEX
from warmstart.ranks.coordinator import Coordinator
from warmstart.ranks.nodes import NodesJob
from warmstart.run.history import Summary
from warmstart.run.writer import Ancestry, Writer


class _WithAncestry(NamedTuple):
    """A message of the folder's save, with what a leader knows of the step. Both arrive undecoded."""

    ancestry: Any
    inner: Any


class StepJob(SaveJob):
    """A folder's save, with what a run does before and after it."""

    def __init__(self, inner: FolderJob, writer: Writer, step: int, ancestry: Ancestry | None) -> None:
        """Only a leader knows the ancestry, which the others get with their shares."""
        super().__init__(inner.request)
        self.topic = f"save of step {step}"
        self.counter = inner.counter
        self._inner, self._writer, self._steps = inner, writer, writer.steps
        self._step, self._ancestry = step, ancestry
        self._displaced = ancestry.displaced if ancestry else []
        self._keeps_a_copy = False
        self._is_begun = False

    def prepare(self, content: Content) -> Any:
        return self._inner.prepare(content)

    def plan(self, reports: Sequence[Any]) -> list[_WithAncestry]:
        self._begin()
        return [_WithAncestry(self._ancestry, share) for share in self._inner.plan(reports)]

    def _begin(self) -> None:
        self._writer.knows_folder = False
        if not self._is_latest_call():
            self._displaced = []
        lock = self.request.lock = self._writer.lock
        lock.check()
        if self._step in self._displaced and not self.is_overtaken:
            self._keeps_a_copy = self._steps.is_all_ours(self._step)
            if not self._keeps_a_copy:
                self._set_aside(self._step)
        self._is_begun = True
        self._steps.begin(self._step)

    def write(self, share: Any) -> Any:
        message = _WithAncestry(*share)
        ancestry = Ancestry(*message.ancestry)
        if self._ancestry is None:  # a leader has warned already
            self._writer.warn_of(ancestry.displaced, self._step)
        if self.request.linking is not None and ancestry.previous is not None:
            self.request.linking = Linking(self._steps.folder(ancestry.previous), self.request.linking.rank)
        return self._inner.write(message.inner)

    def commit(self, outcomes: Sequence[Any]) -> None:
        self._commit_by(lambda: self._inner.commit(outcomes))
        self._tidy()

    def _commit_by(self, write_index: Callable[[], None]) -> None:
        if self._keeps_a_copy:
            self._steps.copy_aside(self._step, "superseded")
        self._inner.is_overtaken = self.is_overtaken
        write_index()
        self._steps.end(self._step)
        self._is_begun = False

    def _tidy(self) -> None:
        for number in self._displaced:
            if number != self._step:
                self._set_aside(number)
        self._writer.prune(self._step, [self._step])

    def _set_aside(self, step: int) -> None:
        if self._steps.status(step) in (COMMITTED, NO_INDEX):
            self._steps.set_aside(step, "superseded", self._writer.lock)

    def finish(self) -> None:
        saved = Summary.of(self._step, self.request.about)
        if self._ancestry is not None and self._is_latest_call():
            self._writer.position, self._writer.knows_folder = self._step, True
            self._writer.last_committed_call = self._ancestry.call
            self._writer.strangers.clear()
            if self._writer.lineage is not None:
                self._writer.lineage.advance(saved)
        if self._writer.after_commit is not None:
            self._writer.after_commit(saved)

    def _is_latest_call(self) -> bool:
        """False if a signal handler has saved in the middle of this call. The run then goes on from that step."""
        return self._ancestry is None or self._ancestry.call > self._writer.last_committed_call

    def close(self) -> None:
        """If a failed save got as far as the index, that may not be durable, so the marker stays."""
        self._inner.close()
        if self._is_begun and not self._inner.may_yet_commit:
            self._is_begun = False
            with contextlib.suppress(OSError, Error):
                self._writer.lock.check()
                self._steps.clear_unfinished([self._step])


class NodesStepJob(StepJob):
    """Each node's leader does for its own folder what rank 0 otherwise does for all."""

    _inner: NodesJob

    def __init__(
        self, inner: NodesJob, writer: Writer, step: int, ancestry: Ancestry | None, coordinator: Coordinator
    ) -> None:
        super().__init__(inner, writer, step, ancestry)
        self._coordinator = coordinator

    def prepare(self, content: Content) -> _WithAncestry:
        report = self._inner.prepare(content)
        if self._writer.is_leader:
            self._begin()
            self._inner.claim()
        return _WithAncestry(self._ancestry, report)

    def plan(self, reports: Sequence[Any]) -> list[_WithAncestry]:
        messages = [_WithAncestry(*report) for report in reports]
        shares = self._inner.plan([message.inner for message in messages])
        return [_WithAncestry(messages[leader].ancestry, share) for leader, share in zip(self._inner.leaders, shares)]

    def commit(self, outcomes: Sequence[Any]) -> None:
        self._inner.commit(outcomes)

    def conclude(self) -> None:
        """No folder is pruned until all have the index, so there is always a step that all of them have."""
        drawn = self._coordinator.exchange(lambda: None, self._inner.for_leaders)
        self._as_leader(lambda: self._commit_by(lambda: self._inner.commit_here(drawn)))
        self._as_leader(self._tidy)

    def _as_leader(self, action: Callable[[], None]) -> None:
        self._coordinator.agree(action if self._writer.is_leader else lambda: None)
