"""restore."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from warmstart.api.loading import warn_of_other_ranks
from warmstart.api.saving import team_of
from warmstart.engine import background
from warmstart.engine.fill import read
from warmstart.engine.meter import Meter, Progress
from warmstart.engine.reader import Reader
from warmstart.errors import Error, warn
from warmstart.files.locate import Location
from warmstart.formats.opening import Opened
from warmstart.model.index import Index
from warmstart.state.restore import plan_restore
from warmstart.transforms.renaming import Rename
from warmstart.transforms.stage import Transform

T = TypeVar("T")
Agree = Callable[[Callable[[], T]], T]  # runs a step, and raises on every rank if it failed on any
_PARTLY = "The state is partly overwritten: restore another checkpoint into it before you use it."


def restore(
    state: Any,
    source: Location,
    *,
    at: str | None = None,
    strict: bool = True,
    rename: Rename | None = None,
    group: Any = None,
    progress: Progress | None = None,
) -> Any:
    """Fill live objects in place, and return the restored tree for the values that cannot be.

    Names, shapes and dtypes are checked before the first byte is changed. `at` reads from a branch of the
    file, and `rename` maps the names under it to the state's. With `strict=False`, what does not fit is left
    as it is. With `group`, every rank calls this and reads only what it holds.
    """
    background.settle()
    team = team_of(group)
    agree: Any = team.agree if team else _alone
    opened: list[Opened] = []
    try:
        agree(lambda: opened.append(Opened(source, rank=team.rank if team else None)))
        index = opened[0].index
        if team is None:
            warn_of_other_ranks(index)
        elif index.details.get("per_rank_state") and index.details["ranks"] != team.size:
            saved = index.details["ranks"]
            warn(
                f"{index.name} was saved by {saved} ranks and is restored on {team.size}. Rank r gets the per-rank "
                f"state (random state, data position) of saved rank r % {saved}, so the job will not repeat exactly."
            )
        return restore_from(state, index, at=at, strict=strict, rename=rename, progress=progress, agree=agree)
    finally:
        for each in opened:
            each.close()


def _alone(step: Callable[[], T]) -> T:
    return step()


def restore_from(
    state: Any,
    index: Index,
    *,
    at: str | None = None,
    strict: bool = True,
    rename: Rename | None = None,
    progress: Progress | None = None,
    agree: Agree[Any] = _alone,
) -> Any:
    def planned() -> Any:
        tree = Transform(at, rename=rename).for_restore(index.tree, index.name, set())
        return plan_restore(state, tree, index.name, strict, at)

    plan, result = agree(planned)
    reader = Reader(index)

    def fill() -> Any:
        for trial in plan.trials:
            trial(lambda jobs: read(jobs, reader))
        jobs = plan.allocate()
        meter = Meter(progress, sum([src.nbytes for src, _ in jobs]))
        try:
            read(jobs, reader, meter)
        except Error as error:
            raise type(error)(f"{error} {_PARTLY}") from None
        except OSError as error:
            raise OSError(error.errno, f"{error.strerror or error}. {_PARTLY}", error.filename) from error
        meter.finish()

    agree(fill)
    return agree(lambda: plan.finish(result))
