"""Every optimizer and wrapper of schedulefree."""

from functools import partial

from support import need

from zoo import training
from zoo.harness import Member, check_resume, each_member, each_source

torch = need("torch")
schedulefree = need("schedulefree")

# RAdam leaves the weights alone for its first steps.
STEPS = 7
QUICK = {"schedulefree/AdamWScheduleFree"}

OPTIMIZERS = sorted(training.classes_in(schedulefree))
WITH_MODES = [name for name in OPTIMIZERS if not name.endswith("Closure")]


def make_optimizer(name, model):
    kind = getattr(schedulefree, name)
    if "Wrapper" in name:
        # The wrapper adds to its base's state first, which most of torch's optimizers take to mean "initialised".
        return kind(torch.optim.SGD(training.two_groups(model), lr=0.05, momentum=0.5))
    return kind(training.two_groups(model), lr=0.01)


def build(name):
    model = training.small_model()
    step = training.evaluated_step if name in WITH_MODES else training.closure_step
    return training.optimizer_job(model, make_optimizer(name, model), step)


def build_in_train_mode(name):
    """Many jobs never call `eval()` before they save."""
    model = training.small_model()
    optimizer = make_optimizer(name, model)
    optimizer.train()
    return training.optimizer_job(model, optimizer)


def member(name, build):
    name = f"schedulefree/{name}"
    return Member(name, build, quick=name in QUICK, steps=STEPS)


MEMBERS = [
    *[member(name, partial(build, name)) for name in OPTIMIZERS],
    *[member(f"{name}-train-mode", partial(build_in_train_mode, name)) for name in WITH_MODES],
]


@each_source
@each_member(MEMBERS)
def test_resumes_exactly(member, source, tmp_path):
    check_resume(member, source, tmp_path)
