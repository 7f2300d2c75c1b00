"""Has the workers that start while a Run listens ignore its signals.

A launcher signals the whole process group, and a worker that dies of it takes the training loop along before that has
saved. A process that runs the program's own function is left as it is, since the program may end it by that signal.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from warmstart.runtime import patches
from warmstart.runtime.workers import inside, running, shielded
from warmstart.runtime.workers.inside import Signals

_RUNNERS = {  # by the package and the name of a worker's loop
    ("torch", "_worker_loop"): inside.run_for_a_loader,
    ("torchdata", "_worker_loop"): inside.run_for_a_loader,
    ("multiprocessing", "worker"): inside.run_in_a_pool,
    ("concurrent", "_process_worker"): inside.run_in_a_pool,
    ("gymnasium", "_async_worker"): inside.run,
    ("stable_baselines3", "_worker"): inside.run,
}

_signals: Signals = frozenset()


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
        running.tell_all(signals)
        if running.LOADERS in sys.modules and signals - {signal.SIGINT, signal.SIGTERM}:
            _start_tracker(signals)


def _shielding(stock_start: Callable[[Any], None]) -> Callable[[Any], None]:
    @functools.wraps(stock_start)
    def start(process: Any) -> None:
        signals, runner = _signals, _runner_for(getattr(process, "_target", None))
        if not signals or runner is None:
            return stock_start(process)
        process._target = functools.partial(runner, signals, process._target)
        if _method_of(process) != "fork":
            _start_tracker(signals)  # whose start would unblock the signals
        with _blocking(signals), _own_forkserver(process, signals):
            stock_start(process)
        return shielded.note(process, signals)

    return start


def _runner_for(target: object) -> Callable[..., None] | None:
    package = str(getattr(target, "__module__", "")).partition(".")[0]
    return _RUNNERS.get((package, getattr(target, "__name__", "")))


def _method_of(process: Any) -> str:
    import multiprocessing

    return str(process._start_method or multiprocessing.get_start_method())


def _shielding_a_manager(stock_start: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock_start)
    def start(manager: Any, *args: Any, **options: Any) -> None:
        stock_start(manager, *args, **options)
        running.tell_manager(manager, _signals)

    return start


def _start_tracker(signals: Signals) -> None:
    """Spawned workers need Python's resource tracker, which by itself outlasts only SIGINT and SIGTERM."""
    from multiprocessing import resource_tracker

    with _blocking(signals):
        resource_tracker.ensure_running()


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
    if _method_of(process) != "forkserver":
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
