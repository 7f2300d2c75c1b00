"""Runs saves behind the program's back, one at a time, and sees that none fails unnoticed."""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from warmstart.engine.snapshot import Buffers
from warmstart.memory import staging
from warmstart.runtime import exiting
from warmstart.runtime.forking import on_fork
from warmstart.runtime.threads import Latch, start_thread
from warmstart.saving.content import Content
from warmstart.saving.own_share import Sharing
from warmstart.saving.pending import Pending
from warmstart.stores import underway
from warmstart.stores.local import LocalPath
from warmstart.stores.paths import StorePath
from warmstart.stores.underway import is_in_background


class Saver:
    """A queue of background saves, with their memory and their failures. Savers never wait for one another."""

    def __init__(self, buffers: Buffers | None = None) -> None:
        self.buffers, self.sharing = buffers or Buffers(), Sharing()
        self._turns: list[Latch] = []  # of the threads that are starting a save, in order
        _savers.add(self)

    def __reduce__(self) -> tuple[type[Saver], tuple[()]]:
        return Saver, ()  # a copy of a trainer, as spawned ranks get, begins with none under way

    def begin_turn(self, turn: Latch) -> None:
        """Wait until no other thread is starting a save."""
        self._turns.append(turn)
        for earlier in itertools.takewhile(lambda each: each is not turn, list(self._turns)):
            earlier.wait()

    def end_turn(self, turn: Latch) -> None:
        turn.set()
        with contextlib.suppress(ValueError):
            self._turns.remove(turn)

    def settle(self, only: Pending | None = None) -> None:
        """Wait for the saves under way, or for one of them, whatever comes of it."""
        for task in _tasks():
            if task.saver is self and only in (None, task.pending):
                task.wait_until_ended()

    def is_idle(self, within_s: float = 0.0) -> bool:
        """Tell whether all that is under way is written, by the end of so long a wait."""
        deadline = time.monotonic() + within_s
        return all(task.is_written(deadline - time.monotonic()) for task in _tasks() if task.saver is self)

    def raise_unseen(self, *, but: Collection[Pending] = ()) -> None:
        """Raise the oldest failure that nobody has seen."""
        for pending, failure in list(_unseen.items()):
            if failure.saver is self and pending not in but:
                pending.result()

    def wait(self) -> None:
        time.sleep(0)  # a loop of waits must release the GIL, or Python misses a signal that landed on another thread
        self.settle()
        self.raise_unseen()

    def close(self) -> None:
        """Wait, and give the memory back. It can still be used afterwards."""
        self.settle()
        self.buffers.release()
        self.raise_unseen()

    def expect(self, content: Content, ranks: int) -> None:
        """Get the memory for a first save ready, behind training."""
        if (nbytes := self.sharing.likely_bytes(content, ranks)) >= staging.STREAMING_FROM_BYTES:
            self.submit(functools.partial(self.buffers.get_ready, nbytes), None)

    def submit(self, work: Callable[[], object], target: StorePath | None) -> Pending:
        """Run work after this saver's earlier work, and after anyone's earlier work on the same path."""
        task = _Task(self, work, target)
        underway.writes.append(task)  # the one step that makes it exist: whoever waits for it also starts it
        task.start()
        if exiting.has_begun:
            task.wait_until_ended()
        return task.pending

    def follow(self, saves: Iterable[Pending], action: Callable[[], object], target: StorePath) -> Pending:
        """Run an action behind the saves under way, but only if these ones have succeeded."""

        def work() -> None:
            if all(save._error is None for save in saves):
                action()

        return self.submit(work, target)

    def run_here(self, work: Callable[[], object], target: StorePath | None) -> Pending:
        """Run work now, where there is no background to leave it to, and report on it as if there had been."""
        pending = Pending(_mark_seen)
        try:
            work()
        except Exception as error:
            _note_failure(self, pending, error, target)
            pending._resolve(error)
        else:
            pending._resolve(None)
        return pending


class _Task:
    def __init__(self, saver: Saver, work: Callable[[], object], target: StorePath | None) -> None:
        self.saver, self.pending, self._target = saver, Pending(_mark_seen), target
        self.names = names_of(target)
        self.thread: int | None = None
        self._unclaimed = [work]
        self._written, self._ended = Latch(), Latch()  # the second also follows the program's callbacks
        self._earlier = [task for task in _tasks() if task.saver is saver or task.names & self.names]

    def start(self) -> None:
        if self._unclaimed and not start_thread(self._run):
            self._run()

    def wait_until_written(self) -> None:
        if not is_in_background():  # a save's callback would wait for its own thread
            self.start()
            self._written.wait()

    def is_written(self, within_s: float) -> bool:
        self.start()
        return self._written.wait(within_s)

    def wait_until_ended(self) -> None:
        if not is_in_background():
            self.start()
            self._ended.wait()

    def _run(self) -> None:
        try:
            claimed = [self._unclaimed.pop()]
        except IndexError:
            return
        self.thread, failure = threading.get_ident(), None
        try:
            while self._earlier:
                earlier = self._earlier.pop()
                earlier.start()
                earlier._written.wait()
            claimed.pop()()  # nothing else holds it, so its locks and memory go before anyone is woken
        except BaseException as error:
            failure = error
            _note_failure(self.saver, self.pending, error, self._target)
        try:
            self._written.set()
            self.pending._resolve(failure)
        finally:
            with contextlib.suppress(ValueError):  # a callback has forked, and this is the child
                underway.writes.remove(self)
            self._ended.set()


@dataclass(slots=True)
class _Failure:
    saver: Saver
    names: frozenset[str]
    is_printed: bool = False


_savers: weakref.WeakSet[Saver] = weakref.WeakSet()
_unseen: dict[Pending, _Failure] = {}


def _tasks() -> list[_Task]:
    return [write for write in list(underway.writes) if isinstance(write, _Task)]


def names_of(target: StorePath | None) -> frozenset[str]:
    """A stream has none: its reader must not wait for the writer that is waiting for it."""
    if target is None or (isinstance(target, LocalPath) and target.is_pipe()):
        return frozenset()
    return underway.names_of(target)


def _note_failure(saver: Saver, pending: Pending, error: BaseException, target: StorePath | None) -> None:
    cause: BaseException | None = error
    for _ in range(8):  # the frames of each hold the snapshot
        if cause is not None:
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__cause__ or cause.__context__
    if hasattr(error, "add_note"):
        error.add_note(f"This was the background save to {target.name if target else 'a file object'}.")
    _unseen[pending] = failure = _Failure(saver, names_of(target))
    underway.unseen_failures.update(dict.fromkeys(failure.names, str(error)))


def _mark_seen(pending: Pending) -> None:
    if (failure := _unseen.pop(pending, None)) is not None:
        underway.forget_failures(failure.names.difference(*(other.names for other in list(_unseen.values()))))


def settle_all() -> None:
    for task in _tasks():
        task.wait_until_ended()


def _report_unseen() -> None:
    """A job that lost its checkpoint must not report success. Until the last call, a thread may yet see the failure."""
    exiting.has_failed = bool(_unseen)
    for pending, failure in list(_unseen.items()):
        if not failure.is_printed:
            failure.is_printed = True
            print("warmstart: a background save failed, and its checkpoint was not written:", file=sys.stderr)
            traceback.print_exception(pending._error)


def _forget_parent() -> None:
    _unseen.clear()
    for saver in list(_savers):
        saver.buffers.release()
        saver._turns.clear()


exiting.first_hooks.extend([settle_all, _report_unseen])
on_fork(after_in_child=_forget_parent)
