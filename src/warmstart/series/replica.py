"""A run's folder that is given copies of steps from elsewhere: a mirror, or the target of `warmstart cp`."""

from __future__ import annotations

import bisect
import contextlib
import errno
from collections.abc import Collection, Container

from warmstart import log
from warmstart.errors import Error, warn
from warmstart.formats.native import folder_index
from warmstart.formats.native.folder_index import FolderIndex
from warmstart.formats.native.run_folder import name_of
from warmstart.keep import Policy
from warmstart.series import folder_copy
from warmstart.series.folder_copy import ContentKey, ShardCopier, Transfer, Twin, content_of
from warmstart.series.head import Standing, standing_of
from warmstart.series.history import History, Kinship, Summary
from warmstart.series.kinds import COMMITTED, NO_INDEX
from warmstart.series.locking import RunLock
from warmstart.series.pruning import Pruner, keeping_two_copies
from warmstart.series.runs import RunFolder


class LeftBehind(Error):
    """The folder has heard of a rollback that the steps which are offered to it do not lead up to."""


class Replica:
    """It lists its folder once, and again when it gets the lock. From then on it goes by what it has done itself.

    Unlike a run's own writer, it leaves an unfinished step in place, since the next copy can go on from it.
    """

    def __init__(self, steps: RunFolder, policy: Policy | None = None, lock: RunLock | None = None) -> None:
        self.steps, self._policy = steps, policy
        self.lock = lock or RunLock(steps.root)
        self.known: dict[int, Summary] = {}  # the committed steps
        self.pruner = Pruner(steps, policy)  # of those that lead up to the head
        self.spared: Collection[int] = ()  # whatever the policy
        self.is_claimed = False
        self._numbers: list[int] = []  # of the known steps, in order
        self._unfinished: set[int] = set()
        self._standing: Standing | None = None
        self._head: Summary | None = None
        self._is_last_word = False
        self._strays: set[int] = set()
        self._is_recorded = False

    def forget(self) -> None:
        self._standing = None

    def survey(self) -> History:
        """This needs no lock."""
        self.steps.root.check_is_mounted()
        if self._standing is None:
            standing, numbers = standing_of(self.steps), self.steps.numbers()
            self.known = self.steps.summaries(numbers)
            self._numbers, self._unfinished = sorted(self.known), set(numbers) - self.known.keys()
            self._standing = standing
            self._sort_out()
        return self._standing.history

    def follow(self, head: Summary, *, is_last_word: bool = False) -> None:
        """Say whose history is to be copied here. If it is the last word, no step may lie beyond it."""
        before, self._head, self._is_last_word = self._head, head, is_last_word
        is_same_leg = before is not None and (before.began, before.turn) == (head.began, head.turn)
        if self._standing is not None and not is_same_leg:
            self._sort_out()

    def _sort_out(self) -> None:
        assert self._standing is not None
        head, self.pruner, self._strays = self._head, Pruner(self.steps, self._policy), set()
        if head is None:
            self._is_recorded = True
            return
        for step, summary in self.known.items():
            if not summary.belongs_with(head) or (self._is_last_word and step > head.step):
                self._strays.add(step)
            elif summary.kinship(head) is Kinship.FAMILY:
                self.pruner.ledger.add(summary)
        is_up_to_date = self._standing.is_plain and self._standing.history.latest.turn >= head.turn
        self._is_recorded = is_up_to_date and not self._strays

    def copy_of(self, step: int) -> Summary | None:
        """Give the step of this number, if it is of the history that is followed."""
        return None if step in self._strays else self.known.get(step)

    @property
    def has_strays(self) -> bool:
        return bool(self._strays)

    @property
    def is_turning(self) -> bool:
        """Whether the folder is yet to record the history that is followed."""
        return not self._is_recorded

    def check_may_follow(self) -> None:
        history = self.survey()
        if self._head is not None and history.has_left(self._head):
            raise LeftBehind(
                f"the run in {self.steps.root.name} has gone back to step {history.latest.forks[-1].after_step} "
                f"elsewhere, and left behind the history of {name_of(self._head.step)}, so nothing is copied there. A "
                "resume goes on with that run. To go on with this history instead, call rollback with its step."
            )

    def claim(self) -> None:
        self.steps.root.check_is_mounted()
        if self.lock.take():
            self.forget()  # the last holder may have changed anything until now
        self.steps.check_lock, self.is_claimed = self.lock.held.check, True
        self.check_may_follow()

    def plan(self, step: int, index: FolderIndex) -> list[Transfer]:
        """Say how each of a step's shards would get here. This changes nothing."""
        return folder_copy.plan(index, self.steps.folder(step), self._twins(step), is_contended=self._is_contended())

    def _is_contended(self) -> bool:
        return self.lock.may_have_rival or self.steps.root.may_get_late_writes(was_saved_before=False)

    def _twins(self, step: int) -> dict[ContentKey, Twin]:
        """Find the shards of the steps on either side. One that has not changed since any step is also in those."""
        before, after = bisect.bisect_left(self._numbers, step), bisect.bisect_right(self._numbers, step)
        twins = {}
        for neighbour in [*self._numbers[after : after + 1], *self._numbers[max(before - 1, 0) : before]]:
            with contextlib.suppress(OSError, Error):
                for name, shard in folder_index.read(self.steps.index(neighbour)).shards.items():
                    twins[content_of(shard)] = Twin(name_of(neighbour), name)
        return twins

    def begin(self, summary: Summary) -> None:
        self.claim()
        self.steps.check_lock()
        step = summary.step
        status, old = self.steps.status(step), self.steps.summary_at(step)
        if status == NO_INDEX or (old is not None and not old.fingerprint):
            name = self.set_aside(step, "damaged")
            warn(f"{name_of(step)} in {self.steps.root.name} has no sound index of ours, and is set aside as {name}.")
        elif (
            status == COMMITTED and old and old.fingerprint != summary.fingerprint and not self.steps.is_all_ours(step)
        ):
            self._tell(old, self.set_aside(step, "superseded"))
        self._unfinished.add(step)
        self.steps.begin(name_of(step))

    def commit(self, step: int, index: FolderIndex, transfers: list[Transfer]) -> None:
        assert index.manifest is not None
        summary, old = Summary.of(step, index.manifest), self.steps.summary_at(step)
        if self._head is not None and self.is_turning and (self._strays or summary.turn < self._head.turn):
            self.steps.announce(self._head, summary)
        if old is not None and old.fingerprint != summary.fingerprint:
            is_saved_again = old.time <= summary.time and old.kinship(summary) is Kinship.FAMILY and old.began
            if not is_saved_again or step in self._strays:
                self._tell(old, self.steps.copy_aside(name_of(step), "superseded"))
        folder_copy.commit(index, transfers, self.steps.folder(step), self.lock.held)
        if step not in self.known:
            bisect.insort(self._numbers, step)
        self.known[step] = summary
        self._unfinished.discard(step)
        self._strays.discard(step)
        if self._head is not None and summary.kinship(self._head) is Kinship.FAMILY:
            self.pruner.ledger.add(summary)
        self.steps.end(name_of(step))
        self.turn()

    def revise(self, summary: Summary) -> None:
        """Give a step the metrics that another copy of it has gained."""
        self.claim()
        if self.steps.revise(summary):
            self.known[summary.step] = summary
            if summary.step in self.pruner.ledger.summaries:
                self.pruner.ledger.add(summary)

    def turn(self) -> None:
        """Record the history that is followed, and set the others aside. The folder must have a step of it."""
        if self.is_turning:
            self.claim()
            assert self._head is not None
            aside = self.steps.turn_to(self._head, self._strays)
            for step, name in aside.items():
                self._tell(self.known[step], name)
                self._drop(step)
            self._standing = Standing(History([self._head], [self._head]), is_plain=not self._strays)
            self._is_recorded = True

    def fetch(self, source: RunFolder, summary: Summary) -> None:
        """Copy one step from a folder that has all of it."""
        if (index := source.index_of(summary)) is None:
            raise FileNotFoundError(errno.ENOENT, "The step has been pruned", source.folder(summary.step).path)
        self.begin(summary)
        transfers, shards = self.plan(summary.step, index), ShardCopier()
        for name, transfer in zip(index.shards, transfers):
            shard = source.folder(summary.step).child(name)
            shards.carry_out(transfer, shard, self.steps.folder(summary.step), lambda nbytes: None)
        self.commit(summary.step, index, transfers)

    def set_aside(self, step: int, reason: str) -> str:
        name = self.steps.set_aside(name_of(step), reason)
        self._drop(step)
        return name

    def _drop(self, step: int) -> None:
        if self.known.pop(step, None) is not None:
            del self._numbers[bisect.bisect_left(self._numbers, step)]
        self._strays.discard(step)
        self.pruner.ledger.drop(step)

    def _tell(self, old: Summary, name: str) -> None:
        """Whoever has gone back knows that already, and a partial step is meant to go."""
        message = (
            f"{name_of(old.step)} in {self.steps.root.name} came from another history, and is set aside as {name}."
        )
        is_left_behind = self._head is not None and old.turn < self._head.turn and old.is_related_to(self._head)
        if is_left_behind or old.is_partial:
            log.logger.info("%s", message)
        else:
            warn(message)

    def double_shared_shards(self, step: int) -> None:
        earlier = reversed(self._numbers[: bisect.bisect_right(self._numbers, step)])
        with keeping_two_copies(self.steps, earlier, leaving=()):
            pass

    def tidy(self, but: Container[int] = ()) -> None:
        """Prune, and clear what failed copies have left, except of the steps that are yet to be copied."""
        unwanted, family = self.pruner.unwanted(self.spared), self.pruner.ledger.summaries
        with keeping_two_copies(self.steps, filter(family.__contains__, reversed(self._numbers)), unwanted):
            for step in self.pruner.remove(unwanted):
                self._drop(step)
        for step in [step for step in self._unfinished if step not in but]:
            self._unfinished.remove(step)
            with self.steps.passing_over(name_of(step), "cleared"):
                self.steps.clear_unfinished(name_of(step))
