"""Starts, kills and restarts the scripts in scripts/, which know nothing of the tests.

A script has the constants STEPS and SAVE_EVERY, and ends by writing its weights without warmstart.
"""

import dataclasses
import json
import logging
import os
import pathlib
import re
import signal
import sys
import warnings

import numpy as np
import torch
from support import cli, forked, need, s3

import warmstart as ws

SCRIPTS = pathlib.Path(__file__).parent / "scripts"
RANKS = {"language_model": 1, "ddp": 3, "fsdp": 2, "gan": 1, "dqn": 1, "jax_mlp": 1}
_LIBRARIES = {"ddp": "torchdata", "jax_mlp": "optax"}


@dataclasses.dataclass
class Start:
    """What the ranks of one start have reported."""

    steps: list = dataclasses.field(default_factory=list)  # that rank 0 began
    killed: list = dataclasses.field(default_factory=list)
    refusals: list = dataclasses.field(default_factory=list)
    crashes: list = dataclasses.field(default_factory=list)  # errors that are not ours
    divergences: list = dataclasses.field(default_factory=list)
    log: list = dataclasses.field(default_factory=list)


def complaints(starts):
    return [message for start in starts for message in start.refusals + start.crashes + start.divergences]


class Job:
    """A copy of a script in a folder of its own."""

    def __init__(self, name, folder, *, without=None, every=None):
        need(_LIBRARIES.get(name, "torch"))
        source = (SCRIPTS / f"{name}.py").read_text()
        if without is not None:
            source, count = re.subn(rf'"{without}": \w+,?|.*run\.state\["{without}"\]', "", source)
            assert count
        if every is not None:
            source = re.sub(r"SAVE_EVERY = \d+", f"SAVE_EVERY = {every}", source)
        self.steps, self.every = (int(re.search(rf"{word} = (\d+)", source)[1]) for word in ("STEPS", "SAVE_EVERY"))
        self.ranks, self.folder = RANKS[name], folder
        folder.mkdir(exist_ok=True)
        (folder / "train.py").write_text(source)

    def start(self, kill_at=None, *, waits=True, noise=0):
        """With `kill_at`, one rank gets SIGKILL as it ends that step. With `waits`, its saves are complete by then."""
        events = self.folder / "events"
        events.write_text("")
        arguments = (_run_script, self.folder, kill_at, waits, noise)
        ends = forked.on_ranks(self.ranks, *arguments) if self.ranks > 1 else [forked.alone(*arguments)]
        start = Start()
        for kind, value in map(json.loads, events.read_text().splitlines()):
            getattr(start, kind).append(value)
        if not (start.refusals or start.crashes):
            assert not any(ends) if kill_at is None else start.killed and -signal.SIGKILL in ends, ends
        return start

    def run_through(self, kills, *, waits=True):
        """Kill it at each of these steps in turn, and then let it end. An error ends it too."""
        starts = []
        for kill_at in [*kills, None]:
            starts.append(self.start(kill_at, waits=waits))
            if starts[-1].refusals or starts[-1].crashes:
                break
        return starts

    def weights(self):
        """Give the bytes of each array that the script has ended with."""
        if (self.folder / "weights.npz").exists():
            return [array.tobytes() for array in np.load(self.folder / "weights.npz").values()]
        tensors = torch.utils._pytree.tree_leaves(torch.load(self.folder / "weights.pt"))
        assert all(tensor.isfinite().all() for tensor in tensors)
        return [tensor.numpy().tobytes() for tensor in tensors]

    def check(self):
        """Give the status and the report of `warmstart check`."""
        torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={self.ranks}", "--master-addr=127.0.0.1"]
        launcher = [*torchrun, f"--master-port={s3.free_port()}"] if self.ranks > 1 else []
        status, out, errors = cli("check", "--", sys.executable, *launcher, self.folder / "train.py")
        return status, out + errors


# In the job's own processes


def _tell(kind, value):
    with open("events", "a") as events:
        events.write(json.dumps([kind, value]) + "\n")


def _run_script(folder, kill_at, waits, noise):
    os.chdir(folder)
    _listen()
    _watch_the_loop(kill_at, waits)
    if noise:
        _add_noise(noise, is_jax="import jax" in pathlib.Path("train.py").read_text())
    try:
        forked.script("train.py")
    except Exception as error:
        _tell("refusals" if isinstance(error, ws.Error) else "crashes", str(error))
        raise


def _listen():
    handler = logging.Handler()
    handler.emit = lambda record: _tell("log", record.getMessage())
    logging.getLogger("warmstart").addHandler(handler)
    logging.getLogger("warmstart").setLevel(logging.INFO)
    warnings.simplefilter("always", ws.DivergenceWarning)
    warnings.showwarning = lambda warning, *_: (
        isinstance(warning, ws.DivergenceWarning) and _tell("divergences", str(warning))
    )


def _watch_the_loop(kill_at, waits):
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    stock = ws.Run.loop

    def watched(run, steps):
        for step in steps:
            if rank == 0:
                _tell("steps", step)
            yield step
            if step == kill_at and waits:
                run.wait()
            if step == kill_at and rank == step % size:
                _tell("killed", step)
                os.kill(os.getpid(), signal.SIGKILL)
            if step == kill_at:
                signal.pause()  # until the launcher sees that a rank has died

    ws.Run.loop = lambda run, stop: watched(run, stock(run, stop))


def _add_noise(units, *, is_jax):
    """Move results by up to this many units in their last place, as another order of sums would."""
    rng = np.random.default_rng(0)

    def shaken(layer, inputs, output):
        if isinstance(layer, (torch.nn.Linear, torch.nn.Conv2d)):
            factors = torch.from_numpy(rng.uniform(-units, units, output.shape)) * torch.finfo(output.dtype).eps
            return output + (output * factors).to(output.dtype)
        return None

    if not is_jax:
        torch.nn.modules.module.register_module_forward_hook(shaken)
        return

    import jax

    def shake(array):
        return array + array * rng.uniform(-units, units, array.shape) * np.finfo(array.dtype).eps

    grad = jax.grad
    jax.grad = lambda function: lambda *args: jax.tree.map(shake, grad(function)(*args))
