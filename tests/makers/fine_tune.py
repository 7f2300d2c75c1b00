"""TRL fine-tunes the real SmolLM2, and resumes if it can.

python fine_tune.py FOLDER stock|ours [STEP TO DIE AT]
"""

import os
import pathlib
import signal
import sys

import datasets
import torch
import transformers
import trl

from warmstart.transformers import CheckpointMixin


class Ours(CheckpointMixin, trl.SFTTrainer):
    pass


class Watcher(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        steps.append(state.global_step)
        if str(state.global_step) in die_at:
            os.kill(os.getpid(), signal.SIGKILL)


folder, whose, *die_at = sys.argv[1:]
steps = []
talks = [
    [{"role": "user", "content": f"What is {n} and {n}?"}, {"role": "assistant", "content": str(2 * n)}]
    for n in range(16)
]
settings = {"per_device_train_batch_size": 2, "use_cpu": True, "bf16": False, "report_to": [], "save_total_limit": 2}
saving = {"save_steps": 2} if whose == "ours" else {"save_strategy": "no"}
trainer = (Ours if whose == "ours" else trl.SFTTrainer)(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    args=trl.SFTConfig(folder, max_steps=6, **settings, **saving),
    train_dataset=datasets.Dataset.from_dict({"messages": talks}),
    callbacks=[Watcher()],
)
trainer.train(resume_from_checkpoint=any(pathlib.Path(folder).glob("checkpoint-*")))
torch.save({"weights": trainer.model.state_dict(), "steps": steps}, f"{folder}.pt")
