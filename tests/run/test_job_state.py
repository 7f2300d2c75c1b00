"""What a Run saves unasked, crossed with the ways to save, to copy and to come back."""

import random
import shutil

import numpy as np
import pytest
import support
import torch
from support import assert_same, cli, flip
from torch import nn

import warmstart as ws

pytestmark = pytest.mark.usefixtures("no_other_warnings")
ACCUMULATED = 3


def seed(number):
    random.seed(number), np.random.seed(number), torch.manual_seed(number)


def draws():
    return random.gauss(0, 1), np.random.randn(), torch.rand(1).item()


class Job:
    """It draws from all three generators, accumulates, and in its second step unfreezes a layer and freezes a norm."""

    def __init__(self, clearing="after", sparse=False):
        seed(0)
        layers = {"embed": nn.Embedding(9, 4, sparse=sparse), "norm": nn.BatchNorm1d(4), "head": nn.Linear(4, 1)}
        self.model = nn.ModuleDict({**layers, "rare": nn.Linear(4, 1)})
        self.model.embed.requires_grad_(False)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01, momentum=0 if sparse else 0.9)
        self.state, self.clearing = {"model": self.model, "optim": self.optimizer}, clearing

    def step(self, step):
        model = self.model
        if step == 1:
            model.embed.requires_grad_(True), model.norm.eval()
        if step % ACCUMULATED == 0 and self.clearing in ("before", "in place before"):
            self.optimizer.zero_grad(set_to_none=self.clearing == "before")
        hidden = model.norm(model.embed(torch.randint(9, (5,)))) * sum(draws())
        (model.head(hidden) + (model.rare(hidden) if step == 0 else 0)).square().mean().backward()
        if (step + 1) % ACCUMULATED == 0:
            self.optimizer.step()
            if self.clearing in ("after", "in place after"):
                model.zero_grad(set_to_none=self.clearing == "after")

    def train(self, folder, stop, **options):
        with ws.Run(folder, self.state, **options) as run:
            for step in run.loop(stop):
                self.step(step)
        return self.model.state_dict()


@pytest.mark.parametrize("clearing", ["before", "after", "in place before", "in place after", "never"])
def test_a_job_that_is_stopped_after_every_step_ends_as_an_unbroken_one(clearing, tmp_path):
    unbroken = Job(clearing).train(tmp_path / "unbroken", 10)
    for stop in range(1, 11):
        resumed = Job(clearing).train(tmp_path / "run", stop)
    assert_same(resumed, unbroken)


@pytest.mark.parametrize("way", ["compress", "overlap", "sparse", "mirror", "cp", "start_from", "rollback"])
def test_the_job_comes_back_by_every_way(way, tmp_path):
    def job():
        return Job(sparse=way == "sparse")

    unbroken, folder = job().train(tmp_path / "unbroken", 9), tmp_path / "run"
    options = {way: True} if way in ("compress", "overlap") else {"mirror": tmp_path / "far"} if way == "mirror" else {}
    job().train(folder, 4, every=1, **options)
    if way == "mirror":
        shutil.rmtree(folder)
    elif way == "cp":
        folder = tmp_path / "copy"
        assert cli("cp", tmp_path / "run", folder)[0] == 0
    elif way == "start_from":
        options, folder = {"start_from": folder}, tmp_path / "fork"
    if way != "rollback":
        assert_same(job().train(folder, 9, **options), unbroken)
        return
    again, has_gone_back = job(), False
    with ws.Run(folder, again.state) as run:
        for step in run.loop(9):
            again.step(step)
            if step == 6 and not has_gone_back:
                run.rollback(1)
                has_gone_back = True
    assert_same(again.model.state_dict(), unbroken)


def test_readers_see_only_the_users_tree(tmp_path):
    job = Job()
    job.train(tmp_path / "run", 4)
    ws.save(job.state, tmp_path / "plain.safetensors")
    ws.convert(tmp_path / "run", tmp_path / "converted.safetensors")
    assert cli("diff", tmp_path / "run", tmp_path / "plain.safetensors")[0] == 0
    assert_same(ws.load(tmp_path / "converted.safetensors"), ws.load(tmp_path / "plain.safetensors"))
    assert "gradients" not in (tmp_path / "run/step-000004/model.safetensors.index.json").read_text()


@pytest.mark.parametrize("clearing", ["before", "after", "in place before", "in place after"])
def test_spent_gradients_take_no_room_and_no_file(clearing, tmp_path):
    Job(clearing).train(tmp_path, 6, every=1, link=False)
    assert [ws.open(tmp_path / f"step-00000{step}").details["shards"] for step in (3, 4, 6)] == [1, 2, 1]


def test_damaged_gradients_are_damage_to_their_step(tmp_path):
    Job().train(tmp_path, 4, every=1, link=False)
    flip(max((tmp_path / "step-000004").glob("model-*")), -1)
    with pytest.warns(UserWarning, match="step-000004, which is damaged"), ws.Run(tmp_path, Job().state) as run:
        assert run.resume() == 3


def test_gradients_that_have_overflowed_are_not_taken_for_weights_that_have(tmp_path):
    job = Job()
    with ws.Run(tmp_path, job.state, every=1, keep=ws.keep.last(1)) as run:
        for step in run.loop(2):
            job.step(step)
            job.model.head.weight.grad *= float("inf") if step else 1
    assert run.steps() == [2]


@pytest.mark.parametrize("option", ["optional", "ignore"])
def test_a_layer_that_is_not_restored_gets_no_pending_gradient(option, tmp_path):
    Job().train(tmp_path, 2)
    model = Job().model
    model["head"] = nn.Linear(4, 3 if option == "optional" else 1)
    with ws.Run(tmp_path, {"model": model}) as run:
        run.resume(**{option: ["optim", "model.head"]})
    assert model.head.weight.grad is None and model.rare.weight.grad.any()


def test_each_of_very_many_loose_parameters_and_optimizers_is_seen(tmp_path):
    for stop in (1, 3):
        weights = [torch.zeros(1, requires_grad=True) for _ in range(300)]
        optimizers = [torch.optim.SGD([each], 1, momentum=0.5) for each in weights]
        with ws.Run(tmp_path, {"weights": weights, "optimizers": optimizers}) as run:
            for step in run.loop(stop):
                torch.cat(weights).sum().backward()
                for optimizer in optimizers * (step == 2):
                    optimizer.step()
    assert {each.item() for each in weights} == {-3}


def test_a_lazy_layer_needs_no_first_step_before_the_run(tmp_path):
    def train(folder, stop):
        seed(0)
        model = nn.LazyLinear(1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        with ws.Run(folder, {"model": model, "optim": optimizer}) as run:
            for step in run.loop(stop):
                model(torch.randn(3)).backward()
                optimizer.step() if step % 2 else None
        return model.state_dict()

    unbroken, _ = train(tmp_path / "unbroken", 4), train(tmp_path / "run", 1)
    assert_same(train(tmp_path / "run", 4), unbroken)


def test_a_metric_inside_a_model_keeps_its_counts_and_the_model_its_names(tmp_path):
    for stop in (2, 4):
        model = nn.ModuleDict({"layer": nn.Linear(1, 1), "mean": support.need("torchmetrics").MeanMetric()})
        with ws.Run(tmp_path, model) as run:
            for step in run.loop(stop):
                model.mean.update(step)
    assert model.mean.compute() == 1.5 and list(ws.load(tmp_path)) == ["layer.weight", "layer.bias"]


def test_a_layer_that_the_script_now_freezes_stays_frozen(tmp_path):
    Job().train(tmp_path, 3)
    job = Job()
    job.model.head.requires_grad_(False)
    job.train(tmp_path, 3)
    assert job.model.embed.weight.requires_grad and not job.model.head.weight.requires_grad


@pytest.mark.parametrize("saved_in_training", [True, False])
def test_the_mode_of_a_whole_model_is_left_to_the_script(saved_in_training, tmp_path):
    model = nn.Sequential(nn.Linear(2, 2), nn.Dropout()).train(not saved_in_training)
    with ws.Run(tmp_path, {"model": model}) as run:
        run.resume()
        model.train(saved_in_training)
        run.save(1)
        model.train(not saved_in_training)
        run.resume()
    assert {each.training for each in model.modules()} == {not saved_in_training}


def saved_with_seed(folder, number, state):
    seed(number)
    with ws.Run(folder, state) as run:
        run.save(1)
    return draws()


@pytest.mark.parametrize("first", ["job", "teacher"])
def test_the_generators_are_those_of_the_run_that_trains(first, tmp_path):
    states = {"job": Job().state, "teacher": {"model": nn.Linear(2, 2)}}
    expected = {name: saved_with_seed(tmp_path / name, at, states[name]) for at, name in enumerate(states)}
    with ws.Run(tmp_path / "job", states["job"]) as job, ws.Run(tmp_path / "teacher", states["teacher"]) as teacher:
        for run in (job, teacher) if first == "job" else (teacher, job):
            run.resume()
        assert draws() == expected["job"]


def test_a_second_run_that_trains_within_a_step_leaves_the_first_ones_generators_alone(tmp_path):
    saved_with_seed(tmp_path / "probe", 1, Job().state)
    expected, states = saved_with_seed(tmp_path / "job", 2, Job().state), (Job().state, Job().state)
    with ws.Run(tmp_path / "job", states[0]) as run:
        for _ in run.loop(2):
            with ws.Run(tmp_path / "probe", states[1]) as probe:
                probe.loop(1)
            assert draws() == expected


def test_each_run_of_a_sweep_gets_its_own_generators_though_none_is_closed(tmp_path):
    expected, runs = [saved_with_seed(tmp_path / str(at), at, {"w": np.zeros(2)}) for at in range(3)], []
    for at in range(3):
        runs.append(ws.Run(tmp_path / str(at), {"w": np.zeros(2)}))
        assert list(runs[-1].loop(1)) == [] and draws() == expected[at]


@pytest.mark.parametrize("how", ["ignored", "left out", "another run's weights"])
def test_the_scripts_own_seed_stands_where_it_has_asked_for_that(how, tmp_path):
    state = {"w": np.zeros(2), **({"rng": ws.RandomState()} if how == "ignored" else {"moments": np.zeros(2)})}
    saved_with_seed(tmp_path / "run", 1, state)
    seed(7)
    expected = draws()
    seed(7)
    if how == "another run's weights":
        ws.Run(tmp_path / "new", {"w": np.zeros(2)}, start_from=tmp_path / "run").resume(optional="moments")
    else:
        ws.Run(tmp_path / "run", state, leave_out=[ws.RandomState] * (how == "left out")).resume(ignore="rng")
    assert draws() == expected


def test_optional_that_stays_in_a_script_restores_what_has_been_saved_since(tmp_path):
    for stop, names in ((2, ["w"]), (4, ["w", "ema"]), (6, ["w", "ema"])):
        state = {name: np.zeros(2) for name in names}
        with ws.Run(tmp_path, state) as run:
            for _ in run.loop(stop, optional="ema"):
                for array in state.values():
                    array += 1
    assert (state["w"][0], state["ema"][0]) == (6, 4)


def test_torch_is_as_stock_once_the_last_run_is_closed(tmp_path):
    code = """
        import sys, torch, warmstart as ws
        from torch.optim import lr_scheduler, optimizer
        def hooks():
            methods = torch.nn.Module.zero_grad, optimizer.Optimizer.__init__, lr_scheduler.LRScheduler.step
            return *methods, len(optimizer._global_optimizer_post_hooks)
        stock, runs = hooks(), [ws.Run(f"{sys.argv[1]}/{name}", {"w": torch.ones(1)}) for name in "ab"]
        runs.pop().close()
        assert not set(hooks()) & set(stock)
        runs.pop()
        assert hooks() == stock
    """
    support.python(code, tmp_path)


def test_a_compiled_optimizer_resumes_exactly(tmp_path):
    def train(folder, stop):
        job = Job("before")
        job.optimizer.step = torch.compile(job.optimizer.step, backend="eager")
        return job.train(folder, stop)

    unbroken, _ = train(tmp_path / "unbroken", 6), train(tmp_path / "run", 3)
    assert_same(train(tmp_path / "run", 6), unbroken)


class Unfreezing:
    """At steps 1 and 3 it unfreezes a layer, and gives it to the optimizer in a new group or makes a new optimizer."""

    def __init__(self, how, rate=0.01):
        seed(0)
        self.how, self.model = how, nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 1))
        self.model[:2].requires_grad_(False)
        self.state = {"model": self.model, "optim": torch.optim.AdamW(self.members(2), rate)}
        if how == "scheduled":
            self.state["sched"] = torch.optim.lr_scheduler.ExponentialLR(self.state["optim"], 0.9)

    def members(self, layer):
        return self.model[layer].named_parameters(str(layer)) if self.how == "named" else self.model[layer].parameters()

    def step(self, step):
        if (layer := {1: 1, 3: 0}.get(step)) is not None:
            self.model[layer].requires_grad_(True)
            if self.how == "anew":
                self.state["optim"] = torch.optim.AdamW(self.model[layer:].parameters(), 0.003)
            else:
                self.state["optim"].add_param_group({"params": self.members(layer), "lr": 0.003, "weight_decay": 0.5})
        self.model(torch.randn(4, 2)).square().mean().backward()
        self.state["optim"].step()
        self.model.zero_grad()
        if self.how == "scheduled":
            self.state["sched"].step()

    train = Job.train


@pytest.mark.parametrize("how", ["added", "named", "scheduled", "anew"])
def test_groups_that_a_job_has_given_its_optimizer_come_back(how, tmp_path):
    for stop in range(1, 7):
        resumed = Unfreezing(how).train(tmp_path / "resumed", stop)
    assert_same(resumed, Unfreezing(how).train(tmp_path / "unbroken", 6))


@pytest.mark.parametrize("step", [1, 2])
def test_a_rollback_takes_later_groups_away(step, tmp_path):
    job = Unfreezing("added")
    with ws.Run(tmp_path / "run", job.state, every=1) as run:
        for each in run.loop(5):
            job.step(each)
        run.rollback(step)
        for each in run.loop(5):
            job.step(each)
    assert_same(job.model.state_dict(), Unfreezing("added").train(tmp_path / "unbroken", 5))


def test_an_edit_leaves_added_groups_alone_and_a_mismatch_adds_none(tmp_path):
    Unfreezing("added").train(tmp_path, 2)
    job = Unfreezing("added", rate=0.5)
    with pytest.raises(ws.MismatchError), ws.Run(tmp_path, job.state | {"new": torch.ones(2)}) as run:
        run.resume()
    assert len(job.state["optim"].param_groups) == 1
    job.train(tmp_path, 3)
    assert [group["lr"] for group in job.state["optim"].param_groups] == [0.5, 0.003]
