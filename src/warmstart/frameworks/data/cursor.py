"""A position in a loader's epochs, which is that of the last batch that was taken and not of what workers have made."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

from warmstart.errors import MismatchError
from warmstart.frameworks.data.course import Course, Epoch, Layout, Place
from warmstart.frameworks.data.snapshots import Snapshot, digest, thawed
from warmstart.frameworks.streams import Stream, seed_from

VERSION_KEY = "warmstart.position"
_VERSION = 1


class Position(NamedTuple):
    epoch: int = 0
    taken: int = 0  # of that epoch's batches
    place: Place | None = None
    is_over: bool = False  # the epoch's end has been found
    is_spent: bool = False  # the epoch has no batch left, whether or not the place still fits


class Cursor:
    def __init__(self, course: Course, seeds: dict[str, int], *, is_told: bool, batches: int | None = None) -> None:
        """`batches` is the length of an epoch, if that is known. With `is_told`, the loader is told each epoch."""
        self.course, self.seeds, self._is_told, self.batches = course, seeds, is_told, batches
        self.position = Position()
        self.moves = 0  # counts the batches that have been taken in this process
        self.has_another_layout = False  # than the position that was last loaded
        self._pass: Iterator[tuple[Any, Place]] | None = None
        self._returned: tuple[Any, Position] | None = None

    def take(self) -> Any:
        """Give the epoch's next batch, or raise StopIteration."""
        if self._returned is not None:
            (batch, self.position), self._returned = self._returned, None
            return batch
        epoch, taken, place, is_over, is_spent = self.position
        if is_over or (is_spent and place is None):
            self.position = self.position._replace(is_over=True)
            raise StopIteration
        try:
            batch, place = next(self._pass or self._begin())
        except StopIteration:
            self._pass, self.position = None, Position(epoch, taken, self.course.end, is_over=True, is_spent=True)
            raise
        except BaseException:
            self._pass = None if inspect.isgenerator(self._pass) else self._pass  # it begins again, at the same place
            raise
        self.position = Position(epoch, taken + 1, place, is_spent=taken + 1 == self.batches)
        self.moves += 1
        return batch

    def _begin(self) -> Iterator[tuple[Any, Place]]:
        epoch, taken, place, _, _ = self.position
        self.draw_the_samplers_seeds()  # late, after accelerate has made the ranks' alike
        self._pass = self.course.go_through(Epoch(epoch, taken, place, self.seeds, self._is_told))
        return self._pass

    def draw_the_samplers_seeds(self) -> None:
        if not any(name.startswith(".") for name in self.seeds):
            self.seeds |= self.course.draw_own_seeds()

    def turn(self) -> None:
        """Go on to the next epoch, even if this one has batches left."""
        position, self._pass, self._returned = self.position, None, None
        self.position = Position(position.epoch + 1, 0, position.place if position.is_over else None)

    def put_back(self, batch: Any, before: Position) -> None:
        self._returned, self.position = (batch, self.position), before

    def close(self) -> None:
        """End the workers. The next batch starts them again."""
        if self.course.has_workers:
            self._pass = self._returned = None
            self.course.close()

    def rest(self) -> None:
        """End the workers if it is quick to go on afterwards."""
        if self.course.is_quick_to_resume:
            self.close()

    def state(self, position: Position | None = None) -> dict[str, Any]:
        state = {VERSION_KEY: _VERSION, **thawed((position or self.position)._asdict()), "seeds": dict(self.seeds)}
        return state | {"layout": self.course.layout(), "dataset": self.course.dataset_state()}

    def misfit(self, saved: Any) -> str | None:
        """Say why a saved state cannot be gone on from. Only its plain values are looked at."""
        if saved[VERSION_KEY] != _VERSION:
            return "was saved by a later release of warmstart"
        then, now = saved["layout"], self.course.layout()
        if then["length"] != now["length"] and None not in (then["length"], now["length"]):
            return f"was saved for a dataset of {then['length']:,} samples, and this one has {now['length']:,}"
        return self.course.obstacle(then) if saved["taken"] and not saved["is_spent"] else None

    def load(self, saved: dict[str, Any], name: str) -> None:
        if (reason := self.misfit(saved)) is not None:
            raise MismatchError(f"{name} {reason}.")
        if self.is_at(saved):
            return
        position = Position(*(saved[field] for field in Position._fields))
        self.seeds.clear()
        self.seeds |= saved["seeds"]
        self.course.set_dataset_state(saved["dataset"])
        self._go_to(position, saved["layout"])
        self.has_another_layout = _without_workers(saved["layout"]) != _without_workers(self.course.layout())

    def is_at(self, saved: dict[str, Any]) -> bool:
        return digest(saved) == digest(self.state())

    def _go_to(self, position: Position, layout: Layout) -> None:
        self._pass = self._returned = None
        place = None if self.course.obstacle(layout) else thawed(Snapshot(thawed(position.place)))
        self.position = position._replace(place=self.course.go_to(place, layout))

    def start_over(self, epoch: int) -> None:
        self._go_to(Position(epoch), self.course.layout())


def _without_workers(layout: Layout) -> Layout:
    return {key: value for key, value in layout.items() if key != "workers"}


class _Seed(Stream):
    """One of a position's seeds, which a new rank derives its own from."""

    def __init__(self, seeds: dict[str, int], name: str) -> None:
        self._seeds, self._name = seeds, name

    def state(self) -> Any:
        return self._seeds[self._name]

    def set_state(self, state: Any) -> None:
        self._seeds[self._name] = state

    def seed(self, seed: int) -> None:
        self.set_state(seed_from(seed))


def seed_streams(seeds: dict[str, int]) -> dict[str, Stream]:
    return {name: _Seed(seeds, name) for name in seeds}
