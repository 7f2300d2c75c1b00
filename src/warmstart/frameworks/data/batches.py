"""Batches."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from warmstart.core.tree import Node
from warmstart.errors import MismatchError
from warmstart.frameworks.contracts import Carried
from warmstart.frameworks.data.cursor import VERSION_KEY, seed_streams
from warmstart.frameworks.data.epochs import Epochs
from warmstart.frameworks.plan.records import Stage
from warmstart.frameworks.streams import Stream

Batch = TypeVar("Batch")


class Batches(Carried, Iterator[Batch]):
    """An iterator over a loader's epochs that can stand in a state, or be the `data` of `Run.loop`.

    `loader` is a DataLoader or any other iterable. `epochs` is how many times it is gone through, by default without
    end. Each epoch begins with `set_epoch` on the sampler or the dataset. A restore goes on after the last batch that
    was taken, whatever workers have fetched beyond it.

    Making one draws a seed from the loader's generator, or else from torch's. The order and the augmentation follow
    from that, so loading never moves the program's own random streams. A map-style loader gives the same batches with
    any number of workers.

    Batches always come in order, and these seeds replace those of a `worker_init_fn`. They are also given to any
    generator that the dataset or `collate_fn` holds. A sampler or a stream of your own goes on from its `state_dict`,
    and is otherwise replayed from the epoch's start. So is whatever has a state that loses samples: a stream of
    `datasets` that shuffles, a wrapper of a DataLoader that torch shuffles, litdata's mixture in several workers, and
    its parallel datasets that draw or that cycle in workers. A generator object has one epoch, and cannot go back.

    A DataLoader that a wrapper or a subclass goes through by itself is resumed too, with its workers' draws. So is an
    iterator of it that outlasts an epoch, if the wrapper has it from the start. One that it makes later begins anew.

    Another split or shuffle of a map-style dataset is a mismatch. It is told by the indices of a Subset or a
    SubsetRandomSampler, and by samples that have moved in the dataset's arrays, lists, dicts and tables. Samples that
    cannot be found again, as when they were scaled after the split, look like new data and give a warning. So may
    millions of samples, which are searched for three seconds. A dataset with a state or a `set_epoch` is not compared,
    nor one that holds its samples in another way.

    In the middle of an epoch, another kind of sampler is a mismatch. So are other workers or ranks for a stream, other
    ranks for a sampler of your own or a prepared loader, and another batch size where torch does not make the batches.

    A StatefulDataLoader in a Run's state gets the same order and seeds from its resume on, and `set_epoch` is left to
    the program. It keeps torchdata's own state where that is exact by itself, where no Run has resumed, and for a
    map-style dataset with a state in workers. That needs as many workers, and lacks their generators.

    Raises TypeError if `loader` cannot be iterated, and ValueError if `epochs` is negative. Iterating raises Error if
    the loader gives no batch at all.
    """

    stage = Stage.LOADERS

    def __init__(self, loader: Iterable[Batch], epochs: int | None = None) -> None:
        if isinstance(loader, Batches):
            raise TypeError("the loader is a Batches already, and can be used as it is")
        if epochs is not None and operator.index(epochs) < 0:
            raise ValueError(f"epochs is a number from 0 up, or None for no end, not {epochs}")
        self._epochs = Epochs(loader, epochs)

    @property
    def epoch(self) -> int:
        """The epoch of the last batch that was taken, from 0."""
        return self._epochs.cursor.position.epoch

    def __next__(self) -> Batch:
        batch: Batch = next(self._epochs)
        return batch

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch that was taken."""
        return self._epochs.state()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a `state` that `state_dict` has returned. Raises MismatchError if the loader no longer fits it."""
        if (reason := self.misfit(state)) is not None:
            raise MismatchError(f"the data {reason}.")
        self._epochs.go_to(state)

    def fits(self, saved: dict[Any, Node]) -> bool:
        """Tell whether `saved`, the top-level entries of a file's branch, is a position."""
        return VERSION_KEY in saved

    def misfit(self, saved: dict[Any, Any]) -> str | None:
        """Say why the loader cannot go on from a position that is `saved`, or return None."""
        return self._epochs.misfit(saved)

    def streams(self) -> dict[str, Stream]:
        """Give the seeds, from which a new rank derives its own."""
        return seed_streams(self._epochs.cursor.seeds)

    def __repr__(self) -> str:
        return f"Batches({type(self._epochs.loader).__name__}, epochs={self._epochs.count})"


def epochs_of(data: Iterable[Any]) -> Epochs:
    return data._epochs if isinstance(data, Batches) else Epochs(data)
