"""Trains with DeepSpeed's stage 0, saves, and records its master weights and moments under their parameters' names.

torchrun stage_zero.py FOLDER DTYPE [fused]
"""

import pathlib
import sys

import deepspeed
import torch
from deepspeed.ops.adam import FusedAdam
from support import zero_job

folder, dtype, *fused = sys.argv[1:]
deepspeed.init_distributed("gloo")
torch.manual_seed(0)
model = zero_job.Net()
optimizer = zero_job.optimizer_for(model)
groups = [list(group["params"]) for group in optimizer.param_groups]
if fused:
    options = [{key: group[key] for key in ("params", "lr", "weight_decay")} for group in optimizer.param_groups]
    optimizer = FusedAdam(options)
config = {"train_micro_batch_size_per_gpu": 2, "bf16": {"enabled": dtype == "bfloat16"}, "gradient_clipping": 0.0}
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
names = {each: name for name, each in model.named_parameters()}


def train(step):
    engine.backward(engine(zero_job.batch(step)))
    engine.step()


def by_name(value_of):
    """The optimizer now holds the masters, which are flat or not."""
    found = {}
    for parameters, group in zip(groups, optimizer.param_groups):
        flat = torch.cat([value_of(master).detach().flatten() for master in group["params"]])
        for each, values in zip(parameters, flat.split([each.numel() for each in parameters])):
            found[names[each]] = values.view(each.shape).clone()
    return found


for step in range(3):
    train(step)
engine.save_checkpoint(folder, client_state={"epoch": 5})
right = {"model": {name: each.clone() for name, each in model.state_dict().items()}, "weights": by_name(lambda w: w)}
for alias, name in (("head.weight", "embed.weight"), ("again.weight", "mix.weight"), ("again.bias", "mix.bias")):
    right["model"][alias] = right["weights"][name]
for key in ("exp_avg", "exp_avg_sq"):
    right[key] = by_name(lambda master, key=key: optimizer.state[master][key])
right["step"] = int(next(iter(optimizer.state.values()))["step"])  # the fused wrapper takes one as it starts
train(3)
right["next weights"] = by_name(lambda master: master)
if torch.distributed.get_rank() == 0:
    for script in pathlib.Path(folder).glob("*.py"):  # DeepSpeed's own, which a fixture must not carry
        script.unlink()
    torch.save(right, f"{folder}/right.pt")
zero_job.leave()
