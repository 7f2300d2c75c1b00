"""restore and match."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar

from warmstart.core.index import Index
from warmstart.core.patterns import Globs
from warmstart.engine.progress import Progress
from warmstart.errors import Error, listing
from warmstart.ranks.coordinator import SOLO, Coordinator
from warmstart.ranks.groups import Timeout, coordinator_for
from warmstart.report import Report
from warmstart.restoring.ranks import warn_of_ranks
from warmstart.restoring.restore import Options, Restoring, restore_from
from warmstart.saving.start import SHARED_SAVER
from warmstart.series.opening import Opened
from warmstart.stores.locate import Location, with_options
from warmstart.stores.paths import StorageOptions, StorePath
from warmstart.transforms.renaming import Rename

StateT = TypeVar("StateT")


def restore(
    state: StateT,
    source: Location,
    *,
    at: str | None = None,
    strict: bool = True,
    rename: Rename | None = None,
    cast: bool = False,
    ignore: Globs = (),
    optional: Globs = (),
    group: Any = None,
    timeout: Timeout = None,
    progress: Progress | None = None,
    storage_options: StorageOptions | None = None,
) -> StateT:
    """Fill the live objects of `state` in place from the checkpoint at `source`, and return the state.

    What cannot be changed in place, such as a JAX array or a tuple, is new in the state that is returned.

    Names, shapes and dtypes are checked before the first byte is changed. If any differ, a MismatchError lists
    them all, and its `report` has their names. If `strict` is false, what fits is restored instead, and one
    PartialRestoreWarning lists the rest.

    `at` reads from a branch of the file, and `rename` maps the names under it to the state's. `cast`
    converts floating tensors to the live ones' dtypes, as `copy_` rounds, except counters. `optional` is globs
    over names on either side: those need no partner, and are restored if they have one that fits. The names that
    `ignore` covers are always left alone. With `group`, every rank calls this and reads only what it holds, waiting
    up to `timeout` for the others to come.
    `progress(done_bytes, total_bytes)` is called from the calling thread. `storage_options` are for the store of a URL.

    How each kind of object is filled:

    - Arrays are read straight into their own memory. A lazy, `meta` or expanded tensor is given memory first, and a
      read-only one is replaced. A `meta` model's unsaved buffers are made by its library's class, or are a mismatch.
    - A module with load hooks or its own loader, and any other object with `load_state_dict`, is handed separate
      tensors. Where names differ, the hooks first run on a copy of the module, so they may run several times. What such
      a loader skips or does not take back shows only after the load.
    - A mutable container stays the same object. One that holds tensors needs the file's keys. A pytree that is the
      whole state is a template, and of any pytree only what JAX sees is saved.
    - A plain object takes the saved attributes, its settings too. Inside it or a deque, records of classes that the
      program has defined are rebuilt. Nothing is imported, and no `__init__` or `__setstate__` runs.
    - A tensor subclass needs a live one of the same class and settings. Without one, its class must be elsewhere in the
      state, registered, or among torch's safe globals.
    - One object under two names is a mismatch if the file has two values for it. `ignore` one of them.

    A `rename` function is asked about each tensor and the plain values beside them. It returns the names that it does
    not know, since dropping a plain value or an optimizer is a mismatch. To start a parameter's moments afresh, ignore
    them too, as in `optim.state.model.head`. Groups that were split or joined keep the options that your code gave
    them.

    Raises CorruptError if the data is damaged. That may come midway, and the error then says so.
    """
    source, coordinator = with_options(source, storage_options), _coordinator(group, timeout)
    with coordinator.together("restore"), opened_together(source, coordinator) as index:
        warn_of_ranks(index, coordinator)
        options = Options(at, strict, rename, cast, ignore, optional)
        restored: StateT = restore_from(state, index, options, coordinator, progress).state
        return restored


def match(
    state: object,
    source: Location,
    *,
    at: str | None = None,
    rename: Rename | None = None,
    cast: bool = False,
    ignore: Globs = (),
    optional: Globs = (),
    group: Any = None,
    timeout: Timeout = None,
    storage_options: StorageOptions | None = None,
) -> Report:
    """Return what `restore` would do with these arguments, and change nothing.

    `state`, `source`, `at`, `rename`, `cast`, `ignore`, `optional`, `timeout` and `storage_options` are as in
    `restore`. With `group`, every rank calls this and gets the report of its own state.
    """
    options, coordinator = Options(at, True, rename, cast, ignore, optional), _coordinator(group, timeout)
    source = with_options(source, storage_options)
    with coordinator.together("match"), opened_together(source, coordinator) as index:
        return Restoring(state, index, options, coordinator).report()


def _coordinator(group: Any, timeout: Timeout) -> Coordinator:
    coordinator = coordinator_for(group, timeout)
    if coordinator is not SOLO:
        SHARED_SAVER.settle()  # its saves use the same connection, and every rank must use that in one order
    return coordinator


@contextlib.contextmanager
def opened_together(source: Location | StorePath, coordinator: Coordinator) -> Iterator[Index]:
    rank = None if coordinator is SOLO else coordinator.rank
    with contextlib.ExitStack() as held:
        with coordinator.stage():
            index = held.enter_context(opened := Opened(source, rank=rank))
            if coordinator is not SOLO:
                _check_same(opened, coordinator)
        yield index


def _check_same(opened: Opened, coordinator: Coordinator) -> None:
    from warmstart.stores.hub import commit_of

    name, own = opened.index.name, (opened.index.details.step, commit_of(opened.place))
    of_all = coordinator.gather(own, tuple[int | None, str | None])
    if len({step for step, _ in of_all}) > 1:
        raise Error(f"the ranks opened different steps, such as {name}. Name one step's folder on all of them.")
    if len(commits := {commit for _, commit in of_all if commit}) > 1:
        raise Error(
            f"the ranks opened {name} at different commits, {listing(sorted(commits))}. Its branch has moved, or one "
            "rank has read an old copy in its cache. Name the commit, as in hf://org/model@commit."
        )
