"""The optimizer and schedules of transformers, and what accelerate's `prepare` wraps around torch's."""

import contextlib
from functools import partial

from support import need

from zoo import training
from zoo.harness import Job, Member, check_resume, each_member, each_source

torch = need("torch")

STEPS = 6

# The names that `get_scheduler` takes, each with the options that it needs to change the rate within a few steps.
SCHEDULES = {
    "constant": {},
    "constant_with_warmup": {},
    "cosine": {},
    "cosine_warmup_with_min_lr": {"min_lr_rate": 0.1},
    "cosine_with_min_lr": {"min_lr_rate": 0.1},
    "cosine_with_restarts": {"num_cycles": 2},
    "greedy": {"patience": 1, "smooth": True, "window_size": 3},
    "inverse_sqrt": {},
    "linear": {},
    "polynomial": {"power": 2},
    "reduce_lr_on_plateau": {"factor": 0.5, "patience": 1, "threshold": 0.5},
    "warmup_stable_decay": {"num_decay_steps": 6},
}


def make_schedule(name, optimizer):
    return need("transformers").get_scheduler(
        name, optimizer, num_warmup_steps=8, num_training_steps=15, scheduler_specific_kwargs=dict(SCHEDULES[name])
    )


def build_adafactor(dtype):
    model = training.small_model(dtype=dtype)
    optimizer = need("transformers").Adafactor(training.two_groups(model), beta1=0.9)
    return training.optimizer_job(model, optimizer)


def build_adafactor_with_its_schedule():
    optimization = need("transformers.optimization")
    model = training.small_model()
    optimizer = optimization.Adafactor(model.parameters(), warmup_init=True)
    scheduler = optimization.AdafactorSchedule(optimizer)

    def step(number):
        loss = training.plain_step(model, optimizer)
        scheduler.step()
        return loss

    return Job({"model": model, "optim": optimizer, "scheduler": scheduler}, step)


def build_prepared(make_optimizer, mixed_precision="no"):
    accelerator = need("accelerate").Accelerator(cpu=True, mixed_precision=mixed_precision)
    model = training.small_model()
    optimizer = make_optimizer(training.two_groups(model))
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.01, total_steps=20)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)

    def step(number):
        loss = training.random_loss(model)
        accelerator.backward(loss)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        return loss

    return Job({"model": model, "optim": optimizer, "scheduler": scheduler}, step)


@contextlib.contextmanager
def own_accelerator_state():
    """Every Accelerator of a process shares its settings with the first, so they are cleared on both sides."""
    shared = need("accelerate.state")

    def clear():
        shared.AcceleratorState._reset_state(reset_partial_state=True)
        shared.GradientState._reset_state()

    clear()
    try:
        yield
    finally:
        clear()


def schedule_member(name):
    build = partial(training.scheduler_job, partial(make_schedule, name))
    return Member(f"transformers/schedule-{name}", build, steps=STEPS)


def prepared_member(name, *arguments, quick=False):
    build = partial(build_prepared, *arguments)
    return Member(f"accelerate/{name}", build, quick=quick, context=own_accelerator_state)


MEMBERS = [
    Member("transformers/Adafactor", partial(build_adafactor, torch.float32), quick=True),
    Member("transformers/Adafactor-bfloat16", partial(build_adafactor, torch.bfloat16)),
    Member("transformers/AdafactorSchedule", build_adafactor_with_its_schedule),
    *[schedule_member(name) for name in SCHEDULES],
    prepared_member("AdamW", torch.optim.AdamW, quick=True),
    prepared_member("AdamW-autocast", torch.optim.AdamW, "bf16"),
    prepared_member("SGD", torch.optim.SGD),
]


@each_source
@each_member(MEMBERS)
def test_resumes_exactly(member, source, tmp_path):
    check_resume(member, source, tmp_path)


def test_no_schedule_is_left_out():
    assert set(SCHEDULES) == {kind.value for kind in need("transformers").SchedulerType}
