"""A route whose files are open, and the parts of the full version that a state needs beside the deltas."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Iterator

from warmstart.core.bases import Extent, Sharded
from warmstart.core.dtype import UINT8
from warmstart.core.index import Index
from warmstart.core.source import Source
from warmstart.core.tensor import Tensor, dense
from warmstart.engine import fill
from warmstart.engine.reader import Reader
from warmstart.formats.feed.chain import Chain, Stretch, keeper
from warmstart.formats.feed.downloads import Downloads
from warmstart.formats.feed.pages import HeldPages
from warmstart.formats.feed.versions import Route, Versions


class OpenRoute:
    def __init__(self, route: Route, versions: Versions, downloads: Downloads | None = None) -> None:
        self.route = route
        self.is_verified = False  # all of its data has been read once, from a copy that cannot change
        with contextlib.ExitStack() as opened:
            files: list[str] = []
            pages = opened.enter_context(contextlib.closing(HeldPages()))
            self.chain = Chain(versions, route, keeper(opened, files), pages, downloads)
            self.index = self.chain.index()
            files += self.index.files
            self.index.files = files
            self.close = opened.pop_all().close

    def check(self, stretches: Collection[Stretch]) -> None:
        """Read these parts of the version against its checksums."""
        jobs = []
        for position, start_bytes, stop_bytes in sorted(stretches):
            data = self.index.contents[position]()
            extent = Extent(data.file, data.offset_bytes + start_bytes, stop_bytes - start_bytes)
            jobs.append((dense(extent, UINT8, (extent.nbytes,)), None))
        fill.read(jobs, Reader(self.index))


class WatchedVersion:
    """Another index of a route's version, which notes what is read through it."""

    def __init__(self, chain: Chain) -> None:
        self._reads: set[Stretch] = set()  # these count from the start of a shard, and not of its data
        self.index: Index = chain.index(shard=lambda position: _Watched(chain.shard(position), position, self._reads))

    def stretches(self, unread: Iterable[Tensor]) -> frozenset[Stretch]:
        """Give the data that has been read, and that of these tensors too."""
        reads = set(self._reads)
        for extent in (extent for tensor in unread for extent in _extents_of(tensor)):
            assert isinstance(extent.file.source, _Watched)
            reads.add(Stretch(extent.file.source.position, extent.offset_bytes, extent.offset_bytes + extent.nbytes))
        found = set()
        for position, start_bytes, stop_bytes in reads:
            header_bytes = self.index.contents[position]().offset_bytes
            if header_bytes <= start_bytes < stop_bytes:
                found.add(Stretch(position, start_bytes - header_bytes, stop_bytes - header_bytes))
        return frozenset(found)


def _extents_of(tensor: Tensor) -> Iterator[Extent]:
    if type(tensor.base) is Sharded:
        for number in range(len(tensor.base.boxes)):
            yield from _extents_of(tensor.base.values(number))
    elif type(tensor.base) is Extent:
        yield tensor.base


class _Watched(Source):
    def __init__(self, shard: Source, position: int, reads: set[Stretch]) -> None:
        self.name, self.size_bytes, self.position = shard.name, shard.size_bytes, position
        self._shard, self._reads = shard, reads

    def read_into(self, offset_bytes: int, buffer: memoryview) -> None:
        self._reads.add(Stretch(self.position, offset_bytes, offset_bytes + len(buffer)))
        self._shard.read_into(offset_bytes, buffer)
