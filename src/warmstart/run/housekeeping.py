"""What the command line does to a run's folder from outside any job."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Iterator
from typing import NamedTuple

from warmstart.engine.file_copy import check_shard
from warmstart.errors import CorruptError, FormatError
from warmstart.formats.native import run_folder
from warmstart.formats.native.run_folder import name_of
from warmstart.keep import Policy
from warmstart.run.history import Ledger, Summary
from warmstart.run.locking import RunLock
from warmstart.run.pruning import Pruner
from warmstart.run.steps import Steps
from warmstart.stores.locks import Lock


class Pruned(NamedTuple):
    removed: list[int]
    kept: list[int]
    nbytes: int  # of the removed steps' shards, some of which other steps may share


def prune(location: str, policy: Policy, *, dry_run: bool) -> Pruned:
    """Remove the steps that a policy does not keep, but never the newest, and none in favour of a damaged one."""
    steps = Steps.at(location)
    if not run_folder.numbers(steps.root):
        if not steps.root.is_folder() and not steps.root.is_file():
            raise FileNotFoundError(errno.ENOENT, "No such run", steps.root.path)
        raise FormatError(f"{steps.root.name} is not a run of warmstart's: it has no step folders.")
    with contextlib.nullcontext() if dry_run else _locked(steps) as lock:
        summaries = steps.summaries(run_folder.numbers(steps.root))
        ledger, pruner = Ledger(summaries.values()), Pruner(steps, policy)
        newest = sorted(ledger.summaries)[-1:]
        unwanted = pruner.unwanted(ledger, newest)
        if lock is not None and unwanted:
            for step in sorted({*newest, *ledger.winners_of(policy)}, reverse=True):
                _check_kept(steps, summaries[step])
            for step in unwanted:
                pruner.remove(step, ledger, lock)
    kept = sorted(summaries.keys() - set(unwanted))
    return Pruned(unwanted, kept, sum(summaries[step].nbytes for step in unwanted))


@contextlib.contextmanager
def _locked(steps: Steps) -> Iterator[Lock]:
    lock = RunLock(steps.root, advice="Wait for that job to end, or give it `keep`.")
    try:
        lock.take()
        yield lock.held
    finally:
        lock.release()


def _check_kept(steps: Steps, summary: Summary) -> None:
    try:
        check_what_is_here(steps, summary)
    except (CorruptError, FileNotFoundError) as error:
        raise CorruptError(
            f"nothing was pruned, because {name_of(summary.step)}, which would be kept, is damaged, and another step "
            f"may be needed in its place: {error} Move it out of the run first."
        ) from None


def check_what_is_here(steps: Steps, summary: Summary) -> None:
    """Read a step through, or of one that was saved to several nodes this node's part."""
    index = steps.index_of(summary)
    if index is None:
        raise FileNotFoundError(
            errno.ENOENT, "Pruned or replaced while it was being read", steps.index(summary.step).path
        )
    held = set(steps.held(summary.step, index))
    for position, (name, shard) in enumerate(index.shards.items()):
        if position in held or not summary.node_local:
            check_shard(steps.folder(summary.step).child(name), shard.checksum)


class NodePart(NamedTuple):
    """One node's part of a step."""

    steps: Steps
    summary: Summary

    def verify(self) -> None:
        check_what_is_here(self.steps, self.summary)


def part_of(location: str, step: int) -> NodePart | None:
    """Give this node's part of a step that was saved to several nodes, or None for any other step."""
    steps = Steps.at(location)
    summary = steps.summary(step)
    if summary is None or not summary.node_local or not steps.lacks_shards(summary):
        return None
    return NodePart(steps, summary)
