"""Every optimizer and wrapper of pytorch-optimizer."""

import contextlib
from functools import partial

from support import need

from zoo import training
from zoo.harness import Member, check_resume, each_member, each_source
from zoo.tables import CANNOT_RUN

torch = need("torch")
library = need("pytorch_optimizer")

# The save falls between two of Lookahead's and Ranger's synchronisations, which come every five and six steps.
STEPS = 7
QUICK = {"Lookahead", "SOAP"}

# It also exports some of torch's own optimizers, which have their own tests.
OPTIMIZERS = sorted(
    name
    for name, kind in vars(library).items()
    if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer) and not kind.__module__.startswith("torch.")
)
ON_BFLOAT16 = ["AdaFactor", "FlashAdamW", "Lion", "SafeFP16Optimizer", "StableAdamW"]

WRAP_AN_OPTIMIZER = {"Lookahead", "Magma", "OrthoGrad", "PCGrad", "ScheduleFreeWrapper", "TRAC"}
WRAP_A_CLASS = {"FriendlySAM", "LookSAM", "SAM"}
TAKE_THE_MODEL = {"AdaLOMO", "AdamMini", "LOMO"}
TAKE_MUON_GROUPS = {"AdaGO", "AdaMuon", "DistributedMuon", "Muon", "MuonClip", "NorMuon"}
TAKE_MATRICES = {"LoRARite", "SpectralSphere"}
NEED_A_PROCESS_GROUP = {"DeMo", "DistributedMuon"}

# Required arguments, and periods cut short so that each kind of state is in use on both sides of the save.
LOW_RANK = {"rank": 4, "update_proj_gap": 3, "scale": 1.0, "projection_type": "std"}
OPTIONS = {
    # Without momentum these keep no state.
    **{name: {"momentum": 0.9} for name in ["AliG", "PID", "QHM", "SGDP", "SGDW"]},
    "AdaGC": {"warmup_steps": 3},
    "AdamMini": {"num_embeds": 16, "num_heads": 2},
    "AdaShift": {"keep_num": 3},
    "Alice": {"rank": 8, "leading_basis": 4, "update_interval": 3},
    "APOLLO": LOW_RANK,
    "BSAM": {"num_data": 1000, "lr": 0.01},
    "Conda": {"update_proj_gap": 3},
    "DASH": {"precondition_frequency": 3},
    "Fira": LOW_RANK,
    "GaLore": LOW_RANK,
    "Ranger21": {"num_iterations": 20},
    "SaRA": {"threshold": 0.1},
    "ScalableShampoo": {"start_preconditioning_step": 2, "preconditioning_compute_steps": 3},
    "SOAP": {"precondition_frequency": 3},
    "SophiaH": {"update_period": 3},
    "SPAM": {"density": 0.5, "warmup_epoch": 3, "grad_accu_steps": 2, "update_proj_gap": 5},
    "SPlus": {"inverse_steps": 3},
    "StableSPAM": {"update_proj_gap": 5},
}


def make_optimizer(name, model):
    kind = partial(getattr(library, name), **OPTIONS.get(name, {}))
    groups = training.two_groups(model)
    if name in WRAP_AN_OPTIMIZER:
        return kind(torch.optim.AdamW(groups))
    if name in WRAP_A_CLASS:
        return kind(groups, torch.optim.AdamW)
    if name in TAKE_THE_MODEL:
        return kind(model)
    if name in TAKE_MATRICES:
        return kind(training.matrices(model)[:2])
    if name in TAKE_MUON_GROUPS:
        matrices, vectors = groups
        return kind([{**matrices, "use_muon": True}, {**vectors, "use_muon": False}])
    if name == "SafeFP16Optimizer":  # It takes one group only.
        return kind(torch.optim.AdamW(model.parameters()))
    if name == "WSAM":
        return kind(model, groups, torch.optim.AdamW)
    if name == "GSAM":
        base = torch.optim.AdamW(groups)
        # These schedulers have no `state_dict`, so the rate and the radius are held constant.
        schedule = library.LinearScheduler(base, t_max=20, max_lr=1e-3, min_lr=1e-3, init_lr=1e-3)
        radius = library.ProportionScheduler(schedule, max_lr=1e-3, max_value=0.05, min_value=0.05)
        return kind(groups, base, model, radius)
    return kind(groups)


def second_order_step(model, optimizer):
    loss = training.random_loss(model)
    parameters = list(model.parameters())
    # The optimizer differentiates the gradients again.
    for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters, create_graph=True)):
        parameter.grad = gradient
    optimizer.step()
    optimizer.zero_grad()
    return loss


def sharpness_aware_step(model, optimizer):
    closure = training.closure_for(model, optimizer)
    # The optimizer expects the gradients at the current weights, and calls the closure at perturbed ones.
    loss = closure()
    optimizer.step(closure)
    return loss


def loss_aware_step(model, optimizer):
    loss = training.random_loss(model)
    loss.backward()
    optimizer.step(loss.item)
    optimizer.zero_grad()
    return loss


def fused_step(model, optimizer):
    loss = training.random_loss(model)
    optimizer.fused_backward(loss, lr=0.01)
    return loss


def two_task_step(model, optimizer):
    losses = [training.random_loss(model), training.random_loss(model)]
    optimizer.pc_backward(losses)
    optimizer.step()
    optimizer.zero_grad()
    return sum(losses)


def scaled_step(model, optimizer):
    loss = training.random_loss(model)
    optimizer.zero_grad()
    optimizer.backward(loss)
    optimizer.step()
    return loss


def gsam_step(model, optimizer):
    batch = training.draw_batch()
    optimizer.set_closure(torch.nn.functional.mse_loss, batch, batch)
    _, loss = optimizer.step()
    return loss


STEP_FUNCTIONS = {
    **dict.fromkeys(["BSAM", *WRAP_A_CLASS], sharpness_aware_step),
    **dict.fromkeys(["AdaHessian", "SophiaH"], second_order_step),
    **dict.fromkeys(["AdaLOMO", "LOMO"], fused_step),
    "AliG": loss_aware_step,
    "GSAM": gsam_step,
    "PCGrad": two_task_step,
    "SafeFP16Optimizer": scaled_step,
    "WSAM": training.closure_step,
}


def build(name, dtype=torch.float32):
    if name == "DeMo":
        need("einops")
    model = training.small_model(dtype=dtype)
    optimizer = make_optimizer(name, model)
    usual_step = training.evaluated_step if hasattr(optimizer, "eval") else training.plain_step
    return training.optimizer_job(model, optimizer, STEP_FUNCTIONS.get(name, usual_step))


@contextlib.contextmanager
def one_rank():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


def member(name, build):
    context = one_rank if name in NEED_A_PROCESS_GROUP else contextlib.nullcontext
    return Member(f"pytorch-optimizer/{name}", build, quick=name in QUICK, steps=STEPS, context=context)


MEMBERS = [
    *[member(name, partial(build, name)) for name in OPTIMIZERS if f"pytorch-optimizer/{name}" not in CANNOT_RUN],
    *[member(f"{name}-bfloat16", partial(build, name, torch.bfloat16)) for name in ON_BFLOAT16],
]


@each_source
@each_member(MEMBERS)
def test_resumes_exactly(member, source, tmp_path):
    check_resume(member, source, tmp_path)


def test_no_optimizer_of_its_registry_is_left_out():
    registered = [library.load_optimizer(name) for name in library.get_supported_optimizers()]
    its_own = {kind.__name__ for kind in registered if not kind.__module__.startswith("torch.")}
    assert its_own <= set(OPTIMIZERS)
