"""Lets a resume prove itself.

After a save, the job records a sketch of its next update of the weights. A job that resumes that step makes the same
sketch at the same moment, and compares the two.

Nothing is said where a difference is expected: after an edit, a changed config, a rollback or a partial restore, with
`leave_out`, and on another number of ranks. A job that stopped at its save has recorded nothing, and nor, mostly, has
one with a snapshot in every step.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import msgspec

from warmstart import log
from warmstart.errors import DivergenceWarning, listing, warn
from warmstart.formats.native.run_folder import name_of
from warmstart.frameworks import sketch
from warmstart.frameworks.contents import Contents, Kind, is_a
from warmstart.frameworks.sketch import Sample, Update
from warmstart.run.holder import Holder
from warmstart.runtime import cuda, steps
from warmstart.runtime.forking import on_fork

_MOST_LOOKS = 24  # at weights that have not moved
_Updates = dict[str, Update]


class SelfCheck:
    """The moment is when each optimizer has stepped, since one step of a loop may be a whole epoch.

    Where none is heard, it is the end of the first, second, fourth and so on training step that finds a change.
    """

    def __init__(self, holder: Holder) -> None:
        self._holder = holder
        self._before: dict[str, Sample] = {}
        self._parameters: dict[str, Any] | None = None  # that are sampled. Other weights may be replaced meanwhile
        self._conclude: Callable[[_Updates, dict[str, Sample]], None] | None = None
        self._optimizers: set[int] = set()
        self._stepped: set[int] = set()
        self._steps = self._looks = 0
        self._is_recording = False
        self._keepers: dict[str, Callable[[bytes], object]] = {}

    def record(self, keep: Callable[[bytes], object]) -> None:
        """Call this after a save. `keep` is given the sketch."""
        keepers = self._keepers = {"step": keep}
        self._begin(lambda updates, _: [each(msgspec.json.encode(updates)) for each in keepers.values()])
        self._is_recording = True

    def record_too(self, keep: Callable[[bytes], object]) -> None:
        """Call this after a snapshot. The update that a save or a resume still waits for is its next one too."""
        if self._conclude is None:
            self.record(keep)
        elif self._is_recording:
            self._keepers["snapshot"] = keep

    def compare(self, step: int, recorded: bytes) -> None:
        """Call this after a resume that should repeat the stopped job."""
        try:
            then = msgspec.json.decode(recorded, type=_Updates)
        except msgspec.DecodeError:
            log.logger.info("the resume of %s is not checked: no job has recorded a step after it", name_of(step))
            return
        self._begin(lambda now, after: _judge(step, then, now, before, after))
        before = self._before

    def _begin(self, conclude: Callable[[_Updates, dict[str, Sample]], Any]) -> None:
        self.stop()
        weights = sketch.chosen_weights(self._holder.state)
        self._before = sketch.samples_of(weights)
        if self._before:
            is_lasting = all(is_a(weight, "torch.nn", "Parameter") for weight in weights.values())
            self._parameters = weights if is_lasting else None
            self._optimizers = set(map(id, Contents(self._holder.state).values(Kind.OPTIMIZER)))
            self._conclude, self._stepped, self._steps, self._looks = conclude, set(), 0, 0
            _waiting.add(self)

    def stop(self) -> None:
        self._conclude, self._parameters, self._is_recording = None, None, False
        _waiting.discard(self)

    def stop_comparing(self) -> None:
        if not self._is_recording:
            self.stop()

    def end_step(self, *, is_saved: bool) -> None:
        if self._conclude is None or (is_saved and self._is_recording):  # a resume would take the newer step
            return
        self._steps += 1
        if self._stepped or self._steps.bit_count() == 1:
            self._look()

    def _note_update(self, optimizer: Any) -> None:
        if id(optimizer) in self._optimizers:
            is_again = id(optimizer) in self._stepped
            self._stepped.add(id(optimizer))
            if is_again or self._stepped == self._optimizers:
                self._look()

    def _look(self) -> None:
        weights = self._parameters or sketch.chosen_weights(self._holder.state)
        conclude, after = self._conclude, sketch.samples_of(weights)
        updates = sketch.updates_between(self._before, after)
        self._stepped, self._looks = set(), self._looks + 1
        if updates or self._looks == _MOST_LOOKS:
            self.stop()
        if updates and conclude is not None:
            conclude(updates, after)


def _judge(step: int, then: _Updates, now: _Updates, before: dict[str, Sample], after: dict[str, Sample]) -> None:
    shared = [name for name in now if name in then]
    if not shared:
        log.logger.info("the resume of %s is not checked: the state has other weights now", name_of(step))
    elif all(then[name].digest == now[name].digest for name in shared):
        log.logger.info("the resume of %s repeats the stopped job bit for bit", name_of(step))
    elif not (differing := sketch.beyond_rounding(then, now, before, after)):
        log.logger.info("the resume of %s repeats the stopped job within rounding", name_of(step))
    else:
        warn(
            DivergenceWarning(
                f"warmstart: the first update after the resume of {name_of(step)} is not the one that the stopped job "
                f"made. It differs in {listing(differing)}. Unless the script has been changed, something that "
                "training depends on is not in the state, such as the position in the data or a generator of your "
                "own. `warmstart check -- COMMAND` helps to find it."
            )
        )


_waiting: weakref.WeakSet[SelfCheck] = weakref.WeakSet()


def _after_optimizer(optimizer: Any) -> None:
    for check in list(_waiting) if _waiting and not cuda.is_capturing() else ():
        check._note_update(optimizer)


steps.after_optimizer.append(_after_optimizer)
on_fork(after_in_child=_waiting.clear)
