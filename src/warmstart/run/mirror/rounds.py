"""One round of a mirror's work: the ranks say what they have, rank 0 picks a step, and they copy it."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Sequence

import msgspec

from warmstart.formats.native.run_folder import name_of
from warmstart.keep import Policy
from warmstart.ranks.coordinator import Coordinator
from warmstart.run.mirror.choosing import Choice, StepOffer
from warmstart.run.mirror.copier import Copier, End
from warmstart.run.mirror.keeper import Keeper
from warmstart.series.head import standing_of
from warmstart.series.history import History, Summary
from warmstart.series.ledger import Ledger

_WORTH_FINISHING = 0.5  # the share of a copy after which it no longer gives way to a newer step
_LOOKED_AT_AGAIN, _LOOKED_AT_LAST = 3, 64  # of the newest steps, with each save and as the job ends


class _News(msgspec.Struct, array_like=True):
    """What a leader has to tell since the last round."""

    offers: list[StepOffer] = []
    history: History = msgspec.field(default_factory=History)


class Rounds:
    """Each leader lists its folder once, and from then on offers only what has changed.

    A step is offered again to have its copy looked at. Other threads call only the methods before `play`.
    """

    def __init__(self, copier: Copier, ranks: Coordinator, policy: Policy | None, *, is_like_keep: bool) -> None:
        self.copier, self._ranks, self._policy, self._is_like_keep = copier, ranks, policy, is_like_keep
        self._local, self._keeper = copier.local, Keeper(copier.local, copier.replica)
        self._unread_heads: deque[Summary] = deque()
        self._to_offer: deque[int] = deque()
        self._history: History | None = None  # the folder's, once it has been listed
        self._tells_history = True
        self._unsettled: set[int] = set()  # have been offered
        self._newest: deque[int] = deque(maxlen=_LOOKED_AT_LAST)
        self._confirmed: set[int] = set()  # were found to need no copy, since the last save or while due to go
        self._due_to_go: Collection[int] = ()
        self._in_flight: int | None = None
        self.behind: list[int] = []  # the steps that have been saved since the newest that was copied

    def note_damaged(self, summaries: Sequence[Summary]) -> None:
        """A resume has passed over these steps of the mirror."""
        self._keeper.damaged += summaries

    def note_far_change(self, summary: Summary) -> None:
        self._keeper.revised.append(summary)

    def note_head(self, head: Summary, *, is_saved: bool) -> None:
        """This job has saved a step, or has rolled back to it."""
        if is_saved:
            self.behind.append(head.step)
        self._confirmed.discard(head.step)
        self._unread_heads.append(head)

    def look_again(self, steps: Collection[int] | None = None) -> None:
        """By default, at the newest steps."""
        self._to_offer.extend(list(self._newest) if steps is None else steps)

    def held_back(self, unwanted: Sequence[int], ledger: Ledger) -> set[int]:
        """A local step that the mirror wants may go only once its copy has been seen to be whole."""
        self._due_to_go = set(unwanted)
        held = set() if self._is_like_keep else {step for step in unwanted if step not in self._confirmed}
        if held:
            held &= Ledger(self._policy).wanted_among(ledger.summaries)
            self.look_again(held - self._unsettled)
        in_flight = self._in_flight
        return held if in_flight is None else held | {in_flight}

    def play(self, *, is_last: bool, is_waited_for: Callable[[], bool], is_left: Callable[[], bool]) -> Choice:
        """Call this within `together`. If the choice has no step, the mirror is up to date."""
        news = self._ranks.gather(self._news(), _News)
        for each in news:
            self._keeper.hear(each.offers, each.history)
        choice = self._ranks.broadcast(lambda: self._keeper.decide(is_last=is_last), Choice)
        for step in choice.settled:
            self._settle(step)
        if (chosen := choice.summary) is None:
            return choice

        def gives_up(done: float) -> bool:
            """A job that is ending may have seconds left, which belong to its newest step."""
            is_outdated = bool(self._unread_heads) and done < _WORTH_FINISHING
            return is_left() or (is_outdated and is_waited_for())

        try:
            self._in_flight = chosen.step
            outcome = self.copier.copy(self._ranks, chosen, gives_up)
        finally:
            self._in_flight = None
        if outcome.end is End.COPIED:
            self._settle(chosen.step)
            self._keeper.is_untidy = True
        elif outcome.end is End.DROPPED:
            self._to_offer.append(chosen.step)
        elif self._ranks.is_first:
            self._keeper.give_up(chosen, outcome.reason)
        return choice

    def _settle(self, step: int) -> None:
        self._unsettled.discard(step)
        if all(head.step != step for head in list(self._unread_heads)):
            self._confirmed.add(step)
        if step in self.behind:
            del self.behind[: self.behind.index(step) + 1]

    def _news(self) -> _News:
        while self._unread_heads:
            self._keeper.head = head = self._unread_heads.popleft()
            self._confirmed = self._confirmed.intersection(self._due_to_go)
            self._to_offer.extend([*list(self._newest)[-_LOOKED_AT_AGAIN:], head.step])
            self._newest.append(head.step)
        steps = {self._to_offer.popleft() for _ in range(len(self._to_offer))}
        if self.copier.leaders[self._ranks.rank] != self._ranks.rank:
            return _News()
        self._unsettled |= steps
        if self._history is None:
            numbers = self._local.numbers()
            self._newest = deque(sorted({*numbers, *self._newest}), maxlen=_LOOKED_AT_LAST)
            steps.update(numbers)
            self._unsettled |= steps
            self._history = standing_of(self._local).history
        offers = {step: offer for step in steps if (offer := self._offer(step)) is not None}
        self._unsettled -= steps - offers.keys()
        history, self._tells_history = self._history if self._tells_history else History(), False
        return _News(list(offers.values()), history)

    def _offer(self, step: int) -> StepOffer | None:
        with self._local.passing_over(name_of(step), "read"):
            summary = self._local.summary_at(step)
            index = None if summary is None or not summary.fingerprint else self._local.index_of(summary)
            return None if summary is None or index is None else StepOffer(summary, self._local.held(step, index))
        return None

    def forget(self) -> None:
        """After a failure, nothing is taken for granted."""
        self._keeper.forget()
        self._to_offer.extend(self._unsettled)
        self._tells_history = True
