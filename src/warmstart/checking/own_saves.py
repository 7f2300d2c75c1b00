"""A script that names its checkpoints, and decides by itself whether to resume, as with accelerate and Fabric.

Its steps are those of its first optimizer. It is shown the scratch folder wherever it looks for its checkpoints.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from warmstart.checking import digests, trial, window
from warmstart.checking.records import Chance, Ended, Output
from warmstart.frameworks.python import is_stateful
from warmstart.runtime import overlay

_NAME = "the script's own checkpoints"


class OwnSaves:
    def __init__(self, owner: Any, wait: Callable[[], object]) -> None:
        self._trial = trial.current()
        self._parts: dict[str, list[Any]] = {"models": [], "optimizers": [], "schedulers": []}
        self.subject = trial.Subject(_NAME, lambda: self._parts, wait, holders=[owner], is_a_trainer=True)
        self._trial.subjects.append(self.subject)
        self._trial.scratch_for(_NAME)
        self._step = 0
        self._saves: set[int] = set()
        self._is_counting = False

    def add(self, prepared: Iterable[Any]) -> None:
        for part in prepared:
            if hasattr(part, "named_parameters"):
                self._parts["models"].append(getattr(part, "_original_module", part))
            elif hasattr(part, "param_groups"):
                self._add_optimizer(getattr(part, "optimizer", part))
            elif hasattr(part, "get_last_lr") and is_stateful(part):
                self._parts["schedulers"].append(getattr(part, "scheduler", part))

    def _add_optimizer(self, optimizer: Any) -> None:
        self._parts["optimizers"].append(optimizer)
        if not self._is_counting and hasattr(optimizer, "_optimizer_step_post_hooks"):
            optimizer.register_step_post_hook(self._count_a_step)
            self._is_counting = True

    def _count_a_step(self, *_: object) -> None:
        self._step += 1
        self._trial.mark(self.subject, self._step, Chance.NONE)

    @contextlib.contextmanager
    def saving(self, path: Any) -> Iterator[str]:
        """Give the place to save to."""
        real = os.path.abspath(os.path.expanduser(path))
        if not self._trial.is_scratch(real):
            self._take_over(real)
        self._step += not self._is_counting
        self._saves.add(self._step)
        self._trial.mark(self.subject, self._step, window.chance_of(len(self._saves - {0}), self._step))
        yield overlay.resolved(real, writes=True)

    @contextlib.contextmanager
    def loading(self, path: Any, *, may_be_real: bool = True) -> Iterator[str]:
        """Give the place to load from. That is the real one if the script names it without having looked for it."""
        real, plan = os.path.abspath(os.path.expanduser(path)), self._trial.plan
        if not self._trial.is_scratch(real) and not overlay.is_covered(real):
            is_there = os.path.exists(real)
            self._take_over(real)
            if is_there and not plan.outputs and plan.window is None:  # it may have been a finished job's
                self._trial.end(Ended(must_start_again=True))
        place = overlay.resolved(real)
        is_ours = os.path.exists(place)
        if is_ours or not may_be_real:
            yield place
        else:
            with overlay.lifted():
                yield real
        if is_ours and plan.resumes and plan.window is not None and not self._trial.has_stepped:
            self._step = plan.window.save_step
            self._trial.note_resume(self.subject, self._step)

    def _take_over(self, real: str) -> None:
        if not overlay.is_covered(real):
            self._trial.tell(Output(real))
            _cover(real)


_known: dict[int, OwnSaves] = {}


def of(owner: Any, wait: Callable[[], object]) -> OwnSaves:
    if id(owner) not in _known:
        _known[id(owner)] = OwnSaves(owner, wait)
    return _known[id(owner)]


def cover_known_outputs() -> None:
    for checkpoint in trial.current().plan.outputs:
        _cover(checkpoint)


def _cover(checkpoint: str) -> None:
    scratch = trial.current().scratch_for(_NAME) / digests.short(os.path.dirname(checkpoint))
    overlay.cover(checkpoint, str(scratch))
