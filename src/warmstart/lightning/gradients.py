"""The gradients of a Trainer's checkpoint that is saved between two updates.

In a folder, each rank stores its own: among our pieces, or in a file beside the strategy's. One file has all ranks'.
"""

from __future__ import annotations

import sys
import weakref
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from warmstart.api.saving import save
from warmstart.errors import MismatchError
from warmstart.frameworks.contents import Contents
from warmstart.frameworks.torch import gradients
from warmstart.integrations import values
from warmstart.lightning import deepspeed, fsdp
from warmstart.lightning.contents import GRADIENTS, WITHOUT_THE_RECORD
from warmstart.lightning.fit import Pending
from warmstart.lightning.writer import PluginWriter, has_pieces
from warmstart.runtime import steps
from warmstart.series.opening import Opened

_MOST_GATHERED_BYTES = 2**31  # of all replicas. Beyond that, each takes their mean, and only that is saved


def is_sharded(trainer: Any) -> bool:
    return deepspeed.engine_of(trainer) is not None or fsdp.is_sharded(trainer.strategy.model)


def _parts_of(trainer: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    contents = Contents(trainer.lightning_module)
    modules = contents.submodules()
    return contents.parameters(modules), modules


def watch(writer: PluginWriter, trainer: Any) -> None:
    """A module that steps its own optimizers may leave gradients for a later batch, or only spent ones."""
    if not trainer.lightning_module.automatic_optimization:
        steps.listen(user := (__name__, id(writer)))
        weakref.finalize(writer, steps.stop, user)


def are_pending(trainer: Any) -> bool:
    return any(gradients.pending(*_parts_of(trainer)).values())


def _layout_of(trainer: Any) -> str | None:
    """Name it if it is the only one that these gradients fit."""
    if deepspeed.engine_of(trainer) is not None:
        return f"DeepSpeed on {trainer.world_size} ranks"
    return f"FSDPStrategy on {trainer.world_size} ranks" if fsdp.is_flat(trainer.strategy.model) else None


def _own(trainer: Any) -> Pending:
    parameters, modules = _parts_of(trainer)
    engine, model = deepspeed.engine_of(trainer), trainer.strategy.model
    return {
        "layout": _layout_of(trainer),
        "parameters": fsdp.gradients_of(model) if fsdp.is_flat(model) else gradients.pending(parameters, modules),
        "engine": None if engine is None else deepspeed.accumulated(engine, parameters),
    }


def for_a_checkpoint(writer: PluginWriter, trainer: Any, *, is_alone: bool) -> list[Pending]:
    own = _own(trainer)
    if is_alone or deepspeed.engine_of(trainer) is not None or fsdp.saves_pieces(trainer.strategy):
        return [own]
    size = sum(each["values"].nbytes for each in own["parameters"].values() if each and not each["values"].is_sparse)
    if _has_whole_gradients(trainer) and sum(writer.ranks.gather(size)) > _MOST_GATHERED_BYTES:
        return [own | {"parameters": _take_means(writer, trainer, own["parameters"])}]
    gathered: list[Any] = [None] * trainer.world_size if trainer.is_global_zero else []
    on_the_cpu = tree_map_only(torch.Tensor, lambda each: each.to("cpu", copy=True), own)
    sys.modules["torch.distributed"].gather_object(on_the_cpu, gathered or None)
    return gathered


def _has_whole_gradients(trainer: Any) -> bool:
    if fsdp.is_flat(trainer.strategy.model):
        return bool(trainer.lightning_module.automatic_optimization)
    return not is_sharded(trainer)


def _take_means(writer: PluginWriter, trainer: Any, own: dict[str, Any]) -> dict[str, Any]:
    """The update would average them anyway, but round otherwise. So this job goes on from what a resumed one gets."""
    parameters, means = _parts_of(trainer)[0], {}
    for name in sorted({name for names in writer.ranks.gather(list(own)) for name in names}):
        term = own[name]["values"].clone() if own.get(name) else torch.zeros_like(parameters[name])
        mean = trainer.strategy.reduce(term)
        if own.get(name):
            own[name]["values"].copy_(mean)
        elif mean.any():
            parameters[name].grad = mean.clone()
        if trainer.is_global_zero:
            means[name] = {"values": mean.cpu()}
    return means


def save_beside(checkpoint: dict[str, Any], folder: Path, rank: int) -> dict[str, Any]:
    """Give the rest, of which the strategy saves only rank 0's."""
    rest = dict(checkpoint)
    if GRADIENTS in rest:
        save({GRADIENTS: rest.pop(GRADIENTS)}, _file_of(folder, rank))
    return rest


def _file_of(folder: Path, rank: int) -> Path:
    return folder / f"{GRADIENTS}.{rank}"


def read(trainer: Any, checkpoint: dict[str, Any], saved_ranks: int) -> list[Pending]:
    """Give this rank's own, or else those of every rank of a job that had another number."""
    path = Path(trainer.ckpt_path)
    count = saved_ranks if path.is_dir() else len(checkpoint[GRADIENTS])
    ranks = [trainer.global_rank] if count == trainer.world_size else range(count)
    found = [_read_from(path, rank) if path.is_dir() else checkpoint[GRADIENTS][rank] for rank in ranks]
    if (layout := found[0]["layout"]) != _layout_of(trainer):
        raise MismatchError(
            f"the checkpoint was saved between two updates, and its gradients do not fit "
            f"{_layout_of(trainer) or 'this strategy'}{f', only {layout}' if layout else ''}. Resume one that "
            f"`every_n_train_steps` has saved. {WITHOUT_THE_RECORD}"
        )
    return found


def _read_from(folder: Path, rank: int) -> Pending:
    with Opened(folder, rank=rank) if has_pieces(folder) else Opened(_file_of(folder, rank)) as index:
        pending: Pending = values.read(index, index.top_level[GRADIENTS])[0]
    return pending


def restore(trainer: Any, saved: list[Pending]) -> None:
    if not saved:
        return
    parameters, modules = _parts_of(trainer)
    if fsdp.is_flat(trainer.strategy.model):
        fsdp.restore_gradients(trainer.strategy.model, saved[0]["parameters"])
    else:
        gradients.restore(parameters, modules, [each["parameters"] for each in saved])
    if (engine := deepspeed.engine_of(trainer)) is not None:
        deepspeed.restore(engine, parameters, saved[0]["engine"])
