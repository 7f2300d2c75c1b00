"""Notes what a Trainer's loop has yet to do. Most public functions here stand in for one of Lightning's."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from warmstart.errors import MismatchError, printable
from warmstart.frameworks.rng import RandomState
from warmstart.frameworks.streams import global_streams
from warmstart.lightning import loaders, logged
from warmstart.lightning.contents import WITHOUT_THE_RECORD
from warmstart.lightning.fit import Fit, Next
from warmstart.lightning.writer import PluginWriter
from warmstart.runtime import cuda
from warmstart.runtime.patches import Method


def _random_now() -> dict[str, Any]:
    """This is quick enough for each batch."""
    return {name: stream.quick_state() for name, stream in global_streams().items()}


def train(writer: PluginWriter, stock: Method, loop: Any) -> None:
    with writer.fit.requeue.put_off(loop.trainer, writer.ranks):
        stock()


def train_a_batch(writer: PluginWriter, stock: Method, epoch_loop: Any, fetcher: Any) -> None:
    fit = writer.fit
    cuda.renew_cudnns_dropout()
    fit.next, fit.random = Next.BATCH, _random_now()
    fit.has_no_batch, fit.at_stop = False, {}
    fit.batches, fit.step = epoch_loop.batch_progress.total.processed, epoch_loop.global_step
    fit.tallies.mark()
    try:
        stock(fetcher)
    except StopIteration:
        fit.next, fit.random = Next.EPOCH, None
        raise
    fit.next, fit.random = Next.BATCH_END, None
    fit.sums.join(epoch_loop._results)


def end_a_batch(writer: PluginWriter, stock: Method, epoch_loop: Any, fetcher: Any) -> None:
    writer.fit.requeue.after_a_batch(epoch_loop.batch_progress.total.processed)
    if epoch_loop.trainer.should_stop and not _is_validation_due(epoch_loop, fetcher):
        _note_a_stop(writer.fit, epoch_loop.trainer)
    try:
        stock(fetcher)
    finally:
        if not epoch_loop.trainer.validating:  # after SIGTERM, it raises when it has done everything
            writer.fit.next = Next.BATCH


def _note_a_stop(fit: Fit, trainer: Any) -> None:
    fit.at_stop = {
        "random": RandomState().state_dict(),
        "sums": fit.sums.state(trainer.fit_loop.epoch_loop._results),
        "counts": logged.counts(trainer),
        "tallies": fit.tallies.state(),
    }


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
        fit.random, fit.flipped = _random_now(), fit.flipped_in(loop.trainer.lightning_module)
        fit.tallies.mark()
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
    with _catching_up_if_due(fit, hook):
        stock(hook, *args, **options)


def call_module(
    calls: Any, writer: PluginWriter, stock: Method, trainer: Any, hook: str, *args: Any, **options: Any
) -> Any:
    """`calls` is Lightning's module that has this and `call_callbacks`."""
    fit = writer.fit
    if hook == "on_validation_end" and fit.next is Next.VALIDATION_END:
        fit.next = Next.STEP_SCHEDULERS
    with _catching_up_if_due(fit, hook):
        result = stock(hook, *args, **options)
    if hook == "on_train_batch_end":  # which may update an average, and could not be called again by a resume
        calls._call_callback_hooks(trainer, hook, *args, monitoring_callbacks=True)
    return result


def _catching_up_if_due(fit: Fit, hook: str) -> contextlib.AbstractContextManager[None]:
    return catching_up(hook) if hook == "on_train_epoch_end" and fit.has_no_batch else contextlib.nullcontext()


@contextlib.contextmanager
def catching_up(hook: str) -> Iterator[None]:
    """A hook may need what the epoch's batches have left somewhere other than in a tally."""
    try:
        yield
    except Exception as error:
        raise MismatchError(
            f"the stopped job had yet to call {hook}, and in the resumed one that raised {printable(repr(error))}. If "
            f"it needs what the batches have left behind, save that in on_save_checkpoint. {WITHOUT_THE_RECORD}"
        ) from error
