"""Makes a resumed Trainer's loaders as the stopped job did, and takes them to their saved places."""

from __future__ import annotations

from typing import Any

from warmstart.errors import MismatchError
from warmstart.frameworks.data.parts import tell_epoch
from warmstart.frameworks.data.selection import was_unseeded
from warmstart.frameworks.rng import RandomState
from warmstart.lightning import loaders
from warmstart.lightning.contents import WITHOUT_THE_RECORD
from warmstart.lightning.fit import Fit, Record, set_counters
from warmstart.lightning.writer import PluginWriter
from warmstart.runtime.patches import Method


def make_loaders(writer: PluginWriter, stock: Method, loop: Any) -> None:
    """A resumed job makes its first in the epoch, and with the random state, in which the stopped one made them."""
    fit, epochs = writer.fit, loop.epoch_progress.current
    if loop._combined_loader is not None and not loop._should_reload_train_dl:
        stock()
        return
    record = fit.resumed if fit.training is None else None
    now = epochs.state_dict()
    if record is not None and record.random_for_data is not None:
        RandomState().load_state_dict(record.random_for_data)
    if record is not None and loop.trainer.reload_dataloaders_every_n_epochs:
        epochs.processed = epochs.completed = int(max(record.reloaded[0], 0))
    fit.random_for_data = RandomState().state_dict()
    try:
        stock()
    finally:
        epochs.load_state_dict(now)
    if record is not None:  # for what follows a fit that has no step left
        RandomState().load_state_dict(record.random)


def keep_loaders(writer: PluginWriter, stock: Method, loop: Any) -> None:
    """Lightning has made its training loaders, and would now give those that have a state rank 0's."""
    fit, is_first = writer.fit, writer.fit.training is None
    fit.training = loaders.Loaders(loop._combined_loader, loaders.for_training, fit.training)
    if fit.resumed is None or not is_first:
        stock()
        return
    record, kept = fit.resumed, fit.training.kept
    fit.training.skips_an_iter = True  # Lightning begins them at once, before the hooks that the stopped job had run
    for each in kept:
        sampler = getattr(getattr(each.loader, "batch_sampler", None), "sampler", None)
        tell_epoch([getattr(each.loader, "sampler", None), sampler], record.epoch)
    _keep_to_the_split(kept, record, reloads=bool(loop.trainer.reload_dataloaders_every_n_epochs))
    if (reason := _misfit(kept, record.training)) is None:
        places = list(filter(None, record.training))
        loop._combined_loader_states_to_load = []
        for each, place in zip(kept, places):
            each.go_to(place, goes_on=record.is_within_an_epoch)
        _count_as_now(loop, kept, places)
    elif record.has_batches_left:
        raise MismatchError(
            f"the job was stopped in the middle of an epoch, and its training data {reason}. Resume with the data as "
            f"it was, or from the end of an epoch. {WITHOUT_THE_RECORD}"
        )


def _keep_to_the_split(kept: list[loaders.KeptLoader], record: Record, *, reloads: bool) -> None:
    """Other data is welcome at the end of an epoch, but not if it is only the same split, drawn anew.

    A seeded job that makes its loaders again and again may choose their samples, as by what the model gets wrong.
    """
    for each, place in zip(kept, record.training):
        if place is None or (reloads and not record.has_batches_left and not was_unseeded(place)):
            continue
        if (reason := each.selection.misfit(place)) is not None:
            raise MismatchError(f"the training data {reason}. Resume with the data as it was. {WITHOUT_THE_RECORD}")
        each.selection.load(place)


def _misfit(kept: list[loaders.KeptLoader], saved: list[loaders.Place | None]) -> str | None:
    if len(kept) != len(saved):
        return f"had {len(saved)} loaders, and has {len(kept)} now"
    reasons = ["has a state that cannot be stored" if at is None else each.misfit(at) for each, at in zip(kept, saved)]
    return next(filter(None, reasons), None)


def _count_as_now(loop: Any, kept: list[loaders.KeptLoader], places: list[loaders.Place]) -> None:
    """With other ranks or another batch size, the samples that are done make another number of batches."""
    longest, place = max(zip(kept, places), key=lambda pair: pair[1]["batches"] or 0)
    if longest.is_split_anew(place):
        tracker = loop.epoch_loop.batch_progress.current
        done = tracker.processed * len(longest) // place["batches"]
        set_counters(tracker, begun=done, ended=done)


def find_validation(fit: Fit, record: Record, loop: Any) -> None:
    trainer, val_loop = loop.trainer, loop.epoch_loop.val_loop
    if record.validation is not None:
        trainer.validating = True
        val_loop.setup_data()
        trainer.training = True
        kept = [] if fit.validation is None else fit.validation.kept
        if _misfit(kept, record.validation) is None:
            for each, place in zip(kept, filter(None, record.validation)):
                each.go_to(place, goes_on=False)
    loop._last_train_dl_reload_epoch, val_loop._last_val_dl_reload_epoch = record.reloaded
