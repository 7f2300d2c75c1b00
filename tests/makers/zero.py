"""Trains with DeepSpeed, saves, and records what DeepSpeed itself says the whole weights and moments are.

torchrun zero.py FOLDER STAGE DTYPE [more of zero_optimization, as JSON]
"""

import json
import pathlib
import sys

import deepspeed
import torch
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from support import zero_job

folder, stage, dtype, *more = sys.argv[1:]
deepspeed.init_distributed("gloo")
torch.manual_seed(0)
model = zero_job.Net()
config = {
    "train_micro_batch_size_per_gpu": 2,
    "bf16": {"enabled": dtype == "bfloat16"},
    "gradient_clipping": 0.0,
    "zero_optimization": {"stage": int(stage), "reduce_bucket_size": 1000, **json.loads(more[0] if more else "{}")},
}
engine, *_ = deepspeed.initialize(model=model, optimizer=zero_job.optimizer_for(model), config=config)
trained = {name: each for name, each in model.named_parameters() if each.requires_grad}


def train(step):
    engine.backward(engine(zero_job.batch(step)))
    engine.step()


def weights():
    return {name: safe_get_full_fp32_param(each).clone() for name, each in trained.items()}


for step in range(3):
    train(step)
engine.save_checkpoint(folder, client_state={"epoch": 5})
if stage != "3":  # it links only the first group's moments by itself
    engine.optimizer._relink_hp_params_optimizer_state()
right = {"weights": weights()}
for key in ("exp_avg", "exp_avg_sq"):
    right[key] = {name: safe_get_full_optimizer_state(each, key).clone() for name, each in trained.items()}
train(3)
right["next weights"] = weights()
if torch.distributed.get_rank() == 0:
    whole = dict(get_fp32_state_dict_from_zero_checkpoint(folder))
    right["model"] = {**model.state_dict(), **whole} if stage == "1" else whole  # its script loses stage 1's frozen
    right["model"] |= {f"again.{name}": whole[f"mix.{name}"] for name in ("weight", "bias")}  # and shared modules
    for script in pathlib.Path(folder).glob("*.py"):  # DeepSpeed's own, which a fixture must not carry
        script.unlink()
    torch.save(right, f"{folder}/right.pt")
zero_job.leave()
