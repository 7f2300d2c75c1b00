"""The few threads and reused host buffers that all bytes pass through."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from warmstart.model.device import Allocator
from warmstart.model.limits import MIB
from warmstart.model.storage import Storage, host_storage

T = TypeVar("T")

BLOCK_BYTES = 4 * MIB
BUFFER_BYTES = 8 * MIB  # a block, the checksum blocks at its edges, and alignment
THREADS = 8  # enough to keep a disk's queue full; THREADS * BUFFER_BYTES is an operation's budget

_idle: dict[Allocator | None, list[Storage]] = {}

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


@contextlib.contextmanager
def borrowed(allocator: Allocator | None = None) -> Iterator[Storage]:
    """Lend a page-aligned host buffer of BUFFER_BYTES."""
    idle = _idle.setdefault(allocator, [])
    try:
        buffer = idle.pop()
    except IndexError:
        buffer = Storage(BUFFER_BYTES, allocator=allocator) if allocator else host_storage(BUFFER_BYTES, scratch=True)
    yield buffer
    # Not reached after an error: a device might still be writing into the buffer.
    if len(idle) < THREADS:
        idle.append(buffer)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_tasks(
    work: Callable[[T], object],
    tasks: Sequence[T],
    threads: int = THREADS,
    *,
    between: Callable[[], None] | None = None,
    cancel: Callable[[], None] | None = None,
) -> None:
    """Start the tasks in order, and return or raise only when no thread is still at work.

    The calling thread takes part, and calls `between` after each of its tasks. The first failure stops
    the rest, and calls `cancel` to wake any that wait on one another.
    """
    queue = iter(tasks)
    lock = threading.Lock()
    failures: list[BaseException] = []
    finished: list[threading.Event] = []

    def fail(error: BaseException) -> None:
        failures.append(error)
        if cancel is not None:
            cancel()

    def drain(after_each: Callable[[], None] | None, done: threading.Event | None = None) -> None:
        try:
            while not failures:
                with lock:
                    task = next(queue, queue)
                if task is queue:
                    break
                work(task)  # type: ignore[arg-type]
                if after_each is not None:
                    after_each()
        except BaseException as error:
            fail(error)
        finally:
            if done is not None:
                done.set()

    try:
        for _ in range(min(threads, len(tasks)) - 1):
            done = threading.Event()
            threading.Thread(target=drain, args=(None, done), name="warmstart-io").start()
            finished.append(done)
    except RuntimeError:
        pass  # no more threads, as at interpreter shutdown: those that we have do the work
    except BaseException as error:
        fail(error)
    drain(between)
    while finished:
        try:
            finished[-1].wait()
            finished.pop()
        except BaseException as error:  # Ctrl-C: the others still hold the caller's memory and files
            fail(error)
    if failures:
        try:
            raise failures[0]
        finally:
            del failures[1:]
            failures[0] = Exception()  # or the traceback's frames would keep every buffer in a cycle
    if between is not None:
        between()
