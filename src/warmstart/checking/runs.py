"""Takes over every Run of a process under check: it gets a scratch folder, and tells the trial of its steps."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import operator
from typing import Any

import filelock

from warmstart.checking import trial, window
from warmstart.checking.records import Chance, Ended
from warmstart.errors import Error
from warmstart.formats.native.run_folder import name_of
from warmstart.frameworks.data.batches import Batches, epochs_of
from warmstart.run.reader import RunReader
from warmstart.runtime import loops
from warmstart.runtime.checked_process import around
from warmstart.runtime.patches import Method
from warmstart.series import copying
from warmstart.series.runs import RunFolder
from warmstart.stores import locate

# The steps at which a loop of one's own is told to save. What it does then, such as an evaluation, may draw random
# numbers, so these are the same in every start.
_FORCED_STEPS = {1, 3, 7, 13, 23, 37, *(60 * 2**power + 1 for power in range(32))}


class _CheckedRun:
    def __init__(self, run: Any, arguments: dict[str, Any]) -> None:
        """Change the arguments that the Run is about to be made with."""
        self._trial, self._run = trial.current(), run
        options = self._options = arguments.get("storage_options")
        real = RunFolder.at(arguments["directory"], options)
        self._real = RunReader(real, RunFolder.at(arguments["mirror"], options) if arguments.get("mirror") else None)
        name, is_a_reader = real.root.path, arguments.get("state") is None
        self._is_an_input = name in self._trial.plan.inputs
        self._is_real = self._is_an_input and is_a_reader
        has_steps = is_a_reader and self._has_real_steps()
        self._scratch = self._trial.scratch_for(name, is_a_reader=is_a_reader, has_steps=has_steps)
        left_out = arguments.get("leave_out", ())
        self._subject = trial.Subject(name, lambda: run._holder.state, lambda: run._saver.wait(), _listed(left_out))
        periods: list[Any] = [arguments.get("every"), arguments.get("memory_every")]
        # A snapshot is resumed as a save is, so each of its steps is one at which the script must resume exactly.
        self._every = math.gcd(*(operator.index(each) for each in periods if hasattr(each, "__index__")))
        is_timed = periods[1] is not None and not hasattr(periods[1], "__index__")
        self._stops_anywhere = bool(arguments.get("signals")) or is_timed
        self._stop: int | None = None
        self._saves, self._last_step, self._last_chance = 0, -1, Chance.NONE
        if not self._is_real:
            arguments |= {"directory": self._scratch, "every": self._every or None}
            arguments |= {"memory_every": None, "mirror": None, "mirror_keep": None}

    def _has_real_steps(self) -> bool:
        """Only the first start asks, since the others know what the script needs."""
        with contextlib.suppress(OSError, Error):
            return self._trial.plan.window is None and self._real.latest() is not None
        return False

    def _open(self) -> None:
        if self._is_real:
            self._trial.end(Ended(f"it writes to {self._subject.folder}, which it had only read in its first start."))
        if self._subject not in self._trial.subjects:
            self._trial.subjects.append(self._subject)
            self._trial.scratch_for(self._subject.folder)  # it is no mere reader, whatever it was made with

    def __enter__(self, stock: Method) -> Any:
        return self._run if self._is_real else stock()

    def _resume(self, stock: Method, given: dict[str, Any], **options: Any) -> int:
        step = given.get("step")
        self._open()
        if not self._subject.has_resumed:
            self._trial.scratch_for(self._subject.folder, has_steps=self._has_real_steps())
        if self._is_an_input and step is None:
            self._borrow(self._real.latest())
        elif not self._trial.has_stepped and not self._is_an_input and self._trial.plan.resumes:
            step = None  # a job that names the step to begin from is restarted without that
        self._borrow(step)
        self._trial.keep()
        start: int = stock(given | {"step": step}, **options)
        self._trial.note_resume(self._subject, start)
        return start

    def rollback(self, stock: Method, step: int, **options: Any) -> None:
        if step is not None and self._trial.plan.resumes and not self._trial.has_stepped and not self._is_in_a_loop():
            self._run.resume(**options)
            return
        self._open()
        self._borrow(step)
        self._trial.keep()
        stock(step, **options)
        if not self._is_in_a_loop() or self._trial.has_stepped:
            self._trial.note_resume(self._subject, step)

    def _is_in_a_loop(self) -> bool:
        return any(loop not in self._subject.outer_loops for loop in loops.Stack().loops())

    def _borrow(self, step: int | None) -> None:
        """Copy a step that the script asks for from the real folder."""
        if step is None:
            return
        target, draft = self._scratch / name_of(step), self._scratch.with_suffix(".borrowed")
        with filelock.FileLock(f"{draft}.lock"), contextlib.suppress(FileNotFoundError):
            if not target.exists():  # a copy straight into the run would wait for this Run's own lock
                copying.copy(locate.with_options(self._real.path(step), self._options), str(draft))
                self._scratch.mkdir(exist_ok=True)
                draft.rename(target)

    def loop(self, stock: Method, stop: int, *args: Any, **options: Any) -> Any:
        self._stop = stop
        if (data := options.get("data", args[0] if args else None)) is not None:  # whose position the Run saves
            self._subject.holders += [data, epochs_of(data).loader] if isinstance(data, Batches) else [data]
        steps = stock(stop, *args, **options)
        if not len(steps) and not self._trial.plan.resumes and not self._is_in_a_loop():
            self._trial.end()
        return steps

    def due(self, stock: Method, step: int, *, is_the_runs: bool) -> bool:
        self._open()
        is_own, step = stock(step), operator.index(step)
        index, leads = self._trial.index_of(step), self._trial.leads(self._subject)
        if is_the_runs or not leads:
            is_due = is_own or (self._subject.has_resumed and self._trial.is_to_save(self._subject, step))
        else:
            is_due = is_own or index in _FORCED_STEPS
        self._last_step = step
        self._last_chance = self._chance(step, index, is_own) if is_due or is_the_runs else Chance.NONE
        self._mark(step, self._last_chance if is_the_runs else Chance.NONE, will_save=is_due and not is_the_runs)
        if is_the_runs and leads and step == self._stop:
            self._trial.note_last_step()
        return bool(is_due)

    def _chance(self, step: int, index: int, is_own: bool) -> Chance:
        """A script that saves only on its period may rely on that, as where the period is an epoch."""
        if self._stops_anywhere or not self._every or not window.is_within_reach(self._every, self._trial.plan.steps):
            return window.chance_of(index, index)
        return window.chance_of(step // self._every, index) if is_own else Chance.FORCED

    def _mark(self, step: int, chance: Chance, *, will_save: bool = False) -> None:
        is_off_schedule = self._every and step % self._every and not self._stops_anywhere
        self._trial.mark(self._subject, step, chance, every=self._every if is_off_schedule else 0, will_save=will_save)

    def save(self, stock: Method, step: int, *args: Any, is_the_runs: bool, **options: Any) -> Any:
        self._open()
        if not is_the_runs:
            step = operator.index(step)
            self._saves += step > self._subject.first_step
            own = window.chance_of(self._saves, step - self._subject.first_step)
            self._mark(step, (self._last_chance or own) if step == self._last_step else own)
        return stock(step, *args, **options)

    def close(self, stock: Method) -> None:
        self._trial.close(self._subject, None)
        stock()

    def __exit__(self, stock: Method, kind: object, error: BaseException | None, traceback: object) -> Any:
        self._trial.close(self._subject, error)
        return stock(kind, error, traceback)


def _listed(parts: Any) -> list[Any]:
    return list(parts) if isinstance(parts, (list, tuple, set, frozenset)) else [parts]


def take_over(module: Any) -> None:
    around(module.Run, "__init__", _make)
    for name in ("__enter__", "__exit__", "close", "_resume", "rollback", "loop", "due", "save"):
        around(module.Run, name, functools.partial(_pass_on, name))


def _make(stock: Method, run: Any, *args: Any, **options: Any) -> None:
    arguments = dict(inspect.signature(stock).bind(*args, **options).arguments)
    arguments["signals"] = list(arguments.get("signals", ()))
    run._checked = _CheckedRun(run, arguments)
    stock(**arguments)


def _pass_on(name: str, stock: Method, run: Any, *args: Any, **options: Any) -> Any:
    if name in ("due", "save"):
        options["is_the_runs"] = loops.is_called_by("warmstart.run.")
    return getattr(run._checked, name)(stock, *args, **options)
