"""What release 3a175f0 stored opens whole, and its jobs go on. tests/golden/make_series.py has the jobs."""

import os
import shutil

import pytest
import torch
from golden import make_series
from golden.make_series import NEXT, SAVED
from support import ROOT, assert_same, need
from support.commands import run

import warmstart as ws

GOLDEN = ROOT / "tests/golden/3a175f0"
RIGHT = torch.load(GOLDEN / "right.pt")
STEPS = list(range(1, SAVED + 1))
RUNS = ["run", "mirror", "fork"]
SERIES = {  # its job, the branch that holds its weights, and the names of its steps
    "run": ("run", "model", {step: f"step-{step:06}" for step in STEPS}),
    "mirror": ("run", "model", {step: f"step-{step:06}" for step in STEPS}),
    "fork": ("run", "model", {step: f"step-{step:06}" for step in STEPS[1:]}),
    "feed": ("run", None, {step: f"version-{step:06}" for step in STEPS}),
    "accelerate/checkpoints": ("accelerate", None, {step: f"checkpoint_{step}" for step in STEPS}),
    "transformers": ("transformers", None, {step: f"checkpoint-{step}" for step in STEPS}),
    "lightning": ("lightning", "state_dict", {step: f"epoch={step - 1}-step={step}.ckpt" for step in STEPS}),
}


@pytest.fixture
def golden(tmp_path):
    """A copy, in which the run's equal shards are hard links again. Git keeps none."""
    copy, first = shutil.copytree(GOLDEN, tmp_path / "golden", symlinks=True), {}
    for shard in sorted(copy.glob("run/step-??????/*.safetensors")):
        if (earlier := first.setdefault(shard.read_bytes(), shard)) != shard:
            shard.unlink()
            os.link(earlier, shard)
    return copy


def check_weights(got, want):
    assert_same(sorted(got.items()), sorted(want.items()))


def check_went_on(weights, job, folder, at):
    """The job took only the next step, to the unbroken job's weights, which another processor may round otherwise."""
    assert list(weights) == [NEXT]
    torch.testing.assert_close(weights[NEXT], RIGHT[job][NEXT], rtol=1e-4, atol=1e-5)
    check_weights(ws.load(folder, at=at), weights[NEXT])
    run("verify", folder)


@pytest.mark.parametrize("name", SERIES)
def test_each_step_has_the_weights_that_were_saved(name, golden):
    job, at, names = SERIES[name]
    for step, entry in names.items():
        check_weights(ws.load(golden / name / entry, at=at), RIGHT[job][step])


@pytest.mark.parametrize("name", SERIES)
def test_the_folder_stands_for_its_newest_step_and_verifies(name, golden):
    job, at, names = SERIES[name]
    check_weights(ws.load(golden / name, at=at), RIGHT[job][SAVED])
    whole = {
        row["name"]: row["step"] for row in run("verify", golden / name, "--json")["steps"] if row["health"] == "ok"
    }
    assert whole.items() >= {entry: step for step, entry in names.items()}.items()


@pytest.mark.parametrize("name", ["run", "mirror"])
def test_a_run_has_its_metrics_and_the_steps_that_it_set_aside(name, golden):
    released = ws.Run(golden / name)
    assert released.metrics() == {step: {"loss": 1 / step} for step in STEPS}
    assert released.folders()["step-000004.superseded"] == "set aside"
    check_weights(ws.load(golden / name / "step-000004.superseded", at="model"), RIGHT["run"][4])


def test_a_run_knows_the_config_that_it_was_saved_with(golden, monkeypatch):
    monkeypatch.setattr(make_series, "CONFIG", make_series.CONFIG | {"optim": {"lr": 0.2}})
    with pytest.warns(UserWarning, match=r"optim\.lr.*0\.1.*0\.2"):
        make_series.run_job(golden / "run", SAVED)


@pytest.mark.filterwarnings("error:warmstart")
@pytest.mark.parametrize("name", RUNS)
def test_a_run_goes_on(name, golden):
    check_went_on(make_series.run_job(golden / name, NEXT), "run", golden / name, "model")


def test_a_new_step_shares_the_frozen_shard_of_the_old_ones(golden):
    make_series.run_job(golden / "run", NEXT)
    [row] = [row for row in run("ls", golden / "run", "--json")["steps"] if row["name"] == f"step-{NEXT:06}"]
    assert row["stored_bytes"] - row["new_bytes"] > RIGHT["run"][NEXT]["0.weight"].nbytes


@pytest.mark.parametrize("local", ["run", "new machine"])
def test_a_run_goes_on_with_its_mirror(local, golden):
    weights = make_series.run_job(golden / local, NEXT, mirror=golden / "mirror")
    for home in (local, "mirror"):
        check_went_on(weights, "run", golden / home, "model")


def test_a_step_that_the_run_had_left_behind_is_not_resumed(golden):
    """The machine still has step 4 from before the fork, which only the mirror has recorded."""
    shutil.copytree(golden / "run/step-000004.superseded", golden / "old machine/step-000004")
    weights = make_series.run_job(golden / "old machine", NEXT, mirror=golden / "mirror")
    check_went_on(weights, "run", golden / "old machine", "model")


@pytest.mark.filterwarnings("error:warmstart")
def test_a_feed_goes_on_with_a_delta_that_its_subscriber_follows(golden):
    served = make_series.new_model()
    subscriber = ws.Subscriber(golden / "feed", served)
    for version in STEPS:
        assert subscriber.update(version) == version
        check_weights(served.state_dict(), RIGHT["run"][version])
    with ws.Publisher(golden / "feed", RIGHT["run"][NEXT]) as publisher:
        publisher.publish(NEXT)
    assert subscriber.update() == NEXT and not list(golden.glob("feed/version-000004/*.safetensors"))
    check_went_on({NEXT: served.state_dict()}, "run", golden / "feed", None)


@pytest.mark.parametrize("name", ["accelerate/checkpoints", "transformers", "lightning"])
def test_a_trainer_goes_on(name, golden):
    job, at, _ = SERIES[name]
    need(job)
    check_went_on(make_series.JOBS[job](golden / job, NEXT), job, golden / name, at)
