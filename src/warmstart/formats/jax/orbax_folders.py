"""Orbax's folders: a manager's holds steps, a step holds items, and an item is a tree of arrays or a JSON file."""

from __future__ import annotations

import re
from typing import NamedTuple

from warmstart.core.index import Index
from warmstart.errors import CorruptError, FormatError, listing, warn
from warmstart.formats.contracts import Folder

_STEP_MARKS = ("_CHECKPOINT_METADATA", "orbax.checkpoint")
_COMMITTED = "commit_success.txt"  # older versions wrote this only in a bucket
_UNFINISHED = ".orbax-checkpoint-tmp"
_STEP_NAME = re.compile(r"(?:\w+_)?(\d+)")
_MOST_ITEMS = 16  # that are looked into, in a folder that has no mark of its own


class _StepFolder(NamedTuple):
    number: int
    name: str


def _is_tree(folder: Folder) -> bool:
    if "_METADATA" in folder.files or "manifest.ocdbt" in folder.files:
        return True
    if "checkpoint" not in folder.files:
        return False
    source = folder.open("checkpoint")  # older trees have only this, and TensorFlow has a text file of that name
    return source.size_bytes > 0 and source.read(0, 1)[0] >= 0x80


def _is_step(folder: Folder) -> bool:
    if _is_tree(folder) or any(mark in folder.files for mark in _STEP_MARKS):
        return True
    items = [name for name in folder.folders if not _STEP_NAME.fullmatch(name.partition(_UNFINISHED)[0])]
    has_only_items = len(items) == len(folder.entries) <= _MOST_ITEMS
    return has_only_items and any(_is_item(folder.below(name)) for name in items)


def _is_item(folder: Folder) -> bool:
    return _is_tree(folder) and not any(mark in folder.files for mark in _STEP_MARKS)


def _steps(folder: Folder) -> list[_StepFolder]:
    """List the folders that are named as steps, newest first."""
    found = (_STEP_NAME.fullmatch(name) for name in folder.folders)
    return sorted((_StepFolder(int(each[1]), each[0]) for each in found if each), reverse=True)


def looks_like(folder: Folder) -> bool:
    if _is_step(folder) or any(_UNFINISHED in name for name in folder.folders):
        return True
    return any(_is_step(folder.below(step.name)) for step in _steps(folder)[:2])


def read_index(folder: Folder) -> Index:
    if _is_step(folder):
        return _read_step(folder)
    steps = _steps(folder)
    if len({step.name.rstrip("0123456789") for step in steps}) > 1:
        names = listing(step.name for step in steps)
        raise FormatError(f"it holds steps of several names: {names}. Name one of them.")
    marked = (step for step in steps if folder.place.child(step.name).child(_COMMITTED).is_file())
    newest = next(marked, None) or next(iter(steps), None)
    if newest is None:
        raise FormatError(f"it is Orbax's folder, with no finished step yet. It holds: {listing(folder.entries)}.")
    if newest != steps[0]:
        warn(f"{folder.name}: this reads step {newest.number}, because step {steps[0].number} lacks its {_COMMITTED}.")
    index = _read_step(folder.below(newest.name))
    index.details.step = newest.number
    return index


def _read_step(folder: Folder) -> Index:
    """One tree of arrays stands for its step, and several become its branches. JSON items are its metadata."""
    from warmstart.formats.jax import orbax

    if _UNFINISHED in folder.place.base_name or any(_UNFINISHED in name for name in folder.folders):
        raise CorruptError(f"{folder.name} is a save that Orbax did not finish. Use an earlier step.")
    if _is_tree(folder):
        return orbax.read_tree(folder)
    items = {name: folder.below(name) for name in folder.folders}
    trees = {name: orbax.read_tree(item) for name, item in items.items() if _is_tree(item)}
    if not trees:
        raise CorruptError(f"{folder.name} is a step of Orbax's with no arrays. It holds: {listing(folder.entries)}.")
    tree = {name: each.tree for name, each in trees.items()} if len(trees) > 1 else next(iter(trees.values())).tree
    index, unread = Index.of(folder.name, "orbax", tree, *trees.values()), []
    for name, item in items.items():
        if name in trees:
            continue
        if any(each.startswith("ocdbt.") or each == "_sharding" for each in item.entries):
            raise CorruptError(f"{item.name} has arrays, but not the files that describe them. Copy it again.")
        files = [file for file in item.files if file != _COMMITTED]
        if files in (["metadata"], ["data.json"], ["metrics"]):
            index.metadata[name] = item.small_file(files[0]).decode()
        else:
            unread.append(name)
    index.details.unread = unread or None
    return index
