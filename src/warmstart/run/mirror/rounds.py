"""One round of a mirror's work: the ranks say what they have, rank 0 picks a step, and they copy it."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable

from warmstart.errors import warn
from warmstart.formats.native.run_folder import name_of
from warmstart.keep import Policy
from warmstart.ranks.coordinator import Coordinator
from warmstart.run.mirror.choosing import Choice, Chooser, StepOffer, whole_steps
from warmstart.run.mirror.copier import Copier, End
from warmstart.series.history import Kinship, Ledger, Summary, forks_of, head_of
from warmstart.series.pruning import Pruner

_WORTH_FINISHING = 0.5  # the share of a copy after which it no longer gives way to a newer step


class Rounds:
    """Other threads call only `note_commit`, `held_back` and `behind`."""

    def __init__(self, copier: Copier, ranks: Coordinator, policy: Policy | None) -> None:
        self.copier, self._ranks, self._policy = copier, ranks, policy
        self._local, self._replica = copier.local, copier.replica
        self._chooser = Chooser(policy)
        self._unread_commits: deque[Summary] = deque()
        self._saved: set[int] = set()
        self.head: Summary | None = None  # the step that this job has resumed from or saved last
        self._settled: dict[int, str] = {}  # the fingerprints of the local steps that need no copy
        self._offers: dict[int, StepOffer] = {}
        self._in_flight: int | None = None
        self._is_untidy = False  # a step has been copied since the mirror was last pruned
        self.damaged: list[Summary] = []  # steps in the mirror that a resume has passed over
        self.behind: list[int] = []  # the steps that have been saved since the newest that was copied

    def note_commit(self, saved: Summary) -> None:
        self.behind.append(saved.step)
        self._unread_commits.append(saved)

    def held_back(self, ledger: Ledger) -> set[int]:
        """Name the local steps that must not be pruned yet."""
        wanted = {step for step in ledger.kept_by(self._policy) if not self._is_settled(ledger.summaries[step])}
        in_flight = self._in_flight
        return wanted if in_flight is None else wanted | {in_flight}

    def _is_settled(self, summary: Summary) -> bool:
        return self._settled.get(summary.step) == summary.fingerprint

    def play(self, *, is_last: bool, is_waited_for: Callable[[], bool], is_left: Callable[[], bool]) -> Choice:
        """Call this within `together`. If the choice has no step, the mirror is up to date."""
        offers = [offer for each in self._ranks.gather(self._list_offers(), list[StepOffer]) for offer in each]
        choice = self._ranks.broadcast(lambda: self._decide(offers, is_last), Choice)
        self._settled.update({summary.step: summary.fingerprint for summary in choice.settled})
        for summary in choice.settled:
            self._note_caught_up(summary.step)
        if (chosen := choice.summary) is None:
            return choice

        def gives_up(done: float) -> bool:
            """A job that is ending may have seconds left, which belong to its newest step."""
            is_outdated = bool(self._unread_commits) and done < _WORTH_FINISHING
            return is_left() or (is_outdated and is_waited_for())

        try:
            self._in_flight = chosen.step
            outcome = self.copier.copy(self._ranks, chosen, gives_up)
        finally:
            self._in_flight = None
        self._offers.pop(chosen.step, None)
        if outcome.end is End.COPIED:
            self._settled[chosen.step] = chosen.fingerprint
            self._is_untidy = True
            self._note_caught_up(chosen.step)
        elif outcome.end is not End.DROPPED and self._ranks.is_first:
            self._note_hopeless(chosen, outcome.reason)
        return choice

    def _note_caught_up(self, step: int) -> None:
        if step in self.behind:
            del self.behind[: self.behind.index(step) + 1]

    def _note_hopeless(self, summary: Summary, reason: str) -> None:
        message = f"{name_of(summary.step)} cannot be copied to {self._replica.steps.root.name}: {reason}"
        self._chooser.hopeless[summary.fingerprint] = message
        warn(message)

    def _list_offers(self) -> list[StepOffer]:
        while self._unread_commits:
            self.head = self._unread_commits.popleft()
            step = self.head.step
            self._saved.add(step)
            self._settled.pop(step, None)
            self._offers.pop(step, None)
        if self.copier.leaders[self._ranks.rank] != self._ranks.rank:
            return []
        numbers = self._local.numbers()
        self._settled = {step: self._settled[step] for step in numbers if step in self._settled}
        offers = {step: self._offers.get(step) or self._offer(step) for step in numbers if step not in self._settled}
        self._offers = {step: offer for step, offer in offers.items() if offer is not None}
        return list(self._offers.values())

    def _offer(self, step: int) -> StepOffer | None:
        summary = self._local.summary(step)
        index = None if summary is None else self._local.index_of(summary)
        return None if summary is None or index is None else StepOffer(summary, self._local.held(step, index))

    def _decide(self, offers: list[StepOffer], is_last: bool) -> Choice:
        choice = Choice()
        if offers or self._is_untidy or self.damaged:
            self._replica.survey()
            self._set_damaged_aside()
            if self._is_untidy:
                self._tidy()
            local = whole_steps(offers, self._already_sent)
            mirrored = self._replica.survey()  # less what was pruned
            kinship = self._kinship_among([*local.values(), *mirrored.values()])
            local = {step: summary for step, summary in local.items() if kinship(summary) is not Kinship.STRANGER}
            family = {step: summary for step, summary in mirrored.items() if kinship(summary) is Kinship.FAMILY}
            for step in family.keys() & local.keys():  # while there is a local copy to mend it from
                if not self._replica.is_whole(family[step]):
                    del family[step]
            choice = self._chooser.choose(local, family, self._saved, is_last=is_last)
        return choice

    def _already_sent(self, summary: Summary) -> list[int]:
        """Give the shards of a step that the mirror has, from a copy that was cut short or one that was not."""
        if (known := self._replica.known.get(summary.step)) and known.fingerprint == summary.fingerprint:
            return list(range(summary.shard_count))
        index = self._local.index_of(summary)
        transfers = [] if index is None else self._replica.plan(summary.step, index)
        return [transfer.position for transfer in transfers if transfer.is_there]

    def _kinship_among(self, summaries: list[Summary]) -> Callable[[Summary], Kinship]:
        head = self.head or head_of(summaries)
        forks = forks_of([*summaries, *filter(None, [head])])

        def kinship(summary: Summary) -> Kinship:
            if head is None or (summary.step, summary.time) == (head.step, head.time):
                return Kinship.FAMILY
            is_overtaken = bool(self._saved) and summary.step > head.step and summary.began != head.began
            return Kinship.STRANGER if is_overtaken or summary.is_left_behind(forks) else summary.kinship(head)

        return kinship

    def _set_damaged_aside(self) -> None:
        while self.damaged:
            self._replica.claim()
            step, steps = self.damaged[-1].step, self._replica.steps
            now = steps.summary(step) or Summary(step)
            if now.fingerprint == self.damaged[-1].fingerprint and steps.has(step):
                self._replica.set_aside(step, "damaged")
            self.damaged.pop()

    def _tidy(self) -> None:
        """Only after a copy, so that the mirror is never left without a step of the history that goes on."""
        known = self._replica.known
        kinship = self._kinship_among(list(known.values()))
        forks = forks_of(known.values())
        reach = math.inf if self._saved or self.head is None else self.head.step  # later steps wait for a save
        for step, summary in list(known.items()):
            if kinship(summary) is Kinship.STRANGER and (step <= reach or summary.is_left_behind(forks)):
                self._replica.set_aside(step, "superseded")
        if self._policy is not None:
            ledger = Ledger(summary for summary in known.values() if kinship(summary) is Kinship.FAMILY)
            spared = sorted(ledger.summaries)[-1:]
            Pruner(self._replica.steps, self._policy).prune_from(ledger, self._replica.lock.held, spared)
        self._replica.clear_unfinished(but=self._chooser.wanted)
        self._is_untidy = False

    def forget(self) -> None:
        """After a failure, nothing is taken for granted."""
        self._replica.forget()
        self._offers.clear()
