"""Makes a step on the disk of a snapshot, for a job that is ending and cannot count on its other ranks."""

from __future__ import annotations

import time
from collections.abc import Collection, Mapping

from warmstart import log
from warmstart.engine.file_copy import copy_open_shard
from warmstart.formats.native import folder_index
from warmstart.formats.native.folder_index import FolderIndex
from warmstart.run.step_draft import StepDraft
from warmstart.run.writer import RunWriter
from warmstart.saving.content import SaveOptions
from warmstart.saving.draft import NewIndex, Written
from warmstart.series.memory_folder import MemoryFolder
from warmstart.series.memory_shards import ShardInMemory, shards_in


def write_out(
    writer: RunWriter, folder: MemoryFolder, saves: Collection[tuple[int, float]], tells_mirror: bool, *, prunes: bool
) -> bool:
    """Write the last of some snapshots that this machine has all of. Tell whether the memory may go.

    A failure is never what takes a run back. Nor does it prune, since the snapshot may hold its cause.
    """
    last_own = -1 if writer.position is None else writer.position
    if writer.strangers or any(step > last_own for step in writer.steps.saved()):
        return False
    records = [each for each in folder.indexes() if each.heading.summary.save in saves]
    unsaved = [each for each in records if each.heading.summary.step > last_own]
    for record in reversed(unsaved):
        summary = record.heading.summary
        if not summary.is_partial and not record.heading.has_diverged:
            index, shards = folder_index.decode(record.text, folder.path), shards_in(folder, summary.save)
            if all(shard.checksum in shards for shard in index.shards.values()):
                started, draft = time.monotonic(), StepDraft(writer, summary.step, SaveOptions(), next(writer.calls))
                draft.prunes = prunes
                _write(draft, index, shards)
                if tells_mirror:
                    draft.finish()
                where = f"to {writer.steps.folder(summary.step).name}, from memory"
                log.done("save", where, summary.nbytes, time.monotonic() - started, time.monotonic() - started)
                return True
    return bool(unsaved) and all(each.heading.has_diverged for each in unsaved)


def _write(draft: StepDraft, index: FolderIndex, shards: Mapping[str, ShardInMemory]) -> None:
    assert index.manifest is not None and draft.target is not None
    try:
        suffix = draft.begin().suffix
        names = {name: name.replace(".", f"{suffix}.") for name in index.shards}
        for name, shard in index.shards.items():
            copy_open_shard(shards[shard.checksum], draft.target.child(names[name]), shard.checksum)
        written = Written(nbytes=index.metadata["total_size"], folder=draft.target.path)
        written.shards = {names[name]: shard for name, shard in index.shards.items()}
        written.weight_map = {entry: names[name] for entry, name in index.weight_map.items()}
        draft.commit(NewIndex(index.manifest, [written], list(index.in_pieces)))
        draft.tidy()
    finally:
        draft.close()
