"""save and save_async."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from warmstart.api.snapshotting import Store, start_save
from warmstart.engine import background
from warmstart.engine.background import Pending
from warmstart.engine.progress import Progress
from warmstart.engine.saving import Content, Request, check_whole, store
from warmstart.state.capture import capture
from warmstart.stores import locate
from warmstart.stores.locate import Location
from warmstart.stores.paths import StorePath


def save(
    state: Any,
    target: Location,
    *,
    metadata: Mapping[str, str] | None = None,
    compress: bool = False,
    shard_bytes: int | None = None,
    group: Any = None,
    progress: Progress | None = None,
) -> None:
    """Put a state on stable storage. If this fails or is killed, what was at target is intact.

    With `shard_bytes`, `group` or a final slash, target is a folder. With `group`, every rank calls this.
    `progress(done_bytes, total_bytes)` is called from the calling thread.
    """
    request = Request(target, dict(metadata or {}), compress, shard_bytes, progress)
    background.wait()

    def content() -> Content:
        captured = capture(state)
        made = Content.of(captured.tree, captured.tensors)
        if group is None:
            check_whole(made)
        return made

    storing(request, team_of(group))(content)


def save_async(
    state: Any,
    target: Location,
    *,
    overlap: bool = False,
    metadata: Mapping[str, str] | None = None,
    compress: bool = False,
    shard_bytes: int | None = None,
    group: Any = None,
    progress: Progress | None = None,
) -> Pending:
    """Save the state as it is now, in the background. Blocks while an earlier background save is running.

    The state is copied to host memory before this returns. With `overlap`, what the state's optimizers own
    is copied in the background too, and their next step waits for that.
    """
    request = Request(target, dict(metadata or {}), compress, shard_bytes, progress)
    request.target = locate.anchored(target)
    name = request.target.name if isinstance(request.target, StorePath) else "a file object"
    return start_save(state, storing(request, team_of(group)), name, overlap=overlap, alone=group is None)


def save_queued(state: Any, target: Location, *, compress: bool = False) -> Pending:
    """As save_async, for a trainer that writes one checkpoint as two saves and bounds their number itself."""
    request = Request(locate.anchored(target), compress=compress)
    return start_save(state, storing(request, None), request.target.name, overlap=False, alone=True, queued=True)


def team_of(group: Any) -> Any:
    if group is None:
        return None
    from warmstart.distributed.gloo import Team

    return Team.of(group)


def storing(request: Request, team: Any) -> Store:
    if team is None:
        return lambda content: store(content(), request)
    from warmstart.distributed.job import store_together

    locate.folder_of(request.target)
    return lambda content: store_together(team, content, request)
