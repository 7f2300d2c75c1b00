"""What exact batches cost beside a bare DataLoader, and how long it takes to go back into a large epoch."""

import itertools
import time

import harness
import torch
from harness import WORK, Measured, Row
from torch.utils import data

import warmstart as ws

BATCH, BATCH_S, BATCHES = 32, 0.005, 400
SAMPLES = 10**7


def work(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


class Busy(data.Dataset):
    def __len__(self):
        return BATCH * BATCHES

    def __getitems__(self, indices):
        work(BATCH_S)
        return [torch.zeros(16) for _ in indices]


class BusyStream(data.IterableDataset):
    at = 0

    def __iter__(self):
        for self.at in itertools.count(self.at + 1):  # noqa: B020
            work(BATCH_S if self.at % BATCH == 0 else 0)
            yield torch.zeros(16)

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class OwnSampler(data.Sampler):
    def __iter__(self):
        return iter(torch.randperm(BATCH * BATCHES).tolist())


LOADERS = {
    "a shuffled dataset": lambda workers: data.DataLoader(Busy(), BATCH, shuffle=True, num_workers=workers),
    "a sampler of one's own": lambda workers: data.DataLoader(Busy(), BATCH, sampler=OwnSampler(), num_workers=workers),
    "a stream with a state": lambda workers: data.DataLoader(BusyStream(), BATCH, num_workers=workers),
}


def batch_rate():
    for (name, make), workers in itertools.product(LOADERS.items(), (0, 2)):

        def timing(wrap, make=make, workers=workers):
            def epoch():
                start, batches = time.perf_counter(), wrap(make(workers))
                for _ in itertools.islice(batches, BATCHES):
                    pass
                return Measured(time.perf_counter() - start)

            return epoch

        contenders = {"ours": timing(ws.Batches), "bare": timing(iter)}
        times = harness.race(contenders, lambda name: None, repeats=7, ours=2, summary=min)
        ours, theirs = (BATCHES / times[key] for key in contenders)
        yield Row(
            f"batches a second of {name}, {workers} workers",
            f"{ours:.0f}",
            f"bare {theirs:.0f}",
            f"{ours / theirs:.1%}",
        )


def resume_in_an_epoch():
    samples, size = range(SAMPLES), 1000
    loaders = {
        "a shuffle": lambda: data.DataLoader(samples, size, shuffle=True),
        "a DistributedSampler": lambda: data.DataLoader(samples, size, sampler=data.DistributedSampler(samples, 1, 0)),
    }
    WORK.mkdir(parents=True, exist_ok=True)
    path = WORK / "position.safetensors"
    for name, make in loaders.items():
        batches = ws.Batches(make())
        for _ in itertools.islice(batches, SAMPLES * 9 // 10 // size):
            pass
        ws.save(batches, path)
        del batches
        contenders = {
            "resume": lambda make=make: next(ws.restore(ws.Batches(make()), path)),
            "start": lambda make=make: next(iter(make())),
        }
        times = harness.race(contenders, lambda name: None, repeats=3, ours=2)
        job = f"the first batch of {name}, resumed nine tenths into ten million samples"
        ours, theirs = times["resume"], times["start"]
        yield Row(
            job,
            f"{ours:.2f} s, from {path.stat().st_size / 1000:.1f} kB",
            f"an epoch's start {theirs:.2f} s",
            f"{ours - theirs:+.2f} s",
        )
