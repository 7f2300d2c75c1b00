"""Finds the newest sound step of a run, and restores it."""

from __future__ import annotations

import contextlib
import enum
import errno
import platform
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import msgspec

from warmstart.api.restoring import opened_together
from warmstart.core.index import Index
from warmstart.engine import holding
from warmstart.engine.reader import contents_of
from warmstart.engine.snapshot import Buffers
from warmstart.errors import CorruptError, Error, listing, warn
from warmstart.formats.native import folder_index
from warmstart.formats.native.folder_index import INDEX_NAME
from warmstart.formats.native.run_folder import name_of
from warmstart.ranks.coordinator import Coordinator
from warmstart.ranks.lending import lending
from warmstart.run.memory.finding import SnapshotSearch
from warmstart.run.writer import RunWriter
from warmstart.series import links
from warmstart.series.head import standing_of
from warmstart.series.history import History, Summary
from warmstart.series.kinds import COMMITTED, UNREADABLE
from warmstart.series.memory_history import Candidate
from warmstart.series.runs import RunFolder


class Flaw(enum.Enum):
    ABSENT = enum.auto()  # it is no step after all
    DAMAGED = enum.auto()
    INCOMPLETE = enum.auto()  # part of it was lost with a node, before it was copied
    OUT_OF_REACH = enum.auto()  # some rank cannot get at a shard that it needs


class Refusal(NamedTuple):
    flaw: Flaw
    error: Exception | None = None


class Survey(msgspec.Struct, array_like=True):
    """What all the homes have between them."""

    numbers: list[int]  # of the steps, oldest first. Some may turn out to be absent
    history: History
    is_mirror_away: bool = False


class Resumed(NamedTuple):
    head: Summary | None  # the step that was restored, or None for a new run
    history: History
    goes_back: bool = False  # it was named, and is not the run's head
    later: Sequence[int] = ()  # the steps that the next save will set aside for that reason
    is_another_runs_end: bool = False
    partial: int | None = None  # the head, which was passed over
    from_memory: Candidate | None = None  # if that was restored, the head is the step that it has gone on from
    is_to_be_saved: bool = False  # what was restored belongs on the disk, and is not safely there

    @property
    def restored(self) -> Summary | None:
        taken = self.from_memory
        return self.head if taken is None or taken.is_on_disk else taken.snapshot


class _MemoryNeed(NamedTuple):
    """The memory in which one rank would hold its share of a checkpoint."""

    machine: str
    nbytes: int


class Resumption:
    """One call of `resume`, on a run with one home. Every rank calls `carry_out` within `together`."""

    def __init__(
        self, writer: RunWriter, ranks: Coordinator, buffers: Buffers, restore: Callable[[Index], None]
    ) -> None:
        self._writer, self._steps, self._ranks = writer, writer.steps, ranks
        self._buffers, self._restore = buffers, restore
        self._strays: Collection[int] = ()  # in this leader's folder
        self._has_begun_to_restore = self._has_touched_the_state = False  # from a step, and from a snapshot
        self.snapshots: SnapshotSearch | None = None

    def carry_out(self, step: int | None) -> Resumed:
        survey = self._survey(exact=step is not None)
        if step not in survey.numbers and (resumed := self._take_snapshot(step, survey)) is not None:
            return resumed
        if step is not None:
            return self._take_named(step, survey)
        refused: dict[int, Refusal] = {}
        head = survey.history.head
        partial = head.step if head is not None and head.is_partial else None
        waiting = [number for number in survey.numbers if partial is None or number < partial]
        while waiting:
            found = self._try(candidate := waiting.pop(), survey, is_named=False)
            if isinstance(found, Summary):
                self._tell_of(refused)
                restored = found.in_turn_of(survey.history.latest)
                return self._settle(Resumed(restored, survey.history, partial is not None, partial=partial))
            refused[candidate] = found
            if self._has_moved_on(survey):
                return self.carry_out(None)
        if not refused and self._has_moved_on(survey):  # a listing can miss both the old step and the new
            return self.carry_out(None)
        self._check_may_start_afresh(refused, survey)
        self._tell_of(refused)
        self._writer.strangers = set()
        return Resumed(None, survey.history, partial is not None, partial=partial)

    def _take_snapshot(self, step: int | None, survey: Survey) -> Resumed | None:
        if (search := self.snapshots) is None:
            return None
        found = search.find(survey.history, survey.numbers, is_mirror_away=survey.is_mirror_away)
        named = (each for each in found if step in (None, each.snapshot.step))
        if (taken := next((each for each in named if search.restore(each, self._restore)), None)) is None:
            self.snapshots, self._has_touched_the_state = None, search.has_begun_to_restore
            return None
        head = survey.history.head
        partial = head.step if head is not None and head.is_partial else None
        history = survey.history | History([taken.base]) if taken.base and partial is None else survey.history
        resumed = Resumed(taken.base, history, partial is not None, partial=partial, from_memory=taken)
        if taken.base is None:
            self._writer.strangers = set()
        else:
            resumed = self._settle(resumed)
        is_lost = taken.base is not None and self._is_lost_with_a_node(taken.base)
        return resumed._replace(is_to_be_saved=taken.is_owed or step is not None or is_lost)

    def _is_lost_with_a_node(self, head: Summary) -> bool:
        return False

    def _take_named(self, step: int, survey: Survey) -> Resumed:
        found = self._try(step, survey, is_named=True) if step in survey.numbers else Refusal(Flaw.ABSENT)
        if isinstance(found, Refusal):
            raise self._failure_of(step, found, survey)
        head = survey.history.head
        later = [number for number in survey.numbers if number > step]
        is_the_head = (head is not None and head.save == found.save) if found.is_own else not later
        goes_back, later = not is_the_head, [] if is_the_head else later
        return self._settle(Resumed(found.in_turn_of(survey.history.latest), survey.history, goes_back, later))

    def _failure_of(self, step: int, refusal: Refusal, survey: Survey) -> Exception:
        known = listing(survey.numbers) or "none"
        aside = [entry.name for entry in self._steps.set_aside_entries() if entry.step == step]
        hint = f". To use {aside[-1]}, rename it to {name_of(step)} first" if aside else ""
        absent = FileNotFoundError(
            errno.ENOENT, f"No such step (the run has: {known}){hint}", self._steps.folder(step).path
        )
        return refusal.error or absent

    def _has_moved_on(self, survey: Survey) -> bool:
        """Nobody else writes to this folder."""
        return False

    def _settle(self, resumed: Resumed) -> Resumed:
        """Make the step this run's own, and finish any turn that this folder has not made whole."""
        head, is_adopted = resumed.head, False
        assert head is not None
        if self._writer.is_leader:
            with self._steps.passing_over(name_of(head.step), "given files of its own"):
                is_adopted = links.adopt(self._steps, head.step)
            strangers, left_behind = self._strangers_to(head, resumed.history)
            if left_behind and not resumed.goes_back:
                with self._steps.passing_over("the record of the head", "written"):
                    strangers -= self._steps.turn_to(head, left_behind).keys()
            is_here = head.step in strangers and self._steps.index_of(head) is not None  # though left behind
            self._writer.strangers = strangers - {head.step} if is_here else strangers
        return resumed._replace(is_another_runs_end=head.finished and self._ranks.any(is_adopted))

    def _strangers_to(self, head: Summary, history: History) -> tuple[set[int], set[int]]:
        """Give this folder's steps of other histories, and those of them that are left behind."""
        return set(self._strays), set(self._strays)

    def _survey(self, *, exact: bool) -> Survey:
        """Only an exact one has the steps of other histories, and none that is unfinished."""

        def look() -> Survey:
            history, self._strays, _ = standing_of(self._steps)
            return Survey([step for step in self._steps.saved() if exact or step not in self._strays], history)

        return self._ranks.broadcast(look, Survey)

    def _try(self, step: int, survey: Survey, *, is_named: bool) -> Summary | Refusal:
        refusal = self._try_folder(self._steps, step)
        return refusal or self._ranks.broadcast(lambda: self._steps.summary_at(step) or Summary(step), Summary)

    def _try_folder(self, steps: RunFolder, step: int) -> Refusal | None:
        with contextlib.ExitStack() as held:
            try:
                with self._ranks.stage():
                    _check_has_index(steps, step)
                index = held.enter_context(opened_together(steps.index(step), self._ranks))
                self._check(index, held)
            except CorruptError as error:
                return Refusal(Flaw.DAMAGED, error)
            self._restore(index)
        return None

    def _check(self, index: Index, held: contextlib.ExitStack) -> None:
        check_together(index, self._ranks, self._buffers, held)

    def _tell_of(self, refused: dict[int, Refusal]) -> None:
        for step, (flaw, error) in refused.items():
            if flaw is Flaw.DAMAGED:
                warn(f"passed over {name_of(step)}, which is damaged and is now {self._set_aside(step)}: {error}")
            elif flaw is not Flaw.ABSENT:
                warn(f"passed over {name_of(step)}, which the next save sets aside: {error}")

    def _set_aside(self, step: int) -> str:
        return self._ranks.broadcast(lambda: self._steps.set_aside(name_of(step), "damaged"), str)

    def _check_may_start_afresh(self, refused: dict[int, Refusal], survey: Survey) -> None:
        if self._has_begun_to_restore or self._has_touched_the_state:
            raise self._no_sound_step(refused, "the state may be partly overwritten")
        if any(refusal.flaw in (Flaw.DAMAGED, Flaw.OUT_OF_REACH) for refusal in refused.values()):
            raise self._no_sound_step(refused, "nothing was changed")
        is_all_lost_with_nodes = any(refusal.flaw is Flaw.INCOMPLETE for refusal in refused.values())
        has_only_a_partial_step = survey.history.head is not None and survey.history.head.is_partial
        if is_all_lost_with_nodes or has_only_a_partial_step:
            return
        if survey.history.tips or self._ranks.any(bool(self._strays)):
            raise CorruptError(
                f"{self._steps.root.name} has only steps that the run has left behind, and the one that it went back "
                "to is gone. Bring that back from a copy, or call rollback with the step to go on from."
            )

    def _no_sound_step(self, refused: dict[int, Refusal], consequence: str) -> CorruptError:
        reasons = "".join(f"\n  {name_of(step)}: {error}" for step, (_, error) in refused.items() if error)
        return CorruptError(
            f"{self._steps.root.name} has no sound step, and {consequence}:{reasons}\n"
            "Bring a step back from a copy, or move these away to start afresh."
        )


def check_is_no_step(steps: RunFolder) -> None:
    """A run there would start from nothing, beside the very checkpoint that it was meant to go on from."""
    step = None
    with contextlib.suppress(OSError, Error):
        manifest = folder_index.read(steps.root.child(INDEX_NAME)).manifest
        step = None if manifest is None else manifest.step
    if step is not None and not steps.numbers():
        raise Error(
            f"{steps.root.name} is step {step} of a run, and not a run's folder. To go on from it, give the new run "
            f"a folder of its own: Run('new-run', state, start_from={steps.root.name!r})."
        )


def check_together(index: Index, ranks: Coordinator, buffers: Buffers, held: contextlib.ExitStack) -> None:
    """Raise CorruptError unless all of a checkpoint is sound. Each rank checks its share, and lends that."""
    with ranks.stage():
        share = contents_of(index, ranks.rank, ranks.size)
        needs = ranks.gather(_MemoryNeed(platform.node(), holding.holding_bytes(share)), _MemoryNeed)
        machine_bytes = ranks.scatter(_sums_by_machine(needs), int)
        held.enter_context(holding.checked(index, share, buffers, machine_bytes))
    held.enter_context(lending(index, share, ranks))


def _check_has_index(steps: RunFolder, step: int) -> None:
    if steps.status(step) not in (COMMITTED, UNREADABLE):  # of which opening it says why
        folder = steps.folder(step)
        if folder.is_link() or steps.index(step).is_link():
            raise CorruptError(f"{folder.name} links to a checkpoint that is gone.")
        raise CorruptError(f"{folder.name} has shards but no index.")


def _sums_by_machine(needs: list[_MemoryNeed]) -> list[int]:
    """Tell each rank what all the ranks on its machine need together."""
    sums: Counter[str] = Counter()
    for need in needs:
        sums[need.machine] += need.nbytes
    return [sums[need.machine] for need in needs]
