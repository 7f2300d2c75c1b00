"""Wraps the few methods of Lightning that a plug-in cannot reach. Without our plug-in, each acts as it always did.

A plug-in is not told why it saves, only rank 0 calls it, and the sharded strategies do not call it at all.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from warmstart.lightning import sharded
from warmstart.lightning.writer import PluginWriter
from warmstart.stores import locate, underway

Method = Callable[..., Any]

_PACKAGES = {"lightning.pytorch": "lightning.fabric", "pytorch_lightning": "lightning_fabric"}
_SAVING_METHODS = ("_save", "_update", "on_")  # by prefix
_MARK = "_warmstart"


def install() -> None:
    for name in _PACKAGES:
        if (package := sys.modules.get(name)) is not None:
            _install_in_trainer(package)
    for name in _PACKAGES.values():
        if (package := sys.modules.get(name)) is not None:
            _install_in_fabric(package.strategies)


def _install_in_trainer(package: Any) -> None:
    strategies, keeper = package.strategies, package.callbacks.ModelCheckpoint
    _wrap(package.Trainer, "_teardown", _end_together, lambda trainer, *_: trainer.strategy)
    _wrap(keeper, "_save_checkpoint", _save_periodically, lambda _, trainer, *__: trainer.strategy)
    _wrap(keeper, "file_exists", _exists_by_now, lambda _, path, trainer: trainer.strategy)
    _wrap(strategies.Strategy, "save_checkpoint", _save_and_wait)
    for kind in (strategies.ModelParallelStrategy, strategies.FSDPStrategy):
        _wrap(kind, "save_checkpoint", sharded.save_for_trainer)
        _wrap(kind, "load_checkpoint", sharded.load_for_trainer)
    _wrap(strategies.DeepSpeedStrategy, "save_checkpoint", sharded.let_trainer_save)
    _wrap(strategies.DeepSpeedStrategy, "load_checkpoint", sharded.check_and_load)


def _install_in_fabric(strategies: Any) -> None:
    _wrap(strategies.Strategy, "save_checkpoint", _save_for_fabric)
    for kind in (strategies.ModelParallelStrategy, strategies.FSDPStrategy):
        _accept_our_plugin(kind)
        _wrap(kind, "save_checkpoint", sharded.save_for_fabric)
        _wrap(kind, "load_checkpoint", sharded.load_for_fabric)
    _wrap(strategies.DeepSpeedStrategy, "save_checkpoint", sharded.let_fabric_save)
    _wrap(strategies.DeepSpeedStrategy, "load_checkpoint", sharded.check_and_load)


def _writer_of(plugin: Any) -> PluginWriter | None:
    writer = getattr(plugin, "_writer", None)
    return writer if isinstance(writer, PluginWriter) else None


def _wrap(kind: type, name: str, ours: Method, strategy_in: Method = lambda strategy, *_: strategy) -> None:
    """`ours` is given the writer and the stock method, bound, and then the method's own object and arguments."""
    stock = vars(kind)[name]
    if hasattr(stock, _MARK):
        return

    @functools.wraps(stock)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        strategy = strategy_in(self, *args, *kwargs.values())
        if (writer := _writer_of(getattr(strategy, "_checkpoint_io", None))) is None:
            return stock(self, *args, **kwargs)
        return ours(writer, functools.partial(stock, self), self, *args, **kwargs)

    setattr(method, _MARK, True)
    setattr(kind, name, method)


def _accept_our_plugin(kind: Any) -> None:
    """Fabric's sharded strategies refuse every plug-in."""
    stock = vars(kind).get("checkpoint_io")
    if stock is None or hasattr(stock.fset, _MARK):
        return

    def get(strategy: Any) -> Any:
        return strategy._checkpoint_io if _writer_of(strategy._checkpoint_io) else stock.fget(strategy)

    def put(strategy: Any, plugin: Any) -> None:
        if _writer_of(plugin) is None:
            stock.fset(strategy, plugin)
        strategy._checkpoint_io = plugin

    setattr(put, _MARK, True)
    kind.checkpoint_io = property(get, put)


def _save_and_wait(
    writer: PluginWriter, stock: Method, _: Any, checkpoint: Any, filepath: Any, *args: Any, **kw: Any
) -> None:
    """The Trainer's barrier comes next."""
    stock(checkpoint, filepath, *args, **kw)
    if not writer.may_wait(filepath):
        writer.team.saver.wait()


def _save_for_fabric(writer: PluginWriter, stock: Method, _: Any, *args: Any, **kwargs: Any) -> None:
    stock(*args, **kwargs)
    writer.team.saver.wait()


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
            writer.team.saver.wait()
            trainer.strategy.barrier()
        stock()
    finally:
        writer.close()
