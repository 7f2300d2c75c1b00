"""Goes pass by pass through a loader whose sampler repeats without end, as that of YOLO's InfiniteDataLoader does."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from warmstart.frameworks.data.cursor import Cursor
from warmstart.frameworks.data.order import has_a_stock_sampler
from warmstart.frameworks.data.parts import attributes_of, own_streams
from warmstart.frameworks.data.private import Private
from warmstart.frameworks.streams import global_streams


def one_pass_of(loader: Any) -> Any:
    """Give a DataLoader of one pass whose workers persist, or None unless the sampler is seen to do nothing else."""
    data, outer = sys.modules["torch.utils.data"], loader.batch_sampler
    inner = [each for each in attributes_of(outer).values() if type(each) is data.BatchSampler]
    if len(inner) != 1 or len(attributes_of(outer)) != 1:
        return None
    one_pass = object.__new__(data.DataLoader)
    vars(one_pass).update(vars(loader), batch_sampler=inner[0], persistent_workers=bool(loader.num_workers))
    if not has_a_stock_sampler(one_pass):
        return None
    count, twice = len(inner[0]) + 1, itertools.chain.from_iterable(inner * 2)
    return one_pass if _first(count, outer, outer) == _first(count, twice, outer) else None


def _first(count: int, batches: Iterable[Any], sampler: Any) -> list[Any]:
    with Private(global_streams() | own_streams(sampler), goes_on=False):
        return list(itertools.islice(batches, count))


class Repeated(Iterator[Any]):
    """Stands in for torch's endless iterator. The cursor is that of the single pass."""

    __slots__ = ("cursor",)  # so that a search of the source's attributes does not find that loader too

    def __init__(self, cursor: Cursor) -> None:
        self.cursor = cursor

    def __next__(self) -> Any:
        try:
            return self.cursor.take()
        except StopIteration:
            self.cursor.turn()
            return self.cursor.take()

    def with_new_workers(self) -> Repeated:
        """A program asks for another iterator once it has changed the dataset."""
        self.cursor.close()
        return self

    def _reset(self, loader: Any) -> None:
        """torch calls this in place of making an iterator, if the workers persist."""
