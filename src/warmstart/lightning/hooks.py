"""Wraps the few methods of Lightning that a plug-in cannot reach, for as long as one of ours lives.

The sharded strategies never call a plug-in, and it is not told why it saves or loads. Nor is it told whose it is, so
the classes are patched. For a Trainer or a Fabric without it, each method passes its call on as it came.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable
from typing import Any

from packaging.version import Version

from warmstart.errors import UnsupportedError
from warmstart.lightning import fabric, finding_data, following, loaders, recording, resuming, schedulers, sharded
from warmstart.lightning.writer import PluginWriter
from warmstart.runtime import patches
from warmstart.runtime.patches import Method
from warmstart.stores import locate, underway

Finder = Callable[..., object]  # is given a method's object and arguments, and gives None if they are not ours

_PACKAGES = {"lightning.pytorch": "lightning.fabric", "pytorch_lightning": "lightning_fabric"}
_SAVING_METHODS = ("_save", "_update", "on_")  # by prefix
_OLDEST = "2.5.5"


def install(writer: PluginWriter) -> None:
    user = patches.user_for(writer)
    for trainers, fabrics in _PACKAGES.items():
        if (package := sys.modules.get(trainers)) is not None:
            _install_in_trainer(user, package.strategies)
            _install_for_resuming(user, package)
            if writer.background:
                _install_for_background(user, package)
        if (package := sys.modules.get(fabrics)) is not None:
            _install_in_fabric(user, package.strategies)
            _wrap(user, package.Fabric, "save", fabric.save, _writer_behind)
            _wrap(user, package.Fabric, "load", fabric.load, _writer_behind)


def _install_in_trainer(user: Hashable, strategies: Any) -> None:
    for kind in (strategies.ModelParallelStrategy, strategies.FSDPStrategy):
        _wrap(user, kind, "save_checkpoint", sharded.save_for_trainer)
        _wrap(user, kind, "load_checkpoint", sharded.load_for_trainer)
    _wrap(user, strategies.DeepSpeedStrategy, "save_checkpoint", sharded.let_trainer_save)
    _wrap(user, strategies.DeepSpeedStrategy, "load_checkpoint", sharded.check_and_load)


def _install_for_resuming(user: Hashable, package: Any) -> None:
    if Version(package.__version__) < Version(_OLDEST):
        raise UnsupportedError(
            f"Lightning {package.__version__} would not resume a job exactly. Upgrade it to {_OLDEST} or later."
        )
    connector = package.trainer.connectors.checkpoint_connector._CheckpointConnector
    loops, calls = package.loops, package.trainer.call
    for owner, name, ours in (
        (loops._FitLoop, "run", following.train),
        (loops._TrainingEpochLoop, "advance", following.train_a_batch),
        (loops._TrainingEpochLoop, "on_advance_end", following.end_a_batch),
        (loops._EvaluationLoop, "setup_data", following.set_up_validation),
        (loops._FitLoop, "on_advance_end", following.end_an_epoch),
        (calls, "_call_callback_hooks", following.call_callbacks),
        (calls, "_call_lightning_module_hook", functools.partial(following.call_module, calls)),
        (package.Trainer, "save_checkpoint", recording.save),
        (connector, "dump_checkpoint", recording.add_to_checkpoint),
        (connector, "restore_training_state", resuming.take_from_checkpoint),
        (connector, "restore_lr_schedulers", schedulers.restore_for_trainer),
        (connector, "restore", resuming.restore_for_tuner),
        (loops._FitLoop, "setup_data", finding_data.make_loaders),
        (loops._FitLoop, "_load_combined_loader_states", finding_data.keep_loaders),
        (loops._FitLoop, "reset", resuming.begin_fit),
        (loops._FitLoop, "on_advance_start", resuming.begin_epoch),
        (loops._TrainingEpochLoop, "reset", resuming.clear_counters),
        (loops._TrainingEpochLoop, "on_run_start", resuming.begin_batches),
    ):
        _wrap(user, owner, name, ours, _writer_behind)
    _wrap(user, package.utilities.CombinedLoader, "__iter__", loaders.begin_epoch, loaders.loaders_of)
    _wrap(user, package.utilities.CombinedLoader, "reset", loaders.end, loaders.loaders_of)


def _install_in_fabric(user: Hashable, strategies: Any) -> None:
    for kind in (strategies.ModelParallelStrategy, strategies.FSDPStrategy):
        patches.apply(user, kind, "checkpoint_io", _accepting_our_plugin)
        _wrap(user, kind, "save_checkpoint", sharded.save_for_fabric)
        _wrap(user, kind, "load_checkpoint", sharded.load_for_fabric)
    _wrap(user, strategies.DeepSpeedStrategy, "save_checkpoint", sharded.let_fabric_save)
    _wrap(user, strategies.DeepSpeedStrategy, "load_checkpoint", sharded.check_and_load)


def _install_for_background(user: Hashable, package: Any) -> None:
    def find(*arguments: object) -> PluginWriter | None:
        trainer: Any = next((each for each in arguments if isinstance(each, package.Trainer)), None)
        writer = _writer_in(getattr(trainer, "strategy", None))
        return writer if writer is not None and writer.background else None

    _wrap(user, package.Trainer, "_teardown", _end_together, find)
    _wrap(user, package.callbacks.ModelCheckpoint, "_save_checkpoint", _save_periodically, find)
    _wrap(user, package.callbacks.ModelCheckpoint, "file_exists", _exists_by_now, find)


def _writer_of(plugin: object) -> PluginWriter | None:
    writer = getattr(plugin, "_writer", None)
    return writer if isinstance(writer, PluginWriter) else None


def _writer_in(strategy: object, *_: object) -> PluginWriter | None:
    return _writer_of(getattr(strategy, "_checkpoint_io", None))


def _writer_behind(owner: object, *_: object) -> PluginWriter | None:
    """`owner` is a Fabric, a Trainer or a part of one. Our plug-in may be inside another, such as AsyncCheckpointIO."""
    strategy = getattr(getattr(owner, "trainer", owner), "strategy", None)
    plugin = getattr(strategy, "_checkpoint_io", None)
    return _writer_of(plugin) or _writer_of(getattr(plugin, "checkpoint_io", None))


def _wrap(user: Hashable, kind: object, name: str, ours: Method, find: Finder = _writer_in) -> None:
    """`ours` is given what was found and the stock method, bound, and then the method's own object and arguments."""

    def around(stock: Method) -> Method:
        @functools.wraps(stock)
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            if (found := find(self, *args, *kwargs.values())) is None:
                return stock(self, *args, **kwargs)
            return ours(found, functools.partial(stock, self), self, *args, **kwargs)

        return method

    patches.apply(user, kind, name, around)


def _accepting_our_plugin(stock: Any) -> property:
    """Fabric's sharded strategies refuse every plug-in."""

    def get(strategy: Any) -> Any:
        return strategy._checkpoint_io if _writer_in(strategy) else stock.fget(strategy)

    def put(strategy: Any, plugin: Any) -> None:
        if _writer_of(plugin) is None:
            stock.fset(strategy, plugin)
        else:
            strategy._checkpoint_io = plugin

    return property(get, put)


def _save_periodically(writer: PluginWriter, stock: Method, keeper: Any, trainer: Any, filepath: Any) -> None:
    is_needed_now = _is_ending(trainer) or _may_use_the_file(keeper) or any(map(_may_upload, trainer.loggers))
    writer.periodic_path = None if is_needed_now else filepath
    try:
        stock(trainer, filepath)
    finally:
        writer.periodic_path = None


def _is_ending(trainer: Any) -> bool:
    is_last_epoch = trainer.max_epochs not in (None, -1) and trainer.current_epoch + 1 >= trainer.max_epochs
    is_last_batch = is_last_epoch and trainer.is_last_batch
    return bool(trainer.interrupted or trainer.should_stop or is_last_batch or trainer.global_step == trainer.max_steps)


def _is_lightnings(kind: type) -> bool:
    return kind.__module__.startswith(tuple(_PACKAGES))


def _may_use_the_file(keeper: Any) -> bool:
    overridden = [name for kind in type(keeper).__mro__ if not _is_lightnings(kind) for name in vars(kind)]
    return keeper.save_last == "link" or any(name.startswith(_SAVING_METHODS) for name in overridden)


def _may_upload(logger: Any) -> bool:
    owner = next(kind for kind in type(logger).__mro__ if "after_save_checkpoint" in vars(kind))
    if not _is_lightnings(owner):
        return True
    return any(getattr(logger, switch, False) for switch in ("_log_model", "_log_model_checkpoints"))


def _exists_by_now(writer: PluginWriter, stock: Method, _: Any, filepath: Any, trainer: Any) -> Any:
    """ModelCheckpoint numbers a name that is taken, and one that is being written is."""
    underway.settle(locate.readable_of(filepath))
    return stock(filepath, trainer)


def _end_together(writer: PluginWriter, stock: Method, trainer: Any) -> None:
    """After `fit`, any rank may read the checkpoints. After an exception, the other ranks may never come."""
    try:
        if not trainer.interrupted:
            writer.wait()
            trainer.strategy.barrier()
        stock()
    finally:
        writer.close()
