"""A trainer under DeepSpeed, which writes its own files. It resumes if it can.

torchrun zero_trainers.py FOLDER trainer|accelerate STEPS
"""

import pathlib
import sys

import accelerate
import torch
import transformers
from integrations.rank_jobs import allow_fsdp_on_cpu, llama
from support import zero_job

import warmstart as ws

folder, kind, stop = pathlib.Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
config = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 1, "zero_optimization": {"stage": 2}}
model, rows = llama(), torch.randint(42, (16, 6))
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
if kind == "trainer":
    settings = {"per_device_train_batch_size": 2, "lr_scheduler_type": "constant", "report_to": [], "use_cpu": True}
    args = transformers.TrainingArguments(str(folder), max_steps=stop, save_steps=2, deepspeed=config, **settings)
    allow_fsdp_on_cpu()
    data = [{"input_ids": row, "labels": row} for row in rows]
    trainer = ws.transformers.Trainer(model, args, train_dataset=data)
    trainer.train(resume_from_checkpoint=any(folder.glob("checkpoint-*")))
    assert trainer.is_deepspeed_enabled
else:
    allow_fsdp_on_cpu()
    accelerator = ws.accelerate.Accelerator(deepspeed_plugin=accelerate.DeepSpeedPlugin(config))
    engine, optimizer = accelerator.prepare(model, optimizer)
    if (folder / "checkpoint-2").exists():
        accelerator.load_state(folder / "checkpoint-2")
    for step in range(engine.global_steps, stop):
        batch = rows[2 * step + accelerator.process_index :: 8]
        accelerator.backward(engine(batch, labels=batch).loss)
    accelerator.save_state(folder / f"checkpoint-{stop}")
    accelerator.wait_for_everyone()
if torch.distributed.get_rank() == 0:
    torch.save(model.state_dict(), f"{folder}.pt")
zero_job.leave()
