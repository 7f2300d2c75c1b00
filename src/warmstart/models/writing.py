"""Writes a model's folder as its library lays it out. Nothing there changes until every new file is on the disk."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field

from warmstart.core.index import Index
from warmstart.core.limits import PAGE_BYTES
from warmstart.core.model_record import DIFFUSERS, PEFT, TRANSFORMERS, Weights
from warmstart.core.source import Source
from warmstart.core.tensor import Tensor
from warmstart.engine.gather import Gatherer
from warmstart.engine.progress import Progress, ProgressCounter
from warmstart.engine.reader import Reader
from warmstart.engine.writer import FileWrite
from warmstart.errors import Error, UnsupportedError
from warmstart.formats import model_files, safetensors
from warmstart.formats.model_files import ADAPTER_CONFIG
from warmstart.formats.native import file as native
from warmstart.formats.native import folder_index
from warmstart.formats.native.folder_index import INDEX_NAME, SAVING_LOCK, SHARD_NAME
from warmstart.models.folders import Files
from warmstart.models.release import Release, WeightFiles, as_json, inside
from warmstart.saving import ownership
from warmstart.series.names import OF_A_TRAINER, TRAINER_STATE
from warmstart.series.weights import OpenedEntry
from warmstart.stores.paths import ReadablePath, StorePath

_STEMS = {TRANSFORMERS: "model", DIFFUSERS: "diffusion_pytorch_model", PEFT: "adapter_model"}
_SHARD_BYTES = {TRANSFORMERS: 50 * 10**9, DIFFUSERS: 10 * 10**9}  # as in their save_pretrained
_ENDING = r"([.-].*)?\.(safetensors|bin)(\.index(\.\w+)?\.json)?"
# What a reader would take in place of the new weights, or on top of them.
_RIVALS = {
    TRANSFORMERS: re.compile(rf"(model|pytorch_model|consolidated|adapter_model){_ENDING}|{ADAPTER_CONFIG}|\.metadata"),
    DIFFUSERS: re.compile(rf"(model|pytorch_model|diffusion_pytorch_model){_ENDING}"),
    PEFT: re.compile(rf"adapter_model{_ENDING}"),
}
_OUR_PADDING = b" " * 8  # safetensors' own writer never pads a header by as much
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
        check_is_no_checkpoint(self.folder)
        paths = [*release.weights, *(name.rpartition("/")[0] for name in release.files)]
        new = [place for place in map(self._below, sorted({"", *paths}, reverse=True)) if not place.is_folder()]
        lock = self.folder.child(SAVING_LOCK).as_lock()
        try:
            self.folder.make_folder()
            lock.acquire(wait=True)
            with contextlib.ExitStack() as drafts:
                self._write(release, drafts, lock.check)
        finally:
            lock.release(remove=True)
            for place in new:
                place.remove_folder()  # if a failure has left it empty

    def _below(self, path: str) -> StorePath:
        return self.folder.child(path) if path else self.folder

    def _write(self, release: Release, drafts: contextlib.ExitStack, check_lock: Callable[[], None]) -> None:
        total_bytes = sum(each.nbytes for part in release.weights.values() for each in part.weights.values())
        counter, gatherer = ProgressCounter(self.progress, total_bytes), Gatherer(Reader(self.index))
        commits = stage_files(self.folder, release.files, drafts)
        names: dict[str, list[str]] = {}
        for subfolder, part in release.weights.items():
            shards = _shards_of(part, self.shard_bytes)
            for name, weights in shards.items():
                write = FileWrite(
                    self._plan(weights, part), self.folder.child(inside(subfolder, name)), gatherer, counter
                )
                drafts.callback(write.abort)
                write.write()
                commits.append(write.commit)
            index = (
                {f"{_STEMS[part.library]}.safetensors.index.json": _index_of(shards, part)} if len(shards) > 1 else {}
            )
            commits += stage_files(self._below(subfolder), dict(index), drafts)
            names[subfolder] = [*shards, *index]
        check_lock()
        outdated = [
            place for path, part in release.weights.items() for place in self._make_way(path, part, names[path])
        ]
        for commit in commits:
            commit()
        for place in outdated:
            place.remove()
        self.folder.flush_folder()
        counter.finish()

    def _plan(self, weights: Weights, part: WeightFiles) -> native.FilePlan:
        metadata = {"format": "pt", **part.metadata, **self.metadata}
        if self.has_checksums and not part.metadata:  # whose reader takes every key for its own
            return native.plan_file(weights, native.Manifest(), metadata, compress=False)
        return native.plan_plain_file(weights, metadata)

    def _make_way(self, subfolder: str, part: WeightFiles, new: Collection[str]) -> list[StorePath]:
        """Set other tools' weights aside, and give those of ours that are to go once the new ones are there.

        An index goes first, so that a crash cannot leave one that names shards of two models.
        """
        folder = self._below(subfolder)
        old = sorted(rivals_in(folder, part.library), key=lambda name: not model_files.is_index(name))
        files = [name for name in old if not model_files.is_index(name)]
        is_ours = not self.is_a_source and all(name.startswith(_STEMS[part.library]) for name in old)
        if not (
            is_ours and all(_is_our_model_file(folder.child(name)) for name in files) and _holds_only_weights(folder)
        ):
            ownership.set_files_aside(folder, old)
            return []
        for name in old[: len(old) - len(files)]:
            folder.child(name).remove()
            folder.flush_folder()
        return [folder.child(name) for name in files if name not in new]


@contextlib.contextmanager
def files_beside(folder: StorePath, release: Release, *, sets_rivals_aside: bool) -> Iterator[None]:
    """Write a release's other files, once its weights have been saved in the block."""
    contents = {name: _read(each) for name, each in _wanted(folder, release.files).items()}
    yield
    with contextlib.ExitStack() as drafts:
        for commit in stage_files(folder, dict(contents), drafts):
            commit()
    if sets_rivals_aside and release.weights:
        ours = {INDEX_NAME, *(ownership.listed_shards(folder) or ())}
        rivals = [name for name in rivals_in(folder, TRANSFORMERS) if name not in ours and name not in release.files]
        ownership.set_files_aside(folder, [name for name in rivals if not SHARD_NAME.fullmatch(name)])


def rivals_in(folder: StorePath, library: str) -> list[str]:
    return [
        name for name, entry in folder.entries().items() if not entry.is_folder and _RIVALS[library].fullmatch(name)
    ]


def check_is_no_checkpoint(folder: StorePath) -> None:
    manifest = None
    with contextlib.suppress(OSError, Error):
        manifest = folder_index.read(folder.child(INDEX_NAME)).manifest
    is_a_trainers = any(name != TRAINER_STATE and folder.child(name).is_file() for name in OF_A_TRAINER)
    if is_a_trainers or (manifest is not None and manifest.step is not None):
        raise UnsupportedError(f"{folder.name} is a checkpoint that a job may resume from. Name another folder.")


def _holds_only_weights(folder: StorePath) -> bool:
    """A whole training state that was saved here is ours, and still no earlier export."""
    with contextlib.suppress(OSError, Error), OpenedEntry(folder) as index:
        return all(type(each) is Tensor for each in index.top_level.values())
    return True


def _is_our_model_file(place: ReadablePath) -> bool:
    def is_ours(source: Source) -> bool:
        header = safetensors.read_header(source)
        return native.is_ours(header) or (not len(header) % PAGE_BYTES and header.endswith(_OUR_PADDING))

    with contextlib.suppress(OSError, Error):
        return place.base_name.endswith(".safetensors") and place.read_with(is_ours)
    return False


def stage_files(folder: StorePath, files: Files, drafts: contextlib.ExitStack) -> list[Callable[[], None]]:
    """Write small files under hidden names, and give the calls that commit them."""
    commits: list[Callable[[], None]] = []
    for name, file in _wanted(folder, files).items():
        place, content = folder.child(name), _read(file)
        sink = place.create(len(content), ordered=True)
        drafts.callback(sink.abort)
        sink.write_at(0, memoryview(content))
        sink.flush()
        commits.append(sink.commit)
    return commits


def _wanted(folder: StorePath, files: Files) -> Files:
    def is_there(name: str, file: ReadablePath | bytes) -> bool:
        place = folder.child(name)
        is_itself = not isinstance(file, bytes) and file.identity() == place.identity()
        return is_itself or (name in _THE_USERS_OWN and place.is_file())

    return {name: file for name, file in files.items() if not is_there(name, file)}


def _read(file: ReadablePath | bytes) -> bytes:
    return file if isinstance(file, bytes) else file.read_with(lambda source: bytes(source.read(0, source.size_bytes)))


def _shards_of(part: WeightFiles, shard_bytes: int | None) -> dict[str, Weights]:
    """Fill shards in order, as the libraries do. A tensor that is too large gets its own, ahead of the open one."""
    most_bytes = math.inf if part.library == PEFT else shard_bytes or _SHARD_BYTES[part.library]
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
    stem, count = _STEMS[part.library], len(shards)
    if count == 1:
        return {f"{stem}.safetensors": shards[0]}
    return {f"{stem}-{number:05}-of-{count:05}.safetensors": shard for number, shard in enumerate(shards, 1)}


def _index_of(shards: dict[str, Weights], part: WeightFiles) -> bytes:
    metadata = {"total_size": sum(tensor.nbytes for tensor in part.weights.values())}
    if part.library == TRANSFORMERS:
        metadata["total_parameters"] = part.parameters or sum(math.prod(each.shape) for each in part.weights.values())
    weight_map = {name: file for file, weights in shards.items() for name in weights}
    return as_json({"metadata": metadata, "weight_map": weight_map})
