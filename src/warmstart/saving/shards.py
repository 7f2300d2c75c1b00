"""Groups entries into shards and writes them, linking those that an earlier step already holds."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from warmstart.core.index import Index
from warmstart.core.tensor import Tensor
from warmstart.engine.digests import digest_each
from warmstart.engine.finite import count_not_finite
from warmstart.engine.gather import Gatherer
from warmstart.engine.progress import ProgressCounter
from warmstart.engine.reader import Reader
from warmstart.engine.writer import write_file
from warmstart.errors import Error, warn
from warmstart.formats.native import file as native
from warmstart.formats.native import folder_index
from warmstart.formats.native.folder import manifest_of_shard, open_shard
from warmstart.formats.native.folder_index import INDEX_NAME, Shard
from warmstart.saving.content import Content
from warmstart.saving.draft import Written
from warmstart.saving.finite import FiniteCheck
from warmstart.stores.paths import StorePath

SHARD_BYTES = 4 << 30  # unless the caller says; S3 copies no object of more than 5 GB
_MOST_SMALL_SHARDS = 4  # of each rank, that a step links


@dataclass(frozen=True, slots=True)
class Linking:
    previous: StorePath | None  # the step to compare with
    rank: int = 0


@dataclass(frozen=True, slots=True)
class EarlierShard:
    place: StorePath
    checksum: str
    digests: dict[str, str]  # of its entries
    is_linkable: bool
    not_finite: int | None


@dataclass(slots=True, eq=False)
class Group:
    entries: dict[str, Tensor]
    manifest: native.Manifest = field(default_factory=native.Manifest)
    twin: EarlierShard | None = None  # one with the same content
    is_state: bool = True  # or its entries are a job's pending gradients

    @property
    def nbytes(self) -> int:
        return sum([tensor.nbytes for tensor in self.entries.values()])


@dataclass(slots=True)
class ShardWriter:
    folder: StorePath
    gatherer: Gatherer
    counter: ProgressCounter
    compress: bool
    linking: Linking | None
    block_bytes: int = 0
    replaced: str | None = None  # the file whose permissions the new shards get
    extension: str = ".safetensors"
    finite_check: FiniteCheck | None = None

    def group(self, entries: Mapping[str, Tensor], shard_bytes: int | None, frozen: Collection[str]) -> list[Group]:
        """Keep the earlier shards that are unchanged, then put what is still apart from what moves."""
        shard_bytes = shard_bytes or SHARD_BYTES
        if self.linking is None:
            return [Group(part) for part in pack(entries, shard_bytes)]
        digests, rest = digest_each(entries, self.gatherer), dict(entries)
        groups, before = [], dict[str, str]()
        for old in self._earlier(self.linking):
            before.update(old.digests)
            is_unchanged = all(name in rest and digests[name] == digest for name, digest in old.digests.items())
            if old.is_linkable and old.digests and is_unchanged:
                groups.append(Group({name: rest.pop(name) for name in old.digests}, twin=old))
        for group in _worth_merging(groups, shard_bytes):
            groups.remove(group)
            rest.update(group.entries)
        still = {name for name in rest if (before[name] == digests[name] if name in before else name in frozen)}
        piles = [{name: rest.pop(name) for name in list(rest) if name in still}, rest] if still else [rest]
        groups += [Group(part) for pile in piles for part in pack(pile, shard_bytes)]
        for group in groups:
            group.manifest.digests = {name: digests[name] for name in group.entries}
        return groups

    def _earlier(self, linking: Linking) -> list[EarlierShard]:
        found = []
        if linking.previous is not None:
            with contextlib.suppress(Error, OSError):  # whatever cannot be read is written anew
                manifest = folder_index.read(linking.previous.child(INDEX_NAME)).manifest
                has_counts = manifest is not None and manifest.not_finite is not None
                for name, shard in manifest.shards.items() if manifest else ():
                    if shard.rank == linking.rank:
                        place = linking.previous.child(name)
                        with contextlib.suppress(Error, OSError), contextlib.closing(place.open()) as source:
                            if (own := manifest_of_shard(source, shard.checksum)) is None:
                                continue
                            is_linkable = native.is_compressed(source) == self.compress
                            count = shard.not_finite if has_counts else None
                            found.append(EarlierShard(place, shard.checksum, own.digests, is_linkable, count))
        return found

    def write(self, groups: list[Group], listed: Collection[str], suffix: str, rank: int | None = None) -> Written:
        """Return once every shard is durable. `listed` entries go in the weight map, and a lone writer has no rank."""
        written, linked = Written(folder=self.folder.path), False
        for number, group in enumerate(groups, 1):
            name = f"{stem_of(number, len(groups), rank)}{suffix}{self.extension}"
            place = self.folder.child(name).as_one_of_many(self.folder.child(self.replaced) if self.replaced else None)
            shard = written.shards[name] = self.write_shard(number - 1, group, place, rank or 0)
            shard.has_job = bool(group.manifest.job)
            written.weight_map.update({entry: name for entry in group.entries if group.is_state and entry in listed})
            written.nbytes += group.nbytes
            linked = shard.linked
        if linked:  # or the last shard's own commit has flushed the links too
            self.folder.flush_folder()
        return written

    def write_shard(self, position: int, group: Group, place: StorePath, rank: int) -> Shard:
        twin = group.twin
        count = None if twin is None else _read_back(twin, counts=self.finite_check is not None)
        if twin is not None and count is not None and twin.place.link_to(place):
            self.counter.advance(group.nbytes)
            return Shard(twin.checksum, rank, linked=True, not_finite=count)
        plan = native.plan_file(group.entries, group.manifest, {}, compress=self.compress, block_bytes=self.block_bytes)
        nbytes = 0 if self.compress else len(plan.header) + plan.data_bytes  # for the commit to check
        finite_check = self.finite_check if group.is_state else None
        if finite_check:
            finite_check.watch(plan)
        checksum = write_file(plan, place, self.gatherer, self.counter)
        not_finite = finite_check.count(plan, group.entries) if finite_check else 0
        return Shard(checksum, rank, nbytes=nbytes, not_finite=not_finite)


def stem_of(number: int, count: int, rank: int | None) -> str:
    return f"model-{number:05}-of-{count:05}" if rank is None else f"rank-{rank:05}-{number:05}"


def add_job_state(groups: list[Group], job: Content) -> None:
    """Plain values go in the header of a shard that is written anyway, since one more file costs one more flush."""
    fresh = [group for group in groups if group.twin is None]
    if job.layout.entries or not fresh:
        groups.append(Group(job.layout.entries, native.Manifest(job=job.encoded_tree()), is_state=False))
    else:
        fresh[-1].manifest.job = job.encoded_tree()


def _worth_merging(unchanged: list[Group], shard_bytes: int) -> list[Group]:
    """Pick small shards to write again as one. Otherwise tensors that freeze one by one would get a shard each.

    One joins only if it is not much larger than those before it together, so a byte is rewritten few times.
    """
    small = sorted((group for group in unchanged if 2 * group.nbytes < shard_bytes), key=lambda group: group.nbytes)
    if len(small) <= _MOST_SMALL_SHARDS:
        return []
    count = len(small) - _MOST_SMALL_SHARDS + 1
    while count < len(small) and small[count].nbytes <= 2 * sum(group.nbytes for group in small[:count]):
        count += 1
    return small[:count]


def pack(entries: Mapping[str, Tensor], shard_bytes: int) -> list[dict[str, Tensor]]:
    """Fill shards in order. An entry is never split, so one larger than the limit has a shard to itself."""
    shards: list[dict[str, Tensor]] = []
    room = -1
    for name, tensor in entries.items():
        if tensor.nbytes > room:
            shards.append({})
            room = shard_bytes
        shards[-1][name] = tensor
        room -= tensor.nbytes
    return shards


def _read_back(shard: EarlierShard, *, counts: bool) -> int | None:
    """Give the bytes of a shard's entries that are not finite, if that is asked for, or None if it is damaged.

    It is read through. Its size and times would miss decay, and a link would spread that to every step.
    """
    try:
        with contextlib.closing(shard.place.open()) as source:
            opened = open_shard(source, shard.checksum)
            index = Index(source.name, "", dict(opened.entries), opened.entries, contents=[lambda: opened.data])
            if counts and shard.not_finite is None:
                return count_not_finite(index)
            Reader(index).verify(ProgressCounter())
    except (Error, OSError) as error:
        warn(f"an earlier step's shard is written anew and not linked, because it no longer reads back: {error}")
        return None
    return (shard.not_finite or 0) if counts else 0
