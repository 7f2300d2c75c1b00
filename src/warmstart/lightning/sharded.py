"""Saves and loads for the strategies that write from every rank. Each function stands in for one of their methods."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch

from warmstart.core.tree import as_mapping
from warmstart.errors import MismatchError, listing, printable
from warmstart.formats.safetensors import LENGTH_BYTES
from warmstart.frameworks.python import is_stateful
from warmstart.integrations.trainer_ranks import Restorable
from warmstart.lightning import contents, fsdp, gradients
from warmstart.lightning.writer import PluginWriter, has_pieces
from warmstart.restoring.restore import Options
from warmstart.runtime.patches import Method
from warmstart.series import sealed
from warmstart.series.opening import Opened

Filters = dict[str, Callable[[str, Any], bool]]


def _agreed(strategy: Any, path: Any) -> Path:
    return Path(strategy.broadcast(Path(path).absolute()))


def _save(writer: PluginWriter, strategy: Any, path: Any, state: Any, write_stock: Callable[[Path], None]) -> None:
    """With no state, the strategy writes its own files."""
    ranks, final = writer.ranks, _agreed(strategy, path)
    state = None if state is None else fsdp.as_dtensors(contents.storable(state))
    if state is not None and ranks.shares(final.parent) and ranks.can_save(state):
        writer.save_pieces(state, final)
    else:
        writer.let_the_strategy_save(write_stock, final)
    if ranks.any(not writer.may_wait(path)):
        writer.wait(on_all_ranks=True)


# The Trainer


def save_for_trainer(
    writer: PluginWriter,
    stock: Method,
    strategy: Any,
    checkpoint: dict[str, Any],
    filepath: Any,
    storage_options: Any = None,
) -> None:
    def write(folder: Path) -> None:
        stock(gradients.save_beside(checkpoint, folder, strategy.global_rank), folder)

    if fsdp.saves_pieces(strategy) and storage_options is None:
        _save(writer, strategy, filepath, checkpoint, write)
    else:
        stock(checkpoint, filepath, storage_options)


def let_trainer_save(
    writer: PluginWriter,
    stock: Method,
    strategy: Any,
    checkpoint: dict[str, Any],
    filepath: Any,
    storage_options: Any = None,
) -> None:
    def write(folder: Path) -> None:
        stock(gradients.save_beside(checkpoint, folder, strategy.global_rank), str(folder), storage_options)

    _save(writer, strategy, filepath, None, write)


def load_for_trainer(
    writer: PluginWriter, stock: Method, strategy: Any, checkpoint_path: Any, *args: Any, **kw: Any
) -> Any:
    path = _agreed(strategy, checkpoint_path)
    if not _check(writer, path):
        return stock(checkpoint_path, *args, **kw)
    module = strategy.lightning_module
    if module.trainer.state.fn == "fit" and not writer.ranks.lead(lambda: _has_optimizers(path)):
        raise MismatchError(f"{printable(path)} has only weights, so fit cannot resume it. Use load_from_checkpoint.")
    _restore_module(writer, path, "state_dict", strategy.model, strict=module.strict_loading)
    if module.trainer.state.fn == "fit":
        for number, optimizer in enumerate(strategy.optimizers):
            _restore_optimizer(writer, path, ("optimizer_states", number), strategy.model, optimizer)
    by_rank = [contents.GRADIENTS] if path.is_dir() else []
    return _rest_of(path, ("state_dict", "optimizer_states", *by_rank))


def _has_optimizers(path: Path) -> bool:
    with Opened(path, rank=0) as index:
        return "optimizer_states" in as_mapping(index.tree)


# Fabric


def save_for_fabric(
    writer: PluginWriter,
    stock: Method,
    strategy: Any,
    path: Any,
    state: dict[str, Any],
    storage_options: Any = None,
    filter: Filters | None = None,
) -> None:
    is_in_pieces, model = fsdp.saves_pieces(strategy), _sharded_model_in(state)
    if storage_options is not None or model is None or (is_in_pieces and filter is not None):
        stock(path, state, storage_options, filter)  # which says why it cannot
        return
    saved = _filtered({key: _state_of(part, model, is_in_pieces) for key, part in state.items()}, filter or {})
    if is_in_pieces:
        _save(writer, strategy, path, saved, lambda folder: stock(folder, state))
        return
    if writer.ranks.rank == 0:
        writer.save_file(contents.storable(saved), path)
    writer.ranks.wait()


def let_fabric_save(writer: PluginWriter, stock: Method, strategy: Any, path: Any, *args: Any, **kwargs: Any) -> None:
    _save(writer, strategy, path, None, lambda folder: stock(str(folder), *args, **kwargs))


def load_for_fabric(
    writer: PluginWriter, stock: Method, strategy: Any, path: Any, state: Any = None, strict: bool = True, **kwargs: Any
) -> Any:
    agreed = _agreed(strategy, path)
    is_ours = _check(writer, agreed)
    if is_ours and isinstance(state, torch.nn.Module):
        _restore_module(writer, agreed, None, state, strict=strict)
        return {}
    if not is_ours or not isinstance(state, dict) or (model := _sharded_model_in(state)) is None:
        return stock(path, state, strict, **kwargs)
    with Opened(agreed, rank=0) as index:
        present = [key for key in state if key in as_mapping(index.tree)]
        if strict and len(present) < len(state):
            raise MismatchError(f"{index.name} has no {listing([key for key in state if key not in present])}.")
    large = [key for key in present if isinstance(state[key], (torch.nn.Module, torch.optim.Optimizer))]
    for key in large:
        if isinstance(state[key], torch.nn.Module):
            _restore_module(writer, agreed, key, state[key], strict=strict)
        else:
            _restore_optimizer(writer, agreed, (key,), model, state[key])
    rest = _rest_of(agreed, large)
    for key in (key for key in present if key not in large):
        if is_stateful(state[key]):
            state[key].load_state_dict(rest.pop(key))
        else:
            state[key] = rest.pop(key)
    return rest


def _sharded_model_in(state: dict[str, Any]) -> Any:
    models = [part for part in state.values() if isinstance(part, torch.nn.Module) and fsdp.is_sharded(part)]
    return models[0] if len(models) == 1 else None


def _state_of(part: Any, model: Any, is_in_pieces: bool) -> Any:
    from torch.distributed.checkpoint import state_dict

    options = state_dict.StateDictOptions(full_state_dict=not is_in_pieces, cpu_offload=not is_in_pieces)
    if isinstance(part, torch.nn.Module):
        return state_dict.get_model_state_dict(part, options=options)
    if isinstance(part, torch.optim.Optimizer):
        return state_dict.get_optimizer_state_dict(model, part, options=options)
    return part.state_dict() if is_stateful(part) else part


def _filtered(state: dict[str, Any], filters: Filters) -> dict[str, Any]:
    kept = {}
    for key, part in state.items():
        if key not in filters or (not isinstance(part, dict) and filters[key](key, part)):
            kept[key] = part
        elif isinstance(part, dict):
            kept[key] = {name: value for name, value in part.items() if filters[key](name, value)}
    return kept


# Both


def check_and_load(writer: PluginWriter, stock: Method, strategy: Any, *args: Any, **kwargs: Any) -> Any:
    path = args[0] if args else kwargs.get("path", kwargs.get("checkpoint_path"))
    if "://" not in str(path):
        _check(writer, _agreed(strategy, path))
    return stock(*args, **kwargs)


def _check(writer: PluginWriter, path: Path) -> bool:
    """Tell whether a checkpoint is in our format. One in a strategy's is verified, if it has our checksums."""
    ranks = writer.ranks
    ranks.wait()
    if ranks.lead(lambda: sealed.is_ours(path)):
        ranks.check(path)
        ranks.release()
        return False
    return bool(ranks.lead(lambda: has_pieces(path) or _is_our_file(path)))


def _is_our_file(path: Path) -> bool:
    with contextlib.suppress(FileNotFoundError, IsADirectoryError), open(path, "rb") as file:
        return file.read(LENGTH_BYTES + 1)[LENGTH_BYTES:] == b"{"  # as in any safetensors file, and in no zip or pickle
    return False


def _restore_module(writer: PluginWriter, path: Path, at: str | None, module: Any, *, strict: bool) -> None:
    options = Options(at=at, strict=strict, cast=True)

    def restore(state: Any) -> Any:
        return writer.ranks.restore_together(path, lambda index: Restorable(state, options))

    if fsdp.is_flat(module):
        fsdp.restore_module(module, restore)
    else:
        restore(module)


def _restore_optimizer(
    writer: PluginWriter, path: Path, keys: tuple[str | int, ...], model: Any, optimizer: Any
) -> None:
    options = Options(at=".".join(map(str, keys)), cast=True)
    if fsdp.is_flat(model):
        state = writer.ranks.restore_together(
            path, lambda index: Restorable(fsdp.template_of(index, keys, model), options)
        )
        fsdp.load_optimizer(model, optimizer, state)
    else:
        writer.ranks.restore_together(path, lambda index: Restorable(optimizer, options))


def _rest_of(path: Path, restored: Collection[str]) -> dict[str, Any]:
    """Every rank gets rank 0's, as from Lightning's own folders."""
    with Opened(path, rank=0) as index:
        return contents.read(index, restored)
