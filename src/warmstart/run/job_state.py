"""What a Run saves by itself, apart from the user's tree, because every job needs it.

That is the global generators, pending gradients, the switches that training has flipped, the groups that it has given
its optimizers, the counts of a model's metrics, DDP's buckets, the position in its loop's data, and the
hyperparameters as the script made them.
"""

from __future__ import annotations

import weakref
from typing import Any

from warmstart import log
from warmstart.api.loading import read_tree
from warmstart.core.index import Index
from warmstart.core.patterns import Patterns
from warmstart.core.tree import as_mapping, tensors_in
from warmstart.engine.reader import Reader
from warmstart.errors import parsing, warn
from warmstart.frameworks.allocate import Allocation
from warmstart.frameworks.contents import Contents, Kind
from warmstart.frameworks.rng import RandomState
from warmstart.frameworks.streams import Stream, global_streams
from warmstart.frameworks.torch import accumulation, buckets, gradients
from warmstart.frameworks.torch.groups import Groups
from warmstart.frameworks.torch.metrics import Counts
from warmstart.frameworks.torch.switches import Switches
from warmstart.ranks.coordinator import Coordinator
from warmstart.restoring.new_ranks import deriving
from warmstart.restoring.ranks import warn_of_ranks
from warmstart.restoring.replicas import ReplicaVerdict
from warmstart.restoring.restore import Options, restore_from
from warmstart.run.edits import Edits
from warmstart.run.holder import Holder
from warmstart.run.loop_data import LoopData
from warmstart.runtime.forking import on_fork

_OTHER_RANKS = "the number of ranks has changed since %s, from %d to %d, so the job will not repeat exactly"


class JobState:
    def __init__(self, holder: Holder, ranks: Coordinator) -> None:
        self._holder, self._ranks = holder, ranks
        self._switches, self._groups = Switches(), Groups()
        self.edits, self.data = Edits(ranks), LoopData()
        self._is_new = True  # it has neither saved nor resumed
        self._trains = False  # its state has an optimizer, or it has a loop
        self.is_training = self.has_ended = False
        self.is_whole = True  # the last restore has left nothing out
        self.may_differ = False  # the last restore is not meant to repeat the job that saved
        self.carried: dict[str, Any] = {}  # plain values of the Run's own, which come back with each step
        self.replicas = ReplicaVerdict()
        self._note_as_made()

    def _note_as_made(self) -> None:
        """The objects are as the script has made them. This is called when the Run is made, and at its first resume."""
        contents = Contents(self._holder.state)
        parameters = contents.parameters()
        self._switches.note_as_made(parameters, contents)
        self._groups.note_as_made(parameters, contents)
        self.edits.note(self._holder.state, again=True)

    def for_a_save(self) -> dict[str, Any]:
        self._is_new, contents = False, Contents(self._holder.state)
        modules = contents.submodules()
        parameters = contents.parameters(modules)
        parts = {
            "generators": RandomState().state_dict() if self._keeps_generators(contents) else None,
            "gradients": gradients.pending(parameters, modules),
            "accumulated": accumulation.count(parameters),
            "metrics": Counts(modules).state_dict(),
            "switches": self._switches.flipped(parameters, contents),
            "groups": self._groups.changed(parameters, contents),
            "buckets": buckets.layouts_of(contents.named(Kind.MODULE)),
            "data": self.data.for_a_save(),
            "hyperparameters": self.edits.record(self._holder.state),
            "run": {name: value for name, value in self.carried.items() if value},
        }
        return {name: part for name, part in parts.items() if part}

    def begin_resume(self, *, has_a_loop: bool) -> None:
        if self._is_new:
            self._note_as_made()
        self._is_new, self.may_differ, self.has_ended = False, False, False
        self._trains |= has_a_loop or bool(Contents(self._holder.state).values(Kind.OPTIMIZER))
        if all(self._comes_before(other) for other in _owners if other is not self):
            _owners.clear()
            _owners.add(self)

    def _comes_before(self, other: JobState) -> bool:
        """The generators belong to the first Run to resume, unless that only holds weights, or has ended its loop."""
        return self._trains and (other.has_ended or not (other._trains or other.is_training))

    def close(self) -> None:
        self.is_training = False
        _owners.discard(self)
        self.data.close()

    def _keeps_generators(self, contents: Contents) -> bool:
        has_its_own = any(isinstance(each, RandomState) for each in contents.values(Kind.OBJECT))
        return not has_its_own and not any(_is_random_state(each) for each in self._holder.left_out)

    def restore(self, index: Index, options: Options, *, is_own: bool) -> None:
        """Restore the state and then the job. Another run's job comes along only with the whole of its state."""
        ranks, saved_ranks, step = self._ranks, index.details.ranks or 1, index.details.step or 0
        with ranks.stage():
            saved = _read(index, ranks.rank % saved_ranks)
            of_all = [saved] if saved_ranks == ranks.size else [_read(index, rank) for rank in range(saved_ranks)]
            self.data.check(saved.get("data", []), index.name, options, step=step, is_own=is_own)
        warn_of_ranks(index, ranks)
        if is_own and saved_ranks != ranks.size and ranks.is_first:
            log.logger.warning(_OTHER_RANKS, index.name, saved_ranks, ranks.size)
        self.replicas = ReplicaVerdict()
        with (
            self.edits.restoring(lambda: self._holder.state, saved.get("hyperparameters"), index, options),
            self._groups.arranged(saved.get("groups", {}) if is_own else {}, Contents(self._holder.state)),
        ):
            self._holder.state, is_whole = restore_from(
                self._holder.state, index, options, ranks, verdict=self.replicas
            )
        self.may_differ |= bool(self.edits.changes)
        self.is_whole = is_whole = not ranks.any(not is_whole)
        self.may_differ |= not is_whole or options.cast or saved_ranks != ranks.size or bool(self._holder.left_out)
        if not (is_own or (is_whole and index.job_state is not None)):
            return
        ignored = Patterns(options.ignore)
        pending = [each.get("gradients", {}) for each in of_all]
        pending = [{name: grad for name, grad in each.items() if not ignored.cover(name)} for each in pending]
        if options.rename and any(pending):
            warn(f"{index.name} was saved between two updates. Its gradients are dropped, as its names change.")
            pending = []
        with deriving(ranks, saved_ranks, lambda: self._streams(saved)), ranks.stage():
            self.data.restore(saved.get("data", []), step=step)
            with parsing(index.name, "the job state"):
                self._put_back(saved, pending, is_own_rank=ranks.rank < saved_ranks)
        self.data.note_restored()

    def _streams(self, saved: dict[str, Any]) -> dict[str, Stream]:
        """Give those that a restore of the job sets."""
        has_generators = "generators" in saved and self._keeps_generators(Contents(self._holder.state))
        return self.data.streams() | (global_streams() if has_generators and self in _owners else {})

    def _put_back(self, saved: dict[str, Any], pending: list[dict[str, Any]], *, is_own_rank: bool) -> None:
        contents = Contents(self._holder.state)
        modules = contents.submodules()
        parameters = contents.parameters(modules)
        self.carried = saved.get("run", {})
        if self.is_whole and is_own_rank:
            Counts(modules).load_state_dict(saved.get("metrics", {}))
        buckets.replay(contents.named(Kind.MODULE), saved.get("buckets", {}))  # before any parameter is frozen anew
        self._switches.restore(saved.get("switches", {}), parameters, contents)
        if parameters:
            gradients.restore(parameters, modules, pending)
            accumulation.restore(parameters, int(saved.get("accumulated", 0)))
        if "generators" not in saved or not self._keeps_generators(contents):
            return
        if self in _owners:
            RandomState().load_state_dict(saved["generators"])
        else:
            self.may_differ = True
            log.logger.info("the global generators stay as they are, since they belong to another Run that is open")


def _is_random_state(value: object) -> bool:
    return value is RandomState or isinstance(value, RandomState)


def _read(index: Index, rank: int) -> dict[str, Any]:
    if index.job_state is None or (job := index.job_state(rank)) is None:
        return {}
    with parsing(index.name, "the job state"):
        tree = as_mapping(job.tree)
    saved: dict[str, Any] = read_tree(job, Reader(job), tree, tensors_in(tree), Allocation())
    return saved


_owners: weakref.WeakSet[JobState] = weakref.WeakSet()  # the one whose generators the process has
on_fork(after_in_child=_owners.clear)
