"""Takes over a Lightning Trainer or Fabric that has our plug-in, in a process under check.

The check itself resumes a Trainer. A rank that is spawned gets its Trainer by pickle, so that holds only plain notes.
"""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Any

from warmstart.checking import digests, own_saves, trial, window
from warmstart.checking.records import Chance
from warmstart.errors import require
from warmstart.runtime.checked_process import around
from warmstart.runtime.imports import after_import
from warmstart.runtime.patches import Method

_CHOSEN = "chosen"  # a file in the scratch folder, with the path of the checkpoint to resume from
_LOCAL_LOGGERS = ("CSVLogger", "TensorBoardLogger")


def take_over(module: Any) -> None:
    own_saves.cover_known_outputs()
    for trainers, fabrics in (("lightning.pytorch", "lightning.fabric"), ("pytorch_lightning", "lightning_fabric")):
        after_import(trainers, _take_over_trainers)
        after_import(fabrics, _take_over_fabrics)


def _plugin_of(owner: Any) -> Any:
    """Ours may be inside another, such as AsyncCheckpointIO."""
    plugin = getattr(owner.strategy, "_checkpoint_io", None)
    plugins = (plugin, getattr(plugin, "checkpoint_io", None))
    return next((each for each in plugins if hasattr(each, "_writer")), None)


def _take_over_trainers(package: Any) -> None:
    around(package.Trainer, "__init__", _make)
    around(package.Trainer, "fit", _fit)
    around(package.Trainer, "save_checkpoint", _save)
    around(package.callbacks.ModelCheckpoint, "setup", _set_keeper_up)
    around(package.trainer.call, "_call_callback_hooks", _call_hooks)


def _make(stock: Method, trainer: Any, *args: Any, **options: Any) -> None:
    stock(*args, **options)
    if _plugin_of(trainer) is None:
        return
    trainer._real_folder = os.path.abspath(trainer.default_root_dir)
    trainer._default_root_dir = str(trial.current().scratch_for(trainer._real_folder))
    for logger in trainer.loggers:
        if any(kind.__name__ in _LOCAL_LOGGERS for kind in type(logger).__mro__):
            logger._root_dir = logger._save_dir = trainer._default_root_dir
            logger._fs = _local_files()


def _local_files() -> Any:
    return require("fsspec", "lightning").filesystem("file")


def _in_scratch(trainer: Any, path: Any) -> str:
    """Give the place of a file or folder that the script has named."""
    folder, name = os.path.split(os.fspath(path))
    if Path(path).is_relative_to(trainer.default_root_dir):
        return str(path)
    return os.path.join(trainer.default_root_dir, digests.short(folder), name)


def _set_keeper_up(stock: Method, keeper: Any, trainer: Any, *args: Any, **options: Any) -> None:
    """Without a folder of its own it would take a logger's, which for some loggers is still the real one."""
    if hasattr(trainer, "_real_folder"):
        keeper.dirpath, keeper._fs = _in_scratch(trainer, keeper.dirpath or "checkpoints"), _local_files()
    stock(trainer, *args, **options)


def _is_checked(trainer: Any) -> bool:
    """A Tuner calls `fit` too, with a callback that ends it early."""
    is_tuning = any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks)
    return hasattr(trainer, "_real_folder") and not is_tuning


def _fit(stock: Method, trainer: Any, *args: Any, **options: Any) -> Any:
    if not _is_checked(trainer):
        return stock(*args, **options)
    arguments = dict(zip(("model", "train_dataloaders", "val_dataloaders", "datamodule", "ckpt_path"), args)) | options
    own = [keeper.dirpath for keeper in trainer.checkpoint_callbacks if getattr(keeper, "dirpath", None)]
    if trial.current().plan.resumes:
        arguments["ckpt_path"] = Path(trainer.default_root_dir, _CHOSEN).read_text()
    elif any(map(Path(arguments.get("ckpt_path") or "").resolve().parent.is_relative_to, own)):
        arguments["ckpt_path"] = None
    stock(**arguments)
    return trial.current().end()


class _Fitting:
    def __init__(self, trainer: Any) -> None:
        def state() -> dict[str, Any]:
            schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
            return {"model": trainer.lightning_module, "optimizers": trainer.optimizers, "schedulers": schedulers}

        def parts() -> dict[str, Any]:
            callbacks = {type(each).__name__: each for each in trainer.callbacks}
            return callbacks | {"train_dataloader": trainer.train_dataloader}

        wait = _plugin_of(trainer)._writer.ranks.saver.wait
        self.subject = trial.Subject(trainer._real_folder, state, wait, is_a_trainer=True)
        self.subject.holders, self.subject.more_variables = [trainer], parts
        self._trial, self._trainer, self._step = trial.current(), trainer, trainer.global_step
        self._saves: set[int] = set()
        periods = [getattr(keeper, "_every_n_train_steps", 0) for keeper in trainer.checkpoint_callbacks]
        self._every = min(filter(None, periods), default=0)
        self._is_forced = self._saves_too_seldom()
        self._trial.subjects.append(self.subject)
        self._trial.note_resume(self.subject, trainer.global_step)

    def _saves_too_seldom(self) -> bool:
        """Lightning resumes less exactly within an epoch, so a script that saves only between them is waited for."""
        keepers = self._trainer.checkpoint_callbacks
        is_by_the_clock = any(getattr(each, "_train_time_interval", None) for each in keepers)
        is_out_of_reach = bool(self._every) and not window.is_within_reach(self._every, self._trial.plan.steps)
        return not keepers or is_by_the_clock or is_out_of_reach

    def end_batch(self) -> None:
        step = self._trainer.global_step
        if step == self._step:
            return
        self._step, index = step, self._trial.index_of(step)
        chance = window.chance_of(index, index) if self._is_forced else Chance.NONE
        self._trial.mark(self.subject, step, chance, every=self._every if step % (self._every or 1) else 0)
        if self._is_forced and self._trial.is_to_save(self.subject, step):
            self._trainer.save_checkpoint("forced.ckpt")

    def note_save(self, path: str) -> None:
        step = self._trainer.global_step
        if not self._is_forced:
            self._step = step
            self._saves.add(step)
            self._trial.mark(self.subject, step, window.chance_of(len(self._saves), step - self.subject.first_step))
        if self._trial.is_to_save(self.subject, step):
            os.makedirs(self._trainer.default_root_dir, exist_ok=True)
            Path(self._trainer.default_root_dir, _CHOSEN).write_text(path)


_fittings: dict[Any, _Fitting] = {}


def _call_hooks(stock: Method, trainer: Any, hook: str, *args: Any, **options: Any) -> None:
    stock(hook, *args, **options)
    if hook == "on_train_start" and _is_checked(trainer):
        _fittings[trainer] = _Fitting(trainer)
    elif hook == "on_train_batch_end" and trainer in _fittings:
        _fittings[trainer].end_batch()


def _save(stock: Method, trainer: Any, filepath: Any, weights_only: Any = None, *args: Any, **options: Any) -> None:
    if hasattr(trainer, "_real_folder"):
        filepath = _in_scratch(trainer, filepath)
    if trainer in _fittings and not weights_only:
        _fittings[trainer].note_save(filepath)
    stock(filepath, weights_only, *args, **options)


def _take_over_fabrics(package: Any) -> None:
    for name in ("setup", "setup_module", "setup_optimizers"):
        around(package.Fabric, name, _set_up)
    around(package.Fabric, "save", functools.partial(_transfer, own_saves.OwnSaves.saving))
    around(package.Fabric, "load", functools.partial(_transfer, own_saves.OwnSaves.loading))


def _saves_of(fabric: Any) -> own_saves.OwnSaves | None:
    plugin = _plugin_of(fabric)
    return None if plugin is None else own_saves.of(fabric, plugin._writer.ranks.saver.wait)


def _set_up(stock: Method, fabric: Any, *args: Any, **options: Any) -> Any:
    prepared = stock(*args, **options)
    if (saves := _saves_of(fabric)) is not None:
        saves.add(prepared if isinstance(prepared, tuple) else [prepared])
    return prepared


def _transfer(way: Method, stock: Method, fabric: Any, path: Any, *args: Any, **options: Any) -> Any:
    if (saves := _saves_of(fabric)) is None:
        return stock(path, *args, **options)
    with way(saves, path) as place:
        return stock(place, *args, **options)
