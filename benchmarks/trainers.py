"""The integrations beside each trainer's own checkpoints, which are not flushed to disk."""

import dataclasses
import json
import os
import sys

import harness
import models
import torch
import torch.distributed as dist
from harness import GB, ROOT, WORK, Row, race

import warmstart as ws

sys.path.insert(0, str(ROOT / "tests"))


def barrier():
    if dist.is_initialized():
        dist.barrier()


def stall(job, ways, wait):
    """Time the call alone, to its end on all ranks. Each save has ended, and its files are gone, before the next."""

    def before(name):
        wait()
        barrier()
        if os.environ.get("RANK", "0") == "0":
            harness.remove(WORK / name)
        harness.touch_memory(1.5 * GB)
        barrier()

    for way in ways.values():  # reach the steady state
        way()
    times = race({name: lambda way=way: (way(), barrier()) for name, way in ways.items()}, before)
    wait()
    return harness.share(f"{job} stalled by a save", times["warmstart"], "its own", times["default"])


def lightning_job(sharded=False):
    import lightning
    from torch.distributed.fsdp import fully_shard

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = models.gpt2()

        def configure_model(self):
            for part in (*self.model.transformer.h, self.model) if sharded else ():
                fully_shard(part, mesh=self.device_mesh["data_parallel"])

        def training_step(self, tokens):
            return self.model(tokens, labels=tokens).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), fused=True)

    ways, plugin = {}, ws.lightning.CheckpointIO(background=True)
    for name, plugins in (("default", []), ("warmstart", [plugin])):
        options = dict.fromkeys(
            ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False
        )
        if sharded:
            options |= {"devices": 2, "strategy": lightning.pytorch.strategies.ModelParallelStrategy(2, 1)}
        trainer = lightning.Trainer(max_steps=1, accelerator="cpu", plugins=plugins, **options)
        trainer.fit(Module(), torch.utils.data.DataLoader(torch.randint(50257, (2, 16))))
        trainer.fit_loop.epoch_loop.max_steps, trainer.fit_loop.max_epochs = 9, 9  # as in the middle of a run
        keeper = lightning.pytorch.callbacks.ModelCheckpoint()
        ways[name] = lambda keeper=keeper, trainer=trainer, name=name: keeper._save_checkpoint(trainer, WORK / name)
    yield stall("Lightning" + sharded * " on two sharded ranks", ways, plugin._writer.ranks.saver.wait)


def transformers_job(sharded=False):
    import transformers
    from integrations.rank_jobs import allow_fsdp_on_cpu

    ways, tokens = {}, torch.randint(50257, (16,))
    options = {"max_steps": 1, "save_strategy": "no", "use_cpu": True, "disable_tqdm": True, "report_to": []}
    if sharded:
        options |= {"fsdp": True, "fsdp_config": {"state_dict_type": "SHARDED_STATE_DICT"}}
    for name, kind in (("default", transformers.Trainer), ("warmstart", ws.transformers.Trainer)):
        args = transformers.TrainingArguments(str(WORK / name), **options)
        if sharded:
            allow_fsdp_on_cpu()
        trainer = kind(models.gpt2(), args, train_dataset=[{"input_ids": tokens, "labels": tokens}] * 2)
        trainer.train()
        trainer.control.should_training_stop = False  # as in the middle of a run
        ways[name] = lambda trainer=trainer: trainer._save_checkpoint(trainer.model, None)
    yield stall("transformers" + sharded * " on two sharded ranks", ways, trainer._ranks.wait)


def accelerate_job(sharded=False):
    import accelerate
    from integrations.rank_jobs import allow_fsdp_on_cpu

    ways, plugin = {}, None
    if sharded:
        allow_fsdp_on_cpu()
        plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type="SHARDED_STATE_DICT")
    for name, kind in (("default", accelerate.Accelerator), ("warmstart", ws.accelerate.Accelerator)):
        accelerator, model = kind(cpu=True, fsdp_plugin=plugin), models.gpt2()
        accelerator.background_saves = True
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), fused=True))
        tokens = torch.randint(50257, (1, 16))
        accelerator.backward(model(tokens, labels=tokens).loss)
        optimizer.step()
        optimizer.zero_grad()
        ways[name] = lambda accelerator=accelerator, name=name: accelerator.save_state(WORK / name)
    yield stall("accelerate" + sharded * " on two sharded ranks", ways, accelerator.wait_for_everyone)


def sharded_trainers():
    import support

    for job in ("accelerate_job", "transformers_job", "lightning_job"):
        done = support.torchrun(2, __file__, job, GLOO_SOCKET_IFNAME="lo")
        sys.stderr.write(done.stderr)
        done.check_returncode()
        yield from (Row(**row) for row in json.loads((WORK / "rows.json").read_text()))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    rows = [dataclasses.asdict(row) for row in globals()[sys.argv[1]](sharded=True)]
    if not dist.get_rank():
        (WORK / "rows.json").write_text(json.dumps(rows))
    dist.barrier()
    dist.destroy_process_group()
