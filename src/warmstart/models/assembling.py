"""Turns the sources of an export into a release."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field

from warmstart.core.dtype import DType
from warmstart.core.index import Index
from warmstart.core.patterns import Patterns
from warmstart.errors import MismatchError, listing, printable, warn
from warmstart.models import adapters, naming, other_files
from warmstart.models.finding import find_model
from warmstart.models.folders import ModelFolder
from warmstart.models.pipelines import trained_parts
from warmstart.models.release import Release, release_of
from warmstart.models.source import Model, Source
from warmstart.series.opening import Opened
from warmstart.stores.paths import ReadablePath


@dataclass
class Assembly:
    held: contextlib.ExitStack  # keeps the sources open
    target: ModelFolder
    base: ModelFolder | None
    merge: bool
    dtype: DType | None
    excluded: Patterns
    _sources: list[Source] = field(default_factory=list)

    def open(self, location: object) -> Source:
        self.held.enter_context(opened := Opened(location))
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
        is_the_base = self.base is not None and self.base.place.identity() == folder.identity()
        return is_the_base or any(source.lies_in(folder) for source in self._sources)

    def release_of(self, source: Source, at: str | None) -> Release:
        parts, base = source.index.details.parts or [], self.base
        if at in parts:
            source, at = source.of_part(str(at)), None
        elif parts and not at:
            return self._pipeline(source, {})
        if base is None or not base.is_a_pipeline:
            return self._of_a_model(find_model(source, at, base, self.excluded), base, merges=self.merge)
        models = trained_parts(source, at, base, self.excluded)
        if not self.merge and any(model.record.adapters for model in models.values()):
            model = next(iter(models.values())) if len(models) == 1 else find_model(source, at, None, self.excluded)
            return self._of_a_model(model, None, merges=False)
        merged = [part for part, model in models.items() if model.record.adapters] or list(models)
        own = {
            part: self._of_a_model(model, base.below(part), merges=self.merge and part in merged)
            for part, model in models.items()
        }
        return self._pipeline(self.open(base.place), own)

    def _pipeline(self, source: Source, replaced: dict[str, Release]) -> Release:
        assert source.home is not None
        is_in_place = self.dtype is None and source.lies_in(self.target.place)
        release = Release(files=source.home.other_files())
        for part in source.index.details.parts or ():
            if part in replaced:
                release.add(part, replaced[part])
            elif not is_in_place:
                release.add(part, self._of_a_model(find_model(source.of_part(part), None, None), None, merges=False))
        return release

    def _of_a_model(self, model: Model, base: ModelFolder | None, *, merges: bool) -> Release:
        if merges:
            model = adapters.merged(model, self._weights_beneath(model, base), self.dtype)
        if self.dtype is not None and self.dtype.itemsize < 4:
            model = naming.described(model)
        release = release_of(model, self.dtype, other_files.for_an_export(model, base, self.target))
        _warn_of_absent_code(model, release)
        return release

    def _weights_beneath(self, model: Model, base: ModelFolder | None) -> Model | None:
        if not model.record.adapters:
            raise MismatchError(f"{model.source.name} has no adapter to merge. Export it without merge.")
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
