"""What each way of going through a loader has in common."""

from __future__ import annotations

import abc
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from warmstart.frameworks.streams import seed_from

Place = dict[str, Any]  # within an epoch. Only the course that made it knows what it holds
Layout = dict[str, Any]  # the plain values that a place depends on, such as the number of workers


class Epoch(NamedTuple):
    number: int
    taken: int  # the batches of it that have been used
    place: Place | None  # after those, or at the end of the epoch before
    seeds: dict[str, int]
    is_told: bool  # whether to call `set_epoch`. Otherwise that is left to the program

    def seeds_for(self, names: Iterable[str]) -> dict[str, int]:
        """Give this epoch's seed for each generator. One that had none of its own to draw takes the first."""
        first = next(iter(self.seeds.values()))
        return {name: seed_from(self.seeds.get(name, first), name, self.number) for name in names}


class Course(abc.ABC):
    end: Place | None = None  # of the epoch that was last gone through
    has_workers = is_quick_to_resume = False
    is_even = False  # every rank is known to have as many batches

    @abc.abstractmethod
    def layout(self) -> Layout: ...

    @abc.abstractmethod
    def obstacle(self, saved: Layout) -> str | None:
        """Say why a place in the middle of an epoch is of no use, if it was saved in that layout."""

    @abc.abstractmethod
    def go_through(self, epoch: Epoch) -> Iterator[tuple[Any, Place]]:
        """Give each batch that is left, with the place after it."""

    @abc.abstractmethod
    def go_to(self, place: Place | None, saved: Layout) -> Place | None:
        """Forget what has been gone through, and give a saved place as it is in this layout."""

    @abc.abstractmethod
    def close(self) -> None:
        """End the workers."""

    def draw_own_seeds(self) -> dict[str, int]:
        """Give a seed from each generator of the sampler's."""
        return {}

    def dataset_state(self) -> Any:
        return None

    def set_dataset_state(self, state: Any) -> None:  # noqa: B027
        pass


class Held(abc.ABC):
    """A DataLoader that the source goes through by itself. Its state is kept in the source's marks."""

    has_own_epochs = False  # its passes may outlast the source's epochs, so it numbers them itself

    @abc.abstractmethod
    def begin(self, epoch: int, seed: int) -> None:
        """The source begins an epoch, or takes one up. The seed is the same for all of them."""

    @abc.abstractmethod
    def state(self) -> Any: ...

    @abc.abstractmethod
    def load(self, state: Any) -> None: ...

    @abc.abstractmethod
    def close(self) -> None:
        """End the workers that persist."""
