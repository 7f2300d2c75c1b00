"""How far one call of `fit` has come, and the record of that in a checkpoint."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from warmstart.frameworks.contents import Contents
from warmstart.frameworks.torch.switches import Switches
from warmstart.lightning.logged import Sums
from warmstart.lightning.requeue import Requeue
from warmstart.lightning.tallies import Tallies

if TYPE_CHECKING:
    from warmstart.lightning.loaders import Loaders

GLOBAL_SEED = "PL_GLOBAL_SEED"  # in the environment

Pending = dict[str, Any]  # one rank's gradients


class Next(enum.IntEnum):
    """What the loop has yet to do. The values are stored."""

    BATCH = 0
    BATCH_END = 1  # a validation if one is due, and then the schedulers that watch a metric
    VALIDATION_END = 2  # the module's hook of that name, and then those schedulers
    STEP_SCHEDULERS = 3
    EPOCH_SCHEDULERS = 4  # the epoch's last hooks have been called
    EPOCH = 5


@dataclass(slots=True)
class Record:
    """One rank's part of a checkpoint. It is stored as a dict."""

    next: int
    epoch: int  # whose batches were last begun
    batches: int  # of all epochs, by which the record is known to belong with Lightning's counters
    random: dict[str, Any]
    global_seed: str | None  # `seed_everything`'s, which Lightning gives the samplers that it makes
    training: list[dict[str, Any] | None]  # each loader's place
    validation: list[dict[str, Any] | None] | None  # None if its loaders were yet to be made
    reloaded: tuple[float, float]  # the epochs in which the two were made
    random_for_data: dict[str, Any] | None  # as the training loaders were made
    switches: dict[str, dict[str, bool]]
    is_stopping: bool
    metrics: dict[str, float]
    sums: dict[str, Any]
    counts: dict[str, Any]
    tallies: dict[str, Any]
    buckets: dict[str, Any]  # DDP's
    is_accumulating: bool
    has_batches_left: bool  # in this epoch

    @property
    def is_within_an_epoch(self) -> bool:
        return self.next < Next.EPOCH_SCHEDULERS


@dataclass(slots=True)
class Fit:
    trainer_id: int | None = None  # a plug-in may serve several Trainers in turn
    next: Next | None = None  # None until the first epoch's batches are begun
    epoch: int = 0
    training: Loaders | None = None
    validation: Loaders | None = None
    random_for_data: dict[str, Any] | None = None
    switches: Switches = field(default_factory=Switches)
    sums: Sums = field(default_factory=lambda: Sums({}))
    tallies: Tallies = field(default_factory=Tallies)
    requeue: Requeue = field(default_factory=Requeue)
    earlier_batches: int = 0  # those of this epoch that a stopped job has trained
    # As the last batch or validation began, for a save inside it:
    random: dict[str, Any] | None = None
    batches: int = -1
    step: int = -1
    flipped: dict[str, dict[str, bool]] = field(default_factory=dict)
    # Fields of a record, from before the validation and the last hooks of a stop in the middle of an epoch:
    at_stop: dict[str, Any] = field(default_factory=dict)
    # From a resume until its loop has come to where the stopped one was:
    resumed: Record | None = None
    gradients: list[Pending] = field(default_factory=list)
    has_no_batch: bool = False  # this process has trained none of the epoch that it has resumed
    is_sudden: bool | None = None  # during a save: whether the other ranks may never come

    def flipped_in(self, module: Any) -> dict[str, dict[str, bool]]:
        contents = Contents(module)
        return self.switches.flipped(contents.parameters(), contents)


def set_counters(*trackers: Any, begun: int, ended: int) -> None:
    """Lightning counts epochs and batches at four points of each."""
    for tracker in trackers:
        tracker.ready = tracker.started = begun
        tracker.processed = tracker.completed = ended
