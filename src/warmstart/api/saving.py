"""save and save_async."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from msgspec.structs import replace

from warmstart.engine import background
from warmstart.engine.background import Pending
from warmstart.engine.meter import Progress
from warmstart.engine.saving import Content, Request, check_whole, store
from warmstart.engine.snapshot import Snapshot
from warmstart.files import locate
from warmstart.files.locate import Location
from warmstart.files.place import Place
from warmstart.model.tree import map_tensors
from warmstart.state.capture import capture
from warmstart.state.guard import StepGuard, frozen_names

Store = Callable[[Callable[[], Content]], None]  # asks for the content, which may raise, and stores it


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
    name = request.target.name if isinstance(request.target, Place) else "a file object"
    return start_save(state, storing(request, team_of(group)), name, overlap=overlap, alone=group is None)


def save_queued(state: Any, target: Location, *, compress: bool = False) -> Pending:
    """As save_async, for a trainer that writes one checkpoint as two saves and bounds their number itself."""
    request = Request(locate.anchored(target), compress=compress)
    return start_save(state, storing(request, None), request.target.name, overlap=False, alone=True, queued=True)


def team_of(group: Any) -> Any:
    if group is None:
        return None
    from warmstart.engine.team import Team

    return Team.of(group)


def storing(request: Request, team: Any) -> Store:
    if team is None:
        return lambda content: store(content(), request)
    from warmstart.engine.distributed import store_together

    locate.folder_of(request.target)
    return lambda content: store_together(team, content, request)


def start_save(state: Any, write: Store, name: str, *, overlap: bool, alone: bool, queued: bool = False) -> Pending:
    """If queued, the snapshot is taken at once, even though an earlier one is still in memory."""
    with background.turn(queued=queued):
        try:
            work = _take_snapshot(state, write, overlap, alone)
        except Exception as error:
            if not alone:  # the other ranks are waiting to hear from this one
                with contextlib.suppress(Exception):
                    write(_raiser(error))
            raise
        try:
            return background.start(work.run, name)
        except BaseException:
            work.abandon()
            raise


def _raiser(error: Exception) -> Callable[[], Content]:
    def fail() -> Content:
        raise error

    return fail


class _Work:
    def __init__(self, content: Content, snapshot: Snapshot, guard: StepGuard | None, write: Store) -> None:
        self._content, self._snapshot, self._guard, self._write = content, snapshot, guard, write
        self._abandoned = False

    def abandon(self) -> None:
        """Let the optimizer go on after Ctrl-C, whether or not the background thread has started."""
        if self._guard is not None:
            self._abandoned = True
            self._guard.release()

    def run(self) -> None:
        with self._snapshot.in_use():
            try:
                self._finish_snapshot()
            except Exception as error:
                self._write(_raiser(error))
                raise
            self._write(lambda: self._content)

    def _finish_snapshot(self) -> None:
        if self._guard is not None:
            try:
                self._snapshot.copy()
                self._guard.check()
                if self._abandoned:
                    raise InterruptedError("the save was interrupted before its snapshot was whole")
            finally:
                self._guard.release()


def _take_snapshot(state: Any, write: Store, overlap: bool, alone: bool) -> _Work:
    captured = capture(state)
    content = Content.of(captured.tree, captured.tensors)
    if alone:
        check_whole(content)
    content.frozen = frozen_names(captured)
    guard = StepGuard(captured) if overlap else None
    snapshot = Snapshot(content.layout.entries)
    snapshot.copy(skip=guard.deferred if guard else ())
    # The tree only names the entries from here on, and must not keep the live memory.
    content.tree = map_tensors(content.tree, lambda tensor: replace(tensor, base=None, lease=None))
    if guard is not None:
        guard.hold()
    return _Work(content, snapshot, guard, write)
