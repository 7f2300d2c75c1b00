"""One round of a mirror's work: the ranks say what they have, rank 0 picks a step, and they copy it."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection
from typing import Any

import msgspec

from warmstart.distributed.coordinator import Coordinator
from warmstart.errors import warn
from warmstart.formats.native import run_folder
from warmstart.formats.native.run_folder import COMMITTED, NO_INDEX, name_of
from warmstart.keep import Policy
from warmstart.run.history import Ledger, Summary, forks_of
from warmstart.run.mirror.choosing import Choice, Chooser, Offer, whole_steps
from warmstart.run.mirror.copier import Copier, End
from warmstart.run.pruning import Pruner


class Rounds:
    """Other threads call only `note_commit`, `held_back` and `behind`."""

    def __init__(self, copier: Copier, coordinator: Coordinator, policy: Policy | None) -> None:
        self.copier, self._coordinator, self._policy = copier, coordinator, policy
        self._local, self._replica = copier.local, copier.replica
        self._chooser = Chooser(policy)
        self._pruner = None if policy is None else Pruner(self._replica.steps, policy)
        self._unread_commits: deque[int] = deque()
        self._saved: set[int] = set()
        self._last_saved: int | None = None
        self._settled: dict[int, str] = {}  # the fingerprints of the local steps that need no copy
        self._offers: dict[int, Offer] = {}
        self._in_flight: int | None = None
        self._untidy: list[int] = []  # steps that have been copied since the mirror was last pruned
        self.damaged: list[Summary] = []  # steps in the mirror that a resume has passed over
        self.behind: list[int] = []  # the steps that have been saved since the newest that was copied

    def note_commit(self, step: int) -> None:
        self.behind.append(step)
        self._unread_commits.append(step)

    def held_back(self, ledger: Ledger) -> set[int]:
        """Name the local steps that must not be pruned yet."""
        wanted = {step for step in ledger.kept_by(self._policy) if not self._is_settled(ledger.summaries[step])}
        in_flight = self._in_flight
        return wanted if in_flight is None else wanted | {in_flight}

    def _is_settled(self, summary: Summary) -> bool:
        return self._settled.get(summary.step) == summary.fingerprint

    def play(self, *, is_last: bool, is_waited_for: Callable[[], bool], is_left: Callable[[], bool]) -> Choice:
        """Call this within a meeting. If the choice has no step, the mirror is up to date."""
        reply = self._coordinator.exchange(self._list_offers, lambda offers: self._decide(offers, is_last))
        choice = msgspec.convert(reply, Choice)
        self._settled.update({summary.step: summary.fingerprint for summary in choice.settled})
        for summary in choice.settled:
            self._note_caught_up(summary.step)
        if (chosen := choice.summary) is None:
            return choice

        def gives_up(done: float) -> bool:
            """A job that is ending may have seconds left, which belong to its newest step."""
            is_outdated = bool(self._unread_commits) and done < 0.5
            return is_left() or (is_outdated and is_waited_for())

        try:
            self._in_flight = chosen.step
            outcome = self.copier.copy(self._coordinator, chosen, gives_up)
        finally:
            self._in_flight = None
        self._offers.pop(chosen.step, None)
        if outcome.end is End.COPIED:
            self._settled[chosen.step] = chosen.fingerprint
            self._untidy.append(chosen.step)
            self._note_caught_up(chosen.step)
        elif outcome.end is not End.DROPPED:
            self._coordinator.lead(lambda: self._note_hopeless(chosen, outcome.reason))
        return choice

    def _note_caught_up(self, step: int) -> None:
        if step in self.behind:
            del self.behind[: self.behind.index(step) + 1]

    def _note_hopeless(self, summary: Summary, reason: str) -> None:
        message = f"{name_of(summary.step)} cannot be copied to {self._replica.steps.root.name}: {reason}"
        self._chooser.hopeless[summary.fingerprint] = message
        warn(message)

    def _list_offers(self) -> list[Offer]:
        while self._unread_commits:
            step = self._last_saved = self._unread_commits.popleft()
            self._saved.add(step)
            self._settled.pop(step, None)
            self._offers.pop(step, None)
        if self.copier.leaders[self._coordinator.rank] != self._coordinator.rank:
            return []
        numbers = run_folder.numbers(self._local.root)
        self._settled = {step: self._settled[step] for step in numbers if step in self._settled}
        offers = {step: self._offers.get(step) or self._offer(step) for step in numbers if step not in self._settled}
        self._offers = {step: offer for step, offer in offers.items() if offer is not None}
        return list(self._offers.values())

    def _offer(self, step: int) -> Offer | None:
        summary = self._local.summary(step)
        index = None if summary is None else self._local.index_of(summary)
        return None if summary is None or index is None else Offer(summary, self._local.held(step, index))

    def _decide(self, reports: list[Any], is_last: bool) -> list[Choice]:
        offers = [offer for each in msgspec.convert(reports, list[list[Offer]]) for offer in each]
        choice = Choice()
        if offers or self._untidy or self.damaged:
            self._replica.survey()
            self._set_damaged_aside()
            if self._untidy:
                self._tidy()
            local = whole_steps(offers, self._already_sent)
            mirrored = self._replica.survey()  # less what was pruned
            strangers = self._strangers(local.values())
            live = {step: summary for step, summary in mirrored.items() if step not in strangers}
            choice = self._chooser.choose(local, live, self._saved, is_last=is_last)
        return [choice] * len(reports)

    def _already_sent(self, summary: Summary) -> list[int]:
        """Give the shards of a step that the mirror has, from a copy that was cut short or one that was not."""
        if (known := self._replica.known.get(summary.step)) and known.fingerprint == summary.fingerprint:
            return list(range(summary.shard_count))
        index = self._local.index_of(summary)
        transfers = [] if index is None else self._replica.plan(summary.step, index)
        return [transfer.position for transfer in transfers if transfer.is_there]

    def _strangers(self, local: Collection[Summary] = ()) -> list[int]:
        """Name the mirror's steps that do not lead up to the newest that this job has saved."""
        mirrored = self._replica.known
        forks = forks_of([*mirrored.values(), *local])

        def is_stranger(summary: Summary) -> bool:
            is_beyond = self._last_saved is not None and summary.step > self._last_saved
            return summary.is_left_behind(forks) or (is_beyond and summary.fingerprint not in self._replica.own)

        return [step for step, summary in mirrored.items() if is_stranger(summary)]

    def _set_damaged_aside(self) -> None:
        while self.damaged:
            self._replica.claim()
            step, steps = self.damaged[-1].step, self._replica.steps
            now = steps.summary(step) or Summary(step)
            if now.fingerprint == self.damaged[-1].fingerprint and steps.status(step) in (COMMITTED, NO_INDEX):
                self._replica.set_aside(step, "damaged")
            self.damaged.pop()

    def _tidy(self) -> None:
        """Only after a copy, so that the mirror is never left without a step of the history that goes on."""
        strangers = self._strangers()
        for step in strangers:
            self._replica.set_aside(step, "superseded")
        if self._pruner is not None:
            if strangers:
                self._pruner.forget()
            newest = max(self._replica.known, default=0)
            self._pruner.prune(self._untidy, self._replica.lock.held, lambda ledger: {newest})
        self._replica.clear_unfinished(but=self._chooser.wanted)
        self._untidy.clear()

    def forget(self) -> None:
        """After a failure, nothing is taken for granted."""
        self._replica.forget()
        self._offers.clear()
        if self._pruner is not None:
            self._pruner.forget()
