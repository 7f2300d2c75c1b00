"""Saves three tags with DeepSpeed, and records the live weights at each. Where there are tags, it resumes instead.

torchrun --nproc-per-node 2 zero_series.py FOLDER WEIGHTS.pt
"""

import pathlib
import sys

import deepspeed
import torch
from support import zero_job

folder, record = map(pathlib.Path, sys.argv[1:])
deepspeed.init_distributed("gloo")
torch.manual_seed(0)
model = torch.nn.Linear(4, 3)
config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": 2, "reduce_bucket_size": 1000}}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters(), 0.1), config=config)
weights = {}


def note_weights():
    weights[engine.global_steps] = {name: each.clone() for name, each in model.state_dict().items()}


if folder.exists():
    engine.load_checkpoint(folder)
    note_weights()
while engine.global_steps < 12:
    engine.backward(engine(torch.rand(2, 4)).square().mean())
    engine.step()
    if engine.global_steps % 4 == 0:
        engine.save_checkpoint(folder)
        note_weights()
if torch.distributed.get_rank() == 0:
    for script in folder.glob("*.py"):  # DeepSpeed's own, which a fixture must not carry
        script.unlink()
    torch.save(weights, record)
zero_job.leave()
