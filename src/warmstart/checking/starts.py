"""Starts the command under check, follows what its processes tell, and kills them when they have done."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import psutil

from warmstart.checking.records import Ended, Opened, Plan, Scratch, Trace

_POLL_S = 0.01
_PATIENCE_S = 60.0  # with a rank that is silent when another has ended
_LATECOMERS_S = 2.0  # with ranks that have told nothing, and may have no Run
_LAST_LINES, _LAST_BYTES = 20, 8000
_SEED, _RESUMED_SEED = 1_000_000, 2_000_000  # each rank adds its number

# Python imports the first `sitecustomize` on its path before the script, so this hands on to the one that it hides.
_SITECUSTOMIZE = """
import os, sys

WARMSTART_CHECK = True
try:
    import warmstart
except (ImportError, SyntaxError):
    pass
else:
    if "WARMSTART_CHECK" in os.environ and "warmstart.checking.startup" not in sys.modules:
        os.write(2, b"This Python has a release of warmstart without `check`, whose Runs would use their real folders.")
        os._exit(2)
here, ours = os.path.dirname(__file__), sys.modules.pop(__name__)
sys.path[:] = [entry for entry in sys.path if entry != here]
try:
    import sitecustomize
except ImportError:
    sys.modules[__name__] = ours
"""


@dataclass(slots=True)
class Start:
    """What came of one."""

    traces: dict[Path, Trace] = field(default_factory=dict)
    status: int | None = None  # of the command, if it ended by itself
    output: str = ""  # its last lines
    duration_s: float = 0.0

    @property
    def by_rank(self) -> dict[int, Trace]:
        joined = {trace.joined.rank: trace for trace in self.traces.values() if trace.joined is not None}
        return dict(sorted(joined.items()))

    @property
    def folders(self) -> list[Opened]:
        return [folder for trace in self.traces.values() for folder in trace.folders]

    @property
    def outputs(self) -> tuple[str, ...]:
        return tuple(path for trace in self.traces.values() for path in trace.outputs)

    @property
    def endings(self) -> list[Ended]:
        return [trace.ended for trace in self.traces.values() if trace.ended is not None]


def start(command: Sequence[str], scratch: Scratch, plan: Plan, ranks: int | None = None) -> Start:
    """`ranks` is the number of processes that take steps, once that is known."""
    _prepare(scratch, plan)
    started, result, log = time.monotonic(), Start(), scratch.start / "output"
    with log.open("wb") as output:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=_environment(scratch, plan)
        )
    try:
        _follow(process, scratch, result, ranks)
    finally:
        _kill(process)
    with log.open("rb") as output:
        output.seek(max(0, log.stat().st_size - _LAST_BYTES))
        result.output = "\n".join(output.read().decode(errors="replace").splitlines()[-_LAST_LINES:])
    result.duration_s = time.monotonic() - started
    return result


def _prepare(scratch: Scratch, plan: Plan) -> None:
    for folder in (scratch.start, scratch.folders):
        shutil.rmtree(folder, ignore_errors=True)
    if plan.resumes and scratch.kept.exists():
        scratch.kept.rename(scratch.folders)
    (scratch.start / "site").mkdir(parents=True)
    (scratch.start / "site" / "sitecustomize.py").write_text(_SITECUSTOMIZE)
    scratch.plan.write_bytes(msgspec.json.encode(plan))


def _environment(scratch: Scratch, plan: Plan) -> dict[str, str]:
    """The resumed start gets other seeds, as a restarted job does. Or it might be right without its checkpoint."""
    seed = str(_RESUMED_SEED if plan.resumes else _SEED)
    path = os.pathsep.join(filter(None, [str(scratch.start / "site"), os.environ.get("PYTHONPATH")]))
    ours = {"WARMSTART_CHECK": str(scratch.root), "WARMSTART_CHECK_SEED": seed, "PYTHONPATH": path}
    return {"PYTHONHASHSEED": seed, **os.environ, **ours}


def _follow(process: subprocess.Popen[bytes], scratch: Scratch, result: Start, ranks: int | None) -> None:
    told_bytes, last_heard = 0, time.monotonic()
    while True:
        result.status = process.poll()
        for file in scratch.start.glob("*.trace"):
            result.traces.setdefault(file, Trace()).read_on(file)
        if (now_bytes := sum(trace.read_bytes for trace in result.traces.values())) != told_bytes:
            told_bytes, last_heard = now_bytes, time.monotonic()
        if result.status is not None or _has_done(result, ranks, time.monotonic() - last_heard):
            return
        time.sleep(_POLL_S)


def _has_done(result: Start, ranks: int | None, silent_s: float) -> bool:
    if not result.endings:
        return False
    if silent_s > _PATIENCE_S or any(ended.failure or ended.must_start_again for ended in result.endings):
        return True
    stepping = result.by_rank.values()
    last = max((max(trace.marks, default=0) for trace in stepping if trace.ended is not None), default=0)
    # A rank that never saves cannot tell by itself when it has taken enough steps.
    if any(trace.ended is None and (ranks is not None or last not in trace.marks) for trace in stepping):
        return False
    if ranks is not None:
        return len(stepping) >= ranks
    return silent_s > _LATECOMERS_S or all(trace.joined and trace.joined.ranks <= len(stepping) for trace in stepping)


def _kill(process: subprocess.Popen[bytes]) -> None:
    """All are stopped before any dies, so that no shell goes on to its next line, and no launcher restarts a rank."""
    family: list[psutil.Process] = []
    with contextlib.suppress(psutil.Error):
        family += [psutil.Process(process.pid)] if process.poll() is None else []
    for member in family:
        with contextlib.suppress(psutil.Error):
            member.suspend()
            family += member.children()
    for member in family:
        with contextlib.suppress(psutil.Error):
            member.kill()
    process.wait()
    for member in family:  # which holds its ports, its locks and its GPU's memory until it has gone
        with contextlib.suppress(psutil.Error):
            while member.is_running() and member.status() != psutil.STATUS_ZOMBIE:
                time.sleep(_POLL_S)
