"""Takes a Trainer's loop up where a checkpoint's record left it. Each public function stands in for one of Lightning's.

Lightning guesses the place from its counters, begins its loaders anew, and passes over what was left of a batch or an
epoch. Here it is told that it is not restarting. Its counters and loaders are set, and what was left is done.
"""

from __future__ import annotations

import os
import sys
from dataclasses import replace
from typing import Any

from warmstart import log
from warmstart.errors import warn
from warmstart.frameworks.contents import Contents
from warmstart.frameworks.rng import RandomState
from warmstart.frameworks.torch import buckets
from warmstart.lightning import finding_data, following, gradients, loaders, logged
from warmstart.lightning.contents import LOOP
from warmstart.lightning.fit import GLOBAL_SEED, Fit, Next, Record, set_counters
from warmstart.lightning.writer import PluginWriter
from warmstart.runtime.patches import Method

# Lightning's callbacks whose hook at an epoch's start sets what no checkpoint holds, and can be called again
_SETTING_UP = ("GradientAccumulationScheduler", "StochasticWeightAveraging")


def take_from_checkpoint(writer: PluginWriter, stock: Method, connector: Any) -> None:
    """Every fit comes here, with or without a checkpoint."""
    stock()
    trainer, saved = connector.trainer, connector._loaded_checkpoint.get(LOOP)
    if trainer.state.fn != "fit":
        return
    loop, contents = trainer.fit_loop, Contents(trainer.lightning_module)
    made = loaders.loaders_of(loop._combined_loader)  # already, if the module has asked how many steps there will be
    fit = writer.fit = Fit(id(trainer), training=made, random_for_data=writer.fit.random_for_data)
    fit.switches.note_as_made(contents.parameters(), contents)
    gradients.watch(writer, trainer)
    if saved is None or saved["ranks"][0]["batches"] != loop.epoch_loop.batch_progress.total.processed:
        return  # as when a hook has cleared the counters, to train anew
    record = fit.resumed = _own_record(writer, trainer, [Record(**each) for each in saved["ranks"]])
    if any(each["is_accumulating"] for each in saved["ranks"]):
        fit.gradients = gradients.read(trainer, connector._loaded_checkpoint, len(saved["ranks"]))
    _set_global_seed(record.global_seed)
    if made is not None:
        loop._combined_loader.reset()
        loop._combined_loader = fit.training = None
    buckets.replay({"model": trainer.lightning_module}, record.buckets)  # before any parameter is frozen anew
    fit.switches.restore(record.switches, contents.parameters(), contents)
    logged.restore_latest(trainer, record.metrics)
    if record.is_stopping and any(map(_has_stopped, trainer.early_stopping_callbacks)):
        log.logger.warning("EarlyStopping has ended this job. To train on, leave that callback out.")
        trainer.should_stop = True
    _set_the_loop(record, loop)


def _set_global_seed(seed: str | None) -> None:
    if seed is None:
        os.environ.pop(GLOBAL_SEED, None)
    else:
        os.environ[GLOBAL_SEED] = seed


def _set_the_loop(record: Record, loop: Any) -> None:
    epochs, batches = loop.epoch_progress, loop.epoch_loop.batch_progress
    set_counters(epochs.total, epochs.current, begun=record.epoch + 1, ended=record.epoch)
    if record.next == Next.EPOCH_SCHEDULERS:
        _step_epoch_schedulers(loop.trainer)
        record.next = int(Next.EPOCH)
    if record.next == Next.EPOCH:
        set_counters(epochs.total, epochs.current, begun=record.epoch + 1, ended=record.epoch + 1)
    for tracker in (batches.total, batches.current):
        set_counters(tracker, begun=tracker.processed, ended=tracker.processed)
    loop.epoch_loop.val_loop.restarting = True  # so that there is no sanity check, which would clear the metrics


def _has_stopped(callback: Any) -> bool:
    return bool(callback.stopped_epoch or callback.wait_count >= max(callback.patience, 1))


def restore_for_tuner(writer: PluginWriter, stock: Method, connector: Any, *args: Any, **kwargs: Any) -> None:
    """The tuner goes back to a checkpoint of its own within a fit, and sets the loop itself."""
    stock(*args, **kwargs)
    writer.fit = Fit(id(connector.trainer))


def _own_record(writer: PluginWriter, trainer: Any, records: list[Record]) -> Record:
    """A rank is missing if it is new, or had no time to hand its record in."""
    rank: int = trainer.global_rank
    if trainer.world_size > len(records):
        writer.ranks.restore_random([each.random for each in records], rank)
    if rank < len(records):
        return records[rank]
    warn(f"the checkpoint has no random state for rank {rank}, which derives one from the others'.")
    return replace(records[rank % len(records)], random=RandomState().state_dict(), random_for_data=None)


def _step_epoch_schedulers(trainer: Any) -> None:
    """Those that watch a metric come after the checkpoint. The script may have been given one since."""
    watching = [each for each in trainer.lr_scheduler_configs if each.reduce_on_plateau and each.interval == "epoch"]
    if all(each.monitor in trainer.callback_metrics for each in watching):
        trainer.fit_loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)


def begin_fit(writer: PluginWriter, stock: Method, loop: Any) -> None:
    fit, trainer = writer.fit, loop.trainer
    if (record := fit.resumed) is None:
        stock()
        return
    loop._restarting = loop._loaded_from_state_dict = loop.epoch_loop.restarting = False
    stock()
    if record.is_within_an_epoch:  # so that its first hooks are not called again
        loop._restart_stage = sys.modules[type(loop).__module__].RestartStage.RESTARTED_MID_EPOCH
    finding_data.find_validation(fit, record, loop)
    for keeper in trainer.checkpoint_callbacks:
        if getattr(keeper, "_every_n_train_steps", 0):  # or it would save this step again, inside an accumulation
            keeper._last_global_step_saved = trainer.global_step


def begin_epoch(writer: PluginWriter, stock: Method, loop: Any) -> None:
    if (record := writer.fit.resumed) is not None:
        RandomState().load_state_dict(record.random)
    stock()
    if record is not None and record.is_within_an_epoch:
        for callback in filter(_sets_the_epoch_up, loop.trainer.callbacks):
            _set_up_again(callback, loop.trainer)


def _sets_the_epoch_up(callback: Any) -> bool:
    return any(kind.__name__ in _SETTING_UP for kind in type(callback).__mro__)


def _set_up_again(callback: Any, trainer: Any) -> None:
    """The rates and the batch norms' statistics stay as the epoch's batches have left them."""
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    rates = [group["lr"] for group in groups]
    buffers = {name: each.clone() for name, each in trainer.lightning_module.named_buffers()}
    callback.on_train_epoch_start(trainer, trainer.lightning_module)
    for group, rate in zip(groups, rates):
        group["lr"] = rate
    for name, buffer in trainer.lightning_module.named_buffers():
        buffer.copy_(buffers[name])


def clear_counters(writer: PluginWriter, stock: Method, _: Any) -> None:
    if writer.fit.resumed is None or not writer.fit.resumed.is_within_an_epoch:
        stock()


def begin_batches(writer: PluginWriter, stock: Method, epoch_loop: Any, fetcher: Any) -> None:
    fit, trainer = writer.fit, epoch_loop.trainer
    record = fit.resumed
    if record is not None:
        iter(fetcher)  # which Lightning does not do as it resumes
    stock(fetcher)
    fit.next, fit.random, fit.resumed = Next.BATCH, None, None
    fit.epoch = trainer.fit_loop.epoch_progress.current.processed
    fit.earlier_batches = epoch_loop.batch_progress.current.ready
    if fit.gradients:
        gradients.restore(trainer, fit.gradients)
        fit.gradients, fit.step = [], trainer.global_step
    if record is not None and record.is_within_an_epoch:
        _go_on_within_an_epoch(fit, record, epoch_loop, fetcher)
    else:
        fit.tallies.find(trainer)


def _go_on_within_an_epoch(fit: Fit, record: Record, epoch_loop: Any, fetcher: Any) -> None:
    trainer = epoch_loop.trainer
    fit.next, fit.sums, fit.has_no_batch = Next(record.next), logged.Sums(record.sums), True
    logged.restore_counts(trainer, record.counts)
    fit.tallies.restore(trainer, record.tallies)
    RandomState().load_state_dict(record.random)
    epoch_loop.batch_progress.is_last_batch = not record.has_batches_left
    if fit.next is Next.BATCH:
        return
    if fit.next is Next.VALIDATION_END:
        fit.next = Next.STEP_SCHEDULERS
        with following.catching_up("on_validation_end"):
            trainer.lightning_module.on_validation_end()
    epoch_loop._skip_next_val = fit.next is Next.STEP_SCHEDULERS
    epoch_loop.on_advance_end(fetcher)
