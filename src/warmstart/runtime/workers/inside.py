"""What runs in a worker. It ignores the signals, and ends instead when the job does."""

from __future__ import annotations

import ctypes
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from warmstart.runtime.forking import drop_handlers_on_fork

Signals = frozenset[int]

_handlers_before: dict[int, Any] = {}


class Notice:
    """Has a function called in the process that unpickles it, and stands there for what that gives."""

    def __init__(self, function: Callable[[Signals], object], signals: Signals) -> None:
        self._function, self._signals = function, signals

    def __reduce__(self) -> tuple[Callable[[Signals], object], tuple[Signals]]:
        return self._function, (self._signals,)


def run_for_a_loader(signals: Signals, loop: Callable[..., None], *args: Any, **options: Any) -> None:
    handling: Any = sys.modules["torch.utils.data._utils.signal_handling"]
    set_torch_handlers = handling._set_worker_signal_handlers

    def set_handlers() -> None:
        set_torch_handlers()  # one of which is for SIGTERM
        _ignore_for_a_loader(signals)

    handling._set_worker_signal_handlers = set_handlers
    loop(*args, **options)


def run_in_a_pool(signals: Signals, loop: Callable[..., None], *args: Any) -> None:
    """Both kinds of pool give their loops two queues, and then the program's initializer, which may set handlers."""
    tasks, results, initializer, *rest = args

    def initialize(*arguments: Any) -> None:
        if initializer is not None:
            initializer(*arguments)
        _ignore(signals)

    run(signals, loop, tasks, results, initialize, *rest)


def run(signals: Signals, loop: Callable[..., None], *args: Any, **options: Any) -> None:
    _ignore(signals)
    loop(*args, **options)


def hear_as_a_loader(signals: Signals) -> None:
    _ignore_for_a_loader(signals)
    raise queue.Empty  # which the worker's loop takes for no work yet


def hear_as_an_environment(signals: Signals) -> str:
    _ignore(signals)
    return "render_mode"  # an attribute that each has


def hear_in_a_pool(signals: Signals) -> int:
    _ignore(signals)
    time.sleep(0.02)  # so that another worker takes the next task
    return os.getpid()


def hear_as_a_manager(signals: Signals) -> None:
    """It serves in threads, where Python's own `signal` refuses to work."""
    for number in signals:
        ctypes.CDLL(None).signal(number, ctypes.c_void_p(signal.SIG_IGN))
    _watch_the_job()


def _ignore_for_a_loader(signals: Signals) -> None:
    _ignore(signals)
    # torch watches the worker's parent, which under forkserver is the server and not the job.
    watchdog: Any = sys.modules["torch.utils.data._utils.worker"].ManagerWatchdog
    watchdog.is_alive = lambda self: True


def _ignore(signals: Signals) -> None:
    for number in signals:
        before = signal.signal(number, lambda *_: None)  # SIG_IGN would pass on to the programs that it starts
        _handlers_before.setdefault(number, signal.SIG_DFL if before is None else before)
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)
    _watch_the_job()


def _leave_to_the_worker() -> None:
    """A process that a task forks is no worker, and the task may end it by one of the signals."""
    while _handlers_before:
        signal.signal(*_handlers_before.popitem())


drop_handlers_on_fork(lambda: set(_handlers_before), _leave_to_the_worker)


def _watch_the_job() -> None:
    if all(thread.name != __name__ for thread in threading.enumerate()):
        threading.Thread(target=_end_with_job, name=__name__, daemon=True).start()


def _end_with_job() -> None:
    import multiprocessing

    job = multiprocessing.parent_process()
    assert job is not None
    is_its_child = os.getppid() == job.pid
    # The job's later forks hold its end of the pipe open, so that alone may not tell.
    while job.is_alive() and (os.getppid() == job.pid or not is_its_child):
        job.join(1)
    os._exit(0)
