"""A tiny series of each kind, written by its own tool, with the live weights at each step as the right values."""

import dataclasses
import functools
import os
import pathlib
import shutil
from collections.abc import Callable

import numpy as np
import torch

import warmstart as ws
from support import contents, frameworks, need

STEPS = OLDEST, MIDDLE, NEWEST = [4, 8, 12]  # as text, 12 comes first
LOSS = {OLDEST: 0.75, MIDDLE: 0.25, NEWEST: 0.5}


@dataclasses.dataclass(frozen=True)
class Kind:
    make: Callable  # writes a folder, and gives the weights at each step
    resume: Callable  # gives the weights that the tool itself takes from a folder
    name: str  # of a step's file or folder
    at: str | None = None  # the branch that holds the weights
    metric: str | None = None  # what the tool calls the loss
    weights_file: str = ""  # a glob within a step, of whose files the largest is meant
    optimizer_file: str | None = None  # if it has one of its own
    spared: tuple = ()  # the older steps that `prune --last 1` keeps
    links: tuple = ()  # further names of the newest step


def copied(weights):
    return {name: np.asarray(each).copy() for name, each in weights.items()}


def new_job():
    """Its weight is too large for Orbax to keep inside its index."""
    torch.manual_seed(0)
    model = torch.nn.Linear(32, 32)
    return model, torch.optim.AdamW(model.parameters(), 0.1)


def train(model, optimizer, save):
    weights = {}
    for step in STEPS:
        model(torch.rand(2, 32)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        weights[step] = copied(model.state_dict())
        save(step)
    return weights


def make_run(folder):
    model, optimizer = new_job()
    with ws.Run(folder, {"model": model, "optim": optimizer}) as run:
        return train(model, optimizer, lambda step: run.save(step, {"loss": LOSS[step]}))


def resume_run(folder):
    model, optimizer = new_job()
    with ws.Run(folder, {"model": model, "optim": optimizer}) as run:
        run.resume()
    return model.state_dict()


def make_feed(folder):
    """The newest version is only a delta, on the full one before it."""
    model, optimizer = new_job()
    with ws.Publisher(folder, model) as publisher:
        return train(model, optimizer, lambda step: publisher.publish(step, full=step == MIDDLE))


def resume_feed(folder):
    model, _ = new_job()
    ws.Subscriber(folder, model).update()
    return model.state_dict()


def new_trainer(folder, library, weights, last_step=NEWEST):
    transformers = need("transformers")

    class Recorder(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step % 4 == 0:
                weights[state.global_step] = copied(model.state_dict())

    def loss_of(outputs, labels, num_items_in_batch=None):
        return (
            outputs.logits.square().mean() if model.training else torch.tensor(LOSS.get(trainer.state.global_step, 1.0))
        )

    torch.manual_seed(0)
    sizes = {"n_layer": 1, "n_embd": 4, "n_head": 1, "n_positions": 4, "vocab_size": 8}
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, tie_word_embeddings=False)
    )
    data = [{"input_ids": row, "labels": row} for row in torch.randint(8, (8, 4))]
    saving = {"save_steps": 4, "eval_steps": 4, "eval_strategy": "steps", "metric_for_best_model": "eval_loss"}
    quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": []}
    args = transformers.TrainingArguments(str(folder), max_steps=last_step, learning_rate=0.01, **saving, **quiet)
    trainer = need(library).Trainer(
        model, args, train_dataset=data, eval_dataset=data, compute_loss_func=loss_of, callbacks=[Recorder()]
    )
    return trainer


def make_transformers(library, folder):
    weights = {}
    new_trainer(folder, library, weights).train()
    return weights


def resume_transformers(library, folder):
    """The Trainer may take one more step after its last, so the weights are noted before it begins."""
    weights = {}

    class Recorder(need("transformers").TrainerCallback):
        def on_train_begin(self, args, state, control, model, **kwargs):
            weights.update(copied(model.state_dict()))

    trainer = new_trainer(folder, library, {})
    trainer.add_callback(Recorder())
    trainer.train(resume_from_checkpoint=True)
    return weights


def new_accelerator(folder, library):
    """It keeps its series in the folder `checkpoints` of its project."""
    config = need("accelerate").utils.ProjectConfiguration(str(folder.parent), automatic_checkpoint_naming=True)
    accelerator = need(library).Accelerator(cpu=True, project_config=config)
    return accelerator, *accelerator.prepare(*new_job())


def make_accelerate(library, folder):
    accelerator, model, optimizer = new_accelerator(folder, library)

    def save(step):
        accelerator.project_configuration.iteration = step
        accelerator.save_state()
        accelerator.wait_for_everyone()

    return train(model, optimizer, save)


def resume_accelerate(library, folder):
    accelerator, model, _ = new_accelerator(folder, library)
    accelerator.load_state()
    return model.state_dict()


def fit_lightning(folder, *, ours, resume=None, last_step=NEWEST):
    """Give the weights at each step that was saved or resumed."""
    lightning, weights = need("lightning"), {}

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, _ = new_job()

        def training_step(self, batch):
            self.log("loss", LOSS.get(self.global_step + 1, 1.0))
            return self.layer(batch).square().mean()

        def on_train_batch_end(self, *_):
            if self.global_step % 4 == 0:
                weights[self.global_step] = copied(self.state_dict())

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.1)

    keeper = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, monitor="loss", save_top_k=-1, save_last=True, every_n_train_steps=4
    )
    plugins = [need("warmstart.lightning").CheckpointIO()] if ours else []
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_steps=last_step, callbacks=[keeper], plugins=plugins, **quiet)
    module = Module()
    trainer.fit(module, torch.utils.data.DataLoader(torch.rand(20, 32)), ckpt_path=resume)
    return {trainer.global_step: copied(module.state_dict())} | weights


def resume_lightning(folder, *, ours):
    return fit_lightning(folder, ours=ours, resume="last")[NEWEST]


def arrays_of(model, optimizer):
    moments = {name: optimizer.state[each]["exp_avg"] for name, each in model.named_parameters()}
    return {"params": copied(model.state_dict()), "moments": copied(moments)}


def new_manager(folder, prefix):
    """A manager writes metrics down only if it has a `best_fn`."""
    ocp = need("orbax.checkpoint")
    options = ocp.CheckpointManagerOptions(step_prefix=prefix, best_fn=lambda metrics: metrics["loss"], best_mode="min")
    return ocp.CheckpointManager(folder, options=options)


def make_orbax(prefix, folder):
    args, job = need("orbax.checkpoint").args, new_job()

    def save(step):
        items = {name: args.StandardSave(tree) for name, tree in arrays_of(*job).items()}
        manager.save(step, args=args.Composite(**items), metrics={"loss": LOSS[step]})

    with new_manager(folder, prefix) as manager:
        return train(*job, save)


def resume_orbax(prefix, folder):
    args = need("orbax.checkpoint").args
    with new_manager(folder, prefix) as manager:
        return manager.restore(manager.latest_step(), args=args.Composite(params=args.StandardRestore()))["params"]


def make_flax(folder):
    checkpoints, job = need("flax.training.checkpoints"), new_job()
    with need("flax").config.temp_flip_flag("use_orbax_checkpointing", False):
        return train(*job, lambda step: checkpoints.save_checkpoint(folder, arrays_of(*job), step, keep=3))


def resume_flax(folder):
    return need("flax.training.checkpoints").restore_checkpoint(folder, None)["params"]


def make_deepspeed(folder):
    """tests/makers/zero_series.py made the fixture."""
    fixture = frameworks.FIXTURES / "zero/series"
    shutil.copytree(fixture / "checkpoints", folder)
    return {step: copied(weights) for step, weights in torch.load(fixture / "right.pt").items()}


def resume_deepspeed(folder):
    frameworks.make("zero_series.py", folder, folder.parent / "resumed.pt", ranks=2)
    (weights,) = torch.load(folder.parent / "resumed.pt").values()
    return weights


def make_files(folder):
    model, optimizer = new_job()
    folder.mkdir()

    def save(step):
        torch.save({"model": model.state_dict(), "optim": optimizer.state_dict()}, folder / f"step_{step}.pt")

    return train(model, optimizer, save)


def resume_files(folder):
    return torch.load(folder / f"step_{NEWEST}.pt")["model"]


def make_folders(folder):
    model, optimizer = new_job()

    def save(step):
        (folder / f"step_{step}").mkdir(parents=True)
        need("safetensors.torch").save_file(model.state_dict(), folder / f"step_{step}/model.safetensors")
        torch.save(optimizer.state_dict(), folder / f"step_{step}/optimizer.pt")

    return train(model, optimizer, save)


def resume_folders(folder):
    return need("safetensors.torch").load_file(folder / f"step_{NEWEST}/model.safetensors")


def _transformers(library, optimizer_file):
    tools = functools.partial(make_transformers, library), functools.partial(resume_transformers, library)
    files = {"weights_file": "model.safetensors", "optimizer_file": optimizer_file}
    return Kind(*tools, "checkpoint-{}", metric="eval_loss", spared=(MIDDLE,), **files)


def _accelerate(library, optimizer_file):
    tools = functools.partial(make_accelerate, library), functools.partial(resume_accelerate, library)
    return Kind(*tools, "checkpoint_{}", weights_file="model.safetensors", optimizer_file=optimizer_file)


def _lightning(ours):
    tools = functools.partial(fit_lightning, ours=ours), functools.partial(resume_lightning, ours=ours)
    return Kind(*tools, "epoch=0-step={}.ckpt", "state_dict", "loss", spared=(MIDDLE,), links=("last.ckpt",))


def _orbax(prefix, name):
    tools = functools.partial(make_orbax, prefix), functools.partial(resume_orbax, prefix)
    return Kind(*tools, name, "params", "loss", "params/**/d/*", "moments/**/d/*")


KINDS = {
    "run": Kind(make_run, resume_run, "step-{:06}", "model", "loss", "*.safetensors"),
    "feed": Kind(make_feed, resume_feed, "version-{:06}", weights_file="*.safetensors", spared=(MIDDLE,)),
    "transformers-stock": _transformers("transformers", "optimizer.pt"),
    "transformers-ours": _transformers("warmstart.transformers", "optimizer.warmstart"),
    "accelerate-stock": _accelerate("accelerate", "optimizer.bin"),
    "accelerate-ours": _accelerate("warmstart.accelerate", "optimizer.warmstart"),
    "lightning-stock": _lightning(ours=False),
    "lightning-ours": _lightning(ours=True),
    "orbax-bare": _orbax(None, "{}"),
    "orbax-prefix": _orbax("model", "model_{}"),
    "flax": Kind(make_flax, resume_flax, "checkpoint_{}", "params"),
    "deepspeed": Kind(
        make_deepspeed, resume_deepspeed, "global_step{}", "model", None, "*model_states.pt", "*optim_states.pt"
    ),
    "files": Kind(make_files, resume_files, "step_{}.pt", "model"),
    "folders": Kind(make_folders, resume_folders, "step_{}", None, None, "model.safetensors", "optimizer.pt"),
}


def _bucket(url):
    """The environment names the server."""
    return need("obstore.store").from_url(url, client_options={"allow_http": True})


def put(files, place):
    """Write the files so that their times run against their order."""
    if "://" in place:
        bucket = _bucket(place)
        for name in reversed(files):
            bucket.put(name, files[name])
        return
    for name, data in files.items():
        path = pathlib.Path(place, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    for age, name in enumerate(files):
        for part in (pathlib.Path(name), *pathlib.Path(name).parents):
            os.utime(place / part, (1e9 - age, 1e9 - age))


def files_in(place):
    """Give the bytes of every file but a writer's lock."""
    if "://" in place:
        bucket = _bucket(place)
        files = {each["path"]: bytes(bucket.get(each["path"]).bytes()) for each in bucket.list().collect()}
    else:
        files = contents(pathlib.Path(place))
    return {name: data for name, data in files.items() if name != ".lock"}
