"""What `warmstart ls` tells of a run's snapshots on this machine."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from warmstart.errors import CorruptError
from warmstart.formats.native import folder_index
from warmstart.formats.native.run_folder import name_of
from warmstart.series.head import standing_of
from warmstart.series.health import DAMAGED, NODES_PART, OK, UNCHECKED, Health
from warmstart.series.history import History
from warmstart.series.kinds import UNFINISHED
from warmstart.series.memory_folder import IndexRecord, MemoryFolder, folder_for
from warmstart.series.memory_history import candidates
from warmstart.series.memory_shards import shards_in
from warmstart.series.series import Entry, Series


def snapshots_in(folder: MemoryFolder, homes: Sequence[Series], *, reads_data: bool) -> Iterator[Health]:
    """Give those that a resume would try, oldest first."""
    records, history = {record.heading.summary.save: record for record in folder.indexes()}, History()
    for home in homes:
        history |= standing_of(home).history
    numbers = {number for home in homes for number in home.numbers()}
    found = candidates([record.heading for record in records.values()], history, numbers)
    for save in sorted(candidate.snapshot.save for candidate in found):
        health = _health_of(records[save], folder, reads_data)
        if any(record.heading.summary.save == save for record in folder.indexes()):  # or its job has overwritten it
            yield health


def _health_of(record: IndexRecord, folder: MemoryFolder, reads_data: bool) -> Health:
    summary, index = record.heading.summary, folder_index.decode(record.text, folder.path)
    found = Health(Entry(summary.step, name_of(summary.step)), OK if reads_data else UNCHECKED, summary=summary)
    if record.heading.has_diverged:
        found.message = "some of its tensors have turned to NaN or infinity, so a resume passes over it"
    shards = shards_in(folder, summary.save)
    if any(shard.checksum not in shards for shard in index.shards.values()):
        found.health = NODES_PART if any(shard.rank for shard in index.shards.values()) else UNFINISHED
    try:
        for shard in shards.values() if reads_data else ():
            shard.verify()
    except CorruptError as error:
        found.health, found.message = DAMAGED, str(error)
    return found


def newest_unsaved(run: Series) -> int | None:
    """Give the step that a run would resume from, if only this machine's memory has it."""
    if (folder := folder_for(run.root)) is None:
        return None
    found = [each.entry.step for each in snapshots_in(folder, [run], reads_data=False) if not each.message]
    return max(found) if found and max(found) not in run.numbers() else None
