"""Finds the parts of a diffusers pipeline that a checkpoint's models take the place of."""

from __future__ import annotations

from warmstart.core.model_record import Config
from warmstart.core.patterns import Patterns
from warmstart.errors import MismatchError, listing
from warmstart.models.finding import bare, find_model
from warmstart.models.folders import ModelFolder
from warmstart.models.source import Model, Source


def trained_parts(source: Source, at: str | None, pipeline: ModelFolder, excluded: Patterns) -> dict[str, Model]:
    """Each model that the state calls by a part's name is that part. `at` names one more, or another for a part."""
    parts = [part for part in pipeline.parts() if pipeline.below(part).library_of_the_config]
    paths = [bare(each.path) for each in source.records]
    named = {path: find_model(source, path, pipeline.below(path), excluded) for path in paths if path in parts}
    if at in named or (at is None and named and named.keys() >= set(paths)):
        return named
    fitting: dict[str, Model] = {}
    errors = []
    for part in parts:
        folder = pipeline.below(part)
        try:
            model = find_model(source, at, folder, excluded)
        except MismatchError as error:
            errors.append(error)
            continue
        if _class_in(model.record.config) == _class_in(folder.config):
            fitting[part] = model
    if at in fitting:
        return named | {str(at): fitting[str(at)]}
    if len(fitting) == 1:
        return named | fitting
    if errors and len(set(map(str, errors))) == 1:
        raise errors[0]
    raise MismatchError(
        f"the model in {source.name} fits {listing(fitting) or 'no part'} of the pipeline {pipeline.place.name}. "
        "Pass one part's own folder in its place. Nothing was written."
    )


def _class_in(config: Config) -> object:
    return config.get("_class_name") or config.get("architectures")
