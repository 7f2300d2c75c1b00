"""Takes over our Accelerator in a process under check."""

from __future__ import annotations

import os
from typing import Any

from warmstart.checking import own_saves
from warmstart.runtime.checked_process import around
from warmstart.runtime.patches import Method


def take_over(module: Any) -> None:
    own_saves.cover_known_outputs()
    around(module.Accelerator, "prepare", _prepare)
    around(module.Accelerator, "save_state", _save)
    around(module.Accelerator, "load_state", _load)


def _saves_of(accelerator: Any) -> own_saves.OwnSaves:
    return own_saves.of(accelerator, lambda: accelerator._ranks.saver.wait())


def _prepare(stock: Method, accelerator: Any, *args: Any, **options: Any) -> Any:
    prepared = stock(*args, **options)
    _saves_of(accelerator).add(prepared if isinstance(prepared, tuple) else [prepared])
    return prepared


def _save(stock: Method, accelerator: Any, output_dir: Any = None, *args: Any, **options: Any) -> Any:
    if not accelerator.project_configuration.automatic_checkpoint_naming:
        with _saves_of(accelerator).saving(output_dir) as place:
            return stock(place, *args, **options)
    with _saves_of(accelerator).saving(_numbered_in(accelerator)) as place:
        return _in_project(accelerator, place, lambda: stock(None, *args, **options))


def _load(stock: Method, accelerator: Any, input_dir: Any = None, *args: Any, **options: Any) -> None:
    if input_dir is not None:
        with _saves_of(accelerator).loading(input_dir) as place:
            stock(place, *args, **options)
    elif accelerator.project_configuration.automatic_checkpoint_naming:
        with _saves_of(accelerator).loading(_numbered_in(accelerator), may_be_real=False) as place:
            _in_project(accelerator, place, lambda: stock(None, *args, **options))
    else:
        stock(None, *args, **options)


def _numbered_in(accelerator: Any) -> str:
    return os.path.join(accelerator.project_dir, "checkpoints")


def _in_project(accelerator: Any, numbered: str, call: Method) -> Any:
    project = accelerator.project_configuration
    real, project.project_dir = project.project_dir, os.path.dirname(numbered)
    try:
        return call()
    finally:
        project.project_dir = real
