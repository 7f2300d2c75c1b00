"""The part of a checkpoint that `--at`, `--select` and `--exclude` leave."""

from __future__ import annotations

import argparse
import dataclasses
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import warmstart as ws
from warmstart.core.patterns import WRAPPERS, Patterns


class View:
    """Names are relative to the branch `at`. A checkpoint without that branch is seen whole."""

    def __init__(self, checkpoint: ws.Checkpoint, args: argparse.Namespace, at: str | None) -> None:
        self.checkpoint = checkpoint
        self._select, self._exclude = Patterns(args.select or "*"), Patterns(args.exclude or ())
        names = (*checkpoint.tensors, *checkpoint.values) if at else ()
        self.prefix = f"{at}." if any(name.startswith(f"{at}.") for name in names) else ""
        self._name_by(self._kept(checkpoint.tensors))
        self.values = {short: checkpoint.values[name] for name, short in self._kept(checkpoint.values).items()}

    def _name_by(self, kept: dict[str, str]) -> None:
        checkpoint = self.checkpoint
        self._full_names = {short: name for name, short in kept.items()}
        self.tensors = {}
        for name, short in kept.items():
            info = checkpoint.tensors[name]
            self.tensors[short] = dataclasses.replace(info, tied_to=kept.get(info.tied_to)) if info.tied_to else info

    def respell(self, new_names: dict[str, str]) -> None:
        self._name_by({name: new_names[short] for short, name in self._full_names.items()})

    def keep_only(self, names: Collection[str]) -> None:
        self._name_by({name: short for short, name in self._full_names.items() if short in names})
        self.values = {short: value for short, value in self.values.items() if short in names}

    def shown_as(self, names: Iterable[str]) -> list[str]:
        """Give this view's names for those of the checkpoint's that it has."""
        short_names = {name: short for short, name in self._full_names.items()}
        return [short_names.get(name, short) for name, short in self._kept(names).items()]

    def _kept(self, names: Iterable[str]) -> dict[str, str]:
        under = {name: name[len(self.prefix) :] for name in names if name.startswith(self.prefix)}
        return {name: short for name, short in under.items() if self._matches(short)}

    def _matches(self, name: str) -> bool:
        return self._select.match(name) and not self._exclude.cover(name)

    def check_walk(self, names: Iterable[str]) -> None:
        self.checkpoint._check_walk(self._full_names[name] for name in names)

    def read(self, name: str, index: Any) -> Any:
        return self.checkpoint.read(self._full_names[name], index, framework="numpy")


def drop_wrappers(wrapped: View, bare: View) -> None:
    """If only one side's names have wrappers, as before and after `convert`, compare without them."""
    for wrappers in (WRAPPERS, (*WRAPPERS, "module")):
        new_names = {name: _without(name, wrappers, bare.tensors) for name in wrapped.tensors}
        is_closer = len(bare.tensors.keys() & new_names.values()) > len(bare.tensors.keys() & wrapped.tensors)
        if is_closer and len(set(new_names.values())) == len(new_names):
            wrapped.respell(new_names)


def _without(name: str, wrappers: Collection[str], wanted: Collection[str]) -> str:
    """Drop wrappers from the left, until the name is a wanted one."""
    parts = name.split(".")
    while ".".join(parts) not in wanted and (found := [part for part in parts[:-1] if part in wrappers]):
        parts.remove(found[0])
    return ".".join(parts) if ".".join(parts) in wanted else name


def check_choice(views: Sequence[View], args: argparse.Namespace) -> None:
    """Refuse a choice that fits none of them, or two checkpoints would be the same for want of anything to compare."""
    is_empty = not any(view.tensors or view.values for view in views)
    if args.exclude and is_empty:
        raise ws.MismatchError(f"nothing is left after --exclude {' '.join(args.exclude)}.")
    if args.select and is_empty:
        patterns = " ".join(args.select)
        raise ws.MismatchError(f"--select {patterns} matches nothing. A pattern is for whole names: 'model.*'.")


def not_a_branch(at: str) -> ws.MismatchError:
    return ws.MismatchError(f"--at {at} is not a branch. Run inspect to see the names.")


def view_of(checkpoint: ws.Checkpoint, args: argparse.Namespace) -> View:
    view = View(checkpoint, args, args.at)
    if args.at and not view.prefix:
        raise not_a_branch(args.at)
    check_choice([view], args)
    return view
