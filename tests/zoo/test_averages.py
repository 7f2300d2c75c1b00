"""Wrappers that keep a moving average of a model's weights."""

from functools import partial

from support import need

from zoo import training
from zoo.harness import Job, Member, check_resume, each_member, each_source

torch = need("torch")
swa_utils = torch.optim.swa_utils

STEPS = 5


def averaging_job(model, average, update, results=dict):
    optimizer = training.adamw_for(model)

    def step(number):
        loss = training.plain_step(model, optimizer)
        update()
        return loss

    return Job({"model": model, "optim": optimizer, "average": average}, step, results)


def shadows_of(average):
    """Give the averaged weights of a wrapper that is not a module, which the harness would not find by itself."""
    return {f"average.{position}": shadow for position, shadow in enumerate(average.shadow_params)}


def build_averaged_model(**options):
    model = training.small_model()
    average = swa_utils.AveragedModel(model, **options)
    return averaging_job(model, average, lambda: average.update_parameters(model))


def build_ema_pytorch(**options):
    model = training.small_model()
    average = need("ema_pytorch").EMA(model, beta=0.9, update_after_step=1, update_every=2, **options)
    return averaging_job(model, average, average.update)


def build_torch_ema():
    model = training.small_model()
    average = need("torch_ema").ExponentialMovingAverage(model.parameters(), decay=0.99)
    return averaging_job(model, average, average.update, partial(shadows_of, average))


def build_diffusers_ema():
    model = training.small_model()
    average = need("diffusers.training_utils").EMAModel(model.parameters(), use_ema_warmup=True)
    return averaging_job(model, average, lambda: average.step(model.parameters()), partial(shadows_of, average))


exponential = swa_utils.get_ema_multi_avg_fn(0.9)

MEMBERS = [
    Member("torch/AveragedModel", partial(build_averaged_model, use_buffers=True), steps=STEPS),
    Member("torch/AveragedModel-ema", partial(build_averaged_model, multi_avg_fn=exponential), steps=STEPS),
    Member("ema-pytorch/EMA", build_ema_pytorch, quick=True, steps=STEPS),
    Member("ema-pytorch/EMA-without-online-model", partial(build_ema_pytorch, include_online_model=False), steps=STEPS),
    Member("torch-ema/ExponentialMovingAverage", build_torch_ema, quick=True, steps=STEPS),
    Member("diffusers/EMAModel", build_diffusers_ema, steps=STEPS),
]


@each_source
@each_member(MEMBERS)
def test_resumes_exactly(member, source, tmp_path):
    check_resume(member, source, tmp_path)
