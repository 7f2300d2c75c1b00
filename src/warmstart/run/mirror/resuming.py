"""Resumes a run that has a mirror, and perhaps a folder on each node."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import msgspec

from warmstart.core.index import Index
from warmstart.engine.snapshot import Buffers
from warmstart.errors import CorruptError, Error, warn
from warmstart.formats.native import run_folder
from warmstart.formats.native.run_folder import COMMITTED, NO_INDEX, name_of
from warmstart.ranks.coordinator import SOLO, Coordinator
from warmstart.run.history import Kinship, Summary
from warmstart.run.mirror.copier import End
from warmstart.run.mirror.reach import Reach
from warmstart.run.mirror.rounds import Rounds
from warmstart.run.resuming import Flaw, Refusal, Resumption
from warmstart.run.steps import Steps
from warmstart.run.writer import Writer


class _Listing(msgspec.Struct, array_like=True):
    numbers: list[int] = []
    newest: Summary | None = None


class _Survey(msgspec.Struct, array_like=True):
    """What all the homes have between them."""

    numbers: list[int]
    is_mirror_away: bool


class _Candidate(msgspec.Struct, array_like=True):
    """One of the saves that the homes have under a step's number."""

    summary: Summary
    is_local: bool = False
    is_mirrored: bool = False


class _Diagnosis(msgspec.Struct, array_like=True):
    has_missed: bool  # some rank needs a shard that it cannot reach
    has_news: bool  # some rank has found a damaged local shard
    damaged: dict[int, str]  # those in this rank's folder


class MirroredResumption(Resumption):
    def __init__(
        self,
        writer: Writer,
        coordinator: Coordinator,
        buffers: Buffers,
        restore: Callable[[Index], None],
        rounds: Rounds,
    ) -> None:
        super().__init__(writer, coordinator, buffers, restore)
        self._rounds, self._leaders = rounds, rounds.copier.leaders
        self._mirror: Steps | None = rounds.copier.replica.steps  # None once it is found to be away
        self._mirror_name = rounds.copier.replica.steps.root.name
        self._outage: OSError | None = None  # on rank 0
        self._damaged_in_mirror: list[Summary] = []
        self._has_begun_to_restore = False

    def carry_out(self, step: int | None) -> int | None:
        found = super().carry_out(step)
        self._rounds.damaged += self._damaged_in_mirror
        if self._outage is not None:
            warn(
                f"resumed from the local {name_of(found or 0)}, though the mirror may have a newer step, because "
                f"{self._mirror_name} cannot be read: {self._outage}"
            )
        return found

    def _note_restored(self, step: int) -> None:
        head = self._rounds.head = self._lineage.head
        assert head is not None
        self._rounds.copier.replica.own.add(head.fingerprint)
        if not self._coordinator.rank:
            self._writer.lineage = self._lineage
        if self._writer.is_leader:
            here = self._steps.summaries(run_folder.numbers(self._steps.root))
            self._writer.strangers = {number for number in here if here[number].kinship(head) is Kinship.STRANGER}

    def _numbers(self, *, exact: bool) -> list[int]:
        def list_own() -> _Listing:
            if not self._writer.is_leader:
                return _Listing()
            return _Listing(self._steps.having(COMMITTED, NO_INDEX), self._steps.newest())

        def join(reports: list[Any]) -> list[_Survey]:
            listings = [*msgspec.convert(reports, list[_Listing]), self._list_mirror(exact)]
            self._lineage.learn([listing.newest for listing in listings if listing.newest])
            numbers = sorted({step for listing in listings for step in listing.numbers})
            return [_Survey(numbers, self._outage is not None)] * len(reports)

        survey = msgspec.convert(self._coordinator.exchange(list_own, join), _Survey)
        if survey.is_mirror_away:
            self._mirror = None
        return survey.numbers

    def _list_mirror(self, exact: bool) -> _Listing:
        assert self._mirror is not None
        try:
            numbers = self._mirror.having(COMMITTED, NO_INDEX) if exact else run_folder.numbers(self._mirror.root)
            return _Listing(numbers, self._mirror.newest())
        except OSError as error:
            self._outage = error
            return _Listing()

    def _try(self, step: int, *, is_named: bool) -> Refusal | None:
        reply = self._coordinator.exchange(
            lambda: _found_in(self._steps, step) if self._writer.is_leader else None,
            lambda reports: [self._candidates(step, reports, is_named)] * len(reports),
        )
        refusals = []
        for candidate in msgspec.convert(reply, list[_Candidate]):
            if candidate.summary.fingerprint:
                refusal = self._try_candidate(candidate)
            else:
                refusal = self._try_folder(self._steps if candidate.is_local else self._mirror or self._steps, step)
            if refusal is None:
                self._lineage.head = candidate.summary
                return None
            if refusal.flaw is Flaw.DAMAGED and candidate.is_mirrored and not self._coordinator.rank:
                self._damaged_in_mirror.append(candidate.summary)
            refusals.append(refusal)
        return refusals[0] if refusals else Refusal(Flaw.ABSENT)

    def _candidates(self, step: int, reports: list[Any], is_named: bool) -> list[_Candidate]:
        """List the saves under this number, the latest first."""
        local = filter(None, msgspec.convert(reports, list[Summary | None]))
        candidates = {summary.fingerprint: _Candidate(summary, is_local=True) for summary in local}
        if self._mirror is not None and (summary := _found_in(self._mirror, step)) is not None:
            candidates.setdefault(summary.fingerprint, _Candidate(summary)).is_mirrored = True
        live = [each for each in candidates.values() if not each.summary.is_left_behind(self._lineage.forks)]
        found = live or (list(candidates.values()) if is_named else [])
        return sorted(found, key=lambda each: (bool(each.summary.fingerprint), each.summary.time), reverse=True)

    def _try_candidate(self, candidate: _Candidate) -> Refusal | None:
        damaged: dict[int, str] = {}
        has_copied = False
        while True:
            reach = Reach(self._steps, self._mirror, candidate.summary, damaged)
            try:
                self._read(reach)
            except CorruptError as error:
                failure = error
            else:
                for reason in damaged.values():
                    warn(f"read a shard of {name_of(candidate.summary.step)} from the mirror instead: {reason}")
                return None
            diagnosis = self._diagnose(reach)
            damaged.update(diagnosis.damaged)
            if diagnosis.has_news:
                continue
            is_spread = candidate.summary.node_local or len(set(self._leaders)) > 1
            if has_copied or not is_spread or not (diagnosis.has_missed or candidate.is_mirrored):
                return Refusal(Flaw.DAMAGED, failure)
            if (refusal := self._finish_copy(candidate.summary, failure)) is not None:
                return Refusal(Flaw.DAMAGED, failure) if candidate.is_mirrored else refusal
            has_copied = candidate.is_mirrored = True

    def _read(self, reach: Reach) -> None:
        coordinator = self._coordinator
        with contextlib.ExitStack() as held:
            index = coordinator.agree(lambda: reach.open(None if coordinator is SOLO else coordinator.rank, held))
            self._check(index, held)
            self._has_begun_to_restore = True
            self._restore(index)

    def _diagnose(self, reach: Reach) -> _Diagnosis:
        def pool(reports: list[dict[int, str]]) -> list[_Diagnosis]:
            by_folder: dict[int, dict[int, str]] = {leader: {} for leader in self._leaders}
            for leader, damaged in zip(self._leaders, reports):
                by_folder[leader].update(damaged)
            return [_Diagnosis(has_missed, any(reports), by_folder[leader]) for leader in self._leaders]

        has_missed = self._coordinator.exchange(lambda: reach.has_missed, lambda each: [any(each)] * len(each))
        reply = self._coordinator.exchange(lambda: {} if has_missed else reach.find_damage(), pool)
        return msgspec.convert(reply, _Diagnosis)

    def _finish_copy(self, summary: Summary, failure: CorruptError) -> Refusal | None:
        """The nodes reach one another's shards only through the mirror, so complete or mend the step there first."""
        if self._mirror is None:
            return Refusal(Flaw.OUT_OF_REACH, failure)
        try:
            outcome = self._rounds.copier.copy(self._coordinator, summary)
        except (OSError, Error) as error:
            return Refusal(Flaw.OUT_OF_REACH, Error(f"{failure} It could not be copied there: {error}"))
        if outcome.end is End.COPIED:
            return None
        is_lost_with_a_node = outcome.end is End.INCOMPLETE and summary.node_local
        return Refusal(
            Flaw.INCOMPLETE if is_lost_with_a_node else Flaw.DAMAGED, CorruptError(outcome.reason or failure)
        )

    def _set_aside(self, step: int) -> str:
        """The mirror's copy follows in the background."""

        def set_own_aside() -> str | None:
            if self._writer.is_leader and self._steps.status(step) in (COMMITTED, NO_INDEX):
                return self._steps.set_aside(step, "damaged", self._writer.lock)
            return None

        def first(names: list[str | None]) -> list[str]:
            return [next(filter(None, names), f"{name_of(step)}.damaged")] * len(names)

        return str(self._coordinator.exchange(set_own_aside, first))

    def _check_may_start_afresh(self, refused: dict[int, Refusal]) -> None:
        if self._mirror is None:
            self._coordinator.lead(self._raise_outage)
        if self._has_begun_to_restore:
            raise self._no_sound_step(refused, "the state may be partly overwritten")
        super()._check_may_start_afresh(refused)

    def _raise_outage(self) -> None:
        assert self._outage is not None
        raise OSError(
            self._outage.errno,
            f"{self._steps.root.name} has no step to resume from by itself, and the mirror {self._mirror_name} cannot "
            f"be read, so this may not be a new run. Try again when it can: {self._outage}",
        ) from self._outage


def _found_in(steps: Steps, step: int) -> Summary | None:
    summary = steps.summary(step)
    return Summary(step) if summary is None and steps.status(step) == NO_INDEX else summary
