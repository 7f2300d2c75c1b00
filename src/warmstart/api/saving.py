"""save and save_async."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from warmstart.api.saves import SHARED_SAVER, Save, job_for
from warmstart.engine.pending import Pending
from warmstart.engine.progress import Progress
from warmstart.engine.saver import Saver
from warmstart.engine.saving import SaveRequest
from warmstart.ranks.coordinator import SOLO
from warmstart.ranks.groups import Timeout, coordinator_for
from warmstart.stores import locate
from warmstart.stores.locate import Location, with_options
from warmstart.stores.paths import StorageOptions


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

    Raises UnsupportedError, before anything is written, if the state holds a value that cannot be saved.
    If an earlier `save_async` has failed unseen, that failure is raised once this state has been saved.
    """
    target = with_options(target, storage_options)
    request = SaveRequest(target, dict(metadata or {}), compress, shard_bytes, progress)
    coordinator = coordinator_for(group, timeout)
    Save(job_for(request, coordinator), coordinator, SHARED_SAVER).now(state, streams=coordinator is SOLO)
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
    """
    target = with_options(target, storage_options)
    request = SaveRequest(target, dict(metadata or {}), compress, shard_bytes, progress)
    request.target = locate.anchored(target)
    coordinator = coordinator_for(group, timeout)
    pending = Save(job_for(request, coordinator), coordinator, SHARED_SAVER).later(state, overlap=overlap)
    SHARED_SAVER.raise_unseen(but=[pending])
    return pending


def save_queued(saver: Saver, state: Any, target: Location, *, compress: bool = False) -> Pending:
    """As save_async, for a trainer that writes one checkpoint as two saves and bounds their number itself."""
    request = SaveRequest(locate.anchored(target), compress=compress)
    return Save(job_for(request, SOLO), SOLO, saver).later(state, queued=True)
