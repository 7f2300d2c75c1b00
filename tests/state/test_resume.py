import copy
import json

import pytest
import torch
from support import assert_same, python
from support.training import OPTIMIZERS, Job, Net
from torch import nn
from torch.optim import lr_scheduler as schedulers

import warmstart as ws

CASES = [
    {"kind": kind, "reverse": reverse}
    for kind in OPTIMIZERS
    for reverse in (False, True)
    if (kind, reverse) != ("LBFGS", True)
]
CASES += [{"workers": 2}, {"own_generator": True}, {"workers": 2, "own_generator": True}]


def test_ten_steps_a_new_process_and_ten_more_equal_twenty(tmp_path):
    expected = []
    for number, case in enumerate(CASES):
        straight = Job(**{**case, "reverse": False})
        losses = [straight.step() for _ in range(20)]
        expected.append({"losses": losses[10:], "weights": straight.weights()})
        job = Job(**{**case, "reverse": False})
        for _ in range(10):
            job.step()
        ws.save(job.state, tmp_path / str(number))
    python(
        """
        import json, sys
        import warmstart as ws
        from support.training import Job
        for number, case in enumerate(json.loads(sys.argv[2])):
            job = Job(**case, seed=99)
            ws.restore(job.state, f"{sys.argv[1]}/{number}")
            losses = [job.step() for _ in range(10)]
            ws.save({"losses": losses, "weights": job.weights()}, f"{sys.argv[1]}/{number}.end")
        """,
        tmp_path,
        json.dumps(CASES),
    )
    for number, case in enumerate(CASES):
        assert_same(ws.load(tmp_path / f"{number}.end"), expected[number], str(case))


def trained(kind="AdamW", **options):
    job = Job(kind, **options)
    job.step()
    return job


def test_lbfgs_refuses_another_order(path):
    ws.save(trained("LBFGS").state, path)
    with pytest.raises(ws.MismatchError, match="saved order"):
        ws.restore(Job("LBFGS", reverse=True).state, path)


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_load_gives_what_load_state_dict_takes_and_torchs_files_match_by_position(kind, path, tmp_path):
    job = trained(kind)
    ws.save(job.state, path)
    torch.save(job.optimizer.state_dict(), tmp_path / "theirs")
    ws.save(job.optimizer, tmp_path / "alone")
    for fill in (
        lambda optimizer: optimizer.load_state_dict(ws.load(path)["optim"]),
        lambda optimizer: ws.restore(optimizer, path, at="optim"),
        lambda optimizer: ws.restore(optimizer, tmp_path / "theirs"),
        lambda optimizer: ws.restore(optimizer, tmp_path / "alone"),
    ):
        optimizer = Job(kind).optimizer
        fill(optimizer)
        got, want = optimizer.state_dict(), job.optimizer.state_dict()
        assert_same(dict(sorted(got["state"].items())), dict(sorted(want["state"].items())))
        assert got["param_groups"] == want["param_groups"]


def test_state_is_stored_under_its_parameters_name_and_filled_in_place(path):
    job = trained()
    ws.save(job.state, path)
    assert "optim.state.model.first.weight.exp_avg" in ws.open(path).tensors
    moment = job.optimizer.state[job.model.first.weight]["exp_avg"]
    before = moment.clone()
    job.step()
    ws.restore(job.state, path)
    assert job.optimizer.state[job.model.first.weight]["exp_avg"] is moment and torch.equal(moment, before)
    assert job.model.unused.weight not in job.optimizer.state


@pytest.mark.parametrize("save", [ws.save, lambda optimizer, path: torch.save(optimizer.state_dict(), path)])
def test_a_wrong_kind_of_optimizer_is_a_mismatch(save, tmp_path):
    def stepped(name):
        weight = nn.Parameter(torch.ones(2, 2))
        optimizer = getattr(torch.optim, name)([weight])
        weight.grad = torch.ones(2, 2).to_sparse() if name == "SparseAdam" else torch.ones(2, 2)
        optimizer.step(lambda: 1.0)
        return optimizer

    optimizers = {name: stepped(name) for name, _ in OPTIMIZERS.values()}
    for name, optimizer in optimizers.items():
        save(optimizer, tmp_path / name)
        for other in optimizers.keys() - {name}:
            with pytest.raises(ws.MismatchError, match=f"state has {other}"):
                ws.restore(optimizers[other], tmp_path / name)


@pytest.mark.parametrize(
    ("shapes", "words"),
    [
        ([[2, 3], [4]], "1 groups, state has 2"),
        ([[2]], "2 parameters, state has 1"),
        ([[3, 2]], r"\(2,\), its parameter needs \(3,\)"),
    ],
)
def test_positions_are_checked_first(shapes, words, path):
    def adagrad(shapes):
        return torch.optim.Adagrad([{"params": [nn.Parameter(torch.ones(n)) for n in group]} for group in shapes])

    torch.save(adagrad([[2, 3]]).state_dict(), path)
    with pytest.raises(ws.MismatchError, match=words):
        ws.restore(adagrad(shapes), path)


def test_several_optimizers_follow_wrappers_and_renames(path):
    def build(name, reverse):
        model = Net(reverse)
        biases, weights = ([p for p in model.parameters() if p.ndim == n] for n in (1, 2))
        return model, {
            name: nn.DataParallel(model) if reverse else model,
            "a": torch.optim.Adam(biases),
            "b": torch.optim.Rprop(weights),
        }

    (model, saved), (other, live) = build("old", False), build("new", True)
    model(torch.arange(8)).square().sum().backward()
    saved["a"].step()
    saved["b"].step()
    ws.save(saved, path)
    ws.restore(live, path, rename={"old": "new"})
    for key in "ab":
        for name in model.state_dict().keys() & dict(model.named_parameters()).keys():
            assert_same(live[key].state.get(other.get_parameter(name)), saved[key].state.get(model.get_parameter(name)))


def test_a_parameter_in_the_wrong_optimizer_is_a_mismatch_and_strict_false_restores_the_rest(path):
    model = nn.ModuleList(nn.Linear(2, 2, bias=False) for _ in range(3))
    optimizer = torch.optim.Adagrad(model[:2].parameters(), initial_accumulator_value=5)
    ws.save([model, optimizer], path)
    other = torch.optim.Adagrad(model[1:].parameters())
    with pytest.raises(ws.MismatchError, match="0.0.weight, which this optimizer does not train"):
        ws.restore([model, other], path)
    ws.restore([model, other], path, strict=False)
    assert [other.state[layer.weight]["sum"].max().item() for layer in model[1:]] == [5, 0]


def test_float32_moments_of_bfloat16_parameters_stay_float32(path):
    def build():
        model = nn.Conv2d(2, 2, 2).bfloat16().to(memory_format=torch.channels_last)
        return {"model": model, "optim": torch.optim.NAdam(model.parameters(), lr=torch.tensor(0.1))}

    saved, live = build(), build()
    for p in saved["model"].parameters():
        moments = {name: torch.rand_like(p, dtype=torch.float32) for name in ("exp_avg", "exp_avg_sq")}
        saved["optim"].state[p] = {"step": torch.tensor(1.0), "mu_product": torch.tensor(0.123456), **moments}
    saved["optim"].param_groups[0].update(capturable=True, note="mine")
    ws.save(saved, path)
    ws.restore(live, path)
    assert_same(live["optim"].state_dict(), saved["optim"].state_dict())
    assert live["optim"].state[live["model"].weight]["exp_avg"].stride() == live["model"].weight.stride()


SCHEDULERS = {
    "LambdaLR": lambda o: schedulers.LambdaLR(o, lambda step: 0.9**step),
    "MultiplicativeLR": lambda o: schedulers.MultiplicativeLR(o, lambda step: 0.9),
    "StepLR": lambda o: schedulers.StepLR(o, 3),
    "MultiStepLR": lambda o: schedulers.MultiStepLR(o, [2, 7]),
    "ConstantLR": lambda o: schedulers.ConstantLR(o, total_iters=7),
    "LinearLR": lambda o: schedulers.LinearLR(o, total_iters=8),
    "ExponentialLR": lambda o: schedulers.ExponentialLR(o, 0.9),
    "PolynomialLR": lambda o: schedulers.PolynomialLR(o, 12),
    "CosineAnnealingLR": lambda o: schedulers.CosineAnnealingLR(o, 9),
    "CosineAnnealingWarmRestarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 3, 2),
    "CyclicLR": lambda o: schedulers.CyclicLR(o, 0.01, 0.1, 3, mode="triangular2"),
    "OneCycleLR": lambda o: schedulers.OneCycleLR(o, 0.1, 20),
    "ReduceLROnPlateau": lambda o: schedulers.ReduceLROnPlateau(o, patience=2),
    "SequentialLR": lambda o: schedulers.SequentialLR(o, [SCHEDULERS["LinearLR"](o), SCHEDULERS["StepLR"](o)], [7]),
    "ChainedScheduler": lambda o: schedulers.ChainedScheduler([SCHEDULERS["LinearLR"](o), SCHEDULERS["StepLR"](o)]),
    "SWALR": lambda o: torch.optim.swa_utils.SWALR(o, 0.01),
}


def test_every_scheduler_is_covered():
    assert set(schedulers.__all__) - {"LRScheduler"} <= SCHEDULERS.keys()


@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize("order", [1, -1])
def test_the_learning_rate_goes_on_whatever_the_order_in_the_state(name, order, path):
    def build():
        optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], 0.1, momentum=0.9)
        return dict([("optim", optimizer), ("sched", SCHEDULERS[name](optimizer))][::order])

    def rates(state):
        for _ in range(5):
            yield state["optim"].param_groups[0]["lr"], state["optim"].param_groups[0]["momentum"]
            state["optim"].step()
            state["sched"].step(*[1.0] * (name == "ReduceLROnPlateau"))

    saved, live = build(), build()
    list(rates(saved))
    ws.save(saved, path)
    ws.restore(live, path)
    assert list(rates(live)) == list(rates(saved))


def test_a_wrong_scheduler_or_loader_is_a_mismatch(path):
    job = trained()
    ws.save(job.state, path)
    with pytest.raises(ws.MismatchError, match="(?s)sched.*StepLR.*data.*with 0 workers"):
        ws.restore({**job.state, "sched": SCHEDULERS["StepLR"](job.optimizer), "data": Job(workers=1).loader}, path)


def test_the_scaler_and_an_averaged_model_come_back(path):
    def build():
        model = nn.Linear(2, 2)
        return model, torch.optim.swa_utils.AveragedModel(model), torch.amp.GradScaler("cpu", growth_interval=2)

    (model, averaged, scaler), live = build(), build()
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(3):
        scaler.scale(model(torch.ones(2)).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        averaged.update_parameters(model)
    ws.save((model, averaged, scaler), path)
    ws.restore(live, path)
    assert_same([each.state_dict() for each in live[1:]], copy.deepcopy([averaged.state_dict(), scaler.state_dict()]))
    assert live[2].get_scale() == 2**17 and live[1].n_averaged == 3
