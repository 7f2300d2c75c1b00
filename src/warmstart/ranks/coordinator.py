"""How the processes of a job agree on each stage of a save or a restore. One process alone takes the same path."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from warmstart.engine.jobs import SaveJob
from warmstart.engine.saving import Content
from warmstart.ranks.ballot import Ballot, Wish

T = TypeVar("T")


class Coordinator(abc.ABC):
    rank = 0
    size = 1
    members: tuple[int, ...] = ()  # each rank's number in the whole job, if there is a group

    @abc.abstractmethod
    def meeting(self, topic: str) -> contextlib.AbstractContextManager[object]:
        """Wait for every rank to come, and raise on all unless they have come for the same thing.

        Exchanges take place only within a meeting.
        """

    @abc.abstractmethod
    def exchange(self, report: Callable[[], Any], decide: Callable[[list[Any]], Sequence[Any]]) -> Any:
        """Send each rank's report to rank 0, which decides on a reply for each. A failure is raised on all."""

    def ballot(self, name: str, wishes: Callable[[], Wish]) -> Ballot:
        """Begin to agree on steps at which to act. Every rank passes one name, which has not been used before."""
        return Ballot(wishes)

    def agree(self, step: Callable[[], T]) -> T:
        """Run a step on every rank, and return its own result."""
        results: list[T] = []
        self.exchange(lambda: results.append(step()), lambda reports: reports)
        return results[0]

    def lead(self, action: Callable[[], Any]) -> Any:
        """Run an action on rank 0 once all have arrived, and return its plain result on every rank."""
        return self.exchange(lambda: None, lambda reports: [action()] * self.size)

    def carry_out(self, job: SaveJob, content: Content | Exception) -> None:
        """Take a save through its stages. A rank that has failed to capture its state still tells the others."""

        def prepare() -> Any:
            if isinstance(content, Exception):
                raise content
            return job.prepare(content)

        def commit(outcomes: list[Any]) -> list[None]:
            job.commit(outcomes)
            return [None] * self.size

        try:
            try:
                with self.meeting(job.topic):
                    share = self.exchange(prepare, job.plan)
                    self.exchange(lambda: job.write(share), commit)
                    job.conclude()
            finally:
                job.close()
        finally:
            job.close()  # again, in case Ctrl-C came in the first
        job.finish()


class Solo(Coordinator):
    def meeting(self, topic: str) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def exchange(self, report: Callable[[], Any], decide: Callable[[list[Any]], Sequence[Any]]) -> Any:
        return decide([report()])[0]


SOLO = Solo()
