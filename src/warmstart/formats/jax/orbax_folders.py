"""Orbax's folders: a step holds items, and an item is a tree of arrays or a JSON file.

A step with several trees has a branch for each, and JSON items become metadata. A folder that is not on a local disk is
first copied to one.
"""

from __future__ import annotations

import contextlib
import re

from warmstart.core.index import Index
from warmstart.errors import CorruptError, listing
from warmstart.formats.contracts import Folder, FolderListing

_STEP_MARKS = ("_CHECKPOINT_METADATA", "orbax.checkpoint")
_COMMITTED = "commit_success.txt"  # older versions wrote this only in a bucket
_UNFINISHED = ".orbax-checkpoint-tmp"
_STEP_NAME = re.compile(r"(?:\w+_)?(\d+)")
_MOST_ITEMS = 16  # that are looked into, in a folder that has no mark of its own


def _is_tree(folder: FolderListing) -> bool:
    if "_METADATA" in folder.files or "manifest.ocdbt" in folder.files:
        return True
    if "checkpoint" not in folder.files:
        return False
    # Older trees have only this, and TensorFlow has a text file of that name.
    with contextlib.closing(folder.place.child("checkpoint").open()) as source:
        return source.size_bytes > 0 and source.read(0, 1)[0] >= 0x80


def is_step(folder: FolderListing) -> bool:
    if _is_tree(folder) or any(mark in folder.files for mark in _STEP_MARKS):
        return True
    items = [name for name in folder.folders if not _STEP_NAME.fullmatch(name.partition(_UNFINISHED)[0])]
    if any(_UNFINISHED in name for name in items):
        return True
    has_only_items = len(items) == len(folder.entries) <= _MOST_ITEMS
    return has_only_items and any(_is_item(folder.below(name)) for name in items)


def _is_item(folder: FolderListing) -> bool:
    return _is_tree(folder) and not any(mark in folder.files for mark in _STEP_MARKS)


def read_index(folder: Folder) -> Index:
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
