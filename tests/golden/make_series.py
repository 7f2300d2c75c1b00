"""The jobs whose folders are in 3a175f0/, which that release wrote and which never change.

PYTHONPATH=RELEASE/src python tests/golden/make_series.py /tmp/golden

Each job goes on from what its folder holds, trains up to a step, and gives its live weights at the steps that it took.
"""

import os
import pathlib
import shutil
import sys

import numpy as np
import torch

import warmstart as ws

CONFIG = {"optim": {"lr": 0.1}, "name": "golden"}
SAVED, NEXT = 3, 4  # the last step in each folder, and the last in right.pt


def weights_of(model):
    return {name: each.clone() for name, each in model.state_dict().items()}


def new_model():
    """The frozen layer gets a shard of its own, which a run's steps share."""
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(64, 32).requires_grad_(False), torch.nn.Linear(32, 2))


def loss_of(model, step):
    return model(torch.arange(64.0).add(step).sin()).square().mean()


def advance(model, optimizer, step):
    loss_of(model, step).backward()
    optimizer.step()
    optimizer.zero_grad()
    return weights_of(model)


def run_job(folder, stop, *, mirror=None, resume_from=None):
    model, weights = new_model(), {}
    optimizer = torch.optim.AdamW(model[1].parameters(), 0.1)
    with ws.Run(folder, {"model": model, "optim": optimizer}, mirror=mirror, config=CONFIG) as run:
        for step in range(run.resume(resume_from) + 1, stop + 1):
            weights[step] = advance(model, optimizer, step)
            run.save(step, {"loss": 1 / step})
            run.wait()
    return weights


def accelerate_job(folder, stop):
    from accelerate.utils import ProjectConfiguration

    from warmstart.accelerate import Accelerator

    config = ProjectConfiguration(str(folder), automatic_checkpoint_naming=True, iteration=1)
    accelerator, model, weights = Accelerator(cpu=True, project_config=config), new_model(), {}
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model[1].parameters(), 0.1))
    if folder.exists():
        accelerator.load_state()
    for step in range(config.iteration, stop + 1):
        weights[step] = advance(model, optimizer, step)
        accelerator.save_state()
    accelerator.end_training()
    return weights


def transformers_job(folder, stop):
    import transformers

    from warmstart.transformers import Trainer

    class Recorder(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            weights[state.global_step] = weights_of(model)

    torch.manual_seed(0)
    sizes = {"n_layer": 1, "n_embd": 4, "n_head": 1, "n_positions": 4, "vocab_size": 8}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, tie_word_embeddings=False)
    model, weights = transformers.GPT2LMHeadModel(config), {}
    data = [{"input_ids": row, "labels": row} for row in torch.arange(256).remainder(7).view(64, 4)]
    # Without the larger epsilon, Adam would magnify the rounding of gradients that are zero in theory.
    rate = {"learning_rate": 0.01, "lr_scheduler_type": "constant", "adam_epsilon": 1e-4}
    quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": []}
    args = transformers.TrainingArguments(str(folder), max_steps=stop, save_steps=1, **rate, **quiet)
    resumes = any(folder.glob("checkpoint-*"))
    Trainer(model, args, train_dataset=data, callbacks=[Recorder()]).train(resume_from_checkpoint=resumes)
    return weights


def lightning_job(folder, stop):
    import lightning

    from warmstart.lightning import CheckpointIO

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = new_model()

        def training_step(self, batch):
            self.log("loss", 1 / (self.global_step + 1))
            return loss_of(self.net, self.global_step + 1)

        def on_train_batch_end(self, *_):
            weights[self.global_step] = weights_of(self)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.net[1].parameters(), 0.1)

    weights, last = {}, "last" if folder.exists() else None
    keeper = lightning.pytorch.callbacks.ModelCheckpoint(folder, monitor="loss", save_top_k=-1, save_last=True)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=stop, callbacks=[keeper], plugins=[CheckpointIO()], **quiet
    )
    trainer.fit(Module(), torch.utils.data.DataLoader([0]), ckpt_path=last)
    return weights


JOBS = {"run": run_job, "accelerate": accelerate_job, "transformers": transformers_job, "lightning": lightning_job}


def killed_rollback(folder):
    """It goes back from step 30 to 10, saves 11, and is killed once it has set one of the two later steps aside."""
    state, renames = {"w": np.zeros(4)}, []

    def die(event, args):
        if event == "os.rename" and ".superseded" in str(args[1]) and renames.append(args) is None and renames[1:]:
            os._exit(0)

    with ws.Run(folder, state) as run:
        for step in (10, 20, 30):
            state["w"][:] = step
            run.save(step)
    sys.addaudithook(die)
    with ws.Run(folder, state) as run:
        run.resume(10)
        state["w"][:] = -11
        run.save(11)


def make(folder):
    right = {name: job(folder / "unbroken" / name, NEXT) for name, job in JOBS.items()}
    shutil.rmtree(folder / "unbroken")
    for name in ("accelerate", "transformers", "lightning"):
        JOBS[name](folder / name, SAVED)
    # The run goes back from step 4 to step 2, which sets two steps aside in each home, and records a fork.
    run_job(folder / "run", NEXT, mirror=folder / "mirror")
    run_job(folder / "run", SAVED, mirror=folder / "mirror", resume_from=2)
    (folder / "fork").mkdir()
    (folder / "fork/step-000002").symlink_to("../run/step-000002")
    run_job(folder / "fork", SAVED)
    with ws.Publisher(folder / "feed", None) as publisher:
        for step in range(1, SAVED + 1):
            publisher.state = right["run"][step]
            publisher.publish(step)
    torch.save(right, folder / "right.pt")
    killed_rollback(folder / "killed-rollback")  # which ends the process


if __name__ == "__main__":
    make(pathlib.Path(sys.argv[1]))
