"""A model that is built on the meta device and sharded by FSDP2. Start it with torchrun."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import warmstart as ws

STEPS = 12
SAVE_EVERY = 3

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
with torch.device("meta"):
    model = nn.Sequential(nn.Linear(6, 15), nn.LayerNorm(15), nn.GELU(), nn.Dropout(0.1), nn.Linear(15, 3))
fully_shard(model[0])
fully_shard(model)
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 8))

state = {"model": model, "optim": optimizer, "sched": scheduler}
with ws.Run("run", state, every=SAVE_EVERY, group=dist.group.WORLD) as run:
    if run.resume() == 0:
        model.to_empty(device="cpu")
        for layer in (model[0], model[1], model[4]):
            layer.reset_parameters()
    for _step in run.loop(STEPS):
        inputs = torch.randn(8, 6)
        nn.functional.mse_loss(model(inputs), inputs[:, :3].sin()).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

weights = {name: each.full_tensor() for name, each in model.state_dict().items()}
if dist.get_rank() == 0:
    torch.save(weights, "weights.pt")
dist.destroy_process_group()
