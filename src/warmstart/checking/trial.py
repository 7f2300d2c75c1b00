"""One start of the script, from inside its process: records each step, keeps the checkpoint, and ends in time."""

from __future__ import annotations

import contextlib
import functools
import os
import platform
import shutil
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import psutil

from warmstart.checking import digests, startup, window
from warmstart.checking.records import Chance, Ended, Joined, Kind, Mark, Opened, Scratch
from warmstart.checking.variables import Survey
from warmstart.errors import Error
from warmstart.frameworks.glimpse import Glimpse, glimpse_of
from warmstart.runtime import checked_process, loops
from warmstart.runtime.frames import is_the_users

_LONGEST_VIGIL = 1000  # steps, for which the first start goes on in the hope that arrays at rest will change
_SHORTEST_VIGIL_S = 1.0
_REFUSERS = ("warmstart.run.", "warmstart.checking.", "warmstart.accelerate", "warmstart.lightning", "warmstart.trans")


@dataclass(eq=False)
class Subject:
    """A Run, or a trainer."""

    folder: str  # the real one
    state: Callable[[], Any]
    wait: Callable[[], object]  # for its saves
    left_out: list[Any] = field(default_factory=list)
    holders: list[Any] = field(default_factory=list)  # what it saves by itself, or keeps only its books in
    more_variables: Callable[[], dict[str, Any]] = dict
    is_a_trainer: bool = False
    first_step: int = 0
    has_resumed: bool = False
    outer_loops: list[loops.Loop] = field(default_factory=lambda: loops.Stack().loops())  # as of a sweep or a retry


class Trial:
    def __init__(self) -> None:
        self._scratch = Scratch(os.environ["WARMSTART_CHECK"])
        self.plan = self._scratch.read_plan()
        self.tell = self._scratch.tell
        self._start_id = self._scratch.plan.stat().st_mtime_ns
        self.subjects: list[Subject] = []  # those that are open
        self.leader: Subject | None = None  # whose steps are counted
        self._process: int | None = None  # that takes those steps, and not its forked workers
        self._resumes: dict[Subject, Mark] = {}
        self._marks: list[Mark] = []
        self._weights: Glimpse | None = None
        self._started = time.monotonic()
        self._last_update: Mark | None = None
        self._is_recording = False
        self._at_rest: dict[str, str] = {}  # arrays that have not changed yet, with their digests
        self._awake: set[str] = set()
        self._vigil: tuple[int, float] | None = None  # the index and time at which it ends
        self._has_kept = self.plan.window is None or self.plan.resumes
        self._watch: loops.Watch | None = None
        checked_process.on_uncaught(self.fail)

    def scratch_for(self, real: str, *, is_a_reader: bool = False, has_steps: bool = False) -> Path:
        folder = self._scratch.folders / digests.short(real)
        self._scratch.folders.mkdir(exist_ok=True)
        self.tell(Opened(encodable(real), str(folder), is_a_reader, has_steps))
        return folder

    def is_scratch(self, path: str) -> bool:
        return Path(path).is_relative_to(self._scratch.root)

    @property
    def has_stepped(self) -> bool:
        return bool(self._marks)

    def index_of(self, step: int) -> int:
        """Count the leader's steps. A resumed start goes on with the count, so that all starts do the same."""
        if self._marks:
            return self._marks[-1].index + (step != self._marks[-1].step)
        return self.plan.window.save_at + 1 if self.plan.window and self.plan.resumes else 1

    def is_to_save(self, subject: Subject, step: int) -> bool:
        if self._has_kept or (chosen := self.plan.window) is None:
            return False
        return self.index_of(step) == chosen.save_at if self.leads(subject) else step == chosen.save_step

    def leads(self, subject: Subject) -> bool:
        """A second Run, as for the weights alone, may be the first to save. It is not resumed, though."""
        if self.leader is not None:
            return subject is self.leader
        return subject.has_resumed or not any(other.has_resumed for other in self.subjects)

    def note_resume(self, subject: Subject, step: int) -> None:
        subject.has_resumed = True
        if self._marks:
            self._weights = glimpse_of(self._states())
            return
        subject.first_step, self._started = step, time.monotonic()
        mark = self._resumes[subject] = Mark(self.index_of(step) - 1, step, encodable(subject.folder), True)
        self._look_around(mark, subject)
        self._weights = glimpse_of(self._states(subject))

    def mark(self, subject: Subject, step: int, chance: Chance, *, every: int = 0, will_save: bool = False) -> None:
        """Note that `step` steps are done. A second call for one step replaces the first.

        With `will_save` that call is to come, and the state may only be brought up to date for it.
        """
        if self._marks and step != self._marks[-1].step:
            self.keep()
        if not self.leads(subject) or (self.leader is None and not self._begin(subject, step)):
            return
        if self._watch is not None:
            self._watch.raised = None
        mark = Mark(self.index_of(step), step, encodable(subject.folder), chance=chance, every=every)
        mark.elapsed_s = time.monotonic() - self._started
        if self._marks and self._marks[-1].index == mark.index:
            earlier = self._marks.pop()
            mark.has_moved, mark.has_woken = earlier.has_moved, earlier.has_woken
            mark.looks, mark.chance = earlier.looks + 1, max(chance, earlier.chance)
        self._record(mark, subject)
        self.tell(mark)
        mark.state, mark.variables = {}, {}
        self._marks.append(mark)
        if not will_save and self._is_over(mark):
            self.end()

    def _begin(self, subject: Subject, step: int) -> bool:
        """Tell whether this is a step of the training loop, and not a save before it."""
        stack = loops.Stack()
        inner = [loop for loop in stack.loops() if loop not in subject.outer_loops]
        is_outside = not inner and stack.has_source()
        if step == subject.first_step and (is_outside or subject.has_resumed):
            return False
        self.leader, self._process = subject, os.getpid()
        self.tell(Joined(*_rank_and_size(), startup.is_late, subject.is_a_trainer))
        if subject in self._resumes:
            self.tell(self._resumes[subject])
        if is_outside:
            self.end()
        if inner:
            self._watch = loops.Watch(inner[0], self._note_loop_left)
        return True

    def _states(self, leader: Subject | None = None) -> Any:
        leader = leader or self.leader
        assert leader is not None
        others = [each for each in self.subjects if each is not leader and each.has_resumed]
        if not others:
            return leader.state()
        return {os.path.basename(each.folder): each.state() for each in [*others, leader]}

    def _record(self, mark: Mark, subject: Subject) -> None:
        states = self._states()
        before, self._weights = self._weights, glimpse_of(states)
        mark.has_moved |= before is None or not before.is_like(self._weights)
        if mark.has_moved and before is not None:
            self._last_update = mark
        # Digests are dear, and there may be thousands of steps before any that can be compared.
        self._is_recording |= bool(mark.chance) and self._last_update is not None
        self._is_recording |= self.plan.window is not None and mark.index >= self.plan.window.save_at
        if self._is_recording or mark.index == 1:
            mark.state = digests.of_parts(states) if subject.is_a_trainer else digests.of_state(states)
            self._look_around(mark, subject)

    def _look_around(self, mark: Mark, subject: Subject) -> None:
        states = [each.state() for each in self.subjects if each is subject or each.has_resumed]
        left_out = [part for each in self.subjects for part in each.left_out]
        survey = Survey([*states, *subject.holders], left_out, subject.holders)
        mark.variables = survey.of(subject.more_variables() | loops.Stack().variables(is_the_users))
        mark.generators = digests.of_generators()
        for name, variable in mark.variables.items():
            is_watched = variable.kind is Kind.WEIGHTS and not variable.is_left_out and name not in self._awake
            if is_watched and self._at_rest.setdefault(name, variable.digest) != variable.digest:
                del self._at_rest[name]
                self._awake.add(name)
                mark.has_woken = True

    def _is_over(self, mark: Mark) -> bool:
        if self.plan.window is not None:
            return mark.index >= self.plan.window.end_at
        if self.plan.steps is not None:
            return mark.index >= self.plan.steps
        last = self._last_update or self._marks[0]
        if window.is_hopeless(mark.index - last.index, mark.elapsed_s - last.elapsed_s):
            return True
        return bool(self._last_update) and window.ideal(self._marks) is not None and not self._keeps_vigil(mark)

    def _keeps_vigil(self, mark: Mark) -> bool:
        """A target network changes only now and then. Where steps are cheap beside a start, wait for that."""
        if self._vigil is None:
            age_s = time.time() - psutil.Process().create_time()
            self._vigil = mark.index + _LONGEST_VIGIL, mark.elapsed_s + max(_SHORTEST_VIGIL_S, age_s / 4)
        return bool(self._at_rest) and mark.index < self._vigil[0] and mark.elapsed_s < self._vigil[1]

    def keep(self) -> None:
        """Once the chosen step has been saved, and before anything else is, set aside what a crash would leave."""
        if self._has_kept or self.plan.window is None or not self._marks:
            return
        if self._marks[-1].index < self.plan.window.save_at:
            return
        self._has_kept = True
        for subject in self.subjects:
            subject.wait()
            folder = self._scratch.folders / digests.short(subject.folder)
            with contextlib.suppress(FileNotFoundError, shutil.Error):  # another rank is pruning, or is copying too
                shutil.copytree(folder, self._scratch.kept / folder.name, True, None, _link, dirs_exist_ok=True)

    def note_last_step(self) -> None:
        """Where the loop's source cannot be read, this is the only sign of its end."""
        if self._watch is None:
            self._note_loop_left(None)

    def close(self, subject: Subject, error: BaseException | None) -> None:
        if subject is self.leader:
            self._note_loop_left(error)
        elif isinstance(error, Error):
            self.fail(error)
        if subject in self.subjects:
            self.subjects.remove(subject)

    def _note_loop_left(self, error: BaseException | None) -> None:
        if os.getpid() != self._process:
            return
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.end()
        self.fail(error)

    def fail(self, error: BaseException) -> NoReturn:
        modules = [str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(error.__traceback__)]
        is_refusal = isinstance(error, Error) and any(module.startswith(_REFUSERS) for module in modules)
        text = str(error) if is_refusal else "".join(traceback.format_exception(error))
        self.end(Ended(encodable(text) or type(error).__name__, is_refusal))

    def end(self, ended: Ended | None = None) -> NoReturn:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        self.tell(ended or Ended())
        checked_process.wait_to_be_killed(self._is_under_way)

    def _is_under_way(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            has_a_check = psutil.pid_exists(self.plan.check) or self.plan.machine != platform.node()
            return has_a_check and self._scratch.plan.stat().st_mtime_ns == self._start_id
        return False


@functools.cache
def current() -> Trial:
    return Trial()


def encodable(text: str) -> str:
    """JSON cannot hold a lone surrogate, which is how Python spells a stray byte in a path."""
    return text.encode(errors="backslashreplace").decode()


def _link(source: str, target: str) -> None:
    """Ranks that share a folder each keep it. One that does not wait for the save may have kept an older file."""
    draft = f"{target}.{os.getpid()}"
    try:
        os.link(source, draft)
    except OSError:
        shutil.copy2(source, draft)
    os.replace(draft, target)
    Path(draft).unlink(missing_ok=True)  # a rename does nothing where both are links to one file


def _rank_and_size() -> tuple[int, int]:
    ranks = sys.modules.get("torch.distributed")
    if ranks is not None and ranks.is_available() and ranks.is_initialized():
        return ranks.get_rank(), ranks.get_world_size()
    if (jax := sys.modules.get("jax")) is not None and jax.distributed.is_initialized():
        return jax.process_index(), jax.process_count()
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(size)) if rank.isdecimal() and size.isdecimal() else (0, 1)
