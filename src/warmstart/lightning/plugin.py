"""The checkpoint plug-in that users give to a Trainer or a Fabric."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Mapping
from typing import Any

from warmstart.devices import registry
from warmstart.errors import require
from warmstart.frameworks.allocate import Allocation
from warmstart.lightning import contents, hooks
from warmstart.lightning.writer import PluginWriter
from warmstart.series.opening import Opened

__all__ = ["CheckpointIO"]


def _bases() -> list[Any]:
    """Lightning ships under two names, and each recognises only its own class."""
    packages = [name for name in ("lightning.fabric", "lightning_fabric") if name in sys.modules]
    if not packages:
        packages = [require("lightning.fabric", "lightning").__name__]
    return [importlib.import_module(f"{name}.plugins").CheckpointIO for name in packages]


class CheckpointIO(*_bases()):  # type: ignore[misc]
    """Saves atomically, with checksums and without pickle. Loads ours and existing .ckpt files, running no code.

    As with Lightning's own plug-in, a save or a removal is complete when its call returns. With `background`,
    ModelCheckpoint's periodic saves make training wait only for a copy in memory, and their files come later. Up to two
    copies are held, because it writes its top-k file and last.ckpt back to back. `compress` packs the tensors without
    loss.

    Even with `background`, a save is waited for under `save_last="link"`, a logger that uploads checkpoints, or a
    subclass of ModelCheckpoint that overrides a saving method. A hyperparameter that is code is saved by its name
    alone.

    A resumed Trainer goes on from the hook in which it saved, with its random state, its place in the data, its logged
    metrics and its pending gradients. For that, checkpoints are made after the module's `on_train_batch_end`, and a
    loader with workers, a stream, a state or a sampler of your own gets the order and the seeds of `warmstart.Batches`.
    The save before a SLURM requeue waits for the batch's end, and for up to five seconds of a validation. A save within
    that validation, or on an exception, cannot wait for other ranks. They then derive new random state, and DDP's take
    rank 0's gradients.
    """

    def __init__(self, *, background: bool = False, compress: bool = False) -> None:
        super().__init__()
        self._writer = PluginWriter(background, compress)
        hooks.install(self._writer)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        hooks.install(self._writer)  # in a rank that was spawned

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        """Save `checkpoint` to `path` in our format. Any `storage_options` raise TypeError."""
        if storage_options is not None:
            raise TypeError("warmstart takes a bucket's settings from the environment, not from storage_options")
        self._writer.save_file(contents.storable(checkpoint), path)

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        """Wait for the saves under way, and read `path` without running its code, whatever `weights_only` says.

        `map_location` is followed if it names a device, and not if it is a function or a mapping.
        """
        self._writer.ranks.saver.wait()
        device = None if callable(map_location) or isinstance(map_location, Mapping) else map_location
        with Opened(path, rank=0, keeps_configs=True) as index:
            return contents.read(index, allocation=Allocation(device=registry.device_of(device)))

    def remove_checkpoint(self, path: Any) -> None:
        """Remove the checkpoint at `path`, but only once the ones that replace it are on stable storage."""
        self._writer.remove(path)

    def teardown(self) -> None:
        """Wait for the saves under way, and give their memory back. The Trainer calls this when it ends."""
        self._writer.close()
