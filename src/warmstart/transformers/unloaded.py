"""The weights that a resume has left as the script made them. The stock Trainer logs their names, and trains on."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from warmstart.errors import MismatchError, listing, printable


@dataclass(frozen=True, slots=True)
class Unloaded:
    folder: Path
    parameters: dict[str, Any]  # only those that can be trained: the script makes a frozen one as it did before
    are_all: bool
    unused: Collection[str]  # the checkpoint's names that the model lacks

    @classmethod
    def of(cls, model: Any, folder: Path, missing: Collection[str], unused: Collection[str] = ()) -> Unloaded:
        """`missing` are the model's names that the checkpoint lacks. Tied weights need only one of theirs."""
        named, absent = dict(model.named_parameters(remove_duplicate=False)), set(missing)
        loaded = {_memory_of(each) for name, each in named.items() if name not in absent}
        lacking = absent - set(getattr(model, "_keys_to_ignore_on_save", None) or ())
        trainable = {name: each for name, each in named.items() if each.requires_grad}
        left = {name: each for name, each in trainable.items() if name in lacking and _memory_of(each) not in loaded}
        return cls(folder, left, are_all=len(left) == len(trainable), unused=unused)

    def refuse_another_model(self) -> None:
        if self.parameters and (self.are_all or self.unused):
            raise self._error(list(self.parameters))

    def refuse_those_of(self, optimizer: Any) -> None:
        trained = {id(each) for group in optimizer.param_groups for each in group["params"]}
        if names := [name for name, each in self.parameters.items() if id(each) in trained]:
            raise self._error(names)

    def _error(self, names: list[str]) -> MismatchError:
        instead = f" It has {listing(list(self.unused))}, which the model lacks." if self.unused else ""
        return MismatchError(
            f"{printable(self.folder)} has no weights for {listing(names)}, so their training would be lost.{instead} "
            "Make the model as the saved job did. To begin a new training from some of these weights, load them "
            "yourself, and call train() without resume_from_checkpoint and with another output_dir."
        )


def _memory_of(parameter: Any) -> int:
    return int(parameter.data_ptr()) or id(parameter)


def write_marks(model: Any) -> dict[str, tuple[int, int]]:
    """Give for each parameter what changes when it is written to or replaced."""
    return {name: (each._version, _memory_of(each)) for name, each in model.named_parameters(remove_duplicate=False)}
