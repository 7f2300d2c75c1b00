"""Each rank's random state, in a Trainer's checkpoints. Each public function stands in for one of Lightning's methods.

Lightning does not resume where it saved. It sets its loaders up again and may repeat an epoch's end, and both draw
numbers. So the state is set again when the resumed loop has come to the place at which the stopped one went on.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from warmstart.errors import warn
from warmstart.frameworks.rng import RandomState
from warmstart.frameworks.torch.values import state_bytes, state_tensor
from warmstart.lightning.contents import RANDOM
from warmstart.lightning.writer import PluginWriter

Method = Callable[..., Any]

_BEFORE_A_REQUEUE = "hpc_ckpt_"


@dataclass(frozen=True, slots=True)
class Streams:
    """One rank's generators, and where its loop stood."""

    of_process: dict[str, Any]
    of_loaders: list[Any]
    has_validation_workers: bool
    has_trained_the_epoch: bool
    has_ended_the_epoch: bool  # its validation and its last hooks too
    owes_validation: bool


# Saving


def gather_and_save(
    writer: PluginWriter, stock: Method, trainer: Any, filepath: Any, *args: Any, **kwargs: Any
) -> None:
    own = _streams_of(trainer)
    record = {name: getattr(own, name) for name in Streams.__slots__}
    # After an exception or a signal the other ranks may never come, and to wait for them would lose the save.
    is_sudden = trainer.interrupted or Path(str(filepath)).name.startswith(_BEFORE_A_REQUEUE)
    if is_sudden or trainer.world_size == 1:
        writer.random_to_save = [record]  # only rank 0's reaches the file
    else:
        writer.random_to_save = writer.ranks.gather(record)
    try:
        stock(filepath, *args, **kwargs)
    finally:
        writer.random_to_save = None


def add_to_checkpoint(writer: PluginWriter, stock: Method, _: Any, *args: Any, **kwargs: Any) -> Any:
    checkpoint = stock(*args, **kwargs)
    can_be_resumed = "lr_schedulers" in checkpoint
    if can_be_resumed and writer.random_to_save is not None:
        checkpoint[RANDOM] = writer.random_to_save
    return checkpoint


def _streams_of(trainer: Any) -> Streams:
    loop = trainer.fit_loop
    epochs, batches = loop.epoch_progress.total, loop.epoch_loop.batch_progress
    is_at_a_batchs_end = batches.total.completed < batches.total.processed
    fetcher = loop._data_fetcher
    return Streams(
        of_process=RandomState().state_dict(),
        of_loaders=[state_bytes(each.get_state()) for each in _generators_of(loop)],
        has_validation_workers=any(map(_has_started_workers, _loaders_of(loop.epoch_loop.val_loop))),
        has_trained_the_epoch=bool(loop.epoch_loop._num_ready_batches_reached()),
        has_ended_the_epoch=epochs.processed >= epochs.ready,
        owes_validation=bool(is_at_a_batchs_end and fetcher and loop.epoch_loop._should_check_val_fx(fetcher)),
    )


def _loaders_of(loop: Any) -> list[Any]:
    return [] if loop._combined_loader is None else list(loop._combined_loader.flattened)


def _with_samplers(loader: Any) -> list[Any]:
    batch_sampler = getattr(loader, "batch_sampler", None)
    parts = [loader, getattr(loader, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None)]
    return [part for part in parts if part is not None]


def _generators_of(loop: Any) -> list[torch.Generator]:
    """Find those that the training loaders, or their samplers, have in place of the global one."""
    found = [getattr(part, "generator", None) for loader in _loaders_of(loop) for part in _with_samplers(loader)]
    return list({id(each): each for each in found if isinstance(each, torch.Generator)}.values())


def _has_started_workers(loader: Any) -> bool:
    return bool(getattr(loader, "persistent_workers", False) and loader._iterator is not None)


def _can_begin_again(loader: Any) -> bool:
    """Other loaders, samplers and streams may count how often they are begun, or lose what they have read ahead."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return False
    return all(type(part).__module__.startswith(("torch.", "torchdata.")) for part in _with_samplers(loader))


# Resuming


def take_from_checkpoint(writer: PluginWriter, stock: Method, connector: Any) -> None:
    stock()
    trainer, saved = connector.trainer, connector._loaded_checkpoint.get(RANDOM)
    writer.random_to_restore = None
    if trainer.state.fn != "fit" or saved is None:
        return
    if trainer.world_size > len(saved):  # it has new ranks, or the others had no time to hand theirs in
        writer.ranks.restore_random([each["of_process"] for each in saved], trainer.global_rank)
    if trainer.global_rank < len(saved):
        streams = Streams(**saved[trainer.global_rank])
    else:
        warn(f"the checkpoint has no random state for rank {trainer.global_rank}, which derives one from the others'.")
        # Its loop must still take the same course as the other ranks'.
        streams = replace(Streams(**saved[0]), of_process=RandomState().state_dict(), of_loaders=[])
    writer.random_to_restore = streams
    RandomState().load_state_dict(streams.of_process)  # for loaders that can be begun only once


def begin_fit(writer: PluginWriter, stock: Method, loop: Any) -> None:
    """With `max_steps`, Lightning would go back into an epoch that has ended, and train one more batch there."""
    streams = writer.random_to_restore
    if streams is None or not (streams.has_trained_the_epoch and streams.has_ended_the_epoch):
        stock()
        return
    loop._restarting = loop.epoch_loop.restarting = False
    stock()
    loop.epoch_progress.current.completed = loop.epoch_progress.current.processed


def begin_epoch(writer: PluginWriter, stock: Method, loop: Any) -> None:
    """This comes before an epoch's first hooks, and also before what is left of one that is resumed."""
    streams = writer.random_to_restore
    if streams is not None:
        is_between_epochs = loop.epoch_progress.total.processed >= loop.epoch_progress.total.ready
        if is_between_epochs and streams.has_trained_the_epoch and not all(map(_can_begin_again, _loaders_of(loop))):
            writer.random_to_restore = None  # the epoch's first draws have been made, and from the right state
        else:
            _restore(streams, loop)
    stock()


def begin_batches(writer: PluginWriter, stock: Method, epoch_loop: Any, data_fetcher: Any) -> None:
    streams, writer.random_to_restore = writer.random_to_restore, None
    iterator = data_fetcher.iterator
    stock(data_fetcher)
    if streams is None or not streams.has_trained_the_epoch or epoch_loop.batch_progress.current.ready:
        return
    epoch_loop.restarting = False  # or it would begin the validation loaders, to count their batches
    if data_fetcher.iterator is iterator:
        iter(data_fetcher)  # Lightning would go on with one that it made before the state came back


def _restore(streams: Streams, loop: Any) -> None:
    if streams.has_validation_workers:
        _begin_validation_loaders(loop)  # persistent workers draw a seed only as they start
    RandomState().load_state_dict(streams.of_process)
    if not streams.has_trained_the_epoch:
        return
    generators = _generators_of(loop)
    if len(generators) == len(streams.of_loaders):
        for generator, state in zip(generators, streams.of_loaders):
            generator.set_state(state_tensor(state))
    if streams.owes_validation:
        _begin_validation_loaders(loop)  # Lightning passes over that validation, whose loaders would each draw a seed


def _begin_validation_loaders(loop: Any) -> None:
    for loader in filter(_can_begin_again, _loaders_of(loop.epoch_loop.val_loop)):
        iter(loader)
