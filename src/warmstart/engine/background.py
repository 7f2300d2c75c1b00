"""Runs one save at a time behind the program's back, and sees that none fails unnoticed."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from typing import Any

from warmstart.errors import UnsupportedError


class Pending(Future[None]):
    """A save under way: a Future that can also be awaited. It cannot be cancelled.

    A failure that nobody asks it for is raised by the next save, wait or exit.
    """

    def result(self, timeout: float | None = None) -> None:
        if (error := self.exception(timeout)) is not None:
            raise error

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        with contextlib.suppress(ValueError):
            _state.failed.remove(self)
        return error

    def __await__(self) -> Generator[Any, None, None]:
        import asyncio

        loop = asyncio.get_running_loop()
        woken = asyncio.Event()

        def wake(_: object) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed, and the failure is still unseen
                loop.call_soon_threadsafe(woken.set)

        self.add_done_callback(wake)
        yield from woken.wait().__await__()
        self.result()


class _State:
    def __init__(self) -> None:
        self.turn = threading.RLock()  # held while a save is being started
        self.idle = threading.Event()
        self.idle.set()
        self.failed: list[Pending] = []


_state = _State()
_here = threading.local()  # `working` is set in a background thread, which must not wait for itself


def settle() -> None:
    """Wait for the save under way, whatever comes of it."""
    if not getattr(_here, "working", False):
        _state.idle.wait()


def wait() -> None:
    """Wait for the save under way, and raise the oldest failure that nobody has seen."""
    settle()
    for pending in _state.failed[:1]:
        pending.result()


@contextlib.contextmanager
def turn(*, queued: bool = False) -> Iterator[None]:
    """Hold the right to start the next save, once no snapshot is in memory, or at once if it is to queue."""
    if getattr(_here, "working", False):
        raise UnsupportedError(
            "a background save cannot start another. Call save there, or start it from your own thread."
        )
    with _state.turn:
        if not queued:
            wait()
        yield


def follow(saves: Iterable[Pending], action: Callable[[], object], name: str) -> Pending:
    """Run an action behind the saves under way, but only if these ones have succeeded."""

    def work() -> None:
        if not any(Future.exception(save) for save in saves):
            action()

    with turn(queued=True):
        return start(work, name)


def start(work: Callable[[], None], name: str) -> Pending:
    """Run work after all that was started before it. Call this within a `turn`."""
    pending, state, tasks = Pending(), _state, [work]
    pending.set_running_or_notify_cancel()
    earlier, idle = state.idle, threading.Event()

    def run() -> None:
        try:
            earlier.wait()
            _here.working = True
            tasks.pop()()
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold the snapshot
            if hasattr(error, "add_note"):
                error.add_note(f"This was the background save to {name}.")
            state.failed.append(pending)
            pending.set_exception(error)
        else:
            pending.set_result(None)
        finally:
            _here.working = False
            idle.set()

    worker = threading.Thread(target=run, name="warmstart-save")
    try:
        worker.start()
    except RuntimeError:  # the interpreter is shutting down, so there is no background
        run()
    finally:
        if worker.ident is not None or worker in threading.enumerate():
            state.idle = idle
    return pending


def _at_exit(handlers_follow: bool) -> None:
    _state.idle.wait()
    if not _state.failed:
        return
    print("warmstart: a background save failed, and its checkpoint was not written:", file=sys.stderr)
    for pending in list(_state.failed):
        traceback.print_exception(pending.exception())
    # Python ignores exceptions at exit, and a job that lost its checkpoint must not report success.
    if handlers_follow:
        atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(1)


def _forget_parent() -> None:
    global _state
    _state = _State()


with contextlib.suppress(RuntimeError):
    # This runs before other threads are joined and before atexit's handlers, in child processes too.
    threading._register_atexit(_at_exit, True)  # type: ignore[attr-defined]
atexit.register(_at_exit, False)  # for saves that other threads begin after the main one has ended
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
