"""Objects with loaders of their own, objects under two names, pickled objects, code and configs."""

import argparse
import dataclasses
import enum
import math
import sys

import numpy as np
import pytest
import torch
from support import assert_same, need
from support.restoring import each_saver, layers, partly, refusal, step, torch_save
from torch.optim import lr_scheduler

import warmstart as ws

pytestmark = pytest.mark.filterwarnings("error:warmstart")
omegaconf, easydict, pydantic = need("omegaconf"), need("easydict"), need("pydantic")


class Holder:
    """Its loader takes what it is given."""

    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Clearing(Holder):
    def load_state_dict(self, state):
        for key, tensor in self.state.items():
            tensor.zero_().add_(state[key])


@pytest.mark.parametrize("ignore", [(), "y"])
def test_a_loader_that_clears_first_gets_tensors_of_its_own(ignore, path):
    ws.save(Clearing(x=torch.ones(2), y=torch.ones(2)), path)
    live = ws.restore(Clearing(x=torch.zeros(2), y=torch.full((2,), 5.0)), path, ignore=ignore)
    assert_same(live.state, {"x": torch.ones(2), "y": torch.full((2,), 5.0 if ignore else 1.0)})


def test_an_object_that_starts_as_an_alias_of_the_model_does_not_overwrite_it(path):
    model, best, live = layers("a"), layers("a"), layers("a")
    ws.save({"model": model, "best": Holder(**best.state_dict())}, path)
    state = ws.restore({"model": live, "best": Holder(**live.state_dict())}, path)
    assert_same([live.state_dict(), state["best"].state], [model.state_dict(), dict(best.state_dict())])


def test_a_loader_gets_arrays_of_its_own_library_and_device(queue, path):
    on_device = need("pyopencl.array").zeros(queue, 2, "f4")
    ws.save(Holder(host=torch.ones(2), device=torch.ones(2)), path)
    live = ws.restore(Holder(host=np.zeros(2, "f4"), device=on_device), path)
    assert_same([live.state["host"], live.state["device"].get()], [np.ones(2, "f4")] * 2)
    assert not on_device.get().any()


def test_an_objects_other_dtype_is_reported_under_strict_false(path):
    ws.save(Clearing(x=torch.ones(2).double()), path)
    assert partly(Clearing(x=torch.zeros(2)), path).mismatched == ["x"]


SHARED = {
    "array": lambda value: np.full(2, value),
    "tensor": lambda value: torch.full((2,), value),
    "list": lambda value: [value],
    "dict": lambda value: {"key": value},
    "set": lambda value: {value},
    "namespace": lambda value: argparse.Namespace(key=value),
    "object": lambda value: Holder(x=np.full(2, value)),
    "generator": np.random.default_rng,
}


@pytest.mark.parametrize("kind", SHARED)
def test_one_object_under_two_names_needs_one_value(kind, path):
    make = SHARED[kind]
    live = dict.fromkeys("ab", make(0))
    ws.save({"a": make(1), "b": make(2)}, path)
    assert refusal(live, path).report.mismatched == ["b"]
    ws.save({"a": make(1), "b": make(1)}, path)
    assert ws.match(live, path).fits


def test_under_strict_false_the_first_name_wins(path):
    ws.save({"a": np.ones(1), "b": np.full(1, 2.0)}, path)
    live = dict.fromkeys("ab", np.zeros(1))
    assert partly(live, path).mismatched == ["b"] and live["a"] == 1


def test_views_that_overlap_need_values_that_agree(path):
    whole = np.zeros(4)
    live = {"whole": whole, "tail": whole[2:]}
    ws.save({"whole": np.arange(4.0), "tail": np.arange(2.0)}, path)
    assert refusal(live, path).report.mismatched == ["tail"] and not whole.any()
    ws.save({"whole": np.arange(4.0), "tail": np.arange(2.0, 4.0)}, path)
    assert ws.restore(live, path)["whole"].tolist() == [0, 1, 2, 3]


@each_saver
@pytest.mark.parametrize("apart", [False, True])
def test_many_columns_of_one_array_come_back(apart, save, path):
    matrix, blank = torch.randn(9000, 300), torch.zeros(9000, 300)
    save({f"c{at}": matrix[:, at] for at in range(300)}, path)
    live = {f"c{at}": torch.zeros(9000) if apart else blank[:, at] for at in range(300)}
    assert torch.equal(torch.stack(list(ws.restore(live, path).values()), 1), matrix)


class Warmup(lr_scheduler.LRScheduler):
    """Its state_dict holds another scheduler, a function and a method, as those of many libraries do."""

    def __init__(self, optimizer, shape=math.sqrt):
        self.after = lr_scheduler.CosineAnnealingLR(optimizer, 9)
        self.shape, self.scale = shape, optimizer.param_groups[0]["lr"].__mul__
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch < 2:
            return [self.scale(self.shape(self.last_epoch + 1.0))]
        self.after.step()
        return self.after.get_last_lr()


@pytest.fixture
def importable(monkeypatch):
    """Let pickle find this module's classes."""

    def publish(*classes):
        for each in classes:
            monkeypatch.setattr(each, "__module__", "support")
            monkeypatch.setattr(f"support.{each.__name__}", each, raising=False)

    return publish


@each_saver
def test_a_scheduler_inside_a_scheduler_is_filled_and_its_functions_stay(save, path):
    def build():
        optimizer = torch.optim.SGD(layers("a").parameters(), 0.1)
        return {"optim": optimizer, "sched": Warmup(optimizer)}

    def rates(state):
        return [(step(state["optim"]), state["sched"].step(), state["sched"].get_last_lr())[2] for _ in range(4)]

    saved, live = build(), build()
    rates(saved)
    save(saved, path)
    inner = live["sched"].after
    ws.restore(live, path)
    assert live["sched"].after is inner and inner.optimizer is live["optim"] and live["sched"].shape is math.sqrt
    assert rates(live) == rates(saved)


@each_saver
def test_another_function_stays_with_a_warning(save, path):
    save(Holder(shape=math.sqrt), path)
    with pytest.warns(UserWarning, match="shape was sqrt and is exp here"):
        assert ws.restore(Holder(shape=math.exp), path).state == {"shape": math.exp}


def test_a_function_where_the_state_has_none_is_a_mismatch(path):
    ws.save(Holder(shape=math.sqrt), path)
    assert refusal(Holder(shape=None), path).report.mismatched == ["shape"]


def test_a_callable_object_is_not_taken_for_code(path):
    class Ramp:
        def __call__(self):
            self.calls = 1

    (ramp := Ramp())()
    ws.save(Holder(ramp=ramp), path)
    assert ws.restore(Holder(ramp=Ramp()), path).state["ramp"].calls == 1


class Meter:
    def __init__(self, total):
        self.total, self.history = total, torch.full((2,), total)


def test_a_plain_object_is_filled_from_its_pickled_twin(importable, path):
    importable(Meter)
    torch_save({"meter": Meter(3.0)}, path)
    meter = Meter(0.0)
    assert ws.restore({"meter": meter}, path)["meter"] is meter
    assert_same(vars(meter), vars(Meter(3.0)))


@pytest.mark.parametrize("place", [None, [], {}, Holder(), "text"], ids=lambda place: type(place).__name__)
def test_an_opaque_never_goes_into_the_state(place, importable, path):
    importable(Meter)
    saved = Meter(1.0) if place in (None, "text") else [Meter(1.0)] if place == [] else {"meter": Meter(1.0)}
    torch.save({"model": layers("a").state_dict(), "place": saved}, path)
    live = {"model": layers("a"), "place": place}
    assert "support.Meter" in str(refusal(live, path))
    assert len(partly(live, path).mismatched) == 1 and "Opaque" not in repr([live, getattr(place, "state", None)])


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (dataclasses.make_dataclass("Item", ["a"])(1), dataclasses.make_dataclass("Item", ["a", "b"])(1, 2)),
        (enum.Enum("Phase", "WARM COLD").COLD, enum.Enum("Phase", "WARM").WARM),
    ],
    ids=["dataclass", "enum"],
)
def test_a_class_that_can_no_longer_hold_the_value_is_a_mismatch(before, after, path):
    ws.save({"items": [before], "example": 0}, path)
    assert "and that class has" in str(refusal({"items": [], "example": after}, path))


class Optim(pydantic.BaseModel):
    lr: float
    betas: list[float]


class Settings(pydantic.BaseModel):
    name: str
    optim: Optim


CONFIGS = {
    "OmegaConf": omegaconf.OmegaConf.create,
    "EasyDict": easydict.EasyDict,
    "pydantic": lambda values: Settings(**values),
}


def config(kind, lr):
    return CONFIGS[kind]({"name": f"run {lr}", "optim": {"lr": lr, "betas": [lr, 0.9]}})


@each_saver
@pytest.mark.parametrize("kind", CONFIGS)
def test_a_config_is_filled_in_place(kind, save, importable, path):
    importable(Optim, Settings)
    save({"config": config(kind, 0.1), "w": torch.ones(1)}, path)
    live = config(kind, 0.5)
    inner = live.optim
    assert ws.restore({"config": live, "w": torch.ones(1)}, path)["config"] is live
    assert live == config(kind, 0.1) and live.optim is inner and inner.lr == 0.1


@each_saver
@pytest.mark.parametrize("kind", CONFIGS)
def test_a_part_of_a_config_can_be_ignored(kind, save, importable, path):
    importable(Optim, Settings)
    save({"config": config(kind, 0.1)}, path)
    live = ws.restore({"config": config(kind, 0.5)}, path, ignore="config.optim.lr")["config"]
    assert (live.name, live.optim.lr) == ("run 0.1", 0.5)


@each_saver
def test_omegaconf_keeps_its_interpolations_and_its_flags(save, path):
    save({"config": omegaconf.OmegaConf.create({"a": 1, "b": "${a}", "c": "???"})}, path)
    live = omegaconf.OmegaConf.create({"a": 2, "b": 2, "c": 2, "stale": 2}, flags={"readonly": True, "struct": True})
    ws.restore({"config": live}, path)
    assert omegaconf.OmegaConf.to_container(live) == {"a": 1, "b": "${a}", "c": "???"}
    assert omegaconf.OmegaConf.is_readonly(live) and live.b == 1


def test_a_dict_with_attributes_of_its_own_is_refused(path):
    class Tagged(dict):
        pass

    tagged = Tagged(a=1)
    tagged.tag = "would be lost"
    with pytest.raises(ws.UnsupportedError, match="register_type"):
        ws.save({"tagged": tagged}, path)


@pytest.mark.parametrize("ignore", ["a", "b", "b.step"])
def test_a_container_under_two_names_is_restored_by_the_name_that_is_not_ignored(ignore, path):
    ws.save({"a": {"step": 1, "epoch": 1}, "b": {"step": 1, "epoch": 1}}, path)
    live = dict.fromkeys("ab", {"step": 0, "epoch": 0})  # noqa: RUF024
    assert ws.restore(live, path, ignore=ignore)["a"] == {"step": 1, "epoch": 1}


def test_a_loaders_exception_comes_out_and_says_what_became_of_the_state(path):
    ws.save(Holder(y=1), path)
    with pytest.warns(UserWarning, match="the file has no x"):
        ws.restore(Holder(x=torch.ones(1), y=0), path)
    with pytest.raises(KeyError, match="'x'") as caught:
        ws.restore(Clearing(x=torch.ones(1), y=0), path)
    assert sys.version_info < (3, 11) or "partly overwritten" in caught.value.__notes__[0]


@dataclasses.dataclass
class Statistics:
    count: int

    def __post_init__(self):
        self.mean = torch.full((2,), float(self.count))


@each_saver
def test_what_a_dataclass_holds_beside_its_fields_comes_back(save, importable, path):
    importable(Statistics)
    save([Statistics(3)], path)
    assert ws.restore({"0": Statistics(0)}, path)["0"].mean.tolist() == [3, 3]


def test_a_part_of_an_omegaconf_keeps_the_values_that_it_took_from_outside(path):
    saved, live = (omegaconf.OmegaConf.create({"lr": lr, "optim": {"lr": "${lr}"}}) for lr in (3, 9))
    ws.save(saved.optim, path)
    assert ws.restore(live.optim, path).lr == 3


def test_an_object_that_cannot_be_filled_is_not_passed_over(path):
    class Model:
        def __init__(self):
            self.w = np.zeros(2)

    ws.save({"w": np.ones(2)}, path)
    with pytest.raises(ws.MismatchError, match="a Model, which cannot be filled"):
        ws.restore(Model(), path)
