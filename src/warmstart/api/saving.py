"""save and save_async."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from warmstart.engine.progress import Progress
from warmstart.errors import Error
from warmstart.formats.model_files import USUAL_NAMES
from warmstart.ranks.coordinator import SOLO, Coordinator
from warmstart.ranks.groups import Timeout, coordinator_for
from warmstart.saving.background import Saver
from warmstart.saving.content import Content, SaveOptions
from warmstart.saving.draft import Draft, FileDraft
from warmstart.saving.pending import Pending
from warmstart.saving.start import SHARED_SAVER, Save, draft_for
from warmstart.saving.write import write_checkpoint
from warmstart.series.names import SAVED_AT_STEP
from warmstart.stores.locate import Location, with_options
from warmstart.stores.paths import StorageOptions, StorePath


def save(
    state: Any,
    target: Location,
    *,
    metadata: Mapping[str, str] | None = None,
    compress: bool = False,
    shard_bytes: int | None = None,
    group: Any = None,
    timeout: Timeout = None,
    progress: Progress | None = None,
    storage_options: StorageOptions | None = None,
) -> None:
    """Put `state` on stable storage. If this fails or is killed, what was at `target` is intact.

    `target` is a path, a URL or a binary file object. With `shard_bytes`, `group` or a final slash it is a folder,
    whose files hold up to `shard_bytes` each. `metadata` maps strings to strings, which any safetensors reader can
    see. `compress` packs the data losslessly, in a form that only warmstart reads.

    With `group`, a process group or "jax", every rank calls this, and waits up to `timeout` for the others.
    `progress(done_bytes, total_bytes)` is called from the calling thread. `storage_options` are for the store of a URL.

    A new file follows the umask, and a symlink that you name is written through. A bucket or a pipe has the state read
    twice, since the checksums come first. Saves to one folder wait for each other. A torchmetrics metric inside a model
    is saved as the model's state_dict has it, so for its counts give it a name of its own in the state.

    Raises UnsupportedError, before anything is written, if the state holds a value that cannot be saved.
    If an earlier `save_async` has failed unseen, that failure is raised once this state has been saved.
    """
    options = SaveOptions(dict(metadata or {}), compress, shard_bytes, progress)
    ranks = coordinator_for(group, timeout)
    draft = draft_for(with_options(target, storage_options), options, ranks)
    Save(draft, ranks, write=write_noting_the_step).now(state, streams=ranks is SOLO)
    SHARED_SAVER.raise_unseen()


def save_async(
    state: Any,
    target: Location,
    *,
    overlap: bool = False,
    metadata: Mapping[str, str] | None = None,
    compress: bool = False,
    shard_bytes: int | None = None,
    group: Any = None,
    timeout: Timeout = None,
    progress: Progress | None = None,
    storage_options: StorageOptions | None = None,
) -> Pending:
    """Save `state` as it is now, in the background. Blocks while an earlier `save_async` is running.

    The state is copied to host memory before this returns. With `overlap`, what the state's optimizers own
    is copied in the background too, and their next step waits for that. `target`, `metadata`, `compress`,
    `shard_bytes`, `group`, `timeout` and `storage_options` are as in `save`. `progress` is called from the background.

    If an earlier `save_async` has failed unseen, that failure is raised once this save is under way.

    A save that is started during exit, or by a signal handler that has interrupted another, is written before the call
    returns, and is the one that stays. With `group`, such a handler gets an Error. Once a rank has missed a save by the
    timeout, further ones to that path are refused until all ranks have made a blocking call. Under ROCm, wait for the
    save before you capture a graph.
    """
    options = SaveOptions(dict(metadata or {}), compress, shard_bytes, progress)
    ranks = coordinator_for(group, timeout)
    draft = draft_for(with_options(target, storage_options), options, ranks, is_for_later=True)
    pending = Save(draft, ranks, write=write_noting_the_step).later(state, overlap=overlap)
    SHARED_SAVER.raise_unseen(but=[pending])
    return pending


def save_queued(saver: Saver, state: Any, target: Location, *, compress: bool = False) -> Pending:
    """As save_async, for a trainer that writes one checkpoint as two saves and bounds their number itself."""
    return Save(draft_for(target, SaveOptions(compress=compress), is_for_later=True), saver=saver).later(
        state, queued=True
    )


def write_noting_the_step(content: Content, draft: Draft, ranks: Coordinator) -> None:
    """Weights that are saved beside a series' entries stand for the folder until it has a later step than now."""
    folder = draft.target
    if folder is not None and isinstance(draft, FileDraft):
        folder = folder.parent() if folder.base_name in USUAL_NAMES else None
    if folder is not None and ranks.is_first:
        draft.options.metadata.update(step_noted_in(folder))
    write_checkpoint(content, draft, ranks)


def step_noted_in(folder: StorePath) -> dict[str, str]:
    from warmstart.series.choosing import newest_step_in

    with contextlib.suppress(OSError, Error):
        if (step := newest_step_in(folder)) is not None:
            return {SAVED_AT_STEP: str(step)}
    return {}
