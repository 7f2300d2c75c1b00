"""The trainers with TRL and DeepSpeed, which have an environment of their own."""

import shutil
import signal

import pytest
import torch
from support import assert_same, cli, flip, frameworks, need

import warmstart as ws

pytestmark = pytest.mark.slow


def test_trl_fine_tunes_smollm2_is_killed_resumes_and_publishes(tmp_path):
    frameworks.make("fine_tune.py", tmp_path / "stock", "stock")
    frameworks.make("fine_tune.py", tmp_path / "job", "ours", 5, status=-signal.SIGKILL)
    frameworks.make("fine_tune.py", tmp_path / "job", "ours")
    unbroken, resumed = (torch.load(tmp_path / name) for name in ("stock.pt", "job.pt"))
    assert resumed["steps"][0] in (2, 4)
    assert_same(resumed["weights"], unbroken["weights"])
    assert cli("convert", tmp_path / "job", f"{tmp_path}/published/")[0] == 0
    shutil.copy(tmp_path / "job/checkpoint-6/config.json", tmp_path / "published")
    for folder in ("published", "job/checkpoint-6"):
        model = need("transformers").AutoModelForCausalLM.from_pretrained(tmp_path / folder)
        assert_same(model.state_dict(), unbroken["weights"])


@pytest.mark.parametrize("kind", ["trainer", "accelerate"])
def test_deepspeeds_own_files_resume_exactly_and_are_checksummed(kind, tmp_path):
    for name, steps in (("unbroken", 4), ("job", 2), ("job", 4)):
        frameworks.make("zero_trainers.py", tmp_path / name, kind, steps, ranks=2)
    assert_same(torch.load(tmp_path / "job.pt"), torch.load(tmp_path / "unbroken.pt"))
    folder = tmp_path / "job/checkpoint-4"
    assert cli("verify", folder)[0] == 0
    flip(next(folder.rglob("*optim_states.pt")), 100)
    assert cli("verify", folder)[0] == 1


@pytest.mark.parametrize(
    "way",
    ["0 32-true", "0 bf16-true", "1 bf16-true", "2 32-true", "2 bf16-true offload", "3 bf16-true", "3 32-true offload"],
)
def test_deepspeed_under_lightning_goes_on_between_two_updates(way, tmp_path):
    frameworks.make("zero_lightning.py", tmp_path, *way.split(), ranks=2)
    assert_same(ws.load(tmp_path / "4.ckpt")["model"], ws.load(tmp_path / "5.ckpt")["model"])
