"""Keeps DataLoader workers, and the managers that datasets share things through, alive through a Run's signals.

A launcher signals the whole process group, and a worker that dies of it takes the training loop along before that has
saved. So workers ignore those signals. They end instead when their parent does, or when it terminates them.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import importlib
import os
import queue
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from warmstart.runtime import exiting, patches

Signals = frozenset[int]

_LOADER_BASE = "torch.utils.data.dataloader"

_signals: Signals = frozenset()
_shielded: weakref.WeakKeyDictionary[Any, Signals] = weakref.WeakKeyDictionary()  # by worker process


def outlast(signals: Signals) -> None:
    """Have the workers that are running, and those that start from now on, survive these signals."""
    global _signals
    added = signals - _signals
    _signals = signals
    if not signals:
        patches.undo(__name__)
    elif added and hasattr(signal, "pthread_sigmask"):
        from multiprocessing.managers import BaseManager
        from multiprocessing.process import BaseProcess

        patches.apply(__name__, BaseProcess, "start", _shielding)
        patches.apply(__name__, BaseManager, "start", _shielding_a_manager)
        _reach_running_workers(signals)
        _reach_running_managers(signals)
        if _LOADER_BASE in sys.modules and signals - {signal.SIGINT, signal.SIGTERM}:
            _start_tracker(signals)


# In the parent


def _shielding(stock_start: Callable[[Any], None]) -> Callable[[Any], None]:
    @functools.wraps(stock_start)
    def start(process: Any) -> None:
        signals = _signals
        if not signals or not _is_worker_loop(getattr(process, "_target", None)):
            return stock_start(process)
        process._target = functools.partial(_shielded_loop, signals, process._target)
        with _blocking(signals), _own_forkserver(process, signals):
            stock_start(process)
        return _note_shielded(process, signals)

    return start


def _start_tracker(signals: Signals) -> None:
    """Spawned workers need Python's resource tracker, which by itself outlasts only SIGINT and SIGTERM."""
    from multiprocessing import resource_tracker

    with _blocking(signals):
        resource_tracker.ensure_running()


def _is_worker_loop(target: object) -> bool:
    package = str(getattr(target, "__module__", "")).partition(".")[0]
    return package in ("torch", "torchdata") and getattr(target, "__name__", "") == "_worker_loop"


@contextlib.contextmanager
def _blocking(signals: Signals) -> Iterator[None]:
    """A child inherits the mask, which covers the seconds that a spawned one spends on its imports."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signals)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextlib.contextmanager
def _own_forkserver(process: Any, signals: Signals) -> Iterator[None]:
    """The program's server would die of the signals. Ours is born with them blocked, and so are its children."""
    import multiprocessing

    if (process._start_method or multiprocessing.get_start_method()) != "forkserver":
        yield
        return
    module: Any = importlib.import_module("multiprocessing.forkserver")
    server, stock_connect = _forkserver_for(signals), module.connect_to_new_process
    server.set_forkserver_preload(module._forkserver._preload_modules)
    starter = threading.get_ident()

    def connect(descriptors: list[int]) -> Any:
        is_ours = threading.get_ident() == starter
        return server.connect_to_new_process(descriptors) if is_ours else stock_connect(descriptors)

    try:
        module.connect_to_new_process = connect
        yield
    finally:
        module.connect_to_new_process = stock_connect


@functools.cache
def _forkserver_for(signals: Signals) -> Any:
    from multiprocessing.forkserver import ForkServer

    return ForkServer()


def _note_shielded(process: Any, signals: Signals) -> None:
    _shielded[process] = signals | _shielded.get(process, frozenset())
    if signal.SIGTERM in signals:
        process._popen.terminate = functools.partial(_kill, weakref.ref(process._popen))


def _kill(popen: Callable[[], Any]) -> None:
    """Stand in for `terminate`, after which Python's exit would otherwise wait for the worker forever."""
    is_exiting = exiting.has_begun or sys.modules["multiprocessing.util"].is_exiting()
    if is_exiting and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch's handler would report the kill as a crash
    popen().kill()


def live_iterators() -> list[Any]:
    """Search the heap for the iterators of torch's loaders."""
    if _LOADER_BASE not in sys.modules:
        return []
    base = sys.modules[_LOADER_BASE]._BaseDataLoaderIter
    return [each for each in gc.get_objects() if issubclass(type(each), base) and hasattr(each, "_num_yielded")]


def _reach_running_workers(signals: Signals) -> None:
    """A worker that is older than the Run hears only its loader, so the word goes through its queue of work."""
    import multiprocessing

    if _LOADER_BASE not in sys.modules or not multiprocessing.active_children():
        return
    for iterator in live_iterators():
        for worker, work in zip(getattr(iterator, "_workers", ()), getattr(iterator, "_index_queues", ())):
            is_child = worker._parent_pid == os.getpid()
            if is_child and worker.is_alive() and not signals <= _shielded.get(worker, frozenset()):
                work.put(_Notice(_take_notice, signals))
                _note_shielded(worker, signals)
                _outlast_its_server(worker)


def _outlast_its_server(process: Any) -> None:
    """The program's fork server dies of the signals, and Python would then take its children for dead."""
    if process._popen.method != "forkserver":
        return
    import psutil

    child, stock_poll = psutil.Process(process.pid), process._popen.poll

    def poll(*args: Any) -> Any:
        with contextlib.suppress(psutil.Error):
            if child.is_running() and child.status() != psutil.STATUS_ZOMBIE:
                return None
        return stock_poll(*args)

    process._popen.poll = poll


def _shielding_a_manager(stock_start: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock_start)
    def start(manager: Any, *args: Any, **options: Any) -> None:
        stock_start(manager, *args, **options)
        _tell_manager(manager, _signals)

    return start


def _reach_running_managers(signals: Signals) -> None:
    import multiprocessing
    from multiprocessing.managers import BaseManager

    for each in gc.get_objects() if multiprocessing.active_children() else ():
        if issubclass(type(each), BaseManager):
            _tell_manager(each, signals)


def _tell_manager(manager: Any, signals: Signals) -> None:
    """Its server hears only requests, so the word goes in the unused field of one that does nothing."""
    server = getattr(manager, "_process", None)
    if server is None or server._parent_pid != os.getpid() or manager._serializer != "pickle":
        return
    if server.is_alive() and not signals <= _shielded.get(server, frozenset()):
        with contextlib.suppress(OSError, EOFError), manager._Client(manager.address, authkey=manager._authkey) as line:
            sys.modules["multiprocessing.managers"].dispatch(line, _Notice(_ignore_from_a_thread, signals), "dummy")
            _note_shielded(server, signals)


class _Notice:
    """Has a function called in the process that unpickles it."""

    def __init__(self, function: Callable[[Signals], None], signals: Signals) -> None:
        self._function, self._signals = function, signals

    def __reduce__(self) -> tuple[Callable[[Signals], None], tuple[Signals]]:
        return self._function, (self._signals,)


# In the worker


def _take_notice(signals: Signals) -> None:
    _ignore(signals)
    raise queue.Empty  # which the worker's loop takes for no work yet


def _shielded_loop(signals: Signals, loop: Callable[..., None], *args: Any, **options: Any) -> None:
    handling: Any = sys.modules["torch.utils.data._utils.signal_handling"]
    set_torch_handlers = handling._set_worker_signal_handlers

    def set_handlers() -> None:
        set_torch_handlers()  # one of which is for SIGTERM
        _ignore(signals)

    handling._set_worker_signal_handlers = set_handlers
    loop(*args, **options)


def _ignore(signals: Signals) -> None:
    for number in signals:
        signal.signal(number, lambda *_: None)  # SIG_IGN would pass on to the programs that a dataset starts
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)
    # torch watches the worker's parent, which under forkserver is the server and not the job.
    watchdog: Any = sys.modules["torch.utils.data._utils.worker"].ManagerWatchdog
    watchdog.is_alive = lambda self: True
    threading.Thread(target=_end_with_job, daemon=True).start()


def _ignore_from_a_thread(signals: Signals) -> None:
    """A manager serves in threads, where Python's own `signal` refuses to work."""
    for number in signals:
        ctypes.CDLL(None).signal(number, ctypes.c_void_p(signal.SIG_IGN))
    threading.Thread(target=_end_with_job, daemon=True).start()


def _end_with_job() -> None:
    import multiprocessing

    job = multiprocessing.parent_process()
    assert job is not None
    is_its_child = os.getppid() == job.pid
    # The job's later forks hold its end of the pipe open, so that alone may not tell.
    while job.is_alive() and (os.getppid() == job.pid or not is_its_child):
        job.join(1)
    os._exit(0)
