"""Resumes a run that has a mirror, and perhaps a folder on each node."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import msgspec

from warmstart.core.index import Index
from warmstart.engine.snapshot import Buffers
from warmstart.errors import CorruptError, Error, warn
from warmstart.formats.native.run_folder import name_of
from warmstart.ranks.coordinator import SOLO, Coordinator
from warmstart.run.mirror.copier import End
from warmstart.run.mirror.reach import Reach
from warmstart.run.mirror.rounds import Rounds
from warmstart.run.resuming import Flaw, Refusal, Resumption
from warmstart.run.writer import RunWriter
from warmstart.series.history import Kinship, Summary
from warmstart.series.kinds import NO_INDEX
from warmstart.series.runs import RunFolder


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
        self, writer: RunWriter, ranks: Coordinator, buffers: Buffers, restore: Callable[[Index], None], rounds: Rounds
    ) -> None:
        super().__init__(writer, ranks, buffers, restore)
        self._rounds, self._leaders = rounds, rounds.copier.leaders
        self._mirror: RunFolder | None = rounds.copier.replica.steps  # None once it is found to be away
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
        if not self._ranks.rank:
            self._writer.lineage = self._lineage
        if self._writer.is_leader:
            here = self._steps.summaries(self._steps.numbers())
            self._writer.strangers = {number for number in here if here[number].kinship(head) is Kinship.STRANGER}

    def _numbers(self, *, exact: bool) -> list[int]:
        own = _Listing(self._steps.saved(), self._steps.newest()) if self._writer.is_leader else _Listing()
        listings = self._ranks.gather(own, _Listing)
        if self._ranks.is_first:
            listings.append(self._list_mirror(exact))
            self._lineage.learn([listing.newest for listing in listings if listing.newest])
        numbers = sorted({step for listing in listings for step in listing.numbers})
        survey = self._ranks.broadcast(lambda: _Survey(numbers, self._outage is not None), _Survey)
        if survey.is_mirror_away:
            self._mirror = None
        return survey.numbers

    def _list_mirror(self, exact: bool) -> _Listing:
        assert self._mirror is not None
        try:
            numbers = self._mirror.saved() if exact else self._mirror.numbers()
            return _Listing(numbers, self._mirror.newest())
        except OSError as error:
            self._outage = error
            return _Listing()

    def _try(self, step: int, *, is_named: bool) -> Refusal | None:
        found = self._ranks.gather(_found_in(self._steps, step) if self._writer.is_leader else None, Summary | None)
        refusals = []
        for candidate in self._ranks.broadcast(lambda: self._candidates(step, found, is_named), list[_Candidate]):
            if candidate.summary.fingerprint:
                refusal = self._try_candidate(candidate)
            else:
                refusal = self._try_folder(self._steps if candidate.is_local else self._mirror or self._steps, step)
            if refusal is None:
                self._lineage.head = candidate.summary
                return None
            if refusal.flaw is Flaw.DAMAGED and candidate.is_mirrored and not self._ranks.rank:
                self._damaged_in_mirror.append(candidate.summary)
            refusals.append(refusal)
        return refusals[0] if refusals else Refusal(Flaw.ABSENT)

    def _candidates(self, step: int, local: list[Summary | None], is_named: bool) -> list[_Candidate]:
        """List the saves under this number, the latest first."""
        candidates = {summary.fingerprint: _Candidate(summary, is_local=True) for summary in local if summary}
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
        ranks = self._ranks
        with contextlib.ExitStack() as held:
            with ranks.stage():
                index = reach.open(None if ranks is SOLO else ranks.rank, held)
            self._check(index, held)
            self._has_begun_to_restore = True
            self._restore(index)

    def _diagnose(self, reach: Reach) -> _Diagnosis:
        has_missed = self._ranks.any(reach.has_missed)
        found = self._ranks.gather({} if has_missed else reach.find_damage(), dict[int, str])
        by_folder: dict[int, dict[int, str]] = {leader: {} for leader in self._leaders}
        for leader, damaged in zip(self._leaders, found):
            by_folder[leader].update(damaged)
        diagnoses = [_Diagnosis(has_missed, any(found), by_folder[leader]) for leader in self._leaders]
        return self._ranks.scatter(diagnoses, _Diagnosis)

    def _finish_copy(self, summary: Summary, failure: CorruptError) -> Refusal | None:
        """The nodes reach one another's shards only through the mirror, so complete or mend the step there first."""
        if self._mirror is None:
            return Refusal(Flaw.OUT_OF_REACH, failure)
        try:
            with self._ranks.stage():
                outcome = self._rounds.copier.copy(self._ranks, summary)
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
        aside = None
        if self._writer.is_leader and self._steps.has(step):
            aside = self._steps.set_aside(name_of(step), "damaged", self._writer.lock)
        names = self._ranks.gather(aside, str | None)
        return self._ranks.broadcast(lambda: next(filter(None, names), f"{name_of(step)}.damaged"), str)

    def _check_may_start_afresh(self, refused: dict[int, Refusal]) -> None:
        if self._mirror is None:
            self._ranks.broadcast(self._raise_outage, None)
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


def _found_in(steps: RunFolder, step: int) -> Summary | None:
    summary = steps.summary(step)
    return Summary(step) if summary is None and steps.status(step) == NO_INDEX else summary
