"""Every optimizer of torchao and bitsandbytes. They are listed by name because importing either takes seconds."""

from functools import partial

import pytest
from support import need

from zoo import training
from zoo.harness import Member, check_resume, each_member, each_source
from zoo.tables import CANNOT_RUN

torch = need("torch")

# Both libraries keep full-precision state for a tensor of under 4096 elements. This width gives tensors on both sides.
WIDTH = 128
QUICK = {"torchao/AdamW8bit", "bitsandbytes/AdamW8bit"}

TORCHAO = ["Adam4bit", "Adam8bit", "AdamFp8", "AdamW4bit", "AdamW8bit", "AdamWFp8", "CPUOffloadOptimizer", "_AdamW"]

BITSANDBYTES_ALGORITHMS = ["Adagrad", "Adam", "AdamW", "AdEMAMix", "LAMB", "LARS", "Lion", "RMSprop", "SGD"]
BITSANDBYTES_PAGED = ["PagedAdam", "PagedAdamW", "PagedAdEMAMix", "PagedLion"]
BITSANDBYTES = [
    *[name + bits for name in BITSANDBYTES_ALGORITHMS + BITSANDBYTES_PAGED for bits in ("", "8bit", "32bit")],
    "PytorchLARS",
]


def build(library, name, dtype):
    model = training.small_model(WIDTH, dtype)
    # bitsandbytes has no SGD or LARS without momentum.
    options = {"momentum": 0.9} if "SGD" in name or "LARS" in name else {}
    kind = getattr(need(f"{library}.optim"), name)
    return training.optimizer_job(model, kind(training.two_groups(model), lr=1e-3, **options))


def without_compiling():
    """torchao compiles its step for each shape, which takes far longer than the test."""
    return torch.compiler.set_stance("force_eager")


def member(library, name, suffix="", dtype=torch.float32):
    title = f"{library}/{name}{suffix}"
    return Member(title, partial(build, library, name, dtype), quick=title in QUICK, context=without_compiling)


CANDIDATES = [
    *[member("torchao", name) for name in TORCHAO],
    *[member("bitsandbytes", name) for name in BITSANDBYTES],
    member("torchao", "AdamW8bit", "-bfloat16", torch.bfloat16),
    member("torchao", "_AdamW", "-bfloat16", torch.bfloat16),
    member("bitsandbytes", "AdamW8bit", "-bfloat16", torch.bfloat16),
    member("bitsandbytes", "AdamW32bit", "-bfloat16", torch.bfloat16),
]
MEMBERS = [candidate for candidate in CANDIDATES if candidate.name not in CANNOT_RUN]


@each_source
@each_member(MEMBERS)
def test_resumes_exactly(member, source, tmp_path):
    check_resume(member, source, tmp_path)


@pytest.mark.parametrize(("library", "listed"), [("torchao", TORCHAO), ("bitsandbytes", BITSANDBYTES)])
def test_no_optimizer_is_left_out(library, listed):
    assert training.classes_in(need(f"{library}.optim")) <= set(listed)
