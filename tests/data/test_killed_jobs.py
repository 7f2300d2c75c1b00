"""Real jobs on two ranks, really killed. The right weights are those of the same job's unbroken run."""

import os
import random
import signal

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support import assert_same, forked, need
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import warmstart as ws

STEPS = 20


class ImageFolder(Dataset):
    def __init__(self, root):
        self.files = sorted(root.glob("*/*.png"))

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        left, top = torch.randint(5, (2,)).tolist()
        pixels = np.array(need("PIL.Image").open(self.files[index]).crop((left, top, left + 8, top + 8)), np.float32)
        pixels = pixels[:, ::-1] if random.random() < 0.5 else pixels
        return torch.tensor(pixels.flatten() / 255), int(self.files[index].parent.name)


def write_images(root):
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(26, 12, 12), dtype=np.uint8)):
        (root / f"{number % 2}").mkdir(exist_ok=True)
        need("PIL.Image").fromarray(pixels).save(root / f"{number % 2}/{number}.png")


def of_images(root):
    images = ImageFolder(root)
    return DataLoader(images, 2, sampler=DistributedSampler(images), num_workers=2)


def write_text(root):
    for number in range(4):
        (root / f"{number}.txt").write_text("".join(f"line {line} of file {number}\n" for line in range(7)))


def encoded(sample):
    letters = [letter * (random.random() > 0.1) / 128 for letter in sample["text"].ljust(64).encode()]
    return {"letters": torch.tensor(letters), "label": int(sample["text"][5]) % 2}


def of_text(root, shuffles=False):
    files = sorted(map(str, root.glob("*.txt")))
    stream = need("datasets").load_dataset(
        "text", data_files=files, split="train", streaming=True, cache_dir=root / "cache"
    )
    stream = stream.shuffle(seed=0, buffer_size=5) if shuffles else stream
    stream = need("datasets.distributed").split_dataset_by_node(stream, dist.get_rank(), 2).map(encoded)
    return DataLoader(stream, 2, num_workers=2, collate_fn=as_a_pair)


def of_shuffled_text(root):
    return of_text(root, shuffles=True)


def as_a_pair(samples):
    return torch.utils.data.default_collate([(sample["letters"], sample["label"]) for sample in samples])


def job(root, name, make_loader):
    os.environ["HF_HUB_OFFLINE"] = "1"
    forked.fork_loaders_workers()
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Dropout(0.1), nn.Linear(64, 2)))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with ws.Run(root / name, {"model": model, "optim": optimizer}, every=3, group=dist.group.WORLD) as run:
        for step, (inputs, labels) in run.loop(STEPS, data=make_loader(root)):
            if step == int(os.environ["DIE_AT"]) and dist.get_rank() == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()


@pytest.mark.parametrize(
    ("write", "make_loader"),
    [
        (write_images, of_images),
        *(pytest.param(write_text, each, marks=pytest.mark.slow) for each in (of_text, of_shuffled_text)),
    ],
)
def test_a_job_that_is_killed_twice_ends_bit_for_bit(write, make_loader, tmp_path):
    write(tmp_path)
    assert forked.on_ranks(2, job, tmp_path, "unbroken", make_loader) == [0, 0]
    for step in (8, 17):
        assert -signal.SIGKILL in forked.on_ranks(2, job, tmp_path, "killed", make_loader, die_at=step)
    assert 0 < ws.Run(tmp_path / "killed").latest() < STEPS
    assert forked.on_ranks(2, job, tmp_path, "killed", make_loader) == [0, 0]
    assert_same(ws.load(tmp_path / "killed"), ws.load(tmp_path / "unbroken"))
