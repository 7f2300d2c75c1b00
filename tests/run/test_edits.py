"""A script's edits win over what a step has saved. The right answer is the edited script's unbroken run."""

import dataclasses
import importlib.util
import logging
import math
import sys
import time
import warnings
from types import SimpleNamespace

import pytest
from support import forked, missing, need

import warmstart as ws

torch = need("torch")
schedulers = torch.optim.lr_scheduler
SAVED, END = 5, 8


class Decay:
    """LambdaLR saves and restores the attributes of a function like this."""

    def __init__(self, length):
        self.length = length

    def __call__(self, step):
        return 1 - step / (2 * self.length)


class OwnScheduler:
    def __init__(self, optimizer, length):
        self.optimizer, self.length, self.done, self.start_time = optimizer, length, 0, time.time()
        self.peaks = [group["lr"] for group in optimizer.param_groups]

    def step(self):
        self.done += 1
        for group, peak in zip(self.optimizer.param_groups, self.peaks):
            group["lr"] = peak / (1 + self.done / self.length)

    def state_dict(self):
        return {key: value for key, value in vars(self).items() if key != "optimizer"}

    def load_state_dict(self, state):
        vars(self).update(state)


def rates(optimizer):
    return [float(group["lr"]) for group in optimizer.param_groups]


def from_a_config(optimizer, n):
    config = SimpleNamespace(schedule={"length": n})
    return schedulers.LambdaLR(optimizer, lambda step: 1 / (1 + step / config.schedule["length"]))


def sequential(optimizer, n):
    phases = [schedulers.LinearLR(optimizer, 0.1, total_iters=n), schedulers.CosineAnnealingLR(optimizer, 3 * n)]
    return schedulers.SequentialLR(optimizer, phases, [n])


def chained(optimizer, n):
    return schedulers.ChainedScheduler([schedulers.ConstantLR(optimizer, 0.5, n), schedulers.StepLR(optimizer, n)])


def of_transformers(optimizer, n):
    return need("transformers.optimization").get_cosine_schedule_with_warmup(optimizer, 2, 4 * n)


# Each takes an optimizer and a length, which is 3 or 7: on either side of the step that is saved.
SCHEDULES = {
    "none": lambda o, n: [],
    "LambdaLR": lambda o, n: schedulers.LambdaLR(o, lambda step: 1 / (1 + step / n)),
    "LambdaLR with a config": from_a_config,
    "LambdaLR with an object": lambda o, n: schedulers.LambdaLR(o, Decay(3 * n)),
    "MultiplicativeLR": lambda o, n: schedulers.MultiplicativeLR(o, lambda step: 1 - 1 / n),
    "StepLR": lambda o, n: schedulers.StepLR(o, n),
    "MultiStepLR": lambda o, n: schedulers.MultiStepLR(o, [2, n]),
    "ConstantLR": lambda o, n: schedulers.ConstantLR(o, total_iters=n),
    "LinearLR": lambda o, n: schedulers.LinearLR(o, total_iters=n),
    "ExponentialLR": lambda o, n: schedulers.ExponentialLR(o, 1 - 1 / n),
    "PolynomialLR": lambda o, n: schedulers.PolynomialLR(o, n + 2, 2.0),
    "CosineAnnealingLR": lambda o, n: schedulers.CosineAnnealingLR(o, n + 2),
    "CosineAnnealingWarmRestarts": lambda o, n: schedulers.CosineAnnealingWarmRestarts(o, n, 2),
    "CyclicLR": lambda o, n: schedulers.CyclicLR(o, rates(o), 1.0, n, mode="exp_range", gamma=1 - 1 / n),
    "OneCycleLR": lambda o, n: schedulers.OneCycleLR(o, rates(o), 4 * n),
    "SWALR": lambda o, n: torch.optim.swa_utils.SWALR(o, 0.001, 2 * n),
    "ReduceLROnPlateau": lambda o, n: schedulers.ReduceLROnPlateau(o, factor=0.5, patience=2, cooldown=0, eps=n * 1e-9),
    "SequentialLR": sequential,
    "ChainedScheduler": chained,
    "side by side": lambda o, n: [schedulers.ExponentialLR(o, 0.9), schedulers.CosineAnnealingLR(o, 3 * n, 0.001)],
    "transformers": of_transformers,
    "the script's own": OwnScheduler,
}
EDITS = {
    "rate": {"lr": 0.02},
    "length": {"n": 7},
    "options": {"weight_decay": 0.3, "betas": (0.8, 0.9)},
    "all, with groups reordered": {"lr": 0.02, "n": 7, "weight_decay": 0.3, "order": -1},
}


class Job:
    def __init__(self, schedule="none", *, lr=0.1, n=3, order=1, kind=torch.optim.AdamW, tensors=False, **options):
        torch.manual_seed(0)
        self.model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        wrap = torch.tensor if tensors else float
        groups = [{"params": layer.parameters(), "lr": wrap(lr / (at + 1))} for at, layer in enumerate(self.model)]
        self.optimizer = kind(groups[::order], lr=lr, **options)
        made = SCHEDULES.get(schedule, schedule)(self.optimizer, n)
        self.schedulers = made if type(made) is list else [made]
        self.state = {"model": self.model, "optim": self.optimizer, "sched": self.schedulers}
        self.seen = {}

    def train(self, step):
        groups = [{**group, "params": None, "lr": float(group["lr"])} for group in self.optimizer.param_groups]
        self.seen[step] = groups, [float(rate) for each in self.schedulers for rate in getattr(each, "_last_lr", ())]
        self.model(torch.ones(2)).square().sum().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.adjust(step)

    def adjust(self, step):
        for each in self.schedulers:
            each.step(1.0) if isinstance(each, schedulers.ReduceLROnPlateau) else each.step()

    def run(self, folder, stop, resume=(), **options):
        with ws.Run(folder, self.state, **options) as run:
            for step in run.loop(stop, **dict(resume)):
                self.train(step)
        return self

    def unbroken(self, start=SAVED, stop=END):
        for step in range(stop):
            self.train(step)
        return {step: self.seen[step] for step in range(start, stop)}


@pytest.fixture
def said(caplog):
    """The lines that are logged above INFO. A warning fails the test."""
    caplog.set_level(logging.WARNING, "warmstart")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "warmstart")
        yield lambda: "\n".join(record.getMessage() for record in caplog.records if record.name == "warmstart")


def test_the_table_has_every_scheduler_of_torchs():
    assert set(schedulers.__all__) - {"LRScheduler"} <= SCHEDULES.keys()


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_an_edit_gives_what_the_edited_script_would(tmp_path, schedule, edit):
    options = EDITS[edit] | ({"order": 1} if schedule == "the script's own" else {})  # whose lists we do not know
    Job(schedule).run(tmp_path, SAVED)
    assert Job(schedule, **options).run(tmp_path, END).seen == Job(schedule, **options).unbroken()


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_an_unchanged_script_is_exact_and_quiet(tmp_path, schedule, said):
    Job(schedule).run(tmp_path, SAVED)
    resumed, unbroken = Job(schedule).run(tmp_path, END), Job(schedule)
    assert resumed.seen == unbroken.unbroken() and not said()
    assert all(map(torch.equal, resumed.model.parameters(), unbroken.model.parameters()))


@pytest.mark.parametrize("schedule", ["none", "SequentialLR", "transformers"])
def test_a_rate_that_is_a_tensor_is_edited_and_stays_one(tmp_path, schedule):
    Job(schedule, tensors=True).run(tmp_path, SAVED)
    job = Job(schedule, tensors=True, lr=0.02, n=7).run(tmp_path, END)
    assert job.seen == Job(schedule, tensors=True, lr=0.02, n=7).unbroken()
    assert torch.is_tensor(job.optimizer.param_groups[0]["lr"])


def test_an_edit_is_logged_once_and_stays(tmp_path, said, caplog):
    Job("transformers").run(tmp_path, SAVED)
    Job("transformers", lr=0.02, n=7).run(tmp_path, SAVED + 1)
    assert "param_groups.0.initial_lr was 0.1, is 0.02" in said() and "num_training_steps was 12, is 28" in said()
    caplog.clear()
    job = Job("transformers", lr=0.02, n=7).run(tmp_path, END)
    assert job.seen == Job("transformers", lr=0.02, n=7).unbroken(SAVED + 1) and not said()


def test_the_first_step_after_an_edit_is_not_taken_for_a_divergence(tmp_path, said):
    job = Job()
    with pytest.raises(InterruptedError), ws.Run(tmp_path, job.state, every=SAVED) as run:
        for step in run.loop(END):
            job.train(step)
            if step == END - 1:
                raise InterruptedError
    assert Job(lr=0.5).run(tmp_path, END).seen.keys() == set(range(SAVED, END))


def test_an_edit_stays_through_a_rollback_to_before_it(tmp_path):
    Job("SequentialLR").run(tmp_path, SAVED, every=2)
    job = Job("SequentialLR", lr=0.02, n=7)
    with ws.Run(tmp_path, job.state) as run:
        for step in run.loop(END):
            if step == END - 1 and 2 not in job.seen:
                run.rollback(2)
                continue
            job.train(step)
    assert job.seen == Job("SequentialLR", lr=0.02, n=7).unbroken(2)


def test_the_new_script_wins_over_the_step_that_it_starts_from(tmp_path):
    Job("StepLR").run(tmp_path / "old", SAVED)
    job = Job("StepLR", lr=0.02).run(tmp_path / "new", END, start_from=tmp_path / "old")
    assert job.seen == Job("StepLR", lr=0.02).unbroken()


def test_a_scheduler_that_is_ignored_starts_afresh_at_the_new_rate(tmp_path):
    Job("StepLR").run(tmp_path / "old", SAVED)
    job = Job("LinearLR", lr=0.02).run(tmp_path / "new", END, {"ignore": "sched"}, start_from=tmp_path / "old")
    assert list(job.seen.values()) == list(Job("LinearLR", lr=0.02).unbroken(0, END - SAVED).values())


def test_an_optimizer_that_is_ignored_keeps_the_scripts_rate(tmp_path):
    HalvesByHand().run(tmp_path, SAVED)
    assert rates(Job(lr=0.02).run(tmp_path, END, {"ignore": "optim"}).optimizer) == [0.02, 0.01]


def test_an_optimizer_that_comes_after_its_scheduler_goes_by_its_own_name(tmp_path, said):
    for lr in (0.1, 0.02):
        job = Job("the script's own", lr=lr)
        job.state = dict(reversed(job.state.items()))
        job.run(tmp_path, SAVED)
    assert "optim.param_groups.0.lr was 0.1, is 0.02" in said()


def test_an_edit_follows_a_rename(tmp_path):
    Job("StepLR").run(tmp_path, SAVED)
    job = Job("StepLR", lr=0.02)
    job.state = {"net": job.model, "opt": job.optimizer, "lr": job.schedulers}
    job.run(tmp_path, END, {"rename": {"model": "net", "optim": "opt", "sched": "lr"}})
    assert job.seen == Job("StepLR", lr=0.02).unbroken()


def test_groups_that_swap_their_rates_by_swapping_places_are_edited(tmp_path):
    Job().run(tmp_path, SAVED)
    job = Job(order=-1)
    job.optimizer.param_groups[0]["lr"], job.optimizer.param_groups[1]["lr"] = 0.1, 0.05
    assert rates(job.run(tmp_path, END).optimizer) == [0.1, 0.05]


def test_a_new_group_keeps_its_rate_while_the_others_are_edited(tmp_path):
    Job().run(tmp_path, SAVED)
    job = Job(lr=0.02)
    job.state["head"] = torch.nn.Linear(2, 3)
    job.optimizer.add_param_group({"params": job.state["head"].parameters(), "lr": 0.5})
    job.optimizer.param_groups.reverse()
    assert rates(job.run(tmp_path, END, {"ignore": "head"}).optimizer) == [0.5, 0.01, 0.02]


@pytest.mark.parametrize("lr", [0.1, 0.02])
def test_a_group_that_the_job_added_comes_back_as_saved(tmp_path, lr, said):
    def with_a_head(optimizer, n):
        optimizer.add_param_group({"params": [torch.nn.Parameter(torch.ones(3))], "lr": 0.5})
        return schedulers.ExponentialLR(optimizer, 0.5)

    job = Job(lambda optimizer, n: schedulers.ExponentialLR(optimizer, 0.5))
    with ws.Run(tmp_path, job.state) as run:
        for step in run.loop(2):
            if step == 1:
                job.optimizer.add_param_group({"params": [torch.nn.Parameter(torch.ones(3))], "lr": 0.5})
                job.schedulers[0].base_lrs.append(0.5)
            job.train(step)
    assert rates(Job(with_a_head, lr=lr).run(tmp_path, 2).optimizer) == [lr / 4, lr / 8, 0.25]
    assert bool(said()) == (lr != 0.1)


class HalvesByHand(Job):
    def adjust(self, step):
        super().adjust(step)
        for group in self.optimizer.param_groups if step == 1 else ():
            group["lr"] /= 2


class SetsEachStep(Job):
    def train(self, step):
        for group in self.optimizer.param_groups:
            group["lr"] = self.optimizer.defaults["lr"] * math.cos(step / 10)
        super().train(step)


class PassesFractions(Job):
    def adjust(self, step):
        self.schedulers[0].step((step + 1) * 0.75)


class HandsOver(Job):
    def adjust(self, step):
        self.schedulers[step >= 2].step()


def cosine_then_average(optimizer, n):
    return [schedulers.CosineAnnealingLR(optimizer, n), torch.optim.swa_utils.SWALR(optimizer, 0.001, 10)]


@pytest.mark.parametrize(
    ("script", "schedule"),
    [
        (HalvesByHand, "none"),
        (HalvesByHand, "StepLR"),
        (SetsEachStep, "none"),
        (PassesFractions, "CosineAnnealingWarmRestarts"),
        (HandsOver, cosine_then_average),
    ],
)
def test_an_edit_keeps_what_the_job_does_to_its_rate(tmp_path, script, schedule):
    script(schedule).run(tmp_path, SAVED)
    seen, right = script(schedule, lr=0.02, n=7).run(tmp_path, END).seen, script(schedule, lr=0.02, n=7).unbroken()
    for step in range(SAVED, END):
        assert [each["lr"] for each in seen[step][0]] == pytest.approx([each["lr"] for each in right[step][0]])


def test_a_rate_edited_to_what_the_job_had_made_of_it_is_not_halved_again(tmp_path):
    HalvesByHand().run(tmp_path, SAVED)
    assert rates(HalvesByHand(lr=0.05).run(tmp_path, END).optimizer) == [0.05, 0.025]


def plateau(**settings):
    return lambda optimizer, n: schedulers.ReduceLROnPlateau(optimizer, **{"factor": 0.5, "patience": 2} | settings)


def test_a_plateaus_new_settings_leave_its_cuts_and_its_count(tmp_path):
    Job(plateau()).run(tmp_path, SAVED)
    job = Job(plateau(factor=0.1, patience=4)).run(tmp_path, END)
    assert rates(job.optimizer) == [0.05, 0.025] and job.schedulers[0].num_bad_epochs == 4


def test_a_lower_rate_does_not_go_under_a_plateaus_floor(tmp_path):
    Job(plateau(min_lr=0.015)).run(tmp_path, SAVED)
    assert rates(Job(plateau(min_lr=0.015), lr=0.02).run(tmp_path, SAVED).optimizer) == [0.015, 0.01]


def test_a_change_between_the_run_and_its_loop_is_an_edit(tmp_path):
    Job().run(tmp_path, SAVED)
    job = Job()
    with ws.Run(tmp_path, job.state) as run:
        job.optimizer.param_groups[0]["lr"] = 0.02
        run.resume()
    assert rates(job.optimizer) == [0.02, 0.05]


def test_a_change_straight_after_a_resume_is_the_jobs_own(tmp_path, said):
    job = Job()
    with ws.Run(tmp_path, job.state) as run:
        run.resume()
        job.optimizer.param_groups[0]["lr"] = 0.02
        for step in run.loop(SAVED, strict=True):
            job.train(step)
    assert rates(Job().run(tmp_path, END).optimizer) == [0.02, 0.05] and not said()


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
@pytest.mark.parametrize("how", ["in a run", "restored"])
def test_used_objects_show_no_edit_and_carry_the_record_on(tmp_path, kind, how, said):
    job = HalvesByHand(kind=kind).run(tmp_path, SAVED)
    if how == "restored":
        job = HalvesByHand(kind=kind)
        ws.restore(job.state, tmp_path)
    assert rates(job.run(tmp_path, END).optimizer) == [0.05, 0.025] and not said()
    assert rates(HalvesByHand(kind=kind, lr=0.02).run(tmp_path, END).optimizer) == [0.01, 0.005]


def test_objects_that_stepped_outside_any_run_show_no_edit(tmp_path, said):
    Job("StepLR").run(tmp_path, SAVED)
    job = Job("StepLR", lr=0.02)
    job.train(0)
    job.seen.clear()
    assert job.run(tmp_path, END).seen == Job("StepLR").unbroken() and not said()


@pytest.mark.parametrize(("library", "name"), [("torch.optim", "Adagrad"), ("pytorch_optimizer", "SPAM")])
def test_an_optimizer_that_is_made_with_a_state_is_edited(tmp_path, library, name):
    kind = getattr(need(library), name)
    Job(kind=kind).run(tmp_path, SAVED)
    assert rates(Job(kind=kind, lr=0.02).run(tmp_path, END).optimizer) == [0.02, 0.01]


def test_an_optimizer_that_the_job_put_in_anothers_place_comes_back_as_saved(tmp_path, said):
    job = Job()
    with ws.Run(tmp_path, job.state) as run:
        run.resume()
        groups = [{"params": layer.parameters()} for layer in job.model]
        job.state["optim"] = torch.optim.AdamW(groups, lr=0.02)
        run.save(1)
    assert rates(Job(lr=0.5).run(tmp_path, 1).optimizer) == [0.02, 0.02] and not said()


def test_a_plain_restore_gives_the_saved_rate(tmp_path):
    Job().run(tmp_path, SAVED)
    assert rates(ws.restore(Job(lr=0.02).state, tmp_path)["optim"]) == [0.1, 0.05]


def test_a_checkpoint_without_a_record_wins_until_the_next_edit(tmp_path, path):
    job = Job("CosineAnnealingLR")
    job.unbroken(0, 2)
    ws.save(job.state, path)
    for stop in (1, 2):
        resumed = Job("CosineAnnealingLR", lr=0.02, n=7).run(tmp_path / "run", stop, start_from=path)
        assert resumed.seen[stop - 1] == Job("CosineAnnealingLR").unbroken(0, 4)[stop + 1]
    edited = Job("CosineAnnealingLR", lr=0.03, n=7).run(tmp_path / "run", 4, start_from=path)
    assert list(edited.seen.values()) == list(Job("CosineAnnealingLR", lr=0.03, n=7).unbroken(4, 6).values())


@pytest.mark.parametrize(
    ("before", "after", "word"),
    [
        ({}, {"amsgrad": True}, "amsgrad was False, is True"),
        ({"kind": torch.optim.RMSprop}, {"momentum": 0.9}, "momentum"),
        ({"kind": torch.optim.Rprop}, {"lr": 0.02}, "first step"),
        ({"schedule": "OneCycleLR"}, {"n": 1}, "total_steps was 12, is 4"),
        ({"schedule": plateau()}, {"schedule": plateau(mode="max")}, "mode"),
    ],
)
def test_an_edit_that_cannot_take_effect_is_refused_before_any_change(tmp_path, before, after, word):
    Job(**before).run(tmp_path, SAVED)
    job = Job(**before | after)
    with pytest.raises(ws.MismatchError, match=word):
        job.run(tmp_path, END)
    assert not job.optimizer.state and all(map(torch.equal, job.model.parameters(), Job().model.parameters()))


def test_the_remedy_for_a_refused_edit_works(tmp_path):
    Job().run(tmp_path / "old", SAVED)
    for stop in (SAVED + 1, END):
        job = Job(amsgrad=True).run(tmp_path / "new", stop, {"ignore": "optim"}, start_from=tmp_path / "old")
    assert [state["step"] for state in job.optimizer.state.values()] == [END - SAVED] * 4


@pytest.mark.parametrize("option", [{"fused": True}, {"foreach": True}, {"maximize": True}, {"eps": 0.1}])
def test_other_options_are_edited(tmp_path, option):
    Job().run(tmp_path, SAVED)
    assert Job(**option).run(tmp_path, END).seen == Job(**option).unbroken()


def test_a_wrapped_optimizer_is_edited(tmp_path):
    library = need("pytorch_optimizer")

    def lookahead(groups, **options):
        return library.Lookahead(torch.optim.AdamW(groups, **options))

    Job("StepLR", kind=lookahead).run(tmp_path, SAVED)
    job = Job("StepLR", kind=lookahead, lr=0.02).run(tmp_path, END)
    assert rates(job.optimizer.optimizer) == pytest.approx([0.0002, 0.0001])


class TellsTheTime(Job):
    def adjust(self, step):
        self.schedulers[0].step(step + 1)
        self.schedulers[0].step_update(step + 1)


TIMMS = {
    "CosineLRScheduler": lambda n: {"t_initial": n + 2, "warmup_t": 2},
    "StepLRScheduler": lambda n: {"decay_t": n},
    "PolyLRScheduler": lambda n: {"t_initial": 3 * n, "t_in_epochs": False, "noise_range_t": 1},
}


@pytest.mark.slow
@pytest.mark.parametrize("edit", EDITS.values(), ids=list(EDITS))
@pytest.mark.parametrize("kind", TIMMS)
def test_timms_schedulers_are_edited(tmp_path, kind, edit, monkeypatch):
    package = importlib.util.find_spec("timm") or missing("timm")
    monkeypatch.setitem(sys.modules, "timm", importlib.util.module_from_spec(package))  # which would import torchvision
    library = need("timm.scheduler")

    def job(**edit):
        return TellsTheTime(lambda optimizer, n: getattr(library, kind)(optimizer, **TIMMS[kind](n)), **edit)

    job().run(tmp_path, SAVED)
    assert job(**edit).run(tmp_path, END).seen == job(**edit).unbroken()


def edit_one_rank(folder):
    torch.distributed.init_process_group("gloo")
    group, rank = torch.distributed.group.WORLD, torch.distributed.get_rank()

    def job(**edit):
        made = Job("StepLR", **{"lr": 0.1 * (rank + 1)} | (edit if rank else {}))
        made.state = {f"rank{rank}": made.state}
        return made

    job().run(folder, SAVED, group=group)
    assert job(lr=0.02).run(folder, END, group=group).seen == job(lr=0.02).unbroken()
    refused = job(amsgrad=True)
    with pytest.raises(ws.MismatchError, match="amsgrad"):
        refused.run(folder, END, group=group)
    assert not refused.optimizer.state


@pytest.mark.slow
def test_each_rank_has_its_own_edits_and_all_share_a_refusal(tmp_path):
    assert forked.on_ranks(2, edit_one_rank, tmp_path) == [0, 0]


def test_the_config_warning_says_what_has_taken_effect(tmp_path):
    Job().run(tmp_path, SAVED, config={"lr": 0.1})
    with pytest.warns(UserWarning, match=r"(?s)lr was 0.1, is 0.02\n.*taken effect.*groups.0.lr was 0.1, is 0.02"):
        Job(lr=0.02).run(tmp_path, END, config={"lr": 0.02})


def test_a_function_of_an_unchanged_script_is_never_called_by_a_resume(tmp_path):
    def counted(optimizer, n):
        return schedulers.LambdaLR(optimizer, lambda step: calls.add(step) or 1.0)

    calls = set()
    Job(counted).run(tmp_path, SAVED)
    calls.clear()
    Job(counted).run(tmp_path, SAVED)
    assert calls == {0}


@dataclasses.dataclass
class Stopper:
    patience: int
    bad: int = 0
    seed: float = dataclasses.field(default_factory=time.time)

    def is_over(self):
        return self.bad > self.patience


@dataclasses.dataclass
class Recipe:
    patience: int


def test_other_objects_take_their_edited_settings_and_keep_their_progress(tmp_path):
    weights = [torch.nn.Parameter(torch.ones(2))]

    def state(n):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**n, growth_interval=n)
        average = need("torch_ema").ExponentialMovingAverage(weights, 1 / n)
        return {"scaler": scaler, "ema": average, "stopper": Stopper(n), "recipe": Recipe(n), "plain": {"patience": n}}

    with ws.Run(tmp_path, old := state(2)) as run:
        run.resume()
        old["stopper"].bad = 1
        old["scaler"].scale(torch.ones(()))
        old["scaler"].update(64.0)
        old["ema"].update()
        run.save(1)
    with ws.Run(tmp_path, new := state(4)) as run:
        run.resume()
    assert (new["scaler"].get_growth_interval(), new["scaler"].get_scale()) == (4, 64.0)
    assert (new["ema"].decay, new["ema"].num_updates) == (0.25, 1)
    assert new["stopper"] == Stopper(4, 1, old["stopper"].seed)
    assert (new["recipe"], new["plain"]) == (Recipe(2), {"patience": 2})


def test_what_optax_injects_is_edited(tmp_path):
    optax, weights = need("optax"), need("jax").numpy.ones(2)

    def job(stop, **settings):
        optimizer = optax.inject_hyperparams(optax.sgd)(**settings)
        with ws.Run(tmp_path, {"optim": optimizer.init(weights)}) as run:
            for _ in run.loop(stop):
                run.state = {"optim": optimizer.update(weights, run.state["optim"])[1]}
        return run.state["optim"]

    job(2, learning_rate=0.5, momentum=0.5)
    for stop in (3, 4):
        state = job(stop, learning_rate=0.25, momentum=0.75)
        assert (state.count, state.hyperparams["learning_rate"], state.hyperparams["momentum"]) == (stop, 0.25, 0.75)


@pytest.mark.parametrize("how", [{"sched": None}, {}])
def test_without_its_scheduler_a_job_goes_on_at_the_scripts_rate(how, tmp_path):
    for stop in (4, 5, 6):
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        scheduler = schedulers.StepLR(optimizer, 2, 0.5) if stop == 4 else None
        state = {"model": model, "optim": optimizer} | ({"sched": scheduler} if scheduler else how)
        with ws.Run(tmp_path, state) as run:
            for _ in run.loop(stop, optional="sched"):
                model(torch.ones(1)).backward()
                optimizer.step()
                if scheduler:
                    scheduler.step()
        assert rates(optimizer) == [0.025 if scheduler else 0.1]
