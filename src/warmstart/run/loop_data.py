"""The data of a Run's loops, whose positions are saved with each step.

A script may have several loops, with data of their own. A restarted one passes through them all again, so a saved
position goes to the loop that has its `stop`.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from warmstart import log
from warmstart.core.patterns import Globs, Patterns
from warmstart.errors import MismatchError, parsing, warn
from warmstart.frameworks.data.batches import epochs_of
from warmstart.frameworks.data.cursor import Position, seed_streams
from warmstart.frameworks.data.epochs import Epochs
from warmstart.frameworks.data.selection import was_unseeded
from warmstart.frameworks.streams import Stream
from warmstart.restoring.restore import Options

NAME = "data"  # by which `optional` and `ignore` know it
_MOST_UNFINISHED = 8  # a script may make a loader for each epoch


@dataclass(slots=True, eq=False)
class _Use:
    first_stop: int
    last_stop: int
    step: int = 0  # that its last batch led to
    has_ended: bool = False
    is_optional: bool = False  # its position is another run's, or its loop has said so
    saved: dict[str, Any] | None = None  # until a loop claims it
    given: Any = None  # to that loop
    batches: Epochs | None = None
    is_first: bool = True  # of this process's loops
    follows_a_restore: bool = False

    def may_have_drawn_its_samples(self, then: _Use) -> bool:
        """Tell a loop whose samples may differ from a saved use's, and yet be no other split.

        What a script draws after a restore differs even if it has a seed. That is harmless for one epoch's samples,
        and for a loop that has no step left.
        """
        assert self.batches is not None and then.saved is not None
        if not self.follows_a_restore or (self.is_first and was_unseeded(then.saved)):
            return False
        batches = then.saved["taken"] + then.last_stop - then.step
        ends_in_its_epoch = self.batches.count == 1 or batches <= (self.batches.cursor.batches or batches)
        return self.is_done_by(then) or (then.saved["epoch"] == 0 and ends_in_its_epoch)

    def is_done_by(self, then: _Use) -> bool:
        assert self.batches is not None and then.saved is not None
        has_no_epoch_left = then.has_ended and self.batches.count == then.saved["epoch"] + 1
        return has_no_epoch_left or then.step >= self.last_stop

    def comes_after(self, then: _Use) -> bool:
        """Tell the next epoch's loop, with its own samples, from the saved loop with a later `stop`."""
        assert self.batches is not None and then.saved is not None
        is_next = then.last_stop <= then.step < self.last_stop
        return is_next and self.may_have_drawn_its_samples(then) and self.batches.selection.differs(then.saved)

    def record(self) -> dict[str, Any]:
        position = self.saved if self.batches is None else self.batches.state()
        record = {"stops": [self.first_stop, self.last_stop], "step": self.step, "has_ended": self.has_ended}
        return record | {"is_borrowed": self.is_optional and self.batches is None, "position": position}

    @classmethod
    def of(cls, record: dict[str, Any], *, is_own: bool) -> _Use:
        (first_stop, last_stop), is_borrowed = record["stops"], bool(record["is_borrowed"]) or not is_own
        use = cls(int(first_stop), int(last_stop), int(record["step"]), bool(record["has_ended"]), is_borrowed)
        use.saved = record["position"]
        return use


class LoopData:
    def __init__(self) -> None:
        self._uses: list[_Use] = []
        self._coming: _Use | None = None  # of a loop that has yet to resume
        self._present: _Use | None = None  # of the last loop
        self._batch: Any = None  # of the step that is under way
        self._source, self._options, self._is_own = "", Options(), True  # of the last restore
        self._restored_ns, self._lacks_a_position = 0, False
        self.has_changed = False  # the data does not go on just as it would have

    # Saving and restoring

    def for_a_save(self) -> list[dict[str, Any]]:
        return [use.record() for use in self._uses]

    def check(self, records: list[dict[str, Any]], source: str, options: Options, *, step: int, is_own: bool) -> None:
        """Raise before anything is restored, if a loop's data is known and does not fit."""
        self._source, self._options, self._is_own = source, options, is_own
        with parsing(source, "the position in the data"):
            saved = [_Use.of(record, is_own=self._is_own) for record in records]
            pairs = list(self._pairs(saved))
            if self._coming is not None and (claimed := _claimed(saved, self._coming, step)) is not None:
                pairs.append((self._coming, claimed))
            for live, then in pairs:
                self._fits(live, then, with_the_samples=False)  # the state may hold their indices

    def _pairs(self, saved: list[_Use]) -> Iterator[tuple[_Use, _Use]]:
        """Find the saved uses that loops of this process have had, as before a rollback."""
        live = [use for use in self._uses if use.batches is not None]
        for then in saved:
            if (use := next((use for use in live if use.first_stop == then.first_stop), None)) is not None:
                live.remove(use)
                then.batches = use.batches
                yield use, then

    def _fits(self, live: _Use, then: _Use, *, with_the_samples: bool) -> bool:
        assert live.batches is not None and then.saved is not None
        options = self._options
        if Patterns(options.ignore).cover(NAME):
            return False
        reason = live.batches.misfit(then.saved) if with_the_samples else live.batches.cursor.misfit(then.saved)
        is_optional = live.is_optional or then.is_optional or Patterns(options.optional).cover(NAME)
        if reason is not None and options.strict and not is_optional:
            raise MismatchError(
                f"{self._source} does not fit the loop's data, which {reason}. Go on with the data as it was. Or pass "
                f"optional={NAME!r}, and the epoch begins anew whenever its position does not fit."
            )
        return reason is None

    def restore(self, records: list[dict[str, Any]], *, step: int) -> None:
        saved = [_Use.of(record, is_own=self._is_own) for record in records]
        pairs = dict(self._pairs(saved))
        later = [use for use in self._uses if use.batches is not None and use not in pairs]
        for use in later:
            assert use.batches is not None
            use.batches.cursor.start_over(0)
            use.step, use.has_ended = 0, False
        self._uses = [next((live for live in pairs if pairs[live] is then), then) for then in saved] + later
        self.has_changed, self._batch = False, None
        for live, then in pairs.items():
            self._take_position(live, then)
        self._lacks_a_position = bool(step and self._is_own and not saved)

    def note_restored(self) -> None:
        """Call this once the generators are back."""
        self._restored_ns = time.monotonic_ns()

    def _take_position(self, live: _Use, then: _Use) -> None:
        assert live.batches is not None and then.saved is not None
        cursor = live.batches.cursor
        live.first_stop, live.step, live.has_ended = then.first_stop, then.step, then.has_ended
        if self._fits(live, then, with_the_samples=not live.may_have_drawn_its_samples(then)):
            with parsing(self._source, "the position in the data"):
                live.batches.go_to(then.saved, warns=not live.is_done_by(then))
            self.has_changed |= cursor.has_another_layout
            return
        cursor.start_over(0 if then.is_optional else then.saved["epoch"])
        self.has_changed, live.has_ended = True, False
        epoch = cursor.position.epoch
        log.logger.warning("warmstart: the data begins epoch %d anew, and not where %s has it", epoch, self._source)

    def streams(self) -> dict[str, Stream]:
        found: dict[str, Stream] = {}
        for number, use in enumerate(self._uses):
            own = seed_streams((use.saved or {})["seeds"] if use.batches is None else use.batches.cursor.seeds)
            found |= {f"data {number}/{name}": stream for name, stream in own.items()}
        return found

    # A loop

    def expect(self, data: Any, stop: int, optional: Globs) -> None:
        """Call this before a loop resumes, with its arguments."""
        known = next((use for use in self._uses if data is not None and use.given is data), None)
        if self._present is not None and self._present is not known and self._present.batches is not None:
            self._present.batches.cursor.rest()
        self._present, self._coming = known, None
        if data is not None and known is None:
            self._coming = _Use(
                stop, stop, is_optional=Patterns(optional).cover(NAME), given=data, batches=epochs_of(data)
            )
            self._coming.is_first = all(use.batches is None for use in self._uses)
            self._coming.follows_a_restore = bool(self._restored_ns)

    def begin(self, step: int, stop: int) -> int:
        """Call this after it has resumed. Give the step at which it stops, as far as that is known."""
        lacks_a_position, self._lacks_a_position = self._lacks_a_position, False
        if self._coming is not None:
            self._present, self._coming = self._coming, None
            self._join(self._present, step, lacks_a_position=lacks_a_position and step < stop)
        if (use := self._present) is None or use.batches is None:
            return stop
        use.last_stop = max(use.last_stop, stop)
        return min(stop, use.step) if use.has_ended and use.step < step else stop

    def _join(self, use: _Use, step: int, *, lacks_a_position: bool) -> None:
        assert use.batches is not None
        claimed = _claimed(self._uses, use, step)
        if claimed is not None and not use.comes_after(claimed):
            self._take_position(use, claimed)
            use.batches.undraw(self._restored_ns)
            use.last_stop, self._uses[self._uses.index(claimed)] = claimed.last_stop, use
            return
        if lacks_a_position and use.batches.cursor.position == Position():
            self.has_changed = True
            warn(f"{self._source} has no position in the data, which therefore begins at its first epoch.")
        later = self._uses[1:]  # the first is always kept, to tell a split that is drawn anew
        unfinished = [each for each in later if not each.has_ended]
        forgotten = sorted(unfinished, key=lambda each: each.step)[: 2 - _MOST_UNFINISHED]
        self._uses = [each for each in self._uses if each not in forgotten] + [use]

    @property
    def batches(self) -> Epochs | None:
        return None if self._present is None else self._present.batches

    def take(self, step: int) -> bool:
        """Take the batch for a step, or return False at the data's end."""
        use = self._present
        assert use is not None and use.batches is not None
        self._batch = None
        try:
            self._batch = [next(use.batches)]
        except StopIteration:
            return False
        use.step, use.has_ended = step + 1, False
        return True

    @property
    def batch(self) -> Any:
        return self._batch[0]

    def note_end(self, step: int) -> None:
        """Another rank's data may have ended first."""
        self.put_back()
        if self._present is not None:
            self._present.has_ended, self._present.step = True, step

    def put_back(self) -> None:
        """The step has not used its batch, so the next one gets it."""
        if self._batch is not None and self._present is not None and self.batches is not None:
            self.batches.put_back(self._batch[0])
            self._batch, self._present.step = None, self._present.step - 1

    @contextlib.contextmanager
    def before_the_batch(self) -> Iterator[None]:
        """For a save that does not count the step that is under way."""
        use, has_a_batch = self._present, self._batch is not None
        self.put_back()
        try:
            yield
        finally:
            if has_a_batch and use is not None:
                self.take(use.step)

    def close(self) -> None:
        self._batch = None
        for use in self._uses:
            if use.batches is not None:
                use.batches.cursor.close()


def _claimed(saved: list[_Use], live: _Use, step: int) -> _Use | None:
    """A loop's `stop` may have been edited, so the position that was used last goes to any loop that reaches it."""
    assert live.batches is not None
    last, stop = max(reversed(saved), key=lambda use: use.step, default=None), live.last_stop
    for use in (use for use in saved if use.batches is None):
        has_ended_too = use.has_ended and live.batches.can_end
        if use.first_stop <= stop <= use.last_stop or has_ended_too or (use is last and stop >= step):
            return use
    return None
