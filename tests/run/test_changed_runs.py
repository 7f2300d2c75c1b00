"""A run that is resumed by changed code, or read by its folder."""

import argparse
import functools
import math
import pathlib

import numpy as np
import pytest
from support import flip, need

import warmstart as ws

pytestmark = pytest.mark.filterwarnings("error:warmstart")


def save_steps(folder, *steps, **options):
    with ws.Run(folder, **options) as run:
        for step in steps:
            run.state = {"w": np.full(2, step, "f4"), "old": 1}
            run.save(step)
    return run


def test_resume_takes_the_options_of_restore(tmp_path):
    save_steps(tmp_path, 3)
    with ws.Run(tmp_path, {"weight": np.zeros(2), "new": 0}) as run:
        assert run.resume(cast=True, rename={"w": "weight"}, ignore=["old", "new"]) == 3
        assert run.state["weight"].tolist() == [3, 3]
        with pytest.warns(ws.PartialRestoreWarning, match="weight, new"):
            run.resume(strict=False)


def test_a_runs_folder_stands_for_its_newest_step(tmp_path, path):
    folder = tmp_path / "run"
    save_steps(folder, 999_999, 1_000_000)
    (folder / "step-1000001").mkdir()  # a save that is under way
    ws.convert(folder, path)
    trees = [ws.load(folder), ws.load(path), ws.restore({"w": np.zeros(2, "f4"), "old": 0}, folder)]
    assert [tree["w"][0] for tree in trees] == [1_000_000] * 3 and ws.open(folder).details["step"] == 1_000_000


def test_an_older_step_never_stands_in_for_a_damaged_one(tmp_path):
    run = save_steps(tmp_path, 1, 2)
    flip(next(pathlib.Path(run.path(2)).glob("*.safetensors")), -1)
    with pytest.raises(ws.CorruptError):
        ws.load(tmp_path)


class Unknown:
    def __init__(self, **values):
        vars(self).update(values)


KINDS = {
    "dict": dict,
    "namespace": argparse.Namespace,
    "any object": Unknown,
    "OmegaConf": lambda **values: need("omegaconf").OmegaConf.create(values),
}


@pytest.mark.parametrize("kind", KINDS)
def test_resume_warns_once_of_what_differs_in_the_config(kind, tmp_path):
    run = save_steps(tmp_path, 1, config=KINDS[kind](optim={"lr": 0.1, "eps": math.nan}, gone=[1]))
    assert ws.open(run.path(1)).details["config"]["optim"]["lr"] == 0.1
    config = KINDS[kind](optim={"lr": 0.2, "eps": math.nan}, new="x")
    with ws.Run(tmp_path, run.state, config=config) as again, pytest.warns(UserWarning) as caught:
        again.resume()
    lines = ["optim.lr was 0.1, is 0.2", "gone was [1], is absent", "new was absent, is 'x'"]
    assert len(caught) == 1 and [line.strip() for line in str(caught[0].message).splitlines()[1:]] == lines


def test_an_equal_config_is_silent_whatever_it_holds(tmp_path):
    def config():
        return {"data": pathlib.Path("a"), "act": math.sqrt, "weights": np.ones(3), "tags": {"a", "b"}, "log": object()}

    run = save_steps(tmp_path, 1, config=config())
    with ws.Run(tmp_path, run.state, config=config()) as again:
        assert again.resume() == 1
    changed = {**config(), "weights": np.zeros(3)}
    with ws.Run(tmp_path, run.state, config=changed) as again, pytest.warns(UserWarning, match="weights was"):
        again.resume()


def test_the_arguments_of_a_partial_are_part_of_the_config(tmp_path):
    run = save_steps(tmp_path, 1, config={"round": functools.partial(round, ndigits=1)})
    changed = ws.Run(tmp_path, run.state, config={"round": functools.partial(round, ndigits=2)})
    with changed, pytest.warns(UserWarning, match="round.ndigits was 1, is 2"):
        changed.resume()
