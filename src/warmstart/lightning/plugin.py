"""A checkpoint plug-in for Lightning's Trainer and Fabric: `Trainer(plugins=[CheckpointIO()])`."""

from __future__ import annotations

import importlib
import sys
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from warmstart.api.loading import load
from warmstart.api.saving import save, save_queued
from warmstart.engine.saver import Saver
from warmstart.errors import UnsupportedError, listing, require, warn
from warmstart.frameworks.python import CODE_PREFIX, is_stateful, type_name
from warmstart.model.tree import Opaque
from warmstart.state.capture import capture
from warmstart.stores import locate
from warmstart.stores.local import LocalPath

__all__ = ["CheckpointIO"]

_HYPERPARAMETERS = ("hyper_parameters", "hparams_type", "datamodule_hyper_parameters", "datamodule_hparams_type")


def _bases() -> list[Any]:
    """Lightning ships under two names, and each recognises only its own class."""
    packages = [name for name in ("lightning.fabric", "lightning_fabric") if name in sys.modules]
    if not packages:
        packages = [require("lightning.fabric", "lightning").__name__]
    return [importlib.import_module(f"{name}.plugins").CheckpointIO for name in packages]


class CheckpointIO(*_bases()):  # type: ignore[misc]
    """Saves atomically, with checksums and without pickle. Loads ours and existing .ckpt files, running no code.

    With `background`, training waits only for a copy in memory. Up to two copies are held, because
    ModelCheckpoint writes its top-k file and last.ckpt back to back.
    """

    def __init__(self, *, background: bool = True, compress: bool = False) -> None:
        super().__init__()
        self._background, self._compress = background, compress
        self._saver = Saver()
        self._saves: deque[Any] = deque(maxlen=2)

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if storage_options is not None:
            raise TypeError("warmstart takes a bucket's settings from the environment, not from storage_options")
        lost: list[str] = []
        state = {
            key: _storable(item, key, lost) if key in _HYPERPARAMETERS else item for key, item in checkpoint.items()
        }
        if lost := [name for name in lost if not name.endswith("hparams_type")]:
            warn(f"the hyperparameters {listing(lost)} are code, so only their class names are saved.")
        target = locate.folder_of(path)
        if isinstance(target, LocalPath):
            target = LocalPath(target.path, through_link=False)  # last.ckpt may be Lightning's link to an older file
            target.parent().make_folder()  # for the link that it makes as soon as this returns
        path = target
        if not self._background:
            save(state, path, compress=self._compress)
            return
        while self._saves and (len(self._saves) == 2 or self._saves[0].done()):
            self._saver.settle(self._saves.popleft())
        self._saves.append(save_queued(self._saver, state, path, compress=self._compress))
        self._saver.raise_unseen(but=[self._saves[-1]])

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        self._saver.wait()
        device = None if callable(map_location) or isinstance(map_location, Mapping) else map_location
        return {
            key: _as_plain(item) if key in _HYPERPARAMETERS else item for key, item in load(path, device=device).items()
        }

    def remove_checkpoint(self, path: Any) -> None:
        """Remove an old checkpoint, but only once the ones that replace it are on stable storage."""
        place = locate.folder_of(locate.anchored(path))
        if self._saves:
            self._saver.follow(list(self._saves), place.remove, place)
        else:
            place.remove()

    def teardown(self) -> None:
        """Wait for the saves under way. The Trainer calls this when it ends; under Fabric, exit does."""
        self._saves.clear()
        self._saver.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_saves": deque(maxlen=2)}  # spawned ranks get a copy of the plug-in


def _storable(value: Any, path: str, lost: list[str]) -> Any:
    """Keep what a config object holds. Resuming needs no hyperparameter, so code in one must not stop a save."""
    if not is_stateful(value):
        if isinstance(value, Mapping):
            return {key: _storable(item, f"{path}.{key}", lost) for key, item in value.items()}
        try:
            capture(value)
        except UnsupportedError:
            if isinstance(value, Sequence):
                return [_storable(item, f"{path}.{at}", lost) for at, item in enumerate(value)]
        else:
            return value
    lost.append(path)
    return Opaque(CODE_PREFIX + type_name(value) if hasattr(value, "__qualname__") else type_name(type(value)))


def _as_plain(value: Any) -> Any:
    """Turn the dict subclasses of an existing .ckpt into dicts."""
    if isinstance(value, Opaque) and isinstance(value.items, dict):
        value = value.items
    return {key: _as_plain(item) for key, item in value.items()} if type(value) is dict else value
