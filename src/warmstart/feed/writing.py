"""Writes a version's shards, in full or as deltas, and commits a delta's index."""

from __future__ import annotations

import bisect
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import msgspec

from warmstart.core import workers
from warmstart.core.limits import MIB
from warmstart.core.source import Sink
from warmstart.core.storage import Storage
from warmstart.core.tensor import Tensor, is_contiguous
from warmstart.engine.gather import Gatherer, Portion
from warmstart.errors import CorruptError, Error, FormatError, warn
from warmstart.formats import safetensors
from warmstart.formats.feed import delta, names, versions
from warmstart.formats.feed.delta import Segment, Trailer
from warmstart.formats.native import file as native
from warmstart.formats.native.folder_index import FolderManifest, Shard
from warmstart.formats.native.run_folder import MARKER
from warmstart.formats.safetensors import LENGTH_BYTES
from warmstart.memory import differences, staging
from warmstart.memory.addresses import host_memory
from warmstart.memory.checksums import block_digest, block_digests
from warmstart.saving.content import SaveOptions
from warmstart.saving.draft import Claim, NewIndex, Part, Written, unique_suffix
from warmstart.saving.folder_draft import FolderDraft
from warmstart.saving.shards import Group, ShardWriter
from warmstart.stores.locks import Lock
from warmstart.stores.paths import StorePath
from warmstart.stores.write_order import WriteOrder

_SHARD_BYTES = 1024 * MIB
_TASK_BYTES = 2 * MIB  # a staging buffer holds this much of both versions, and their codes

TensorsByName = dict[str, Tensor]


@dataclass(slots=True)
class OwnShards:
    """The shards of one version that a rank is responsible for. They lie in its memory, or in the feed."""

    entries: list[TensorsByName] = field(default_factory=list)
    gatherer: Gatherer = field(default_factory=Gatherer)


class VersionDraft(FolderDraft):
    """A version in full. It notes what it has written, which the next version's deltas are made against."""

    checks_finite = True

    def __init__(self, folder: StorePath, about: FolderManifest, lock: Lock | None, written: OwnShards) -> None:
        super().__init__(folder, SaveOptions(shard_bytes=_SHARD_BYTES), lock)
        self.about, self._written = about, written

    def _write_shards(self, writer: ShardWriter, groups: list[Group], part: Part) -> Written:
        writer.block_bytes = delta.BLOCK_BYTES
        self._written.entries = [group.entries for group in groups]
        return super()._write_shards(writer, groups, part)


@dataclass(slots=True, kw_only=True)
class _DeltaWriter(ShardWriter):
    base: OwnShards
    base_digest: str
    extension: str = names.DELTA_SUFFIX

    def write_shard(self, position: int, group: Group, place: StorePath, rank: int) -> Shard:
        plan = native.plan_file(group.entries, group.manifest, {}, compress=False, block_bytes=self.block_bytes)
        old = safetensors.arrange(self.base.entries[position]).tensors
        with place.create(plan.data_bytes, exact=False, ordered=True) as sink:
            checksum, nbytes = _Encoding(plan, old, self.base.gatherer, self.gatherer, sink).run(self.base_digest)
        return Shard(checksum, rank, nbytes=nbytes)


def _layout(entries: TensorsByName) -> list[tuple[str, safetensors.Entry]]:
    """List a header's items, since dicts would be equal in any order."""
    return list(safetensors.arrange(entries).members.items())


class _Encoding:
    """One delta's file. A few threads compare and hash the blocks, and append their codes in order."""

    def __init__(
        self, plan: native.FilePlan, old: list[Tensor], of_old: Gatherer, of_new: Gatherer, sink: Sink
    ) -> None:
        self._plan, self._old, self._of_old, self._of_new, self._sink = plan, old, of_old, of_new, sink
        self._segments = delta.segments_of(plan.tensors, plan.block_bytes)
        self._starts = [segment.offset_bytes for segment in self._segments]
        self._turns = WriteOrder(0)
        self._digests: list[int] = []
        self._code_bytes: list[int] = []
        self._pages: list[str] = []
        self._unwritten = bytearray()
        self._written_bytes = 0

    def run(self, base_digest: str) -> tuple[str, int]:
        """Give the checksum of the shard that results, and the delta's size."""
        plan = self._plan
        threads = workers.THREADS if self._of_old.reader else min(workers.cores(), workers.THREADS)
        self._append(names.MAGIC)
        workers.run_tasks(self._encode, range(0, plan.data_bytes, _TASK_BYTES), threads, cancel=self._turns.cancel)
        self._write_pages(len(self._unwritten))
        checksum, header = plan.seal(self._digests), plan.header[LENGTH_BYTES:].decode()
        trailer = Trailer(delta.VERSION, base_digest, header, plan.data_bytes, self._code_bytes, self._pages)
        self._append(delta.ending(trailer))
        return checksum, self._written_bytes

    def _encode(self, start_bytes: int) -> None:
        first, stop = (bisect.bisect_left(self._starts, at) for at in (start_bytes, start_bytes + _TASK_BYTES))
        segments = self._segments[first:stop]
        with staging.borrowed() as buffer:
            old = self._views(self._old, segments, self._of_old, buffer, -start_bytes)
            new = self._views(self._plan.tensors, segments, self._of_new, buffer, _TASK_BYTES - start_bytes)
            pairs = [differences.Pair(a, b, segment.word_bytes) for a, b, segment in zip(old, new, segments)]
            codes = host_memory(buffer, 2 * _TASK_BYTES)
            lengths = differences.find(pairs, codes)
            digests = list(block_digests(new, self._plan.block_bytes))
            with self._turns.take(start_bytes, _TASK_BYTES):
                self._digests += digests
                self._code_bytes += lengths
                self._unwritten += codes[: sum(lengths)]
                self._write_pages(len(self._unwritten) - len(self._unwritten) % delta.PAGE_BYTES)

    def _views(
        self, tensors: list[Tensor], segments: Sequence[Segment], gatherer: Gatherer, buffer: Storage, shift_bytes: int
    ) -> list[memoryview]:
        """View each segment where it lies in a snapshot. Any other is brought to the buffer, at its offset shifted."""
        views, parts = [], []
        for offset_bytes, nbytes, _, entry in segments:
            tensor, within_bytes = tensors[entry], offset_bytes - self._plan.offsets[entry]
            if _is_our_own_memory(tensor):
                views.append(host_memory(tensor.storage, tensor.offset + within_bytes, nbytes))
            else:
                parts.append(Portion(tensor, within_bytes, within_bytes + nbytes, offset_bytes + shift_bytes))
                views.append(host_memory(buffer, offset_bytes + shift_bytes, nbytes))
        if parts:
            gatherer.gather(parts, buffer)
        return views

    def _write_pages(self, nbytes: int) -> None:
        if nbytes:
            data, self._unwritten = memoryview(self._unwritten)[:nbytes], self._unwritten[nbytes:]
            starts = range(0, nbytes, delta.PAGE_BYTES)
            self._pages += [f"{block_digest(data[at : at + delta.PAGE_BYTES]):016x}" for at in starts]
            self._append(data)

    def _append(self, data: bytes | memoryview) -> None:
        self._sink.write_at(self._written_bytes, memoryview(data))
        self._written_bytes += len(data)


def _is_our_own_memory(tensor: Tensor) -> bool:
    base = tensor.base
    is_host = type(base) is Storage and base.address is not None and not base.anchors
    return is_host and not tensor.encoding and is_contiguous(tensor)


class DeltaDraft(VersionDraft):
    """A version as a delta. Nothing is committed if the names, dtypes or shapes on any rank are not the base's."""

    open_base: Callable[[], OwnShards]
    base_ranks: list[int]  # the rank that wrote each of the base's shards
    manifest: FolderManifest | None = None  # once it is committed

    def begin(self, *, sweeps: bool = True) -> Claim:
        self._suffix = unique_suffix()
        self._folder.make_folder()
        self._folder.child(MARKER).write(b"")  # or a subscriber would take the index for lost
        return Claim(self._suffix)

    def _write_shards(self, writer: ShardWriter, groups: list[Group], part: Part) -> Written:
        assert self.about.base is not None
        try:
            base = self.open_base()
            if list(map(_layout, base.entries)) == [_layout(group.entries) for group in groups]:
                arguments = (self._folder, writer.gatherer, self.counter, False, None)
                writer = _DeltaWriter(*arguments, base=base, base_digest=self.about.base.digest)
                return super()._write_shards(writer, groups, part)
        except (CorruptError, FormatError) as error:
            warn(f"{self._folder.name} is published in full, because the version before it cannot be read: {error}")
        return Written(has_declined=True)

    def commit(self, index: NewIndex) -> None:
        assert self.series_lock is not None
        shards = index.shards()
        if (
            any(each.has_declined for each in index.written)
            or [each.rank for each in shards.values()] != self.base_ranks
        ):
            return
        if len(index.written) > 1:
            self._check_all_are_here(shards)
        self.series_lock.check()
        self._suffix = None  # whatever becomes of the index, its files stay
        self._folder.child(names.DELTA_INDEX).write(versions.packed_index(index.encoded()))
        self.manifest = msgspec.structs.replace(index.manifest, shards=shards)
        with contextlib.suppress(OSError):  # beside an index, the marker means nothing
            self._folder.child(MARKER).remove()

    def _check_all_are_here(self, shards: dict[str, Shard]) -> None:
        sizes = {name: entry.size_bytes for name, entry in self._folder.entries().items()}
        for name, shard in shards.items():
            if sizes.get(name) != shard.nbytes:
                raise CorruptError(
                    f"{self._folder.name} lacks what rank {shard.rank} wrote, so nothing was committed. Every rank "
                    "must publish to one shared folder or bucket."
                )

    def close(self) -> None:
        suffix, self._suffix = self._suffix, None
        if suffix is not None:
            with contextlib.suppress(OSError, Error):
                for name in filter(names.DELTA_NAME.fullmatch, self._folder.entries()):
                    self._folder.child(name).remove()
                self._folder.child(MARKER).remove()
                self._folder.remove_folder()
