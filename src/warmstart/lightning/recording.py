"""Adds to a Trainer's checkpoint what Lightning's own lacks to go on exactly."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from warmstart.frameworks.data.private import Private
from warmstart.frameworks.rng import RandomState
from warmstart.frameworks.streams import global_streams
from warmstart.frameworks.torch import buckets
from warmstart.lightning import deepspeed, gradients, loaders, logged
from warmstart.lightning.contents import GRADIENTS, LOOP
from warmstart.lightning.fit import GLOBAL_SEED, Fit, Next, Record
from warmstart.lightning.writer import PluginWriter
from warmstart.runtime.patches import Method

_BEFORE_A_REQUEUE = "hpc_ckpt_"


def save(writer: PluginWriter, stock: Method, trainer: Any, filepath: Any, *args: Any, **kwargs: Any) -> None:
    """After an exception or a signal the other ranks may never come, and to wait for them would lose the save."""
    is_in_a_handler = Path(str(filepath)).name.startswith(_BEFORE_A_REQUEUE) and not writer.fit.requeue.is_agreed
    writer.fit.is_sudden = trainer.interrupted or is_in_a_handler
    try:
        stock(filepath, *args, **kwargs)
    finally:
        writer.fit.is_sudden = None


def add_to_checkpoint(writer: PluginWriter, stock: Method, connector: Any, *args: Any, **kwargs: Any) -> Any:
    checkpoint, fit, trainer = stock(*args, **kwargs), writer.fit, connector.trainer
    can_be_resumed = "lr_schedulers" in checkpoint
    has_trained = fit.trainer_id == id(trainer) and (fit.next is not None or fit.resumed is not None)
    if not can_be_resumed or not has_trained or fit.is_sudden is None:
        return checkpoint
    record = fit.resumed or _record_of(fit, trainer)
    own = {name: getattr(record, name) for name in Record.__slots__}
    is_alone = trainer.world_size == 1 or (fit.is_sudden and not gradients.is_sharded(trainer))
    records = [own] if is_alone else writer.ranks.gather(own)
    checkpoint[LOOP] = {"ranks": records}
    if any(each["is_accumulating"] for each in records):
        gradients.restore(trainer, fit.gradients)  # if the resumed loop has yet to
        checkpoint[GRADIENTS] = gradients.for_a_checkpoint(writer, trainer, is_alone=is_alone)
    return checkpoint


def _record_of(fit: Fit, trainer: Any) -> Record:
    assert fit.next is not None
    loop = trainer.fit_loop
    epoch_loop, batches = loop.epoch_loop, loop.epoch_loop.batch_progress
    is_in_a_batch = fit.next is Next.BATCH and fit.random is not None and batches.total.processed == fit.batches
    upcoming, random = fit.next, fit.random
    if fit.next is Next.BATCH and fit.random is not None and not is_in_a_batch:  # in the hooks after one
        upcoming, random = Next.BATCH_END, None
    is_within_an_epoch = upcoming < Next.EPOCH_SCHEDULERS
    has_batches_left = is_within_an_epoch and (is_in_a_batch or not epoch_loop._num_ready_batches_reached())
    is_in_a_validation = fit.next is Next.BATCH_END and trainer.validating
    if (engine := deepspeed.engine_of(trainer)) is not None:
        is_accumulating = deepspeed.is_accumulating(engine)
    elif not trainer.lightning_module.automatic_optimization:
        is_accumulating = gradients.are_pending(trainer)
    elif is_in_a_batch:  # which the resumed job trains again
        is_accumulating = bool(batches.current.processed % trainer.accumulate_grad_batches)
    else:
        is_accumulating = fit.step == trainer.global_step
    record = Record(
        next=int(upcoming),
        epoch=fit.epoch,
        batches=batches.total.processed,
        random=_random_state(random or {}),
        global_seed=os.environ.get(GLOBAL_SEED),
        training=_places(fit.training, _batches_used(fit, loop) if has_batches_left else None),
        validation=None if fit.validation is None else _places(fit.validation, None),
        reloaded=(loop._last_train_dl_reload_epoch, epoch_loop.val_loop._last_val_dl_reload_epoch),
        random_for_data=fit.random_for_data,
        switches=fit.flipped if trainer.validating else fit.flipped_in(trainer.lightning_module),
        is_stopping=bool(trainer.should_stop),
        metrics=logged.latest(trainer, may_reduce=not fit.is_sudden),
        sums=fit.sums.state(epoch_loop._results) if is_within_an_epoch else {},
        counts=logged.counts(trainer) if is_within_an_epoch else {},
        tallies=fit.tallies.state(as_marked=is_in_a_batch or is_in_a_validation) if is_within_an_epoch else {},
        buckets=buckets.layouts_of({"model": trainer.lightning_module}),
        is_accumulating=is_accumulating,
        has_batches_left=has_batches_left,
    )
    return replace(record, **fit.at_stop) if has_batches_left else record


def _random_state(then: dict[str, Any]) -> dict[str, Any]:
    generators = Private(global_streams(), goes_on=False)
    generators.states = then
    with generators:
        return RandomState().state_dict()


def _places(of: loaders.Loaders | None, after: int | None) -> list[loaders.Place | None]:
    return [] if of is None else [kept.place(after) for kept in of.kept]


def _batches_used(fit: Fit, loop: Any) -> int:
    """Count this process's in this epoch. A training_step that takes its own from an iterator has used them all."""
    taken = getattr(loop._data_fetcher, "iterator_wrapper", None)
    used: int = loop.epoch_loop.batch_progress.current.processed if taken is None else taken.fetched
    return used - fit.earlier_batches
