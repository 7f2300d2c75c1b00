"""Lets a replica copy only what it will write.

It hashes its live state, and training waits while the background thread hears from rank 0 which entries are this rank's
to write. Those include all that differ from the other ranks'. If no word comes in time it copies everything, which is
always right, so this wait can never be what a job hangs in.
"""

from __future__ import annotations

from collections.abc import Callable, Collection

from warmstart.core.bases import Sharded
from warmstart.core.limits import MIB
from warmstart.core.tensor import Tensor
from warmstart.ranks.planner import Assignment
from warmstart.runtime.threads import Latch, start_thread
from warmstart.saving.content import Content

LEAST_SHARED_BYTES = 16 * MIB  # less is copied sooner than the ranks meet
_PATIENCE_S = 3.0
_MOST_MISSES = 2  # in a row, after which the ranks are taken to be too far apart, or too many
_WORTH_IT = 0.75  # of what the rank holds


def held_bytes(tensor: Tensor) -> int:
    base = tensor.base
    return sum(base.values(at).nbytes for at in range(len(base.boxes))) if type(base) is Sharded else tensor.nbytes


def whole_bytes_of(content: Content) -> int:
    entries = content.layout.entries.values()
    return sum([each.nbytes for each in entries if type(each.base) is not Sharded or each.base.ranks is None])


class Sharing:
    """What a saver has learnt of whether waiting for its share pays."""

    def __init__(self) -> None:
        self._pays: bool | None = None
        self._misses = 0

    def is_worth_a_wait(self, content: Content) -> bool:
        """Whole tensors are taken for replicas, and pieces for a rank's own, until a plan has shown otherwise."""
        if self._pays is None:
            return self._misses < _MOST_MISSES and whole_bytes_of(content) >= LEAST_SHARED_BYTES
        return self._misses < _MOST_MISSES and self._pays and total_bytes_of(content) >= LEAST_SHARED_BYTES

    def likely_bytes(self, content: Content, ranks: int) -> int:
        """Guess the size of the first snapshot. No plan is quite even."""
        whole_bytes = whole_bytes_of(content) if ranks > 1 and self.is_worth_a_wait(content) else 0
        return total_bytes_of(content) - whole_bytes + int(1.1 * whole_bytes / ranks)

    def learn(self, content: Content, assignment: Assignment | None) -> None:
        if assignment is not None and (total_bytes := total_bytes_of(content)) >= LEAST_SHARED_BYTES:
            own_bytes = sum(held_bytes(content.layout.entries[name]) for name in _names_in(assignment))
            self._pays = own_bytes < _WORTH_IT * total_bytes

    def note_wait(self, *, has_heard: bool) -> None:
        self._misses = 0 if has_heard else self._misses + 1


def total_bytes_of(content: Content) -> int:
    return sum(map(held_bytes, content.layout.entries.values()))


def _names_in(assignment: Assignment) -> Collection[str]:
    copied = [name for each in assignment.copies for name in (*each.shared, *each.pieces)]
    return {*assignment.shared, *assignment.own, *assignment.pieces, *copied}


class OwnShare:
    """One save's copy. It has a thread to itself, so nothing that interrupts the training thread can hold it up."""

    def __init__(self, copy: Callable[[Collection[str] | None], None]) -> None:
        """`copy` takes the names of the entries, or None for all of them."""
        self._copy = copy
        self._names: Collection[str] | None = None
        self._has_word, self._has_ended = Latch(), Latch()
        self._failure: BaseException | None = None
        self._is_abandoned = False
        self.has_heard = False

    def start(self) -> None:
        if not start_thread(self._run):
            self._has_word.set()
            self._run()

    def _run(self) -> None:
        try:
            self.has_heard = self._has_word.wait(_PATIENCE_S)
            self._copy(self._names)
            if self._is_abandoned:
                raise InterruptedError("the save was interrupted before its snapshot was whole")
        except BaseException as error:
            self._failure = error
        finally:
            self._has_ended.set()

    def take(self, assignment: Assignment | None) -> None:
        """Return once the entries of an assignment have been copied."""
        self._say(None if assignment is None else _names_in(assignment))
        self.wait()
        if self._failure is not None:
            raise self._failure

    def wait(self) -> None:
        self._has_ended.wait()

    def give_up(self) -> None:
        """Training goes on, or the save has failed, whether or not the copy is whole."""
        self._is_abandoned = True
        self._say(())

    def _say(self, names: Collection[str] | None) -> None:
        if not self._has_word.is_set:
            self._names = names
            self._has_word.set()
