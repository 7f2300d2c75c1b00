"""Tells the workers that are older than a Run of its signals. Each hears only its owner, so the word goes as work."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import sys
import threading
import time
import weakref
from typing import Any

from warmstart.runtime.instances import Instances
from warmstart.runtime.workers import inside, shielded
from warmstart.runtime.workers.inside import Notice, Signals

LOADERS = "torch.utils.data.dataloader"

_ROUNDS = 9  # in which a pool is asked, with waits that double. A worker may be busy, or still starting
_FIRST_WAIT_S = 0.05
_POLL_S = 0.005


def _instances_of(module: str, name: str) -> list[Any]:
    return _search_for(module, name).all() if module in sys.modules else []


@functools.cache
def _search_for(module: str, name: str) -> Instances:
    return Instances(lambda: getattr(sys.modules[module], name))


def live_iterators() -> list[Any]:
    """Search the heap for the iterators of torch's loaders."""
    return [each for each in _instances_of(LOADERS, "_BaseDataLoaderIter") if hasattr(each, "_num_yielded")]


def tell_all(signals: Signals) -> None:
    import multiprocessing

    if all(shielded.ignores(child, signals) for child in multiprocessing.active_children()):
        return
    for iterator in live_iterators():
        for worker, work in zip(getattr(iterator, "_workers", ()), getattr(iterator, "_index_queues", ())):
            if _take_on([worker], signals):
                work.put(Notice(inside.hear_as_a_loader, signals))
    for manager in _instances_of("multiprocessing.managers", "BaseManager"):
        tell_manager(manager, signals)
    for pool in _instances_of("multiprocessing.pool", "Pool"):
        _tell_pool(pool, list(getattr(pool, "_pool", ())), signals)
    for pool in _instances_of("concurrent.futures.process", "ProcessPoolExecutor"):
        _tell_pool(pool, list((getattr(pool, "_processes", None) or {}).values()), signals)
    for vector in _instances_of("gymnasium.vector.async_vector_env", "AsyncVectorEnv"):
        if hasattr(vector, "_state") and vector._state.value == "default":  # or the answers would be mixed up
            _tell_environments(vector, signals)
    for vector in _instances_of("stable_baselines3.common.vec_env.subproc_vec_env", "SubprocVecEnv"):
        if hasattr(vector, "processes") and not vector.waiting:
            _tell_environments(vector, signals)


def _is_a_live_child(process: Any) -> bool:
    return getattr(process, "_parent_pid", None) == os.getpid() and process.is_alive()


def _take_on(processes: list[Any], signals: Signals) -> set[int]:
    """Give the ids of those that are this process's own and have yet to hear. They count as shielded from now on."""
    new = [each for each in processes if _is_a_live_child(each) and not shielded.ignores(each, signals)]
    for process in new:
        shielded.note(process, signals)
        _outlast_its_server(process)
    return {process.pid for process in new}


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

    def wait(timeout: float | None = None) -> Any:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while (status := poll()) is None and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        return status

    process._popen.poll, process._popen.wait = poll, wait
    with contextlib.suppress(AttributeError, OSError):  # only Linux has this. An executor waits on the sentinel
        process._sentinel = os.pidfd_open(process.pid)
        weakref.finalize(process, os.close, process._sentinel)


def tell_manager(manager: Any, signals: Signals) -> None:
    """The word goes in the unused field of a request that does nothing."""
    server = getattr(manager, "_process", None)
    if server is not None and manager._serializer == "pickle" and _take_on([server], signals):
        with contextlib.suppress(OSError, EOFError), manager._Client(manager.address, authkey=manager._authkey) as line:
            sys.modules["multiprocessing.managers"].dispatch(line, Notice(inside.hear_as_a_manager, signals), "dummy")


def _tell_pool(pool: Any, workers: list[Any], signals: Signals) -> None:
    def ask(waiting: set[int]) -> None:
        with contextlib.suppress(Exception):  # it has been closed, or is broken
            for turn in range(_ROUNDS):
                waiting -= set(pool.map(inside.hear_in_a_pool, [signals] * len(workers), chunksize=1))
                if not waiting:
                    return
                time.sleep(_FIRST_WAIT_S * 2**turn)

    if waiting := _take_on(workers, signals):
        threading.Thread(target=ask, args=(waiting,), daemon=True).start()  # the program's own tasks come first


def _tell_environments(vector: Any, signals: Signals) -> None:
    can_answer = all(map(_is_a_live_child, vector.processes))  # the question goes to all of them
    if can_answer and _take_on(vector.processes, signals):
        vector.get_attr(Notice(inside.hear_as_an_environment, signals))
