"""Writes a model's folder as its library lays it out. Nothing there changes until every new file is on the disk."""

from __future__ import annotations

import contextlib
import math
import posixpath
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from warmstart.core.index import Index
from warmstart.core.model_record import DIFFUSERS, TRANSFORMERS, Weights
from warmstart.engine.gather import Gatherer
from warmstart.engine.progress import Progress, ProgressCounter
from warmstart.engine.reader import Reader
from warmstart.engine.writer import FileWrite
from warmstart.formats.native import file as native
from warmstart.formats.native.folder_index import SAVING_LOCK
from warmstart.models import replacing
from warmstart.models.folders import Files, contents_of
from warmstart.models.release import Release, WeightFiles, as_json, inside
from warmstart.models.replacing import STEMS
from warmstart.stores.locks import Lock
from warmstart.stores.paths import ReadablePath, StorePath

_SHARD_BYTES = {TRANSFORMERS: 50 * 10**9, DIFFUSERS: 10 * 10**9}  # as in their save_pretrained
_THE_USERS_OWN = ("README.md",)  # kept if the folder has one


@dataclass
class FolderWriter:
    folder: StorePath
    index: Index  # that the weights are read from
    shard_bytes: int | None = None
    progress: Progress | None = None
    metadata: Mapping[str, str] = field(default_factory=dict)
    has_checksums: bool = False
    is_a_source: bool = False  # then even our own files there are only set aside

    def write(self, release: Release) -> None:
        replacing.check_is_no_checkpoint(self.folder)
        paths = [*release.weights, *(name.rpartition("/")[0] for name in release.files)]
        new = [place for place in map(self._below, sorted({"", *paths}, reverse=True)) if not place.is_folder()]
        lock = self.folder.child(SAVING_LOCK).as_lock()
        try:
            self.folder.make_folder()
            lock.acquire(wait=True)
            with contextlib.ExitStack() as drafts:
                self._write(release, drafts, lock)
        finally:
            lock.release(remove=True)
            for place in new:
                place.remove_folder()  # if a failure has left it empty

    def _below(self, path: str) -> StorePath:
        return self.folder.child(path) if path else self.folder

    def _write(self, release: Release, drafts: contextlib.ExitStack, lock: Lock) -> None:
        parts = [(path, each) for path, part in release.weights.items() for each in (part, part.again) if each]
        total_bytes = sum(tensor.nbytes for _, part in parts for tensor in part.weights.values())
        counter, gatherer = ProgressCounter(self.progress, total_bytes), Gatherer(Reader(self.index))
        commits = _staged(self.folder, release.files, drafts)
        for subfolder, part in parts:
            shards = _shards_of(part, self.shard_bytes)
            for name, weights in shards.items():
                path = inside(subfolder, name)
                write = FileWrite(self._plan(weights, part), self.folder.child(path), gatherer, counter)
                drafts.callback(write.abort)
                write.write()
                commits[path] = write.commit
            if len(shards) > 1:
                path = inside(subfolder, f"{STEMS[part.library]}.safetensors.index.json")
                commits.update(_staged(self.folder, {path: _index_of(shards, part)}, drafts))

        lock.check()
        replacing.set_another_tokenizer_aside(self.folder, release.files)
        outdated = []
        for subfolder, part in release.weights.items():
            new = [path.removeprefix(f"{subfolder}/") for path in commits if posixpath.dirname(path) == subfolder]
            outdated += replacing.make_way(self._below(subfolder), part.library, new, is_a_source=self.is_a_source)
        for commit in commits.values():
            commit()
        for place in outdated:
            place.remove()
            place.parent().flush_folder()
        counter.finish()

    def _plan(self, weights: Weights, part: WeightFiles) -> native.FilePlan:
        metadata = {"format": "pt", **part.metadata, **self.metadata}
        if self.has_checksums and not part.metadata:  # whose reader takes every key for its own
            return native.plan_file(weights, native.Manifest(), metadata, compress=False)
        return native.plan_plain_file(weights, metadata)


@contextlib.contextmanager
def files_beside(folder: StorePath, files: Files) -> Iterator[None]:
    """Write a model's other files, once its weights have been saved in the block."""
    contents: Files = {name: contents_of(each) for name, each in _wanted(folder, files).items()}
    yield
    replacing.set_another_tokenizer_aside(folder, files)
    with contextlib.ExitStack() as drafts:
        for commit in _staged(folder, contents, drafts).values():
            commit()


def _staged(folder: StorePath, files: Files, drafts: contextlib.ExitStack) -> dict[str, Callable[[], None]]:
    """Write small files under hidden names, and give the call that commits each."""
    commits: dict[str, Callable[[], None]] = {}
    for name, file in _wanted(folder, files).items():
        content = contents_of(file)
        sink = folder.child(name).create(len(content), ordered=True)
        drafts.callback(sink.abort)
        sink.write_at(0, memoryview(content))
        sink.flush()
        commits[name] = sink.commit
    return commits


def _wanted(folder: StorePath, files: Files) -> Files:
    def is_there(name: str, file: ReadablePath | bytes) -> bool:
        place = folder.child(name)
        is_itself = not isinstance(file, bytes) and file.identity() == place.identity()
        return is_itself or (name in _THE_USERS_OWN and place.is_file())

    return {name: file for name, file in files.items() if not is_there(name, file)}


def _shards_of(part: WeightFiles, shard_bytes: int | None) -> dict[str, Weights]:
    """Fill shards in order, as the libraries do. A tensor that is too large gets its own, ahead of the open one."""
    most_bytes = (shard_bytes or _SHARD_BYTES[part.library]) if part.library in _SHARD_BYTES else math.inf
    shards: list[Weights] = []
    filling: Weights = {}
    filled_bytes = 0
    for names in part.groups or [[name] for name in part.weights]:
        group = {name: part.weights[name] for name in names}
        nbytes = sum(tensor.nbytes for tensor in group.values())
        if nbytes > most_bytes:
            shards.append(group)
            continue
        if filled_bytes + nbytes > most_bytes:
            shards.append(filling)
            filling, filled_bytes = {}, 0
        filling.update(group)
        filled_bytes += nbytes
    shards += [filling] if filling or not shards else []
    stem, count = STEMS[part.library], len(shards)
    if count == 1:
        return {f"{stem}.safetensors": shards[0]}
    return {f"{stem}-{number:05}-of-{count:05}.safetensors": shard for number, shard in enumerate(shards, 1)}


def _index_of(shards: dict[str, Weights], part: WeightFiles) -> bytes:
    metadata = {"total_size": sum(tensor.nbytes for tensor in part.weights.values())}
    if part.library == TRANSFORMERS:
        metadata["total_parameters"] = part.parameters or sum(math.prod(each.shape) for each in part.weights.values())
    weight_map = {name: file for file, weights in shards.items() for name in weights}
    return as_json({"metadata": metadata, "weight_map": weight_map})
