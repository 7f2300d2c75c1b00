"""Chooses the tokenizer and the other small files of an export."""

from __future__ import annotations

import contextlib

from warmstart.core.model_record import Config
from warmstart.errors import MismatchError
from warmstart.formats.model_files import CONFIG
from warmstart.models.folders import OF_A_TOKENIZER, Files, ModelFolder, folder_at
from warmstart.models.source import Model, Source


def for_an_export(model: Model, base: ModelFolder | None, target: ModelFolder) -> Files:
    """What lies beside the checkpoint comes first, then a tokenizer in its run's folder, and then the base's files."""
    home = model.source.home
    own = _overlaid(_of_the_run(model.source), {} if home is None else home.other_files(is_of_training=True))
    if base is None:
        return own
    files = base.other_files()
    if base.tokenizer and not any(map(OF_A_TOKENIZER.fullmatch, own)):
        config = model.record.config
        ours, theirs = _vocabulary_of(config), _vocabulary_of(base.config)
        is_resized = None not in (ours, theirs) and ours != theirs
        is_of_this_model = target.config.get("model_type") == config.get("model_type")
        if target.tokenizer and (not target.has(CONFIG) or (is_resized and is_of_this_model)):
            own |= target.tokenizer  # which the user has put there for this model
        elif is_resized:
            raise MismatchError(
                f"the model has {ours} tokens, and the only tokenizer is that of {base.place.name}, which has "
                f"{theirs}. Save the one that training used, even if it is that same one, to {target.place.name} or "
                "to the run's folder, and export again. Nothing was written."
            )
    return _overlaid(files, own)


def _overlaid(files: Files, others: Files) -> Files:
    """Half of one tokenizer must never be read with another."""
    if any(map(OF_A_TOKENIZER.fullmatch, others)):
        files = {name: each for name, each in files.items() if not OF_A_TOKENIZER.fullmatch(name)}
    return files | others


def _of_the_run(source: Source) -> Files:
    folders = source.opened.folders
    if not folders or source.index.details.step is None or not folders[0].can_list:
        return {}
    with contextlib.suppress(OSError):  # the folder above a step may be closed to us
        return folder_at(folders[0] if len(folders) > 1 else folders[0].parent()).tokenizer
    return {}


def _vocabulary_of(config: Config) -> int | None:
    size = config.get("vocab_size") or (config.get("text_config") or {}).get("vocab_size")
    return size if type(size) is int else None
