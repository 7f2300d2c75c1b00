"""The integrations beside each trainer's own checkpoints, which are not flushed to disk."""

import harness
import models
import torch
from harness import GB, WORK, race

import warmstart as ws


def stall(ways, wait):
    """Time the call alone. Each save has ended, and its files are gone, before the next begins."""

    def before(name):
        wait()
        harness.remove(WORK / name)

    for way in ways.values():  # reach the steady state
        way()
    times = race(ways, before, 2 * GB)
    wait()
    return times


def lightning_job():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def training_step(self, tokens):
            return self.model(tokens, labels=tokens).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), fused=True)

    ways, model = {}, models.gpt2()
    for name, plugins in (("default", []), ("warmstart", [ws.lightning.CheckpointIO()])):
        quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
        trainer = lightning.Trainer(max_steps=1, accelerator="cpu", plugins=plugins, **quiet)
        trainer.fit(Module(model), torch.utils.data.DataLoader(torch.randint(50257, (1, 16))))
        ways[name] = lambda trainer=trainer, name=name: trainer.save_checkpoint(WORK / name)
    times = stall(ways, plugins[0]._saver.wait)
    yield harness.share("Lightning stalled by a save", times["warmstart"], "its default", times["default"])


def transformers_job():
    import transformers

    ways, model, tokens = {}, models.gpt2(), torch.randint(50257, (16,))
    for name, kind in (("default", transformers.Trainer), ("warmstart", ws.transformers.Trainer)):
        args = transformers.TrainingArguments(
            str(WORK / name), max_steps=1, save_strategy="no", use_cpu=True, disable_tqdm=True, report_to=[]
        )
        trainer = kind(model, args, train_dataset=[{"input_ids": tokens, "labels": tokens}])
        trainer.train()
        trainer.control.should_training_stop = False  # as in the middle of a run
        ways[name] = lambda trainer=trainer: trainer._save_checkpoint(model, None)
    times = stall(ways, trainer._saver.wait)
    yield harness.share("transformers stalled by a save", times["warmstart"], "its default", times["default"])


def jax_job():
    import jax
    import orbax.checkpoint

    state = {name: jax.numpy.array(tensor.numpy()) for name, tensor in models.flat(models.job()).items()}
    theirs = orbax.checkpoint.Checkpointer(orbax.checkpoint.PyTreeCheckpointHandler(use_compression=False))
    saves = {
        "warmstart": lambda: ws.save(state, WORK / "warmstart"),
        "Orbax": lambda: (theirs.save(WORK / "Orbax", state), harness.flush(WORK / "Orbax")),
    }
    yield harness.faster("JAX, durable save", race(saves, lambda name: harness.remove(WORK / name), 3 * GB))
    arguments = orbax.checkpoint.checkpoint_utils.construct_restore_args(state)
    loads = {
        "warmstart": lambda: jax.block_until_ready(ws.restore(dict(state), WORK / "warmstart")),
        "Orbax": lambda: jax.block_until_ready(theirs.restore(WORK / "Orbax", item=state, restore_args=arguments)),
    }
    for heat, prepare in (("cold", harness.evict), ("warm", harness.cache)):
        yield harness.faster(
            f"JAX, restore, {heat}", race(loads, lambda name, prepare=prepare: prepare(WORK / name), 3 * GB)
        )
