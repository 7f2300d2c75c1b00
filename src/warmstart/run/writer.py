"""The writing side of a run: its lock, and its place in the history."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from warmstart import log
from warmstart.errors import Error, listing, warn
from warmstart.formats.native.folder_index import FolderManifest
from warmstart.formats.native.run_folder import name_of
from warmstart.keep import Policy
from warmstart.ranks.coordinator import Coordinator
from warmstart.ranks.nodes import clear_probes
from warmstart.run.notes import LateNotes, Metrics, Score
from warmstart.run.scores import BestScores
from warmstart.series import links
from warmstart.series.head import standing_of
from warmstart.series.history import History, Kinship, Lineage, Summary
from warmstart.series.kinds import UNFINISHED
from warmstart.series.ledger import Ledger
from warmstart.series.locking import RunLock
from warmstart.series.outcome import Outcome, OutcomeWriter
from warmstart.series.pruning import Pruner, keeping_two_copies
from warmstart.series.replica import Replica
from warmstart.series.runs import RunFolder
from warmstart.stores.locks import Lock


class Listener:
    """What a mirror needs to know of the writer, and what the writer asks of it."""

    def note_commit(self, saved: Summary) -> None:
        """On every rank."""

    def note_change(self, step: int, *, is_known_to_all: bool) -> None:
        """A step's metrics have been added to."""

    def note_far_change(self, summary: Summary) -> None:
        """Likewise, but only the mirror has that step."""

    def held_back(self, unwanted: Sequence[int], ledger: Ledger) -> Collection[int]:
        """Name those of some steps that must not be pruned yet."""
        return ()


_Addition = tuple[int | None, Metrics]


class Ancestry(NamedTuple):
    previous: int | None  # the step to link from
    displaced: list[int]  # the steps that do not lead up to the new one


class RunWriter:
    """Every rank has one, and only a leader's touches the folder: rank 0's, or one on each node.

    The lock lasts as long as this, or a save of its.
    """

    def __init__(self, steps: RunFolder, keep: Policy | None, best: BestScores) -> None:
        self.steps, self.keep, self.best = steps, keep, best
        self.is_leader = True
        self.position: int | None = None  # the step that the state last came from or went to
        self.knows_folder = False  # nothing in it lies beyond the position
        self.calls = itertools.count(1)  # of `save` and `resume`
        self.last_committed_call = 0
        self.lineage = Lineage()
        self._described: Summary | None = None  # the last step or snapshot since the resume, committed or not
        self._described_step: Summary | None = None  # the last of those that is for the disk
        self.strangers: set[int] = set()  # other steps here that do not lead up to the position
        self.partial: int | None = None  # the step that the last resume has passed over for being so
        self.listener = Listener()
        self.run_lock = RunLock(steps.root)
        self.outcome: OutcomeWriter | None = None  # of a Run that trains, or can be preempted
        self._pruner: Pruner | None = None  # once the folder has been listed
        self._has_looked = False  # at the folder's head, since the lock was taken
        self._recorded_turn: float | None = None

    def take_lock(self) -> None:
        if self.is_leader and self.run_lock.take():
            self.steps.check_lock = self.run_lock.held.check
            links.finish_adoptions(self.steps)
            for entry in self.steps.having(UNFINISHED):
                with self.steps.passing_over(entry.name, "cleared"):
                    self.steps.clear_unfinished(entry.name)
            clear_probes(self.steps.root)

    @property
    def lock(self) -> Lock:
        self.take_lock()  # again, if this is a forked child or exit has already let go of it
        return self.run_lock.held

    def note_training(self) -> None:
        """A Run that only saves or resumes is no job, and leaves the last one's outcome as it is."""
        self.outcome = self.outcome or OutcomeWriter(self.steps.root)
        self.note_outcome("unfinished")

    def note_outcome(self, outcome: Outcome) -> None:
        if self.is_leader and self.outcome is not None:
            self.outcome.note(outcome)

    def note_failure(self) -> None:
        """What fails after a preemption, as when another rank has left first, does not undo that."""
        if self.outcome is not None and self.outcome.noted == "finished":
            self.note_outcome("unfinished")

    def release(self) -> None:
        self.run_lock.release()

    def forget_folder(self) -> None:
        """Someone else may have written there."""
        self.knows_folder, self._has_looked, self._pruner, self._recorded_turn = False, False, None, None

    # The place in the history

    def go_on_from(self, head: Summary | None, history: History, *, goes_back: bool) -> int:
        """Take note of a resume, and give its number among the calls. Without a head, no step leads up to the next."""
        self.forget_folder()
        self.position, self._has_looked = -1 if head is None else head.step, True
        self.lineage = Lineage(head, history.latest.forks, goes_back, latest_time=self.lineage.latest_time)
        self.lineage.learn(history)
        self._described = self._described_step = None
        self.last_committed_call = next(self.calls)
        return self.last_committed_call

    def describe(self, step: int, about: FolderManifest) -> None:
        """Call this on rank 0. A job that has not resumed begins a history of its own."""
        lineage = self.lineage
        if not self._has_looked:
            history, strays, _ = standing_of(self.steps)
            head, own = history.head, lineage.head
            lineage.learn(history)
            lineage.goes_back |= head is None or own is None or (head.save, head.turn) != (own.save, own.turn)
            self.strangers, self._has_looked = set(strays), True
        last_kept = step - 1 if self.position is None or step < self.position else self.position
        lineage.describe(about, last_kept)
        self._described = self._described_step = Summary.of(step, about)

    def describe_snapshot(self, step: int, about: FolderManifest) -> None:
        """Call this on rank 0. A snapshot makes no turn, and leaves the history of the steps as it is."""
        before = self._described or self.lineage.head
        forks = self.lineage.forks if self._described is None else self._described.forks
        last_kept = min(step, before.step) if before else step - 1 if self.position is None else -1
        Lineage(before, forks, goes_back=False, is_own_leg=self._described is not None).describe(about, last_kept)
        self._described = Summary.of(step, about)

    @property
    def last_step(self) -> Summary | None:
        """The one that the state came from, or has last been saved as, though that save may be under way."""
        return self._described_step or self.lineage.head

    def turn_to(self, mark: Summary, strays: Collection[int]) -> None:
        """Record in the folder which history goes on, and set the steps of others aside."""
        self._recorded_turn = None
        self.steps.turn_to(mark, strays)
        self._recorded_turn = mark.turn

    def roll_back_to(self, head: Summary, mirror: RunFolder | None) -> None:
        """Make the position the folder's head. If only the mirror has all of that step, fetch it, for readers here."""
        if self.is_leader:
            folder = Replica(self.steps, lock=self.run_lock)
            folder.follow(head, is_last_word=True)
            folder.claim()
            if mirror is not None and head.fingerprint and not self.steps.is_whole(head):
                folder.fetch(mirror, head)
            folder.turn()
        self.strangers.clear()
        self.lineage.advance(head, is_own_leg=False)

    def ancestry(self, step: int, call: int) -> Ancestry:
        if self.knows_folder and self.position is not None and step >= self.position:
            return Ancestry(self.position, [])
        self._pruner = None
        present = self.steps.saved()
        last_own = step - 1 if self.position is None else self.position
        displaced = [number for number in present if number > last_own or (step < last_own and number >= step)]
        displaced = sorted({*displaced, *self.strangers.intersection(present)})
        if not self.is_latest(call):
            displaced = []
        self.warn_of(displaced, step)
        return Ancestry(max(set(present) - set(displaced), default=None), displaced)

    def is_latest(self, call: int) -> bool:
        """False if a signal handler has saved since this call began. The run then goes on from that step."""
        return call > self.last_committed_call

    def tidy(self, saved: Summary, call: int, displaced: Collection[int], *, prunes: bool) -> None:
        """After a commit, set aside what does not lead up to the new step, and prune."""
        if not self.is_latest(call):
            self._pruner = None
            self.prune(self.lineage.head or saved)
            return
        with self.steps.passing_over("the record of the head", "written"):
            if displaced or self._recorded_turn != saved.turn:
                self.turn_to(saved, {*displaced} - {saved.step})
        if prunes:
            self.prune(saved, is_new=True)
        else:  # nor does the mirror have it done later
            self.forget_folder()

    def note_commit(self, saved: Summary, call: int) -> None:
        if self.is_leader and self.is_latest(call):
            self.position, self.last_committed_call = saved.step, call
            self.knows_folder = self._recorded_turn == saved.turn
            self.strangers.clear()
            self.lineage.advance(saved, is_own_leg=True)
        self.listener.note_commit(saved)

    def warn_of(self, displaced: list[int], step: int) -> None:
        if others := [number for number in displaced if number != self.partial]:
            warn(
                f"{listing(map(name_of, others))} in {self.steps.root.name} came from another history than "
                f"the new step {step}, and will be set aside as *.superseded."
            )

    # Pruning

    def pruner_for(self, head: Summary) -> Pruner:
        """List the folder once. From then on the ledger hears of each step, since nobody else may write there."""
        if self._pruner is None:
            pruner, numbers = Pruner(self.steps, self.keep), self.steps.numbers()
            if self.keep is None and not self.best.metrics:  # only the shared shards are looked after
                numbers = numbers[-links.LOOKED_AT :] if self.steps.root.can_link else []
            summaries = self.steps.summaries(step for step in numbers if step <= head.step)
            self.best.clear()
            for summary in summaries.values():
                if summary.kinship(head) is Kinship.FAMILY:
                    pruner.ledger.add(summary)
                    self.best.add(summary)
            if self.keep and (others := [step for step in summaries if step not in pruner.ledger.summaries]):
                log.logger.info(
                    "%s in %s: not this Run's to prune", listing(map(name_of, others)), self.steps.root.name
                )
            self.best.add(head)  # which may be only in the mirror
            self._pruner = pruner
        return self._pruner

    def prune(self, head: Summary, *, is_new: bool = False) -> int:
        """Remove the steps that lead up to the head and are not wanted. Give their number."""
        self.take_lock()
        try:
            pruner = self.pruner_for(head)
            if is_new:
                pruner.ledger.add(head)
                self.best.add(head)
            unwanted = pruner.unwanted([head.step])
            held = self.listener.held_back(unwanted, pruner.ledger)
            leaving = [step for step in unwanted if step not in held]
            shares_a_shard = head.new_bytes != head.nbytes and (is_new or leaving)
            with keeping_two_copies(self.steps, reversed(pruner.ledger.summaries) if shares_a_shard else (), leaving):
                return len(pruner.remove(leaving))
        except OSError as error:
            self._pruner = None
            warn(f"{name_of(head.step)} is saved, but older steps could not be pruned: {error}")
            return 0

    def prune_again(self) -> None:
        if self.is_leader and self.knows_folder and self.lineage.head is not None:
            self.prune(self.lineage.head)

    def make_room(self) -> bool:
        """Prune ahead of a commit. Tell whether any step has gone."""
        head = self.lineage.head
        return self.is_leader and head is not None and not self.lineage.goes_back and bool(self.prune(head))

    # Metrics

    def judge(self, scores: Sequence[Score], step: int) -> tuple[int, bool] | None:
        """Give the step that the ranks have last scored, and whether it is a new best. The run is at `step` by now."""
        if not scores:
            return None
        if self.lineage.head is not None:
            self.pruner_for(self.lineage.head)  # which reads the scores
        judged = max(score.step for score in scores)
        values = Metrics.mean([score.metrics for score in scores if score.step == judged]).values()
        is_best = self.best.is_beaten_by(judged, values)
        if is_best and judged not in (step, self.position) and not self.best.unscored >= values.keys():
            warn(
                f"step {judged} had a new best {listing(values)}, but training had gone on before it could be saved. "
                "Evaluate at regular steps, or note the metric after the update and on every rank."
            )
        return judged, is_best

    def add_together(self, late: LateNotes | None, ranks: Coordinator, *, are_all_here: bool = True) -> None:
        """Call this within `together`, with what this rank has noted of the step that was last saved or resumed."""
        notes = [each for each in ranks.gather(late, LateNotes | None) if each is not None]
        current = [each.metrics for each in notes if each.call == self.last_committed_call]
        added = ranks.broadcast(lambda: (self.position, Metrics.mean(current)) if current else None, _Addition | None)
        if added is not None:
            step, metrics = added
            assert step is not None
            if self.is_leader:
                with self.steps.passing_over(name_of(step), "given its later metrics"):
                    self._add_metrics(step, metrics)
            self.listener.note_change(step, is_known_to_all=are_all_here)

    def _add_metrics(self, step: int, added: Metrics) -> None:
        head, values = self.lineage.head, added.values()
        if head is None or head.step != step:
            return
        metrics = Metrics.of(head.metrics() | values, {*head.unranked} - values.keys())
        self._revise(replace(head, encoded_metrics=metrics.encoded, unranked=metrics.unranked))

    def add_sketch(self, call: int, sketch: bytes, *, is_alone: bool) -> None:
        """Give the step that a call has saved the sketch of the next. Without it, a resume is only not checked."""
        if (head := self.lineage.head) is not None and call == self.last_committed_call:
            with contextlib.suppress(OSError, Error):
                self._revise(replace(head, next_step=sketch))
                self.listener.note_change(head.step, is_known_to_all=is_alone)

    def _revise(self, head: Summary) -> None:
        new = self.lineage.head = replace(head, revision=head.revision + 1)
        self.best.add(new)
        if not self.steps.revise(new):
            self.listener.note_far_change(new)
        elif self._pruner is not None:
            self._pruner.ledger.add(new)
