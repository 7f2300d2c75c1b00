"""A run's folder that is given copies of steps from elsewhere: a mirror, or the target of `warmstart cp`."""

from __future__ import annotations

import contextlib

from warmstart.errors import Error, warn
from warmstart.formats.native import folder_index
from warmstart.formats.native.folder_index import FolderIndex
from warmstart.formats.native.run_folder import name_of
from warmstart.series import folder_copy
from warmstart.series.folder_copy import ContentKey, Transfer, Twin, content_of
from warmstart.series.history import Summary
from warmstart.series.kinds import COMMITTED, NO_INDEX, UNFINISHED
from warmstart.series.locking import RunLock
from warmstart.series.runs import RunFolder


class Replica:
    """Unlike a run's own writer, it leaves an unfinished step in place, since the next copy can go on from it."""

    def __init__(self, steps: RunFolder) -> None:
        self.steps = steps
        self.lock = RunLock(steps.root)
        self.own: set[str] = set()  # the fingerprints of the steps that may be overwritten and not set aside
        self.known: dict[int, Summary] = {}

    def forget(self) -> None:
        self.known.clear()

    def survey(self) -> dict[int, Summary]:
        """Give the committed steps, as a mapping that follows this object's changes. It needs no lock."""
        numbers = self.steps.numbers()
        for gone in self.known.keys() - set(numbers):
            del self.known[gone]
        self.known.update(self.steps.summaries([step for step in numbers if step not in self.known]))
        return self.known

    def is_whole(self, summary: Summary) -> bool:
        """Tell whether each shard of a step is there at its size. None is read."""
        index, present = self.steps.index_of(summary), self.steps.folder(summary.step).entries()
        return index is not None and all(
            name in present and shard.nbytes in (0, present[name].size_bytes) for name, shard in index.shards.items()
        )

    def claim(self) -> None:
        if self.lock.take():
            self.forget()  # the last holder may have changed anything until now
            self.survey()

    def plan(self, step: int, index: FolderIndex) -> list[Transfer]:
        """Say how each of a step's shards would get here. This changes nothing."""
        return folder_copy.plan(index, self.steps.folder(step), self._twins(step), is_contended=self._is_contended())

    def _is_contended(self) -> bool:
        return self.lock.may_have_rival or self.steps.root.may_get_late_writes(was_saved_before=False)

    def _twins(self, step: int) -> dict[ContentKey, Twin]:
        """Find the shards of the steps on either side. One that has not changed since any step is also in those."""
        before = max((number for number in self.known if number < step), default=None)
        after = min((number for number in self.known if number > step), default=None)
        twins = {}
        for neighbour in (number for number in (after, before) if number is not None):
            with contextlib.suppress(FileNotFoundError, Error):
                for name, shard in folder_index.read(self.steps.index(neighbour)).shards.items():
                    twins[content_of(shard)] = Twin(name_of(neighbour), name)
        return twins

    def begin(self, step: int, fingerprint: str) -> None:
        self.claim()
        self.lock.held.check()
        status = self.steps.status(step)
        summary = self.steps.summary(step)
        is_another_save = summary is not None and summary.fingerprint != fingerprint
        if status == NO_INDEX or (summary is not None and not summary.fingerprint):
            name = self.steps.set_aside(name_of(step), "damaged", self.lock.held)
            self.known.pop(step, None)
            warn(f"{name_of(step)} in {self.steps.root.name} has no sound index of ours, and is set aside as {name}.")
        elif status == COMMITTED and not self.steps.is_all_ours(step) and is_another_save:
            self.set_aside(step, "superseded")
        self.steps.begin(name_of(step))

    def commit(self, step: int, index: FolderIndex, transfers: list[Transfer]) -> None:
        assert index.manifest is not None
        summary, replaced = Summary.of(step, index.manifest), self.steps.summary(step)
        if replaced is not None and replaced.fingerprint != summary.fingerprint:
            is_saved_again = replaced.fingerprint in self.own and not replaced.is_left_behind(summary.forks)
            if not is_saved_again:
                self._tell(step, self.steps.copy_aside(name_of(step), "superseded"))
        self.own.add(summary.fingerprint)
        self.known.pop(step, None)
        folder_copy.commit(index, transfers, self.steps.folder(step), self.lock.held)
        self.known[step] = summary
        self.steps.end(name_of(step))

    def set_aside(self, step: int, reason: str) -> None:
        self.known.pop(step, None)
        name = self.steps.set_aside(name_of(step), reason, self.lock.held)
        if reason != "damaged":  # of which the resume has warned
            self._tell(step, name)

    def _tell(self, step: int, name: str) -> None:
        warn(f"{name_of(step)} in {self.steps.root.name} came from another history, and is set aside as {name}.")

    def clear_unfinished(self, but: set[int]) -> None:
        for step in self.steps.numbers():
            if step not in self.known and step not in but and self.steps.status(step) == UNFINISHED:
                self.lock.held.check()
                self.steps.clear_unfinished(name_of(step))
