"""Rank 0's part in a round: it keeps the mirror's folder in order, and says which step is copied next."""

from __future__ import annotations

from collections.abc import Sequence

from warmstart.core import workers
from warmstart.errors import warn
from warmstart.formats.native.run_folder import name_of
from warmstart.run.mirror.choosing import Backlog, Choice, StepOffer, whole_save
from warmstart.series.history import History, Summary
from warmstart.series.replica import Replica
from warmstart.series.runs import RunFolder

_NO_TROUBLE = (-1, "")


class Keeper:
    def __init__(self, local: RunFolder, replica: Replica) -> None:
        self._local, self._replica = local, replica
        self.head: Summary | None = None  # that this job has saved or rolled back to. Until then the homes tell
        self.damaged: list[Summary] = []  # steps in the mirror that a resume has passed over
        self.revised: list[Summary] = []  # steps that only the mirror has, with the metrics that they have gained
        self.is_untidy = False  # a step has been copied since the mirror was last pruned
        self._local_history = History()
        self._followed: Summary | None = None
        self._new: dict[int, list[StepOffer]] = {}
        self._in_part: dict[int, list[StepOffer]] = {}  # the other nodes have yet to offer theirs
        self._strangers: dict[int, Summary] = {}  # which the job may yet go on from
        self._backlog = Backlog()
        self._hopeless: dict[str, str] = {}  # by fingerprint, why a step cannot be copied
        self._trouble = _NO_TROUBLE  # the newest such step

    def forget(self) -> None:
        self._replica.forget()
        self._new, self._in_part, self._backlog.lacking, self._local_history = {}, {}, {}, History()
        self._backlog.sift(self._replica.pruner.ledger)
        self.is_untidy |= self.head is not None and self._replica.is_claimed  # the mirror's disk may be full

    def hear(self, offers: Sequence[StepOffer], history: History) -> None:
        self._local_history |= history
        for offer in offers:
            step = offer.summary.step
            self._new.setdefault(step, self._in_part.pop(step, [])).append(offer)

    def give_up(self, summary: Summary, reason: str) -> None:
        message = f"{name_of(summary.step)} cannot be copied to {self._replica.steps.root.name}: {reason}"
        self._hopeless[summary.fingerprint] = message
        self._trouble = max(self._trouble, (summary.step, message))
        warn(message)

    def decide(self, *, is_last: bool) -> Choice:
        replica, backlog = self._replica, self._backlog
        if not (
            self._new or backlog.lacking or self.is_untidy or self.damaged or self.revised or self._has_a_new_leg()
        ):
            return self._choice(None, [])
        strangers = self._follow()
        self._set_damaged_aside()
        while self.revised:
            replica.revise(self.revised[0])
            del self.revised[0]
        if self.is_untidy:
            replica.claim()
            replica.tidy(but=backlog.lacking)
            self.is_untidy = False
        settled = self._sort([*strangers, *self._whole_among_the_new()])
        if backlog.lacking and not replica.is_claimed:  # what was seen without the lock may have changed
            replica.claim()
            settled += self._sort([*self._follow(), *backlog.lacking.values()])
        if not backlog.lacking and replica.pruner.ledger.summaries and self._is_turn_due():
            replica.turn()
        return self._choice(backlog.take(is_last=is_last), settled)

    def _choice(self, summary: Summary | None, settled: list[int]) -> Choice:
        step, why = self._trouble
        is_the_newest = self._followed is not None and step >= (self.head or self._followed).step
        return Choice(summary, settled, why if is_the_newest else "")

    def _has_a_new_leg(self) -> bool:
        head, followed = self.head, self._followed
        return head is not None and (followed is None or (head.began, head.turn) != (followed.began, followed.turn))

    def _follow(self) -> list[Summary]:
        """Tell the mirror whose history goes on. If that is another than before, give the steps to judge again."""
        history, again = self._replica.survey(), []
        if self._has_a_new_leg():
            again = [*self._strangers.values(), *self._backlog.lacking.values()]
            self._strangers, self._trouble = {}, _NO_TROUBLE
        self._followed = self.head or (self._local_history | history).head
        if self._followed is not None:
            self._replica.follow(self._followed, is_last_word=self.head is not None)
        self._replica.check_may_follow()
        return again

    def _is_turn_due(self) -> bool:
        """A job that has saved nothing takes the mirror's lock only for a reason."""
        assert self._followed is not None
        is_outdated = self._replica.has_strays or self._replica.survey().latest.turn < self._followed.turn
        return self.head is not None or is_outdated

    def _set_damaged_aside(self) -> None:
        while self.damaged:
            self._replica.claim()
            step, steps = self.damaged[-1].step, self._replica.steps
            now = steps.summary_at(step) or Summary(step)
            if now.fingerprint == self.damaged[-1].fingerprint and steps.has(step):
                with steps.passing_over(name_of(step), "set aside"):
                    self._replica.set_aside(step, "damaged")
            self.damaged.pop()

    def _whole_among_the_new(self) -> list[Summary]:
        found = {step: whole_save(offers, self._already_sent) for step, offers in self._new.items()}
        self._in_part.update({step: self._new[step] for step in found if found[step] is None})
        self._new = {}
        return [summary for summary in found.values() if summary is not None]

    def _already_sent(self, summary: Summary) -> list[int]:
        """Give the shards of a step that the mirror has, from a copy that was cut short or one that was not."""
        if (known := self._replica.known.get(summary.step)) and known.fingerprint == summary.fingerprint:
            return list(range(summary.shard_count))
        index = self._local.index_of(summary)
        transfers = [] if index is None else self._replica.plan(summary.step, index)
        return [transfer.position for transfer in transfers if transfer.is_there]

    def _sort(self, summaries: list[Summary]) -> list[int]:
        """Put those of some local steps in the backlog that belong there, and give those that need no copy."""
        head, lacking, settled = self._followed, self._backlog.lacking, []
        latest = {summary.step: summary for summary in summaries}
        whole = self._whole_in_the_mirror(latest)
        for step, summary in latest.items():
            lacking.pop(step, None)
            copy = self._replica.copy_of(step)
            is_the_same = copy is not None and copy.fingerprint == summary.fingerprint
            if step == self._trouble[0]:  # it may have been saved again
                self._trouble = _NO_TROUBLE
            if head is not None and (not summary.belongs_with(head) or summary.turn > head.turn):
                self._strangers[step] = summary
            elif copy is not None and step in whole and (is_the_same or copy.time > summary.time):
                if is_the_same and copy.revision < summary.revision:
                    self._replica.revise(summary)
                settled.append(step)
            elif copy is not None and copy.is_unreadable and head is not None and step != head.step:
                continue  # which has been reported. The local step stays, if the mirror wants it
            elif summary.fingerprint in self._hopeless:
                self._trouble = max(self._trouble, (step, self._hopeless[summary.fingerprint]))
            else:
                lacking[step] = summary
        return settled + self._backlog.sift(self._replica.pruner.ledger) if latest else []

    def _whole_in_the_mirror(self, steps: dict[int, Summary]) -> set[int]:
        mirror, whole = self._replica.steps, set[int]()
        copies = [copy for copy in map(self._replica.copy_of, steps) if copy is not None and copy.fingerprint]
        threads = mirror.root.request_threads
        workers.run_tasks(lambda copy: whole.add(copy.step) if mirror.is_whole(copy) else None, copies, threads)
        return whole
