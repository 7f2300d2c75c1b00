"""Notes the models of a live module in its captured state_dict."""

from __future__ import annotations

import contextlib
import copy
import sys
import weakref
from typing import Any, NamedTuple

from msgspec.structs import replace

from warmstart.core import secrets
from warmstart.core.model_record import NAMES, RECORD, ModelRecord, digest_of_names, entries_under
from warmstart.core.tree import Node, is_mapping
from warmstart.frameworks.pretrained import table
from warmstart.runtime.quiet import without_warnings


class _Described(NamedTuple):
    settings: object
    text: str


_described: weakref.WeakKeyDictionary[Any, _Described] = weakref.WeakKeyDictionary()


def note_models(module: Any, saved: Node) -> None:
    metadata: Any = getattr(saved, "_metadata", None)
    if not (is_mapping(saved) and metadata and any(map(sys.modules.get, table.MODULES))):
        return
    for name, model in table.models_in(module):
        # A config may hold anything, and one that its own library could not write is no reason to lose a save.
        with contextlib.suppress(Exception):
            metadata[name].update({RECORD: _text_of(model), NAMES: digest_of_names(entries_under(saved, name))})


def _text_of(model: Any) -> str:
    """Describing a model takes milliseconds, so it is done again only if its settings have changed."""
    base = model.get_base_model() if table.is_peft_model(model) else model
    library = table.library_of(base)
    adapters = None
    if table.has_adapters(model):
        from warmstart.frameworks.pretrained import peft

        adapters = [model.peft_config, peft.active_in(model), peft.merged_in(model)]
    settings = [library and library.settings_of(base), adapters]
    if (known := _described.get(model)) is None or known.settings != settings:
        with without_warnings():
            record = ModelRecord() if library is None else library.describe(base)
            if adapters is not None:
                record = peft.with_adapters(record, model)
        record = replace(record, config=_without_secrets(record.config), adapters=_without_secrets(record.adapters))
        known = _described[model] = _Described(copy.deepcopy(settings), record.encoded())
    return known.text


def _without_secrets(value: Any) -> Any:
    """Go only by a text's form. To a config, `token` and `PASSWORD` are ordinary names."""
    if isinstance(value, dict):
        return {key: _without_secrets(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_secrets, value))
    return secrets.hidden_by_form(value) if isinstance(value, str) else value
