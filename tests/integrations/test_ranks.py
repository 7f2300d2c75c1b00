"""Each trainer on real ranks. The right values are those of the stock trainer's unbroken job."""

import os
import shutil
import signal

import pytest
import torch
from integrations import rank_jobs
from support import assert_same, cli, need, slow
from support.forked import on_ranks

import warmstart as ws

for library in ("lightning", "transformers", "accelerate"):
    need(library)

QUICK = ["lightning parallel", "accelerate ddp", "accelerate fsdp", "trainer fsdp-whole"]
OTHERS = [
    *(f"lightning {kind}" for kind in ("ddp", "fsdp", "parallel-whole", "fsdp-whole")),
    *(f"fabric {kind}" for kind in ("parallel", "parallel-whole", "fsdp", "fsdp-whole")),
    *(f"trainer {kind}" for kind in ("ddp", "fsdp", "tensors")),
    "accelerate_tensors split",
]


def run(job, folder, *, ranks=2, ours=True, die_at=-1):
    """Give what the job saw before each of its steps."""
    name, kind = job.split()
    folder.mkdir(exist_ok=True)
    shutil.rmtree(seen := folder.with_suffix(".seen"), ignore_errors=True)
    ends = on_ranks(ranks, getattr(rank_jobs, f"{name}_job"), folder, seen, kind, ours, die_at=die_at)
    assert -signal.SIGKILL in ends if die_at > 0 else not any(ends), ends
    return {step: torch.load(seen / str(step)) for step in sorted(map(int, os.listdir(seen)))}


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """Give a copy of a killed job's folder, and what the unbroken one saw."""
    made = {}

    def of(job, copy):
        if job not in made:
            folder = tmp_path_factory.mktemp("job")
            run(job, folder / "killed", die_at=7)
            made[job] = folder / "killed", run(job, folder / "stock", ours=False)
        return shutil.copytree(made[job][0], copy), made[job][1]

    return of


@pytest.mark.parametrize("job", [*QUICK, *map(slow, OTHERS)])
def test_a_killed_job_resumes_bit_for_bit(job, killed, tmp_path):
    folder, unbroken = killed(job, tmp_path / "job")
    resumed = run(job, folder)
    assert min(resumed) > 1 and max(resumed) == 7
    assert_same(resumed, {step: unbroken[step] for step in resumed})
    names = ["last.ckpt"] if job.startswith(("lightning", "fabric")) else ["checkpoints" * ("accelerate" in job)]
    assert [cli("verify", folder / name)[0] for name in names] == [0]
    assert not [path for path in folder.rglob("*") if path.is_file() and path.read_bytes().startswith((b"PK", b"\x80"))]


@pytest.mark.parametrize("ranks", [3, slow(1)])
@pytest.mark.parametrize("job", [*(job for job in QUICK if "ddp" not in job), *map(slow, ["accelerate ddp", *OTHERS])])
def test_a_job_resumes_on_another_number_of_ranks(job, ranks, killed, tmp_path):
    folder, unbroken = killed(job, tmp_path / "job")
    step, seen = next(iter(run(job, folder, ranks=ranks).items()))
    assert step > 1
    assert_same(seen, unbroken[step])


@pytest.mark.slow
@pytest.mark.parametrize(
    "job", ["lightning parallel", "lightning fsdp", "fabric parallel", "trainer fsdp", "accelerate fsdp"]
)
def test_a_stock_job_goes_on_as_ours(job, tmp_path):
    run(job, tmp_path / "ours", ours=False, die_at=5)
    shutil.copytree(tmp_path / "ours", tmp_path / "stock")
    assert_same(run(job, tmp_path / "ours"), run(job, tmp_path / "stock", ours=False))
    assert not list((tmp_path / "ours").glob("last.ckpt/*.distcp"))


@pytest.mark.parametrize(
    ("job", "pieces", "at"),
    [
        ("accelerate fsdp", "checkpoints/checkpoint_1/pieces", "models.0"),
        ("lightning parallel", "last.ckpt", "state_dict"),
        ("trainer fsdp-whole", "checkpoint-4/pieces", "model"),
    ],
)
def test_pieces_publish_as_the_whole_weights(job, pieces, at, killed, tmp_path, path):
    folder, unbroken = killed(job, tmp_path / "job")
    assert cli("convert", folder / pieces, path, "--at", at)[0] == 0
    step = ws.load(folder / pieces, at="global_step") if "lightning" in job else 4
    published = ws.load(path)
    assert published.keys() == unbroken[step]["weights"].keys()
    assert all(torch.equal(published[name], each) for name, each in unbroken[step]["weights"].items())


@pytest.mark.parametrize("callers", [[0], [0, 1]])
def test_save_state_needs_only_the_main_process_as_the_stock_one_does(callers, tmp_path):
    assert on_ranks(2, rank_jobs.accelerate_by_name, tmp_path, callers) == [0, 0]
