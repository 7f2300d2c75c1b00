"""Every optimizer and every scheduler of torch."""

from functools import partial

from support import need

from zoo import training
from zoo.harness import Job, Member, check_resume, each_member, each_source

torch = need("torch")
schedulers = torch.optim.lr_scheduler

# RAdam's variance is first used at the sixth step.
STEPS = 7
QUICK = {"torch/Adam", "torch/LBFGS", "torch/SequentialLR", "torch/AdamW-bfloat16"}

OPTIMIZERS = sorted(training.classes_in(torch.optim) - {"Optimizer"})
ON_BFLOAT16 = ["Adafactor", "AdamW", "ASGD", "NAdam", "SGD"]

# Without these an optimizer keeps less state than it can, or its state barely touches the weights.
OPTIONS = {
    "Adam": {"amsgrad": True},
    "ASGD": {"lr": 0.1, "lambd": 0.5},
    "RMSprop": {"centered": True, "momentum": 0.5},
    "SGD": {"lr": 0.05, "momentum": 0.9},
}


def build_optimizer(name, dtype=torch.float32):
    if name == "SparseAdam":
        return build_sparse_adam()
    model = training.small_model(dtype=dtype)
    if name == "LBFGS":
        optimizer = torch.optim.LBFGS(model.parameters(), lr=0.05, max_iter=3, history_size=4)
        return training.optimizer_job(model, optimizer, training.closure_step)
    parameters = training.matrices(model) if name == "Muon" else training.two_groups(model)
    optimizer = getattr(torch.optim, name)(parameters, **OPTIONS.get(name, {}))
    return training.optimizer_job(model, optimizer)


def build_sparse_adam():
    model = torch.nn.Embedding(16, 4, sparse=True)
    optimizer = torch.optim.SparseAdam(model.parameters())

    def step(number):
        rows = model(torch.randint(16, (8,)))
        return training.descend(optimizer, rows.square().mean())

    return Job({"model": model, "optim": optimizer}, step)


def warmup_and_decay(optimizer):
    return [schedulers.LinearLR(optimizer, total_iters=9), schedulers.CosineAnnealingLR(optimizer, T_max=20)]


# Each schedule still changes the learning rate after the save.
SCHEDULERS = {
    "ChainedScheduler": lambda optimizer: schedulers.ChainedScheduler(warmup_and_decay(optimizer)),
    "ConstantLR": partial(schedulers.ConstantLR, total_iters=9),
    "CosineAnnealingLR": partial(schedulers.CosineAnnealingLR, T_max=20),
    "CosineAnnealingWarmRestarts": partial(schedulers.CosineAnnealingWarmRestarts, T_0=3, T_mult=2),
    "CyclicLR": partial(schedulers.CyclicLR, base_lr=0.01, max_lr=0.1, step_size_up=3, mode="triangular2"),
    "ExponentialLR": partial(schedulers.ExponentialLR, gamma=0.9),
    "LambdaLR": partial(schedulers.LambdaLR, lr_lambda=lambda step: 1 / (1 + step)),
    "LinearLR": partial(schedulers.LinearLR, total_iters=10),
    "MultiplicativeLR": partial(schedulers.MultiplicativeLR, lr_lambda=lambda step: 1 - step / 50),
    "MultiStepLR": partial(schedulers.MultiStepLR, milestones=[2, 9, 9]),
    "OneCycleLR": partial(schedulers.OneCycleLR, max_lr=0.1, total_steps=20),
    "PolynomialLR": partial(schedulers.PolynomialLR, total_iters=20, power=2),
    "ReduceLROnPlateau": partial(schedulers.ReduceLROnPlateau, factor=0.5, patience=1, cooldown=1, threshold=0.5),
    "SequentialLR": lambda optimizer: schedulers.SequentialLR(optimizer, warmup_and_decay(optimizer), milestones=[9]),
    "StepLR": partial(schedulers.StepLR, step_size=3),
    "SWALR": partial(torch.optim.swa_utils.SWALR, swa_lr=0.01, anneal_epochs=10),
}


def member(name, build, *arguments):
    name = f"torch/{name}"
    return Member(name, partial(build, *arguments), quick=name in QUICK, steps=STEPS)


MEMBERS = [
    *[member(name, build_optimizer, name) for name in OPTIMIZERS],
    *[member(f"{name}-bfloat16", build_optimizer, name, torch.bfloat16) for name in ON_BFLOAT16],
    *[member(name, training.scheduler_job, make) for name, make in SCHEDULERS.items()],
]


@each_source
@each_member(MEMBERS)
def test_resumes_exactly(member, source, tmp_path):
    check_resume(member, source, tmp_path)


def test_no_optimizer_is_left_out():
    exported = {name for name in torch.optim.__all__ if isinstance(getattr(torch.optim, name), type)}
    assert set(OPTIMIZERS) == exported - {"Optimizer"}


def test_no_scheduler_is_left_out():
    found = training.classes_in(schedulers) | training.classes_in(torch.optim.swa_utils)
    assert set(SCHEDULERS) == found - {"LRScheduler", "Optimizer"}
