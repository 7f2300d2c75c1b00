"""`optional` leaves alone what has no partner that fits, and restores the rest."""

import numpy as np
import pytest
import torch
from support import assert_same
from support.restoring import each_saver, layers, refusal, step, suggested
from torch import nn

import warmstart as ws

pytestmark = pytest.mark.filterwarnings("error:warmstart")


@pytest.mark.parametrize(
    ("saved", "expected"),
    [({}, [0, 0]), ({"ema": np.ones(3)}, [0, 0]), ({"ema": "off"}, [0, 0]), ({"ema": np.ones(2)}, [1, 1])],
    ids=["absent", "another shape", "another kind", "fits"],
)
def test_an_optional_name_is_restored_only_if_it_fits(saved, expected, path):
    ws.save({"w": np.ones(1), "old": 1, **saved}, path)
    live = {"w": np.zeros(1), "ema": np.zeros(2)}
    assert ws.match(live, path, optional=["ema", "old"]).fits
    ws.restore(live, path, optional=["ema", "old"])
    assert (live["w"].tolist(), live["ema"].tolist()) == ([1], expected)


def test_the_rest_stays_strict(path):
    ws.save(layers("a", "b", "c"), path)
    assert refusal(layers("a"), path, optional="b").report.unexpected == ["c.weight", "c.bias"]


def test_a_partner_that_needs_only_a_cast_is_not_dropped(path):
    ws.save({"w": np.ones(1), "ema": np.ones(1, "f2")}, path)
    assert suggested(refusal({"w": np.zeros(1), "ema": np.zeros(1)}, path, optional="ema")) == {"cast": True}


def test_ignore_wins(path):
    ws.save({"a": 1, "b": 1}, path)
    assert ws.restore({"a": 0, "b": 0}, path, optional="*", ignore="b") == {"a": 1, "b": 0}


def test_a_new_setting_stays_among_saved_ones(path):
    ws.save({"config": {"lr": 1}}, path)
    assert ws.restore({"config": {"lr": 2, "new": 5}}, path, optional="config.new") == {"config": {"lr": 1, "new": 5}}


@pytest.mark.parametrize("pattern", ["model.module.b", "net.b", "*.b.*"])
def test_a_name_is_taken_from_either_side(pattern, path):
    saved, live = layers("a", "b"), layers("a")
    live["b"] = nn.Linear(3, 5)
    ws.save({"net": saved}, path)
    ws.restore({"model": nn.DataParallel(live)}, path, rename={"net": "model"}, optional=pattern)
    assert torch.equal(live.a.weight, saved.a.weight)


def job(change):
    model = layers("a", "b")
    if change == "new layer":
        model["c"] = nn.Linear(3, 3)
    if change == "wider layer":
        model["b"] = nn.Linear(3, 5)
    if change == "lost layer":
        del model["b"]
    optimizer = (torch.optim.RMSprop if change == "other optimizer" else torch.optim.Adam)(model.parameters())
    state = {"model": model, "optim": optimizer}
    if change == "new average":
        state["ema"] = torch.optim.swa_utils.AveragedModel(model)
    return state


@each_saver
@pytest.mark.parametrize("change", ["new layer", "wider layer", "lost layer", "other optimizer", "new average"])
def test_the_advice_can_stay_in_the_script(change, save, path):
    first, second, third = job(None), job(change), job(change)
    step(first["optim"])
    save(first, path)
    advice = suggested(refusal(second, path))
    ws.restore(second, path, **advice)
    assert torch.equal(second["model"].a.weight, first["model"].a.weight)
    step(second["optim"])
    save(second, path)
    ws.restore(third, path, **advice)
    assert_same(*({name: each.state_dict() for name, each in state.items()} for state in (third, second)))


def test_a_subscriber_takes_an_optional_tensor_once_the_feed_has_it(tmp_path):
    live = {"w": np.zeros(2), "head": np.zeros(2)}
    subscriber = ws.Subscriber(tmp_path, live, optional=iter(["head"]))
    with ws.Publisher(tmp_path, {"w": np.ones(2)}) as publisher:
        publisher.publish(1)
    subscriber.update()
    assert_same(live, {"w": np.ones(2), "head": np.zeros(2)})
    with ws.Publisher(tmp_path, {"w": np.ones(2), "head": np.ones(2)}) as publisher:
        publisher.publish(2)
    subscriber.update()
    assert_same(live, {"w": np.ones(2), "head": np.ones(2)})
