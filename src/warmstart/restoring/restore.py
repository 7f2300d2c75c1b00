"""One restore from top to bottom: plan, check, read, and call the objects' own loaders."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from warmstart.core.fields import TEXT_KEYS, WHOLE_MODULE, leaves
from warmstart.core.index import Index
from warmstart.core.patterns import Globs, Patterns, parents
from warmstart.core.tensor import ReadRequest, Tensor
from warmstart.core.tree import Node, children, key_text
from warmstart.engine import fill
from warmstart.engine.digests import digest_of
from warmstart.engine.gather import Gatherer
from warmstart.engine.progress import Progress, ProgressCounter
from warmstart.engine.reader import Reader
from warmstart.errors import Error, MismatchError, PartialRestoreWarning, listing, warn
from warmstart.frameworks.classes import Classes
from warmstart.frameworks.plan.findings import Difference
from warmstart.frameworks.plan.plan import Plan, RestoreRequest
from warmstart.frameworks.torch.guard import wait_for_snapshots
from warmstart.kernels import trust
from warmstart.ranks.coordinator import SOLO, Coordinator
from warmstart.report import Report
from warmstart.restoring.advice import Advice
from warmstart.restoring.advising import Adviser
from warmstart.restoring.execution import Execution
from warmstart.restoring.new_ranks import derive_keys, deriving, streams_in
from warmstart.restoring.planning import plan_restore, take_plain_views
from warmstart.restoring.ranks import join_sharded_optimizers, plan_for_other_ranks, refuse_dropped_ranks
from warmstart.restoring.replicas import ReplicaVerdict, watch_replicas
from warmstart.restoring.report import differences, explanation, report_of
from warmstart.runtime.collector import without_collections
from warmstart.transforms.configs import with_plain_configs
from warmstart.transforms.encodings import quantized_parts
from warmstart.transforms.renaming import Rename, Trail, renamed
from warmstart.transforms.selection import branch

Filler = Callable[[list[ReadRequest], Callable[[list[ReadRequest]], None]], None]

PARTLY = "The state is partly overwritten: restore another checkpoint into it before you use it."


@dataclass(frozen=True, slots=True)
class Options:
    at: str | None = None
    strict: bool = True
    rename: Rename | None = None
    cast: bool = False
    ignore: Globs = ()
    optional: Globs = ()
    takes_at: bool = True


class Restored(NamedTuple):
    state: Any
    is_whole: bool  # nothing on either side was left out or renamed


def restore_from(
    state: Any,
    index: Index,
    options: Options,
    coordinator: Coordinator = SOLO,
    progress: Progress | None = None,
    verdict: ReplicaVerdict | None = None,
) -> Restored:
    """Call this within `together`. No rank changes anything unless the checkpoint fits on all."""
    wait_for_snapshots()
    with coordinator.stage():
        job = Restoring(state, index, options, coordinator)
    try:
        with coordinator.stage():
            refuse_dropped_ranks(job.plan, index, coordinator)
            job.check()
        derive_keys(job.plan, coordinator, index.details.ranks or 1)
        with coordinator.stage():
            watch_replicas(job.plan, index, coordinator, verdict)
            job.read(progress)
        with deriving(coordinator, index.details.ranks or 1, lambda: streams_in(job.plan.random)), coordinator.stage():
            state = job.finish()
        return Restored(state, not (job.plan.findings or job.plan.ignores_any or options.rename))
    except MismatchError as error:
        error.report = error.report or job.report()  # one from after the load, or from another rank, has none
        raise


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


def _refuse_lost_values(plan: Plan, trail: Trail) -> None:
    """A rename function is easily written with only tensors in mind, and must not cost a job its step or moments."""
    missing = [finding.name for finding in plan.findings if finding.difference is Difference.MISSING]
    wanted = {name for leaf in missing for name in (leaf, *parents(leaf))}
    lost = [old for old, new in trail.values.items() if new is None or old in wanted]
    lost = [old for old in lost if not plan.needs_no_partner(old)]
    if lost:
        raise MismatchError(
            f"{plan.request.file_name}: the rename function drops {listing(lost)}, or moves that away from where the "
            "state has it (nothing was changed). To restore a plain value or an optimizer, have the function return "
            "its name, as `lambda name: table.get(name, name)` does. To leave one out, name it in `ignore`."
        )


def _tree_for(state: Any, index: Index) -> Node:
    """A file of equinox's has no names, so it takes those of the model."""
    if index.format != "npy" or "equinox" not in sys.modules:
        return index.tree
    from warmstart.formats.torch.archive import read_scalar
    from warmstart.frameworks.jax import equinox

    return equinox.named_as(state, index.tree, index.name, read_scalar)


def _extra_names(index: Index) -> frozenset[str]:
    extras = [(key, node) for key, node in children(index.tree) if key in index.extras] if index.extras else []
    return frozenset(name for key, node in extras for name, _ in leaves(node, key_text(key)) if name)


class Restoring:
    """One restore. Making it plans everything, and nothing changes until `read`."""

    @without_collections
    def __init__(self, state: Any, index: Index, options: Options, coordinator: Coordinator) -> None:
        self._index, self._options, self._known = index, options, Classes()
        self.plan = self._planned(state, coordinator)
        self._advice = Advice()
        if self.plan.findings:
            # Where the ranks saved different names, a rename that fits could well load another stage's layers.
            may_guess = options.rename is None and (coordinator is SOLO or not index.details.per_rank_state)
            self._advice = Adviser(state, self._known).advise(self.plan, may_guess=may_guess)
            take_plain_views(self.plan)
        self._execution = Execution(self.plan, self._known)

    def _planned(self, state: Any, coordinator: Coordinator) -> Plan:
        index, options, trail = self._index, self._options, Trail()
        join_sharded_optimizers(index, coordinator)
        tree = _tree_for(state, index)
        tree = with_plain_configs(branch(tree, options.at, index.name) if options.at else tree)
        request = RestoreRequest(
            index.name,
            tree if options.rename is None else renamed(tree, options.rename, trail),
            _Contents(index),
            at=options.at,
            strict=options.strict,
            cast=options.cast,
            ignore=Patterns(options.ignore),
            optional=Patterns(options.optional),
            origins=trail.origins,
            extras=frozenset() if options.at else _extra_names(index),
            keeps_order=index.format != "torch distributed",  # whose ranks each list the tensors that they wrote
            takes_at=options.takes_at,
            is_whole_module=WHOLE_MODULE.items() <= index.metadata.items(),
            has_text_keys=index.has_text_keys or TEXT_KEYS.items() <= index.metadata.items(),
            own_bases=index.own_bases,
            members=coordinator.members if (index.details.ranks or 1) == coordinator.size else (),
            has_other_ranks=(index.details.ranks or 1) != coordinator.size,
            quantized=functools.cache(lambda: quantized_parts(index.tensors.values())),
        )
        plan = plan_restore(state, request, self._known)
        if callable(options.rename):
            _refuse_lost_values(plan, trail)
        plan_for_other_ranks(plan, index, coordinator)
        return plan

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
            with trust.reading(self._index.files):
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
