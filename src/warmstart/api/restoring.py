"""restore and match."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from warmstart.api.loading import warn_of_other_ranks
from warmstart.api.saves import SHARED_SAVER
from warmstart.core.collector import without_collections
from warmstart.core.fields import TEXT_KEYS, WHOLE_MODULE, leaves
from warmstart.core.index import Index
from warmstart.core.patterns import Globs, Patterns, parents
from warmstart.core.tensor import ReadRequest, Tensor
from warmstart.core.tree import Node, key_text
from warmstart.engine import fill
from warmstart.engine.digests import digest_of
from warmstart.engine.gather import Gatherer
from warmstart.engine.progress import Progress, ProgressCounter
from warmstart.engine.reader import Reader
from warmstart.errors import Error, MismatchError, PartialRestoreWarning, warn
from warmstart.formats.opening import Opened
from warmstart.frameworks.torch.guard import wait_for_snapshots
from warmstart.plan.advice import Advice
from warmstart.plan.findings import Difference
from warmstart.plan.plan import Plan, RestoreRequest
from warmstart.plan.report import Report, differences, explanation, report_of
from warmstart.ranks.coordinator import SOLO, Coordinator
from warmstart.ranks.groups import Timeout, coordinator_for
from warmstart.restoring.advising import Adviser
from warmstart.restoring.classes import Classes
from warmstart.restoring.execution import Execution
from warmstart.restoring.planning import plan_restore, take_plain_views
from warmstart.stores.locate import Location, with_options
from warmstart.stores.paths import StorageOptions, StorePath
from warmstart.transforms.renaming import Rename, Trail
from warmstart.transforms.stage import Transform

Filler = Callable[[list[ReadRequest], Callable[[list[ReadRequest]], None]], None]
StateT = TypeVar("StateT")

PARTLY = "The state is partly overwritten: restore another checkpoint into it before you use it."


@dataclass(frozen=True, slots=True)
class Options:
    at: str | None = None
    strict: bool = True
    rename: Rename | None = None
    cast: bool = False
    ignore: Globs = ()
    takes_at: bool = True


def restore(
    state: StateT,
    source: Location,
    *,
    at: str | None = None,
    strict: bool = True,
    rename: Rename | None = None,
    cast: bool = False,
    ignore: Globs = (),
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
    converts floating tensors to the live ones' dtypes, as `copy_` rounds, except counters. `ignore` is globs
    over names on either side: those need no partner, and are left alone. With `group`, every rank calls this
    and reads only what it holds, waiting up to `timeout` for the others to come.
    `progress(done_bytes, total_bytes)` is called from the calling thread. `storage_options` are for the store of a URL.

    Raises CorruptError if the data is damaged. That may come midway, and the error then says so.
    """
    source, coordinator = with_options(source, storage_options), _coordinator(group, timeout)
    with coordinator.meeting("restore"), opened_together(source, coordinator) as index:
        warn_of_ranks(index, coordinator)
        options = Options(at, strict, rename, cast, ignore)
        restored: StateT = restore_from(state, index, options, coordinator, progress)
        return restored


def match(
    state: object,
    source: Location,
    *,
    at: str | None = None,
    rename: Rename | None = None,
    cast: bool = False,
    ignore: Globs = (),
    group: Any = None,
    timeout: Timeout = None,
    storage_options: StorageOptions | None = None,
) -> Report:
    """Return what `restore` would do with these arguments, and change nothing.

    `state`, `source`, `at`, `rename`, `cast`, `ignore`, `timeout` and `storage_options` are as in `restore`. With
    `group`, every rank calls this and gets the report of its own state.
    """
    options, coordinator = Options(at, True, rename, cast, ignore), _coordinator(group, timeout)
    source = with_options(source, storage_options)
    with coordinator.meeting("match"), opened_together(source, coordinator) as index:
        return coordinator.agree(lambda: Restoring(state, index, options, coordinator).report())


def warn_of_ranks(index: Index, coordinator: Coordinator) -> None:
    if coordinator is SOLO:
        warn_of_other_ranks(index)
    elif index.details.per_rank_state and index.details.ranks != coordinator.size:
        saved = index.details.ranks
        warn(
            f"{index.name} was saved by {saved} ranks and is restored on {coordinator.size}. Rank r gets the "
            f"per-rank state (random state, data position) of saved rank r % {saved}, so the job will not "
            "repeat exactly."
        )


def restore_from(
    state: Any, index: Index, options: Options, coordinator: Coordinator = SOLO, progress: Progress | None = None
) -> Any:
    """Call this within a meeting."""
    wait_for_snapshots()
    job = coordinator.agree(lambda: Restoring(state, index, options, coordinator))
    try:
        coordinator.agree(job.check)
        coordinator.agree(lambda: job.read(progress))
        return coordinator.agree(job.finish)
    except MismatchError as error:
        error.report = error.report or job.report()  # one from after the load, or from another rank, has none
        raise


def _coordinator(group: Any, timeout: Timeout) -> Coordinator:
    coordinator = coordinator_for(group, timeout)
    if coordinator is not SOLO:
        SHARED_SAVER.settle()  # its saves use the same connection, and every rank must use that in one order
    return coordinator


@contextlib.contextmanager
def opened_together(source: Location | StorePath, coordinator: Coordinator) -> Iterator[Index]:
    rank = None if coordinator is SOLO else coordinator.rank
    with contextlib.ExitStack() as held:
        index = coordinator.agree(lambda: held.enter_context(Opened(source, rank=rank)))
        coordinator.exchange(lambda: index.details.step, lambda steps: _one_step(steps, index))
        yield index


def _one_step(steps: list[int | None], index: Index) -> list[int | None]:
    if len(set(steps)) > 1:
        raise Error(f"the ranks opened different steps, such as {index.name}. Name one step's folder on all of them.")
    return steps


class _Contents:
    def __init__(self, index: Index) -> None:
        self._index = index

    def read(self, jobs: list[ReadRequest]) -> None:
        fill.read(jobs, Reader(self._index))

    def digest(self, tensor: Tensor) -> str:
        reader = Reader(self._index)
        digest = digest_of(tensor, Gatherer(reader))
        reader.settle()
        return digest


def _misplaced_values(plan: Plan, trail: Trail) -> frozenset[str]:
    """Name the values that a function meant for the tensors has moved away from where the state has them."""
    missing = [finding.name for finding in plan.findings if finding.difference is Difference.MISSING]
    wanted = {name for leaf in missing for name in (leaf, *parents(leaf))}
    return frozenset(trail.moved_values & wanted)


def _tree_for(state: Any, index: Index) -> Node:
    """A file of equinox's has no names, so it takes those of the model."""
    if index.format != "npy" or "equinox" not in sys.modules:
        return index.tree
    from warmstart.formats.torch.archive import read_scalar
    from warmstart.frameworks.jax import equinox

    return equinox.named_as(state, index.tree, index.name, read_scalar)


def _extra_names(index: Index) -> frozenset[str]:
    keys = [key for key in index.extras if key in index.tree]
    return frozenset(name for key in keys for name, _ in leaves(index.tree[key], key_text(key)) if name)


class Restoring:
    """One restore. Making it plans everything, and nothing changes until `read`."""

    @without_collections
    def __init__(self, state: Any, index: Index, options: Options, coordinator: Coordinator) -> None:
        self._members = coordinator.members if (index.details.ranks or 1) == coordinator.size else ()
        self._index, self._options = index, options
        self._known, self._ignore = Classes(), Patterns(options.ignore)
        self.plan = self._planned(state, trail := Trail())
        if pinned := _misplaced_values(self.plan, trail):
            self.plan = self._planned(state, Trail(pinned=pinned))
        self._advice = Advice()
        if self.plan.findings:
            # Where the ranks saved different names, a rename that fits could well load another stage's layers.
            may_guess = options.rename is None and (coordinator is SOLO or not index.details.per_rank_state)
            self._advice = Adviser(state, self._known).advise(self.plan, may_guess=may_guess)
            take_plain_views(self.plan)
        self._execution = Execution(self.plan, self._known)

    def _planned(self, state: Any, trail: Trail) -> Plan:
        index, options = self._index, self._options
        tree = Transform(options.at, rename=options.rename).for_restore(_tree_for(state, index), index.name, trail)
        request = RestoreRequest(
            index.name,
            tree,
            _Contents(index),
            at=options.at,
            strict=options.strict,
            cast=options.cast,
            ignore=self._ignore,
            origins=trail.origins,
            optional=frozenset(trail.spared) | (frozenset() if options.at else _extra_names(index)),
            takes_at=options.takes_at,
            is_whole_module=WHOLE_MODULE.items() <= index.metadata.items(),
            has_text_keys=index.has_text_keys or TEXT_KEYS.items() <= index.metadata.items(),
            own_bases=index.own_bases,
            members=self._members,
        )
        return plan_restore(state, request, self._known)

    def report(self) -> Report:
        return report_of(self.plan, explanation(self.plan, self._advice))

    def check(self) -> None:
        if self.plan.findings and self._options.strict:
            why = explanation(self.plan, self._advice)
            error = MismatchError(f"{self._index.name} does not fit this state (nothing was changed):{why}")
            error.report = report_of(self.plan, why)
            raise error

    def read(self, progress: Progress | None, through: Filler | None = None) -> None:
        """`through` is given the jobs, and a function for those that it does not carry out itself."""
        jobs = self._execution.begin()
        counter = ProgressCounter(progress, sum([source.nbytes for source, _ in jobs]))
        counter.protect(destination for _, destination in jobs)
        try:
            read = functools.partial(fill.read, reader=Reader(self._index), counter=counter)
            read(jobs) if through is None else through(jobs, read)
        except Error as error:
            error.args = (f"{error} {PARTLY}",)
            raise
        except OSError as error:
            raise OSError(error.errno, f"{error.strerror or error}. {PARTLY}", error.filename) from error
        counter.finish()

    def finish(self) -> Any:
        plan, execution = self.plan, self._execution
        try:
            state = execution.finish()
        except Exception as error:  # an object's own, which comes out as it is
            if hasattr(error, "add_note"):
                error.add_note(f"warmstart: this came while restoring {self._index.name}. {PARTLY}")
            raise
        plan.findings += [*execution.lost, *execution.refused]
        if execution.lost or (execution.refused and self._options.strict):
            raise MismatchError(
                f"{self._index.name} could not be restored:{differences(plan)}\nThe module does not take back all "
                f"that its state_dict saves. If that is meant, pass `ignore`. Otherwise build it from these weights "
                f"with its own library. {PARTLY}"
            )
        for message in plan.warnings:
            warn(message)
        if plan.findings:
            why = explanation(plan, self._advice)
            warning = PartialRestoreWarning(f"warmstart: {self._index.name} was restored only in part:{why}")
            warning.report = report_of(plan, why)
            warn(warning)
        return state
