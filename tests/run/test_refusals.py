"""A Run refuses early what a resume would lose, and never refuses a sound program."""

import contextlib
import threading
import types

import numpy as np
import pytest
import torch
from support import need
from torch import nn
from torch.optim import SGD, Adam, lr_scheduler

import warmstart as ws

pytestmark = pytest.mark.usefixtures("no_other_warnings")


def update(model, *drivers):
    model.zero_grad()
    model(torch.ones(2)).sum().backward()
    for driver in drivers:
        driver.step(0.0) if isinstance(driver, lr_scheduler.ReduceLROnPlateau) else driver.step()


def steps_of(run, shape, stop=4):
    if shape == "loop":
        yield from run.loop(stop)
        return
    for step in range(run.resume(), stop):
        yield step
        if shape == "save" or run.due(step + 1):
            run.save(step + 1)


class Holding(nn.Linear):
    def __init__(self):
        super().__init__(2, 1)
        self.optimizer = Adam(self.parameters())


class Wrapping(torch.optim.Optimizer):
    """As SAM is: it shares its groups with another optimizer, which takes the step."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.base_optimizer = SGD(self.param_groups, 0.1, momentum=0.9)

    def step(self):
        self.base_optimizer.step()


def scheduled(make):
    def program(model):
        optimizer = Adam(model.parameters())
        return {"model": model, "optim": optimizer}, [optimizer, make(optimizer)]

    return program


def only_its_scheduler(model):
    optimizer = SGD(model.parameters(), 0.1)
    scheduler = lr_scheduler.StepLR(optimizer, 1)
    return {"model": model, "sched": scheduler}, [optimizer, scheduler]


def as_state_dicts(model):
    optimizer = Adam(model.parameters())
    return {"model": model.state_dict(), "optim": optimizer.state_dict()}, [optimizer]


def in_sequence(optimizer):
    return lr_scheduler.SequentialLR(optimizer, [lr_scheduler.LinearLR(optimizer) for _ in "ab"], [2])


FAULTY = {
    "optimizer Adam": lambda model: ({"model": model}, [Adam(model.parameters())]),
    "optimizer SGD drives model.weight": lambda model: ({"model": model}, [SGD(model.parameters(), 1, momentum=0.9)]),
    "optimizer Adam drives 0.weight": lambda model: ([model], [model.optimizer]),
    "optimizer Adam drives weight": lambda model: (model, [Adam(model.parameters())]),
    "optimizer SGD": only_its_scheduler,
    "in place of its state_dict": as_state_dicts,
    "scheduler StepLR": scheduled(lambda optimizer: lr_scheduler.StepLR(optimizer, 1)),
    "scheduler ReduceLROnPlateau": scheduled(lr_scheduler.ReduceLROnPlateau),
    "scheduler SequentialLR": scheduled(in_sequence),
}


@pytest.mark.parametrize("shape", ["loop", "due", "save"])
@pytest.mark.parametrize("message", FAULTY)
def test_a_driver_outside_the_state_is_refused_in_the_first_step_unless_it_is_left_out(message, shape, tmp_path):
    state, drivers = FAULTY[message](model := Holding())
    with pytest.raises(ws.Error, match=f"{message}.*leave_out"), ws.Run(tmp_path, state) as run:
        for _ in steps_of(run, shape, 1):
            update(model, *drivers)
    assert run.steps() == []
    for left_out in (drivers, list(map(type, drivers))):
        with ws.Run(tmp_path / str(id(left_out)), state, leave_out=left_out) as run:
            for _ in steps_of(run, shape):
                update(model, *drivers)


def by_closure(model):
    optimizer = Adam(model.parameters())
    methods = {"state_dict": lambda: optimizer.state_dict(), "load_state_dict": lambda x: optimizer.load_state_dict(x)}
    return {"model": model, "optim": types.SimpleNamespace(**methods)}, [optimizer]


def all_in(make):
    def program(model):
        drivers = make(model)
        return {"model": model, "drivers": {"nested": drivers}}, drivers

    return program


def prepared(model):
    accelerate = need("accelerate")
    optimizer = Adam(model.parameters())
    _, *drivers = accelerate.Accelerator(cpu=True).prepare(model, optimizer, lr_scheduler.StepLR(optimizer, 1))
    return drivers


SOUND = {
    "plain SGD": lambda model: ({"model": model}, [SGD(model.parameters(), 0.1)]),
    "a rate of zero": lambda model: ({"model": model}, [Adam(model.parameters(), 0.0)]),
    "a frozen teacher": lambda model: ({"teacher": nn.Linear(2, 1).requires_grad_(False)}, [model.optimizer]),
    "its state_dict": lambda model: ({"model": model.state_dict(), "optim": model.optimizer}, [model.optimizer]),
    "a closure": by_closure,
    "a wrapper": all_in(lambda model: [Wrapping(model.parameters())]),
    "schedulers in sequence": all_in(lambda model: [model.optimizer, in_sequence(model.optimizer)]),
    "accelerate's wrappers": all_in(prepared),
}


@pytest.mark.parametrize("shape", ["loop", "due", "save"])
@pytest.mark.parametrize("name", SOUND)
def test_a_sound_program_is_not_refused(name, shape, tmp_path):
    for stop in (2, 4):
        state, drivers = SOUND[name](model := Holding())
        with ws.Run(tmp_path, state, every=1) as run:
            for _ in steps_of(run, shape, stop):
                update(model, *drivers)
    assert run.steps() == [1, 2, 3, 4]


@pytest.mark.parametrize("shape", ["loop", "due", "save"])
def test_drivers_that_do_not_outlive_a_step_are_not_refused(shape, tmp_path):
    """One is a finder of the rate, one is made in each step, and one trains the model once the run is over."""
    model = Holding()

    def briefly():
        optimizer = Adam(model.parameters())
        scheduler = lr_scheduler.ExponentialLR(optimizer, 1.1)
        for _ in range(3):
            update(model, optimizer, scheduler)
        return scheduler

    with ws.Run(tmp_path, {"model": model, "optim": model.optimizer}) as run:
        finder = briefly()
        for _ in steps_of(run, shape):
            briefly()
    update(model, finder.optimizer, finder)
    assert finder.last_epoch == 4


def test_a_second_run_may_have_the_weights_alone(tmp_path):
    model = Holding()
    with ws.Run(tmp_path / "best", {"model": model}) as best, ws.Run(tmp_path / "all", [model, model.optimizer]) as run:
        best.resume()
        for step in run.loop(3):
            update(model, model.optimizer)
            best.save(step)
    assert best.steps() == [0, 1, 2]


def test_each_run_of_a_sweep_is_judged_by_itself(tmp_path):
    model, runs = Holding(), []
    for trial in range(3):
        optimizer = Adam(model.parameters())
        runs.append(ws.Run(tmp_path / str(trial), [model, optimizer] if trial < 2 else [model]))
        with pytest.raises(ws.Error, match="optimizer") if trial == 2 else contextlib.nullcontext():
            for _ in runs[-1].loop(2):
                update(model, optimizer)


def test_an_optimizer_that_takes_over_in_the_middle_is_refused_once_it_outlives_a_step(tmp_path):
    model = Holding()
    with pytest.raises(ws.Error, match="optimizer SGD"), ws.Run(tmp_path, [model, model.optimizer]) as run:
        for step in run.loop(9):
            if step == 3:
                model.optimizer = SGD(model.parameters(), 0.1, momentum=0.9)
            update(model, model.optimizer)
    assert step == 4


@pytest.mark.filterwarnings("ignore:The epoch parameter")
@pytest.mark.parametrize("told", ["its last epoch", "each epoch", "nothing"])
def test_a_scheduler_that_is_made_after_the_resume_must_be_told_where_the_run_is(told, tmp_path):
    def train(stop):
        model = Holding()
        with ws.Run(tmp_path, [model, model.optimizer]) as run:
            start = run.resume()
            last_epoch = start - 1 if told == "its last epoch" else -1
            scheduler = lr_scheduler.LambdaLR(model.optimizer, lambda epoch: epoch + 1, last_epoch)
            for step in run.loop(stop):
                update(model, model.optimizer)
                scheduler.step(step + 1) if told == "each epoch" else scheduler.step()
        return model.optimizer.param_groups[0]["lr"]

    train(3)
    with pytest.raises(ws.Error, match="scheduler LambdaLR") if told == "nothing" else contextlib.nullcontext():
        assert train(6) == pytest.approx(0.007)


class Leaking:
    def state_dict(self):
        return {"lock": threading.Lock()}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize("shape", ["loop", "due"])
@pytest.mark.parametrize("value", ["at once", "in a state_dict", "after a step"])
def test_a_value_that_cannot_be_saved_is_refused_by_the_end_of_the_first_step(value, shape, tmp_path):
    state, trained = {"x": {"at once": threading.Lock(), "in a state_dict": Leaking()}.get(value)}, 0
    with pytest.raises(ws.UnsupportedError, match="'x"), ws.Run(tmp_path, state, every=1000) as run:
        for _ in steps_of(run, shape, 2000):
            state["x"], trained = state["x"] or threading.Lock(), trained + 1
    assert trained == (value != "at once")


def fresh_tree():
    return {"w": need("jax.numpy").zeros(3)}


@pytest.mark.parametrize("shape", ["loop", "due", "save"])
@pytest.mark.parametrize("held", ["the tree", "an array", "the state too", "the whole"])
def test_a_jax_tree_that_the_program_keeps_to_itself_is_refused(held, shape, tmp_path):
    tree = fresh_tree()["w"] if held == "an array" else fresh_tree()
    state = {"params": tree} if held == "the state too" else None
    with pytest.raises(ws.Error, match="run.state"):  # noqa: SIM117  # the Run must not be held by a call's arguments
        with ws.Run(tmp_path, tree if held == "the whole" else state or {"params": tree}, every=3) as run:
            for _ in steps_of(run, shape):
                tree = need("jax").tree.map(lambda array: array + 1, tree)
    assert run.steps() == []


@pytest.mark.parametrize("shape", ["loop", "due", "save"])
@pytest.mark.parametrize("through", ["run.state", "its own dict", "its own tree"])
def test_a_jax_program_that_warms_up_is_not_refused(through, shape, tmp_path):
    for stop in (1, 2, 5):
        tree = fresh_tree()
        state = {"params": tree}
        with ws.Run(tmp_path, state, every=1) as run:
            for step in steps_of(run, shape, stop):
                if step >= 3 and through == "its own tree":
                    tree["w"] += 1
                elif step >= 3:
                    holder = run.state if through == "run.state" else state
                    tree = holder["params"] = {"w": holder["params"]["w"] + 1}
    assert np.all(ws.load(tmp_path)["params"]["w"] == 2)


def test_leave_out_takes_no_names(tmp_path):
    with pytest.raises(TypeError, match="not names"):
        ws.Run(tmp_path, {}, leave_out=["optim"])


@pytest.mark.parametrize("reads", ["never", "after a resume", "through its dict"])
def test_a_restored_jax_tree_that_the_program_replaces_unseen_is_refused(reads, tmp_path):
    def job(stop):
        weights = need("jax.numpy").zeros(2)
        held = {"w": weights} if reads == "through its dict" else None
        with ws.Run(tmp_path, held or {"w": weights}) as run:
            if run.resume() and reads != "never":
                weights = (held or run.state)["w"]
            for _ in run.loop(stop):
                weights = weights + 1
                run.state = {"w": weights}
        return weights.tolist()

    job(2)
    if reads == "never":
        with pytest.raises(ws.Error, match="without reading it since the resume.*'w'"):
            job(3)
        assert ws.Run(tmp_path).steps() == [2]
    else:
        assert job(3) == [3, 3]
