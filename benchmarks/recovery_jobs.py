"""One training job, written once for each tool. A process of it is a *life*, which ends with a SIGKILL.

    python recovery_jobs.py FOLDER [--survivor]

The folder has the job's orders, and gets a record of each life.
"""

import concurrent.futures
import datetime
import gc
import itertools
import math
import os
import pathlib
import shutil
import signal
import socket
import sys
import time
from unittest import mock

import msgspec

LOOPBACK = "127.0.0.1"
IS_SMALL = bool(os.environ.get("BENCH_SMALL"))  # for work on the benchmark itself
FOR_EVER = 10**9


class Orders(msgspec.Struct):
    tool: str
    slices: int  # of work in a step
    every: int
    kills: list[
        float
    ]  # for each life, in steps after its first checkpoint. A further life ends after its first new step
    lives: int
    lighthouse: str = ""


class Step(msgspec.Struct):
    number: int
    began: float
    ended: float = 0.0
    slices_s: list[float] = []
    busy_slices: int = 0  # the first so many began while a checkpoint was not yet usable


class Life(msgspec.Struct):
    """Times are from the monotonic clock, which all processes share."""

    built: float = 0.0
    steps: list[Step] = []
    digest: str = ""
    killed: float = 0.0


def write(path, record):
    draft = path.with_name("draft-" + path.name)
    draft.write_bytes(msgspec.json.encode(record))
    draft.rename(path)


def read(path, kind):
    return msgspec.json.decode(path.read_bytes(), type=kind)


def lives_in(folder):
    return [read(path, Life) for path in sorted(folder.glob("life-*.json"))]


class Weights:
    """A state in which one value on each page counts the steps. The others are random, and differ in each process."""

    def __init__(self):
        import models
        import torch

        torch.manual_seed(time.monotonic_ns())
        if IS_SMALL:
            model = torch.nn.Sequential(*[torch.nn.Linear(512, 512) for _ in range(8)])
            self.state = {"model": model, "optim": models.stepped(model)}
        else:
            self.state = models.job()
        for counters in self._counters():
            counters.zero_()

    def tensors(self):
        import models

        return models.flat(self.state)

    def _counters(self):
        return [tensor.view(-1)[::1024] for tensor in self.tensors().values()]

    def update(self):
        for counters in self._counters():
            counters.add_(1)

    def checked_digest(self, steps):
        """Check that the state has had so many steps, and give a digest of the rest, which all lives must share."""
        import xxhash

        digest = xxhash.xxh3_64()
        for name, tensor in self.tensors().items():
            values = tensor.view(-1).numpy()
            if (values[::1024] != steps).any():
                raise AssertionError(f"{name} is not that of step {steps}")
            for at in range(0, len(values), 1 << 18):  # a checkpoint may still be reading the tensor itself
                piece = values[at : at + (1 << 18)].copy()
                piece[::1024] = 0
                digest.update(piece)
        return digest.hexdigest()


class Job:
    """It kills itself, so that a kill has its place between two checkpoints however the machine's speed varies."""

    def __init__(self, folder, is_survivor):
        import lost_time

        self.folder, self.orders, self.is_survivor = folder, read(folder / "orders.json", Orders), is_survivor
        self.weights, self._slice = Weights(), lost_time.bound_by_the_interpreter()
        self.is_saving = lambda: False
        self._earlier, self._has_a_checkpoint = lives_in(folder), False
        self.life = Life()

    def end_start(self):
        """The state is there, and the tool has been imported."""
        gc.freeze()  # or a tool would pay for a collection of all that was imported, if it chanced to set one off
        self.life.built = time.monotonic()

    def train(self, number):
        self.finish(self.work(number))

    def work(self, number):
        step = Step(number, time.monotonic())
        first_checkpoint, dies_at = self._first_checkpoint(), math.inf
        if not self.is_survivor and len(self._earlier) < len(self.orders.kills):
            dies_at = first_checkpoint + self.orders.kills[len(self._earlier)]
        is_busy, last = True, step.began
        for at in range(self.orders.slices):
            if self._has_a_checkpoint and number + at / self.orders.slices >= dies_at:
                step.ended = last
                self.life.steps.append(step)
                self.die(number)
            is_busy = is_busy and self.is_saving()
            self._has_a_checkpoint |= number >= first_checkpoint and not is_busy
            self._slice()
            now = time.monotonic()
            step.slices_s.append(now - last)
            step.busy_slices, last = step.busy_slices + is_busy, now
        step.ended = last
        return step

    def _first_checkpoint(self):
        every, steps = self.orders.every, self.life.steps
        return (steps[0].number // every + 1) * every if steps else math.inf

    def finish(self, step):
        began = time.monotonic()
        self.weights.update()
        step.ended += time.monotonic() - began
        self.life.steps.append(step)
        is_last = not self.is_survivor and len(self._earlier) == len(self.orders.kills)
        if is_last and step.number >= self._earlier[-1].steps[-1].number:
            self.die(step.number + 1)

    def check_once(self, steps_done):
        self.life.digest = self.life.digest or self.weights.checked_digest(steps_done)

    def die(self, steps_done):
        self.check_once(steps_done)
        self.life.killed = time.monotonic()
        write(self.folder / ("survivor.json" if self.is_survivor else f"life-{len(self._earlier):02}.json"), self.life)
        os.killpg(os.getpid(), signal.SIGKILL)


def with_warmstart(job, option):
    from warmstart import Run, keep

    job.end_start()
    with Run(job.folder / "run", job.weights.state, keep=keep.last(1), **{option: job.orders.every}) as run:
        saver = run._saver if option == "every" else run._memory.saver
        job.is_saving = lambda: not saver.is_idle()
        for step in run.loop(FOR_EVER):
            job.train(step)


def store_on_loopback():
    """Left to itself, a TCPStore listens on every address."""
    import torch.distributed as dist

    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def with_dcp(job):
    """The stager and the plan last from one save to the next. A step is whole once it has its metadata.

    It writes from a thread. Writing from a process costs no less, and each restart would have to start that process.
    """
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

    def whole_steps():
        return sorted(int(path.parent.name) for path in job.folder.glob("*/.metadata"))

    def remove_old_steps():
        for old in whole_steps()[:-1]:
            shutil.rmtree(job.folder / str(old))

    job.end_start()
    dist.init_process_group("gloo", store=store_on_loopback(), rank=0, world_size=1)
    tensors, first, saved = job.weights.tensors(), max(whole_steps(), default=0), None
    if first:
        dcp.load(tensors, checkpoint_id=job.folder / str(first))
    stager = DefaultStager(StagingOptions(False, False, False, False))  # each option is for a GPU or a process
    planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
    behind = concurrent.futures.ThreadPoolExecutor(1)
    job.is_saving = lambda: saved is not None and not saved.done()
    for step in itertools.count(first):
        job.train(step)
        if (step + 1) % job.orders.every == 0:
            if saved is not None:
                saved.result()
            writer = dcp.FileSystemWriter(job.folder / str(step + 1), thread_count=2)
            saved = dcp.async_save(tensors, storage_writer=writer, planner=planner, async_stager=stager)
            saved.add_done_callback(lambda _: behind.submit(remove_old_steps))


def with_dlrover(job):
    from dlrover.trainer.torch.flash_checkpoint.ddp import DdpCheckpointer, StorageType

    job.end_start()
    checkpointer, tensors = DdpCheckpointer(str(job.folder / "run")), job.weights.tensors()
    found = checkpointer.load_checkpoint()  # views of its shared memory
    for name, value in found.get("tensors", {}).items():
        tensors[name].copy_(value)
    for step in itertools.count(found.get("step", 0)):
        job.train(step)
        if (step + 1) % job.orders.every == 0:
            content = {"tensors": tensors, "step": step + 1}
            checkpointer.save_checkpoint(step + 1, content, storage_type=StorageType.MEMORY)


def torchft_manager(job):
    """The state arrives over gloo, straight into the live tensors, which torchft documents as its fastest way."""
    import torch
    import torchft
    from torchft.checkpointing.pg_transport import PGTransport

    def server_on_loopback(real=torchft.manager.ManagerServer, **options):
        return real(**{**options, "bind": f"{LOOPBACK}:0"})

    job.end_start()
    tensors, timeout = job.weights.tensors(), datetime.timedelta(seconds=60)
    group, store = torchft.ProcessGroupGloo(timeout), store_on_loopback()
    transport = PGTransport(group, timeout, torch.device("cpu"), lambda: {"user": {"default": tensors}})
    with mock.patch("torchft.manager.ManagerServer", server_on_loopback):  # Manager has no option for the address
        manager = torchft.Manager(
            group,
            load_state_dict=lambda received: None,
            state_dict=lambda: tensors,
            min_replica_size=1,
            rank=0,
            world_size=1,
            store_addr=LOOPBACK,
            store_port=store.port,
            lighthouse_addr=job.orders.lighthouse,
            replica_id="replica0" if job.is_survivor else "replica1",
            hostname=LOOPBACK,
            checkpoint_transport=transport,
        )
    return manager, store


def with_torchft(job):
    """Only the steps that count are recorded: not one that fails, nor a replica's own while it heals.

    The replica that is to be killed also records none before the other has joined.
    """
    import torch

    manager, _store = torchft_manager(job)
    while not (job.is_survivor and len(lives_in(job.folder)) == job.orders.lives):
        manager.start_quorum()
        step = job.work(manager.current_step())
        manager.allreduce(torch.ones(8)).wait()
        if not manager.should_commit():
            continue
        if manager.is_participating() and (job.is_survivor or manager.num_participants() == 2):
            step.number = manager.current_step() - 1
            job.finish(step)
            if not job.is_survivor:
                job.check_once(step.number + 1)  # not just before the kill, for which the survivor would wait
        else:
            job.weights.update()
    job.die(manager.current_step())


TOOLS = {
    "warmstart": lambda job: with_warmstart(job, "memory_every"),
    "warmstart on disk": lambda job: with_warmstart(job, "every"),
    "DCP": with_dcp,
    "DLRover": with_dlrover,
    "torchft": with_torchft,
}

if __name__ == "__main__":
    this_job = Job(pathlib.Path(sys.argv[1]), "--survivor" in sys.argv)
    TOOLS[this_job.orders.tool](this_job)
