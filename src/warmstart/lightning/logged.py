"""What a LightningModule has logged and counted so far, on which a scheduler or an early stop may rest."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from warmstart.frameworks.torch.metrics import Counts

Sum = dict[str, Any]  # of one name that is logged with `on_epoch`

_OPTIONS = ("fx", "name", "prog_bar", "logger", "on_step", "metric_attribute")
_JOINING = {"mean": torch.add, "sum": torch.add, "max": torch.maximum, "min": torch.minimum}


def latest(trainer: Any, *, may_reduce: bool) -> dict[str, float]:
    """Bringing them up to date may need the other ranks."""
    metrics = trainer.callback_metrics if may_reduce else trainer._logger_connector._callback_metrics
    return {name: each.item() for name, each in metrics.items() if isinstance(each, torch.Tensor) and each.numel() == 1}


def restore_latest(trainer: Any, saved: dict[str, float]) -> None:
    device = trainer.strategy.root_device
    trainer.callback_metrics.update({name: torch.tensor(value, device=device) for name, value in saved.items()})


def counts(trainer: Any) -> dict[str, Any]:
    """Give what torchmetrics have counted. Those that validation logs are about to be reset."""
    of_validation = [
        each.value for each in trainer.fit_loop.epoch_loop.val_loop._results.values() if not each.is_tensor
    ]
    left_out = {part for metric in of_validation for part in metric.modules()}
    modules = trainer.lightning_module.named_modules()
    used = {name: each for name, each in modules if getattr(each, "update_called", False) and each not in left_out}
    state: dict[str, Any] = tree_map_only(torch.Tensor, lambda each: each.detach().cpu(), Counts(used).state_dict())
    return state


def restore_counts(trainer: Any, saved: dict[str, Any]) -> None:
    Counts(dict(trainer.lightning_module.named_modules())).load_state_dict(saved)


class Sums:
    """The stopped job's sums for this epoch. Each joins Lightning's own when the resumed job has logged its name."""

    def __init__(self, saved: dict[str, Sum]) -> None:
        self._waiting = dict(saved)

    def join(self, results: Any) -> None:
        for key in [key for key in self._waiting if key in results]:
            saved, live = self._waiting.pop(key), results[key]
            if live.is_tensor and live.meta.on_epoch and saved["reduction"] == live.meta.reduce_fx.__name__:
                live.value = _JOINING[saved["reduction"]](live.value, live.value.new_tensor(saved["value"]))
                live._computed = None
                if live.meta.is_mean_reduction:
                    live.cumulated_batch_size = live.cumulated_batch_size + saved["samples"]

    def state(self, results: Any) -> dict[str, Sum]:
        self.join(results)
        running = {key: each for key, each in results.items() if each.meta.on_epoch and not each.has_reset}
        return self._waiting | {key: _sum_of(each) for key, each in running.items()}

    @contextlib.contextmanager
    def at_the_epochs_end(self, trainer: Any, results: Any) -> Iterator[None]:
        """Stand in for the names that have not been logged again, for this epoch alone."""
        self.join(results)
        stand_ins, self._waiting = self._waiting, {}
        for key, saved in stand_ins.items():
            _log(trainer, results, key, saved)
        try:
            yield
        finally:
            for key in stand_ins:
                results.pop(key, None)


def _sum_of(result: Any) -> Sum:
    meta = result.meta
    return {
        "options": {name: getattr(meta, name) for name in _OPTIONS} | {"sync_dist": meta.sync.should},
        "reduction": meta.reduce_fx.__name__,
        "value": result.value.item() if result.is_tensor else None,
        "samples": int(getattr(result, "cumulated_batch_size", 0)),
    }


def _log(trainer: Any, results: Any, key: str, saved: Sum) -> None:
    options = saved["options"] | {"reduce_fx": saved["reduction"], "sync_dist_fn": trainer.strategy.reduce}
    if saved["value"] is None:
        metric = dict(trainer.lightning_module.named_modules()).get(options["metric_attribute"])
        if metric is not None:
            results.log(value=metric, **options)
        return
    results.log(value=torch.tensor(saved["value"], device=trainer.strategy.root_device), batch_size=1, **options)
    if results[key].meta.is_mean_reduction:
        results[key].cumulated_batch_size.fill_(saved["samples"])
