"""Resumes a run that has a mirror, and perhaps a folder on each node."""

from __future__ import annotations

import contextlib
import errno
import functools
import operator
from collections.abc import Callable, Collection

import msgspec

from warmstart.core.index import Index
from warmstart.engine.snapshot import Buffers
from warmstart.errors import CorruptError, Error, warn
from warmstart.formats.native import folder_index
from warmstart.formats.native.run_folder import name_of
from warmstart.ranks.coordinator import SOLO, Coordinator
from warmstart.run.mirror.copier import End
from warmstart.run.mirror.reach import Reach
from warmstart.run.mirror.rounds import Rounds
from warmstart.run.resuming import Flaw, Refusal, Resumed, Resumption, Survey
from warmstart.run.writer import RunWriter
from warmstart.series.head import standing_of
from warmstart.series.history import History, Summary
from warmstart.series.kinds import NO_INDEX
from warmstart.series.recorded import small_file
from warmstart.series.runs import RunFolder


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
        self._mirror_strays: Collection[int] = ()
        self._damaged_in_mirror: list[Summary] = []
        self._history = History()

    def _settle(self, resumed: Resumed) -> Resumed:
        assert resumed.restored is not None
        self._rounds.note_damaged(self._damaged_in_mirror)
        if self._outage is not None:
            warn(
                f"resumed from the local {name_of(resumed.restored.step)}, though the mirror may have a newer step, "
                f"because {self._mirror_name} cannot be read: {self._outage}"
            )
        return super()._settle(resumed)

    def _is_lost_with_a_node(self, head: Summary) -> bool:
        if not any(self._leaders) or not self._ranks.any(self._writer.is_leader and self._steps.index_of(head) is None):
            return False
        return self._ranks.broadcast(lambda: self._mirror is None or self._mirror.index_of(head) is None, bool)

    def _strangers_to(self, head: Summary, history: History) -> tuple[set[int], set[int]]:
        here = self._steps.summaries(self._steps.numbers()).values()
        strangers = {each.step for each in here if not each.belongs_with(head)}
        left_behind = {each.step for each in here if history.has_left(each)}
        return strangers, strangers & {*left_behind, *self._strays}

    def _survey(self, *, exact: bool) -> Survey:
        own = Survey([], History())
        if self._writer.is_leader:
            own.history, self._strays, _ = standing_of(self._steps)
            own.numbers = self._steps.saved()
        homes = self._ranks.gather(own, Survey)

        def together() -> Survey:
            homes.append(self._survey_mirror(exact))
            numbers = sorted({step for home in homes for step in home.numbers})
            history = functools.reduce(operator.or_, [home.history for home in homes])
            return Survey(numbers, history, self._outage is not None)

        survey = self._ranks.broadcast(together, Survey)
        if survey.is_mirror_away:
            self._mirror = None
        return survey

    def _survey_mirror(self, exact: bool) -> Survey:
        if self._mirror is not None:
            try:
                self._mirror.root.check_is_mounted()
                history, self._mirror_strays, _ = standing_of(self._mirror)
                return Survey(self._mirror.saved() if exact else self._mirror.numbers(), history)
            except OSError as error:
                self._outage = error
        return Survey([], History())

    def _has_moved_on(self, survey: Survey) -> bool:
        """The job before this one may still be copying, and pruning what was listed."""
        if self._has_begun_to_restore:
            return False
        now = self._survey(exact=False)
        if now == survey or now.is_mirror_away:
            return False
        self._damaged_in_mirror.clear()
        return True

    def _failure_of(self, step: int, refusal: Refusal, survey: Survey) -> Exception:
        if survey.is_mirror_away and refusal.flaw is Flaw.ABSENT:
            self._ranks.broadcast(lambda: self._raise_outage(f"has no {name_of(step)}", "that may be there"), None)
        return super()._failure_of(step, refusal, survey)

    def _try(self, step: int, survey: Survey, *, is_named: bool) -> Summary | Refusal:
        history = self._history = survey.history
        self._finish_commit(step)
        is_here = self._writer.is_leader and (is_named or step not in self._strays)
        found = self._ranks.gather(_found_in(self._steps, step) if is_here else None, Summary | None)
        refusals = []
        candidates = self._ranks.broadcast(lambda: self._candidates(step, found, is_named), list[_Candidate])
        head = None if is_named else history.head
        has_gone = head is not None and head.step == step and all(each.summary.save != head.save for each in candidates)
        if has_gone and self._has_moved_on(survey):  # so an earlier save of this step must not stand in for the head
            return Refusal(Flaw.ABSENT)
        for candidate in candidates:
            if candidate.summary.fingerprint:
                refusal = self._try_candidate(candidate)
            else:
                refusal = self._try_folder(self._steps if candidate.is_local else self._mirror or self._steps, step)
            if refusal is None:
                return candidate.summary
            if refusal.flaw is Flaw.DAMAGED and candidate.is_mirrored and not self._ranks.rank:
                self._damaged_in_mirror.append(candidate.summary)
            refusals.append(refusal)
            if not is_named and self._has_moved_on(survey):  # likewise if it has gone while it was being read
                break
        return refusals[0] if refusals else Refusal(Flaw.ABSENT)

    def _finish_commit(self, step: int) -> None:
        """A job that died as it saved a step again may have given the new index to only some of its nodes."""
        if not any(self._leaders):
            return
        own = self._steps.summary_at(step) if self._writer.is_leader else None
        found = self._ranks.gather(own, Summary | None)
        saves = {each.save: rank for rank, each in enumerate(found) if each is not None and each.node_local}
        holder = self._ranks.broadcast(lambda: saves[max(saves)] if len(saves) > 1 else None, int | None)
        if holder is None:
            return
        texts = self._ranks.gather(small_file(self._steps.index(step)) if holder == self._ranks.rank else b"", bytes)
        index = folder_index.decode(self._ranks.broadcast(lambda: texts[holder], bytes), self._steps.index(step).name)
        if own is not None and self._steps.held(step, index):
            self._steps.rewrite_index(step, index)

    def _candidates(self, step: int, local: list[Summary | None], is_named: bool) -> list[_Candidate]:
        """List the saves under this number, the latest first."""
        candidates = {summary.fingerprint: _Candidate(summary, is_local=True) for summary in local if summary}
        is_there = is_named or step not in self._mirror_strays
        if self._mirror is not None and is_there and (summary := _found_in(self._mirror, step)) is not None:
            candidates.setdefault(summary.fingerprint, _Candidate(summary)).is_mirrored = True
        live = [each for each in candidates.values() if not self._history.has_left(each.summary)]
        found = live or (list(candidates.values()) if is_named else [])

        def order(candidate: _Candidate) -> tuple[bool, bool, float]:
            summary = candidate.summary
            return bool(summary.fingerprint), self._history.includes(summary), summary.time

        return sorted(found, key=order, reverse=True)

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
                is_left = self._history.has_left(summary)
                self._rounds.copier.replica.follow(summary if is_left else summary.in_turn_of(self._history.latest))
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
            aside = self._steps.set_aside(name_of(step), "damaged")
        names = self._ranks.gather(aside, str | None)
        return self._ranks.broadcast(lambda: next(filter(None, names), f"{name_of(step)}.damaged"), str)

    def _check_may_start_afresh(self, refused: dict[int, Refusal], survey: Survey) -> None:
        if self._mirror is None:
            lack, doubt = "has no step to resume from by itself", "this may not be a new run"
            self._ranks.broadcast(lambda: self._raise_outage(lack, doubt), None)
        super()._check_may_start_afresh(refused, survey)

    def _raise_outage(self, lack: str, doubt: str) -> None:
        assert self._outage is not None
        raise OSError(
            errno.EIO if self._outage.errno == errno.ENOENT else self._outage.errno,  # no step is known to be missing
            f"{self._steps.root.name} {lack}, and the mirror {self._mirror_name} cannot be read, so {doubt}. Try again "
            f"when it can: {self._outage}",
        ) from self._outage


def _found_in(steps: RunFolder, step: int) -> Summary | None:
    summary = steps.summary_at(step)
    return Summary(step) if summary is None and steps.status(step) == NO_INDEX else summary
