"""export."""

from __future__ import annotations

import contextlib
import errno
import os
import re
from collections.abc import Mapping

from warmstart.api.saving import step_noted_in
from warmstart.api.target import check_whose_options
from warmstart.core.dtype import DType
from warmstart.core.index import Index
from warmstart.core.patterns import Globs, Patterns
from warmstart.engine.progress import Progress
from warmstart.errors import MismatchError, UnsupportedError, listing, printable, warn
from warmstart.formats import flat
from warmstart.models import adapters, naming
from warmstart.models.finding import find_model
from warmstart.models.folders import ModelFolder, folder_at
from warmstart.models.release import Release, release_of
from warmstart.models.source import Model, Source
from warmstart.models.writing import FolderWriter
from warmstart.saving.content import SaveOptions
from warmstart.series.opening import Opened
from warmstart.stores import locate, underway
from warmstart.stores.locate import Location, with_options
from warmstart.stores.paths import ReadablePath, StorageOptions
from warmstart.transforms import casting

_HUB_NAME = re.compile(r"(\w[\w.-]*)/\w[\w.-]*")


def export(
    source: Location,
    target: Location,
    *,
    at: str | None = None,
    base: Location | None = None,
    merge: bool = False,
    dtype: object = None,
    shard_bytes: int | None = None,
    exclude: Globs = (),
    metadata: Mapping[str, str] | None = None,
    progress: Progress | None = None,
    storage_options: StorageOptions | None = None,
) -> None:
    """Stream the model in the checkpoint at `source` to the folder `target`, as its `save_pretrained` would write it.

    It is for models of transformers, diffusers and peft. A run, a feed or a trainer's folder stands for its newest
    step. The model is found by itself, and `at` names its branch if there are several.

    `base` is the folder, the URL or the Hub name of the model that training started from. It gives the tokenizer and
    the other small files, and the config if the checkpoint has none. An adapter is written as peft writes it, unless
    `merge` folds it into the weights beneath it. Those come from the checkpoint if it has them, and else from `base`.

    `dtype` rounds the weights, and the config follows. `shard_bytes` is the largest size of a file, by default the
    library's own. `exclude` is globs over names that are no part of the model. `metadata` goes into each file's header,
    and nothing of the source's does. `progress` and `storage_options` are as in `save`.

    Raises MismatchError if the model cannot be found, does not fit its config, differs among the ranks that saved it,
    or has a value that `dtype` cannot hold. Nothing in `target` changes until all the new files are on the disk.
    """
    check_whose_options([source, target, base], storage_options)
    options = SaveOptions(dict(metadata or {}), shard_bytes=shard_bytes)
    folder = locate.folder_of(with_options(target, storage_options))
    if folder.is_file() or folder.base_name.endswith((".safetensors", ".pt", ".bin", ".gguf", ".onnx")):
        raise UnsupportedError(f"export writes a folder, and {folder.name} names a file. For one file, use convert.")
    result_dtype = _loadable(dtype)
    underway.settle(folder)
    with contextlib.ExitStack() as held:
        exporting = _Exporting(held, _base_folder(base, storage_options), merge, result_dtype, Patterns(exclude))
        release = exporting.release_of(exporting.open(with_options(source, storage_options)), at)
        for part in release.weights.values():
            flat.plain(dict(part.weights), part.weights)  # raises for a dtype that safetensors lacks
        writer = FolderWriter(
            folder, exporting.index(), shard_bytes, progress, options.metadata | step_noted_in(folder)
        )
        writer.is_a_source = exporting.reads_from(folder)
        writer.write(release)


def _loadable(dtype: object) -> DType | None:
    found = None if dtype is None else casting.floating_dtype(dtype)
    if found is not None and found.itemsize == 1:
        raise UnsupportedError(
            f"a model in {found} needs scales, which a cast does not make. Export it in bfloat16, and quantize that."
        )
    return found


def _base_folder(base: Location | None, options: StorageOptions | None) -> ModelFolder | None:
    if base is None:
        return None
    named = _HUB_NAME.fullmatch(base) if isinstance(base, str) else None
    location = f"hf://{base!s}" if named and not os.path.exists(named[1]) else base
    if (place := locate.readable_of(with_options(location, options))) is None:
        raise TypeError("base is a model's folder, its URL or its name on the Hub, and not a file object")
    folder = folder_at(place.parent() if place.is_file() else place)
    if not folder.listing.entries:
        raise FileNotFoundError(errno.ENOENT, "No model is there. For one on the Hub, write hf://org/model", place.path)
    return folder


class _Exporting:
    """The sources of one export, and how it turns their models into a release."""

    def __init__(
        self, held: contextlib.ExitStack, base: ModelFolder | None, merge: bool, dtype: DType | None, excluded: Patterns
    ) -> None:
        self._held, self._base, self._merge, self._dtype, self._excluded = held, base, merge, dtype, excluded
        self._sources: list[Source] = []

    def open(self, location: object) -> Source:
        self._held.enter_context(opened := Opened(location))
        self._sources.append(Source.of(opened))
        return self._sources[-1]

    def index(self) -> Index:
        """Stand for all the sources, each of which has the checksums beside it tested."""
        indexes = [source.index for source in self._sources]
        for index in indexes:
            if index.check_files is not None:
                index.check_files()
        whole = Index.of(indexes[0].name, indexes[0].format, None, *indexes)
        whole.tensors = {name: tensor for index in reversed(indexes) for name, tensor in index.tensors.items()}
        return whole

    def reads_from(self, folder: ReadablePath) -> bool:
        is_the_base = self._base is not None and self._base.place.identity() == folder.identity()
        return is_the_base or any(source.lies_in(folder) for source in self._sources)

    def release_of(self, source: Source, at: str | None) -> Release:
        parts = source.index.details.parts or []
        if at in parts:
            source, at = source.of_part(str(at)), None
        elif parts and not at:
            return self._pipeline(source, {})
        if self._base is None or not self._base.is_a_pipeline:
            return self._of_model(source, at, self._base)
        part = self._part_for(source, at, self._base)
        own = self._of_model(source, at, self._base.below(part))
        is_an_adapter = any(each.library == "peft" for each in own.weights.values())
        return own if is_an_adapter else self._pipeline(self.open(self._base.place), {part: own})

    def _pipeline(self, source: Source, replaced: dict[str, Release]) -> Release:
        assert source.home is not None
        release = Release(files=source.home.other_files())
        for part in source.index.details.parts or ():
            model = None if part in replaced else find_model(source.of_part(part), None, None)
            release.add(part, replaced[part] if model is None else self._release_of(model, None))
        return release

    def _part_for(self, source: Source, at: str | None, pipeline: ModelFolder) -> str:
        """Find the part of a pipeline that a model takes the place of: by its name in the state, or by its fit."""
        fitting: dict[str, Model] = {}
        errors = []
        for part in pipeline.parts():
            folder = pipeline.below(part)
            if folder.library_of_the_config:
                try:
                    model = find_model(source, at, folder, self._excluded)
                except MismatchError as error:
                    errors.append(error)
                    continue
                if all(
                    model.record.config.get(key) == folder.config.get(key) for key in ("_class_name", "architectures")
                ):
                    fitting[part] = model
        if at in fitting or len(fitting) == 1:
            return str(at) if at in fitting else next(iter(fitting))
        if errors and len(set(map(str, errors))) == 1:
            raise errors[0]
        raise MismatchError(
            f"the model in {source.name} fits {listing(fitting) or 'no part'} of the pipeline {pipeline.place.name}. "
            "Pass one part's own folder as `base`. Nothing was written."
        )

    def _of_model(self, source: Source, at: str | None, base: ModelFolder | None) -> Release:
        model = find_model(source, at, base, self._excluded)
        if self._merge:
            model = adapters.merged(model, self._weights_beneath(model, base), self._dtype)
        release = self._release_of(model, base)
        _warn_of_absent_code(model, release)
        return release

    def _release_of(self, model: Model, base: ModelFolder | None) -> Release:
        is_rounded = self._dtype is not None and self._dtype.itemsize < 4
        return release_of(naming.described(model) if is_rounded else model, self._dtype, base)

    def _weights_beneath(self, model: Model, base: ModelFolder | None) -> Model | None:
        if not model.record.adapters:
            raise MismatchError(f"{model.source.name} has no adapter with a config to merge. Export it without merge.")
        if not adapters.needs_its_base(model):
            return None
        if base is None:
            origin = next(iter(model.record.adapters.values())).get("base_model_name_or_path")
            hint = f" Its config names {printable(origin)!r}." if origin else ""
            raise MismatchError(
                f"{model.source.name} lacks the weights that its adapter adds to, or has them quantized. Pass `base`, "
                f"the model that it started from.{hint} Nothing was written."
            )
        return find_model(self.open(base.place), None, None)


def _warn_of_absent_code(model: Model, release: Release) -> None:
    auto_map = {} if model.record.adapters else model.record.config.get("auto_map") or {}
    modules = {each.partition(".")[0] for each in auto_map.values() if isinstance(each, str) and "--" not in each}
    if absent := [f"{module}.py" for module in sorted(modules) if f"{module}.py" not in release.files]:
        warn(f"the config names code in {listing(absent)}, which no checkpoint holds. Pass a `base` that has it.")
