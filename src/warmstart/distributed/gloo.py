"""The ranks of a process group, agreeing on each stage of a save or a restore."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import msgspec

from warmstart import errors
from warmstart.errors import CorruptError, Error, require

T = TypeVar("T")
Failure = tuple[int, str, int | None, str]  # rank, class, errno, message

_teams: weakref.WeakKeyDictionary[Any, Team] = weakref.WeakKeyDictionary()


class Team:
    """Talks over a gloo group of its own, so a background save never touches the job's collectives.

    Each rank speaks only to rank 0. That rank notices a dead peer's closed socket and tells the living,
    who would otherwise wait in a collective until it timed out.
    """

    def __init__(self, group: Any) -> None:
        self._torch = require("torch", "torch")
        dist = self._torch.distributed
        ranks = dist.get_process_group_ranks(group)
        everyone = len(ranks) == dist.get_world_size()
        self._group = dist.new_group(ranks, backend="gloo", use_local_synchronization=not everyone)
        self.rank: int = dist.get_rank(self._group)
        self.size = len(ranks)

    @classmethod
    def of(cls, group: Any) -> Team:
        if not isinstance(group, require("torch", "torch").distributed.ProcessGroup):
            raise TypeError(f"group is a process group such as torch.distributed.group.WORLD, not {group!r}")
        if group not in _teams:
            _teams[group] = cls(group)
        return _teams[group]

    def agree(self, step: Callable[[], T]) -> T:
        """Run a step on every rank, and return its own result. If it failed anywhere, raise everywhere."""
        results: list[T] = []
        self.exchange(lambda: results.append(step()), lambda reports: reports)
        return results[0]

    def lead(self, action: Callable[[], Any]) -> Any:
        """Run an action on rank 0 once all have arrived, and return its plain result on every rank."""
        return self.exchange(lambda: None, lambda reports: [action()] * self.size)

    def exchange(self, report: Callable[[], Any], decide: Callable[[list[Any]], Sequence[Any]]) -> Any:
        """Send each rank's report to rank 0, which decides on a reply for each."""
        cause: Exception | None = None
        try:
            message = [report(), None]
        except Exception as error:
            cause, message = error, [None, self._describe(error)]
        if self.rank:
            try:
                self._send(0, message)
                reply, failures = self._receive(0)
            except RuntimeError as error:
                cause, reply, failures = cause or error, None, [_lost(0)]
        else:
            messages = [msgspec.msgpack.decode(msgspec.msgpack.encode(message))]
            messages += [self._hear(rank) for rank in range(1, self.size)]
            failures = [failure for _, failure in messages if failure]
            replies: Sequence[Any] = [None] * self.size
            if not failures:
                try:
                    replies = decide([value for value, _ in messages])
                except Exception as error:
                    cause, failures = error, [self._describe(error)]
            for rank in range(1, self.size):
                try:
                    self._send(rank, [replies[rank], failures[:8]])
                except RuntimeError:
                    continue  # it has died since, which the next exchange reports
            reply = msgspec.msgpack.decode(msgspec.msgpack.encode(replies[0]))
        if failures:
            raise _rebuilt(failures) from cause
        return reply

    def _describe(self, error: Exception) -> Failure:
        text = str(error) if isinstance(error, (Error, OSError)) else f"{type(error).__name__}: {error}"
        kind = (
            "OSError" if isinstance(error, OSError) else type(error).__name__ if isinstance(error, Error) else "Error"
        )
        kind = "CorruptError" if isinstance(error, CorruptError) else kind
        return self.rank, kind, getattr(error, "errno", None), text.encode("utf-8", "replace").decode()

    def _hear(self, rank: int) -> Any:
        try:
            return self._receive(rank)
        except RuntimeError:
            return None, _lost(rank)

    def _send(self, rank: int, message: object) -> None:
        data = self._torch.frombuffer(bytearray(msgspec.msgpack.encode(message)), dtype=self._torch.uint8)
        for tensor in (self._torch.tensor([len(data)], device="cpu"), data):
            self._group.send([tensor], rank, 0).wait()

    def _receive(self, rank: int) -> Any:
        length = self._torch.zeros(1, dtype=self._torch.int64, device="cpu")
        self._group.recv([length], rank, 0).wait()
        data = bytearray(int(length))
        self._group.recv([self._torch.frombuffer(data, dtype=self._torch.uint8)], rank, 0).wait()
        return msgspec.msgpack.decode(data)


def _lost(rank: int) -> Failure:
    return (rank, "Error", None, "it has died or stopped answering. Restart the job; earlier checkpoints are intact.")


def _rebuilt(failures: Sequence[Failure]) -> Exception:
    # Damage makes a run pass over a step, so it stands for the whole only if nothing else went wrong.
    _, kind, number, _ = next((each for each in failures if each[1] != "CorruptError"), failures[0])
    text = "\n".join(f"rank {rank}: {message}" for rank, _, _, message in failures[:8])
    if kind == "OSError":
        return OSError(text) if number is None else OSError(number, text)
    made: Exception = getattr(errors, kind, Error)(text)
    return made
