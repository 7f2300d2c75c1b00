"""A frozen, quantized base under a trained head."""

from functools import partial

from support import need

from zoo import training
from zoo.harness import Member, check_resume, each_member, each_source

torch = need("torch")
nn = torch.nn

WIDTH = 64


def float_base():
    return nn.Sequential(nn.Linear(training.FEATURES, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))


def job_with_head(base):
    base.requires_grad_(False)
    model = nn.Sequential(base, nn.Tanh(), nn.Linear(WIDTH, training.FEATURES))
    return training.adamw_job(model, lambda model: training.reconstruction_loss(model, training.draw_batch()))


def build_torchao(config_name, **options):
    quantization = need("torchao.quantization")
    base = float_base()
    quantization.quantize_(base, getattr(quantization, config_name)(**options))
    assert type(base[0].weight) is not nn.Parameter, "the member is faulty: nothing was quantized"
    return job_with_head(base)


def build_torchao_int4_groups():
    groups = need("torchao.quantization").PerGroup(8)
    return build_torchao("IntxWeightOnlyConfig", weight_dtype=torch.int4, granularity=groups)


def build_bitsandbytes(layer_name, **options):
    layer = getattr(need("bitsandbytes.nn"), layer_name)(WIDTH, WIDTH, **options)
    # The layer quantizes its weight when it is moved to a device.
    layer = layer.to("cpu")
    assert not layer.weight.is_floating_point(), "the member is faulty: nothing was quantized"
    return job_with_head(nn.Sequential(nn.Linear(training.FEATURES, WIDTH), layer))


MEMBERS = [
    Member("torchao/int8-weights", partial(build_torchao, "Int8WeightOnlyConfig"), quick=True),
    Member("torchao/float8-weights", partial(build_torchao, "Float8WeightOnlyConfig")),
    Member("torchao/intx-weights", partial(build_torchao, "IntxWeightOnlyConfig")),
    Member("torchao/intx-weights-int4-groups", build_torchao_int4_groups),
    Member(
        "bitsandbytes/Linear8bitLt", partial(build_bitsandbytes, "Linear8bitLt", has_fp16_weights=False), quick=True
    ),
    Member("bitsandbytes/Linear4bit", partial(build_bitsandbytes, "Linear4bit", quant_type="nf4"), quick=True),
]


@each_source
@each_member(MEMBERS)
def test_resumes_exactly(member, source, tmp_path):
    check_resume(member, source, tmp_path)
