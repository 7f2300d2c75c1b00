"""Follows a Trainer's loop, and adds to each checkpoint what Lightning's own lacks to go on exactly.

Each public function stands in for one of Lightning's.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from warmstart.errors import DivergenceWarning, printable, warn
from warmstart.frameworks.contents import Contents
from warmstart.frameworks.data.private import Private
from warmstart.frameworks.rng import RandomState
from warmstart.lightning import fsdp, loaders, logged
from warmstart.lightning.contents import LOOP
from warmstart.lightning.fit import Fit, Next, Record
from warmstart.lightning.writer import PluginWriter

Method = Callable[..., Any]

_BEFORE_A_REQUEUE = "hpc_ckpt_"


def _random_now() -> dict[str, Any]:
    """This is quick enough for each batch."""
    return {name: stream.quick_state() for name, stream in RandomState().streams().items()}


def _random_state(then: dict[str, Any]) -> dict[str, Any]:
    generators = Private(RandomState().streams(), goes_on=False)
    generators.states = then
    with generators:
        return RandomState().state_dict()


# The loop


def train_a_batch(writer: PluginWriter, stock: Method, epoch_loop: Any, fetcher: Any) -> None:
    fit = writer.fit
    fit.next, fit.random = Next.BATCH, _random_now()
    fit.has_no_batch, fit.at_stop = False, {}
    fit.batches, fit.step = epoch_loop.batch_progress.total.processed, epoch_loop.global_step
    try:
        stock(fetcher)
    except StopIteration:
        fit.next, fit.random = Next.EPOCH, None
        raise
    fit.next, fit.random = Next.BATCH_END, None
    fit.sums.join(epoch_loop._results)


def end_a_batch(writer: PluginWriter, stock: Method, epoch_loop: Any, fetcher: Any) -> None:
    if epoch_loop.trainer.should_stop and not _is_validation_due(epoch_loop, fetcher):
        _note_a_stop(writer.fit, epoch_loop.trainer)
    try:
        stock(fetcher)
    finally:
        if not epoch_loop.trainer.validating:  # after SIGTERM, it raises when it has done everything
            writer.fit.next = Next.BATCH


def _note_a_stop(fit: Fit, trainer: Any) -> None:
    sums = fit.sums.state(trainer.fit_loop.epoch_loop._results)
    fit.at_stop = {"random": RandomState().state_dict(), "sums": sums, "counts": logged.counts(trainer)}


def _is_validation_due(epoch_loop: Any, fetcher: Any) -> bool:
    """Tell whether there would be one if the job did not stop."""
    epoch_loop.trainer.should_stop = False
    try:
        return bool(epoch_loop._should_check_val_fx(fetcher))
    finally:
        epoch_loop.trainer.should_stop = True


def set_up_validation(writer: PluginWriter, stock: Method, loop: Any) -> None:
    """Each validation begins with this."""
    fit = writer.fit
    if loop is not loop.trainer.fit_loop.epoch_loop.val_loop:
        stock()
        return
    if fit.next is Next.BATCH_END:
        fit.random, fit.flipped = _random_now(), _flipped(fit, loop.trainer)
    stock()
    if loop._combined_loader is not None and loaders.loaders_of(loop._combined_loader) is None:
        fit.validation = loaders.Loaders(loop._combined_loader, loaders.for_validation, fit.validation)


def end_an_epoch(writer: PluginWriter, stock: Method, loop: Any) -> None:
    """Lightning also ends an epoch in which it stops early. A job that is given more steps goes back into that."""
    fit, epochs = writer.fit, loop.epoch_progress.total
    if loop.epoch_loop._num_ready_batches_reached():
        fit.next = Next.EPOCH_SCHEDULERS
    elif not fit.at_stop:
        _note_a_stop(fit, loop.trainer)
    completed = epochs.completed
    try:
        with fit.sums.at_the_epochs_end(loop.trainer, loop.epoch_loop._results):
            stock()
    finally:
        fit.has_no_batch = False
        if fit.next is Next.EPOCH_SCHEDULERS and epochs.completed > completed:
            fit.next = Next.EPOCH


def call_callbacks(writer: PluginWriter, stock: Method, trainer: Any, hook: str, *args: Any, **options: Any) -> None:
    fit = writer.fit
    if hook == "on_validation_end" and fit.next is Next.BATCH_END and trainer.state.fn == "fit":
        fit.next, fit.random = Next.VALIDATION_END, None
    if hook == "on_train_batch_end":
        options.setdefault("monitoring_callbacks", False)  # the checkpoint comes after the module's hook
    if hook != "on_train_epoch_end" or not fit.has_no_batch:
        stock(hook, *args, **options)
    elif not options.get("monitoring_callbacks"):
        with catching_up(trainer, hook):
            stock(hook, *args, **options)
    elif not trainer.fit_loop.restarting:
        stock(hook, *args, **options)


def call_module(
    calls: Any, writer: PluginWriter, stock: Method, trainer: Any, hook: str, *args: Any, **options: Any
) -> Any:
    """`calls` is Lightning's module that has this and `call_callbacks`."""
    fit = writer.fit
    if hook == "on_validation_end" and fit.next is Next.VALIDATION_END:
        fit.next = Next.STEP_SCHEDULERS
    if hook == "on_train_epoch_end" and fit.has_no_batch:
        with catching_up(trainer, hook):
            stock(hook, *args, **options)
        return None
    result = stock(hook, *args, **options)
    if hook == "on_train_batch_end":  # which may update an average, and could not be called again by a resume
        calls._call_callback_hooks(trainer, hook, *args, monitoring_callbacks=True)
    return result


@contextlib.contextmanager
def catching_up(trainer: Any, hook: str) -> Iterator[None]:
    """A hook may sum up a list that a resumed job has yet to fill. Lightning alone would not have called it."""
    try:
        yield
    except Exception as error:
        if hook == "on_train_epoch_end":  # nothing then watches the metrics that it would have logged
            trainer.fit_loop._restarting = True
        warn(
            DivergenceWarning(
                f"warmstart: the resumed job passes over the rest of {hook}, which raised {printable(repr(error))}. "
                "If that needs what the batches have left in the module, save it in on_save_checkpoint."
            )
        )


# A save


def save(writer: PluginWriter, stock: Method, trainer: Any, filepath: Any, *args: Any, **kwargs: Any) -> None:
    """After an exception or a signal the other ranks may never come, and to wait for them would lose the save."""
    writer.fit.is_sudden = trainer.interrupted or Path(str(filepath)).name.startswith(_BEFORE_A_REQUEUE)
    try:
        stock(filepath, *args, **kwargs)
    finally:
        writer.fit.is_sudden = None


def add_to_checkpoint(writer: PluginWriter, stock: Method, connector: Any, *args: Any, **kwargs: Any) -> Any:
    checkpoint, fit, trainer = stock(*args, **kwargs), writer.fit, connector.trainer
    can_be_resumed = "lr_schedulers" in checkpoint
    if not can_be_resumed or fit.is_sudden is None or (fit.next is None and fit.resumed is None):
        return checkpoint
    record = fit.resumed or _record_of(fit, trainer)
    own = {name: getattr(record, name) for name in Record.__slots__}
    is_alone = fit.is_sudden or trainer.world_size == 1
    gradients = fit.gradients or (_gradients_of(writer, trainer, is_alone) if record.is_accumulating else [])
    checkpoint[LOOP] = {"ranks": [own] if is_alone else writer.ranks.gather(own), "gradients": gradients}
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
    if is_in_a_batch:  # which the resumed job trains again
        is_accumulating = bool(batches.current.processed % trainer.accumulate_grad_batches)
    else:
        is_accumulating = fit.step == trainer.global_step
    record = Record(
        next=int(upcoming),
        epoch=fit.epoch,
        batches=batches.total.processed,
        random=_random_state(random or {}),
        training=_places(fit.training, _batches_used(fit, loop) if has_batches_left else None),
        validation=None if fit.validation is None else _places(fit.validation, None),
        reloaded=(loop._last_train_dl_reload_epoch, epoch_loop.val_loop._last_val_dl_reload_epoch),
        random_for_data=fit.random_for_data,
        switches=fit.flipped if trainer.validating else _flipped(fit, trainer),
        is_stopping=bool(trainer.should_stop),
        metrics=logged.latest(trainer, may_reduce=not fit.is_sudden),
        sums=fit.sums.state(epoch_loop._results) if is_within_an_epoch else {},
        counts=logged.counts(trainer) if is_within_an_epoch else {},
        is_accumulating=is_accumulating,
        has_batches_left=has_batches_left,
    )
    return replace(record, **fit.at_stop) if has_batches_left else record


def _flipped(fit: Fit, trainer: Any) -> dict[str, dict[str, bool]]:
    contents = Contents(trainer.lightning_module)
    return fit.switches.flipped(contents.parameters(), contents)


def _places(of: loaders.Loaders | None, after: int | None) -> list[loaders.Place | None]:
    return [] if of is None else [kept.place(after) for kept in of.kept]


def _batches_used(fit: Fit, loop: Any) -> int:
    """Count this process's in this epoch. A training_step that takes its own from an iterator has used them all."""
    taken = getattr(loop._data_fetcher, "iterator_wrapper", None)
    used: int = loop.epoch_loop.batch_progress.current.processed if taken is None else taken.fetched
    return used - fit.earlier_batches


def can_keep_gradients(trainer: Any) -> bool:
    return not trainer.strategy.handles_gradient_accumulation and not fsdp.is_sharded(trainer.strategy.model)


def _gradients_of(writer: PluginWriter, trainer: Any, is_alone: bool) -> list[tuple[str, Any]]:
    """Replicas average theirs in the end, so each can go on from the mean."""
    if not can_keep_gradients(trainer):
        return []
    parameters = dict(trainer.lightning_module.named_parameters())
    own = {name: each.grad.detach() for name, each in parameters.items() if each.grad is not None}
    if is_alone:
        return list(own.items())
    means = []
    for name in sorted({name for names in writer.ranks.gather(list(own)) for name in names}):
        mean = trainer.strategy.reduce(own[name].clone() if name in own else torch.zeros_like(parameters[name]))
        means += [(name, mean.cpu())] if trainer.is_global_zero else []
    return means
