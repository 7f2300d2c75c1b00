"""Real jobs of eight steps on several ranks, which save at every second step and resume if they can.

Before each step, a job writes its whole weights and moments into `seen`, as torch gathers them.
"""

import os
import time
import warnings

import torch
import torch.distributed as dist
from integrations.jobs import maybe_die
from torch.distributed.checkpoint import state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import warmstart as ws

STEPS = 8


def size():
    return int(os.environ["WORLD_SIZE"])


def observe(seen, step, model, optimizer):
    maybe_die(step)
    if step:  # before the first, torch would make the moments by taking a step
        options = state_dict.StateDictOptions(full_state_dict=True)
        weights, moments = state_dict.get_state_dict(model, getattr(optimizer, "optimizer", optimizer), options=options)
        rate = optimizer.param_groups[0]["lr"]
        if os.environ["RANK"] == "0":
            seen.mkdir(exist_ok=True)
            torch.save({"weights": weights, "moments": moments["state"], "rate": rate}, seen / str(step))


def net(dropout=0.0):
    torch.manual_seed(0)
    layers = torch.nn.Linear(4, 7), torch.nn.Dropout(dropout), torch.nn.Linear(7, 1)  # which no ranks share evenly
    return torch.nn.Sequential(*layers)


def rows(count):
    return torch.arange(count * 4.0).sin().view(count, 4)


def loss_of(model, batch):
    return (model(batch) - batch.sum(1, keepdim=True)).square().mean()


def first_fsdp(base, **options):
    """Lightning allows its FSDP only on GPUs, though torch's runs on the CPU."""

    class OnCpu(base):
        def _setup_model(self, model):
            return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)

        setup_module = _setup_model

    def without_offloading(module, kind, *configs):  # from the CPU to itself, that reuses and frees live memory
        for config in filter(None, configs):
            config.offload_to_cpu = False
        return set_type(module, kind, *configs)

    set_type = FullyShardedDataParallel.set_state_dict_type
    FullyShardedDataParallel.set_state_dict_type = staticmethod(without_offloading)
    return OnCpu(**options)


def lightning_job(folder, seen, kind, ours):
    import lightning
    from lightning.pytorch import strategies

    class Module(lightning.LightningModule):
        def __init__(self, width=7):
            super().__init__()
            self.save_hyperparameters()
            self.net = net()

        def configure_model(self):
            if kind.startswith("parallel") and self._trainer is not None:
                fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

        def on_train_batch_start(self, batch, index):
            observe(seen, self.global_step, self.trainer.strategy.model, self.trainer.optimizers[0])

        def training_step(self, batch):
            self.log("loss", loss := loss_of(self.net, batch))  # not synced, so the callback's state differs by rank
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.02)
            schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]  # Lightning repeats an epoch's one

    is_whole = kind.endswith("whole")
    strategy = "ddp"
    if kind.startswith("parallel"):
        strategy = strategies.ModelParallelStrategy(size(), 1, save_distributed_checkpoint=not is_whole)
    elif kind.startswith("fsdp"):
        strategy = first_fsdp(strategies.FSDPStrategy, state_dict_type="full" if is_whole else "sharded")
    keeper = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}-{loss:.3f}", save_last=True)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    plugins = [ws.lightning.CheckpointIO(background=True)] if ours else []
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=size(),
        strategy=strategy,
        max_steps=STEPS,
        callbacks=keeper,
        plugins=plugins,
        **quiet,
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(rows(4 * size()), batch_size=2), ckpt_path="last")
    if ours:
        assert ws.lightning.load_from_checkpoint(Module, folder / "last.ckpt").hparams.width == 7


def lightning_callback_looks(folder):
    """With the default plug-in, a sharded checkpoint is there when its save returns, and the one before is gone."""
    import lightning

    class Module(lightning.LightningModule):
        def configure_model(self):
            self.net = fully_shard(net(), mesh=self.device_mesh["data_parallel"])

        def on_train_epoch_start(self):
            self.trainer.strategy.barrier()  # rank 0 alone removes
            found.append([path.parent.name for path in folder.glob("*/*.index.json")])

        def training_step(self, batch):
            return loss_of(self.net, batch)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    found, rename = [], os.rename
    os.rename = lambda *args, **options: (time.sleep(0.1), rename(*args, **options))
    lightning.Trainer(
        accelerator="cpu",
        devices=size(),
        strategy=lightning.pytorch.strategies.ModelParallelStrategy(size(), 1),
        max_epochs=3,
        callbacks=lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}"),
        plugins=ws.lightning.CheckpointIO(),
        **dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False),
    ).fit(Module(), torch.utils.data.DataLoader(rows(size())))
    assert found == [[], ["epoch=0.ckpt"], ["epoch=1.ckpt"]], found


def lightning_draws_by_rank(folder, kind):
    import lightning

    class Module(lightning.LightningModule):
        def configure_model(self):
            self.net, self.draws = net(), []
            if kind == "parallel":
                fully_shard(self.net, mesh=self.device_mesh["data_parallel"])
            torch.manual_seed(self.global_rank)

        def training_step(self, batch):
            self.draws.append((batch.tolist(), torch.rand(1).item()))
            return loss_of(self.net, batch)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    def draws(resume):
        lightning.seed_everything(2 if resume else 1, verbose=False)
        lightning.Trainer(
            accelerator="cpu",
            devices=size(),
            strategy=lightning.pytorch.strategies.ModelParallelStrategy(size(), 1) if kind == "parallel" else kind,
            max_epochs=3,
            callbacks=lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1),
            plugins=ws.lightning.CheckpointIO(),
            **dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False),
        ).fit(module := Module(), torch.utils.data.DataLoader(rows(2 * size()), shuffle=True), ckpt_path=resume)
        return module.draws

    unbroken = draws(None)
    assert draws(folder / "epoch=0.ckpt") == unbroken[2:]


def fabric_draws_by_rank(folder, kind):
    import lightning

    def shard(model, mesh):
        return fully_shard(model, mesh=mesh["data_parallel"])

    strategy = lightning.fabric.strategies.ModelParallelStrategy(shard, size(), 1) if kind == "parallel" else kind
    fabric = lightning.Fabric(accelerator="cpu", devices=size(), strategy=strategy, plugins=ws.lightning.CheckpointIO())
    fabric.launch()
    model = fabric.setup_module(net())
    state = {"model": model, "optimizer": fabric.setup_optimizers(torch.optim.SGD(model.parameters()))}
    torch.manual_seed(fabric.global_rank)
    fabric.save(folder / "fabric.ckpt", state)
    drawn = torch.rand(1)
    assert fabric.load(folder / "fabric.ckpt", state) == {} and torch.rand(1) == drawn


def lightning_fit_on_samples(folder, workers, resume=None, *, kind="ddp", samples=12, **options):
    """Give each batch's samples, and the weights. The job saves after its third batch."""
    import lightning
    from lightning.pytorch import strategies

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net()

        def configure_model(self):
            if kind.startswith("parallel"):
                fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

        def training_step(self, batch):
            seen.append(batch.item())
            return loss_of(self.net, (batch * torch.arange(1.0, 5)).sin())

        def on_train_batch_end(self, *_):
            if len(seen) == 3 and resume is None:
                self.trainer.save_checkpoint(folder / "third.ckpt")

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    seen, strategy, is_whole = [], "ddp", "whole" in kind
    if kind.startswith("parallel"):
        strategy = strategies.ModelParallelStrategy(size(), 1, save_distributed_checkpoint=not is_whole)
    elif kind.startswith("fsdp"):
        strategy = first_fsdp(strategies.FSDPStrategy, state_dict_type="full" if is_whole else "sharded")
    torch.manual_seed(0)
    loader = torch.utils.data.DataLoader(torch.arange(samples / 1).view(-1, 1), shuffle=True, num_workers=workers)
    options |= dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    plugin = ws.lightning.CheckpointIO()
    if kind.endswith("apart"):  # as where nodes do not share the folder
        plugin._writer.ranks.shares = lambda _: False
    trainer = lightning.Trainer(
        accelerator="cpu", devices=size(), strategy=strategy, max_epochs=1, plugins=plugin, **options
    )
    trainer.fit(Module(), loader, ckpt_path=resume)
    whole = state_dict.StateDictOptions(full_state_dict=True)
    return seen, state_dict.get_model_state_dict(trainer.strategy.model, options=whole)


def lightning_resumes_inside_an_accumulation(folder, workers, kind):
    from warmstart.lightning import gradients

    if kind.endswith("large"):
        gradients._MOST_GATHERED_BYTES = 0
    options = {"kind": kind, "accumulate_grad_batches": 2, "samples": 18}
    seen, weights = lightning_fit_on_samples(folder, workers, **options)
    rest, resumed = lightning_fit_on_samples(folder, workers, folder / "third.ckpt", **options)
    assert rest == seen[3:]
    torch.testing.assert_close(resumed, weights, rtol=0, atol=0)


def lightning_shows_its_gradients(folder, kind, resume):
    """Save the whole gradients with which the job goes on from its checkpoint."""
    import lightning

    class Looking(lightning.Callback):
        def on_train_batch_start(self, trainer, module, *_):
            if trainer.fit_loop.epoch_loop.batch_progress.total.completed == 3:
                wholes = [each.grad.full_tensor() for each in module.parameters() if hasattr(each, "full_tensor")]
                if trainer.is_global_zero:
                    torch.save(wholes, folder / f"gradients-{size()}")

    try:
        options = {"kind": kind, "accumulate_grad_batches": 4, "samples": 18, "callbacks": Looking()}
        lightning_fit_on_samples(folder, 0, resume and folder / "third.ckpt", **options)
    except ws.MismatchError as error:
        (folder / "error").write_text(str(error))


def lightning_lists_its_samples(folder, workers, resume):
    seen, _ = lightning_fit_on_samples(folder, workers, resume and folder / "third.ckpt")
    with open(folder / "samples", "a") as file:
        print(*(seen if resume else seen[:3]), file=file)


def lightning_fails_on_rank_zero(folder):
    """The other rank never comes to the save, and ends the job once the file is there."""
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net()

        def training_step(self, batch):
            if self.global_rank == 0:
                raise ValueError("out of luck")
            while not (folder / "on_exception.ckpt").exists():
                time.sleep(0.01)
            os._exit(1)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    lightning.Trainer(
        accelerator="cpu",
        devices=size(),
        strategy="ddp",
        callbacks=lightning.pytorch.callbacks.OnExceptionCheckpoint(folder),
        plugins=ws.lightning.CheckpointIO(),
        **dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False),
    ).fit(Module(), torch.utils.data.DataLoader(rows(size())))


def fabric_job(folder, seen, kind, ours):
    import lightning
    from lightning.fabric import strategies

    is_whole = kind.endswith("whole")
    if kind.startswith("parallel"):
        strategy = strategies.ModelParallelStrategy(
            lambda model, mesh: fully_shard(model, mesh=mesh["data_parallel"]), size(), 1, not is_whole
        )
    else:
        strategy = first_fsdp(strategies.FSDPStrategy, state_dict_type="full" if is_whole else "sharded")
    plugins = [ws.lightning.CheckpointIO()] if ours else []
    fabric = lightning.Fabric(accelerator="cpu", devices=size(), strategy=strategy, plugins=plugins)
    fabric.launch()
    model = fabric.setup_module(net())
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), 0.02))
    state, path = {"model": model, "optimizer": optimizer, "step": 0}, folder / "last.ckpt"
    if path.exists():
        fabric.load(path, state)
    for step in range(state["step"], STEPS):
        observe(seen, step, model._forward_module, optimizer)
        fabric.backward(loss_of(model, rows(32)[step + fabric.global_rank :: 8]))
        optimizer.step()
        optimizer.zero_grad()
        if step % 2:
            fabric.save(path, {**state, "step": step + 1})


def allow_fsdp_on_cpu():
    import accelerate

    if not dist.is_initialized():
        dist.init_process_group("gloo")
    accelerate.PartialState(cpu=True).distributed_type = accelerate.DistributedType.MULTI_GPU


def accelerate_job(folder, seen, kind, ours):
    import accelerate

    plugin = None
    if kind == "fsdp":
        allow_fsdp_on_cpu()
        plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type="SHARDED_STATE_DICT")
    accelerator = (ws.accelerate if ours else accelerate).Accelerator(
        cpu=True,
        fsdp_plugin=plugin,
        project_config=accelerate.utils.ProjectConfiguration(folder, automatic_checkpoint_naming=True, total_limit=2),
        dataloader_config=accelerate.DataLoaderConfiguration(use_stateful_dataloader=True, use_seedable_sampler=True),
    )
    model = net(dropout=0.3)
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    loader = torch.utils.data.DataLoader(rows(6 * size()), batch_size=2, shuffle=True)
    model, optimizer, schedule, loader = accelerator.prepare(model, optimizer, schedule, loader)
    accelerator.register_for_checkpointing(clock := torch.nn.ParameterList([torch.tensor(0.0)]).requires_grad_(False))
    torch.manual_seed(accelerator.process_index)
    if (folder / "checkpoints").exists():
        accelerator.load_state()
        accelerator.project_configuration.iteration = int(clock[0]) // 2
    while clock[0] < STEPS:
        for batch in loader:
            observe(seen, int(clock[0]), model, optimizer)
            accelerator.background_saves = int(clock[0]) // 2 % 3 != 1  # so that both ways are tried
            accelerator.backward(loss_of(model, batch))
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            if not clock[0].add_(1) % 2:
                accelerator.save_state()
            if clock[0] == STEPS:
                break
    accelerator.end_training()


def llama(**options):
    import transformers

    sizes = {"hidden_size": 24, "intermediate_size": 12, "num_attention_heads": 6, "vocab_size": 42}
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes | options))


def split_by_tensors(model, base):
    import transformers

    dist.init_process_group("gloo")
    model.save_pretrained(base)
    dist.barrier()
    return model.from_pretrained(base, distributed_config=transformers.DistributedConfig(tp_size=size()))


def accelerate_tensors_job(folder, seen, kind, ours):
    import accelerate

    model, config = llama(), None
    if size() > 1:
        model = split_by_tensors(model, seen.with_name(f"{seen.name}-base"))
        allow_fsdp_on_cpu()
        config = accelerate.ParallelismConfig(tp_size=size())
    project = accelerate.utils.ProjectConfiguration(folder, automatic_checkpoint_naming=True)
    kind = ws.accelerate.Accelerator if ours else accelerate.Accelerator
    accelerator = kind(cpu=True, parallelism_config=config, project_config=project)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.02))
    if (folder / "checkpoints").exists():
        accelerator.load_state()
    for step in range(2 * accelerator.save_iteration, STEPS):
        observe(seen, step, model, optimizer)
        tokens = torch.arange(step, step + 6)[None]
        accelerator.backward(model(tokens, labels=tokens).loss)
        optimizer.step()
        optimizer.zero_grad()
        if step % 2 and ours:
            accelerator.save_state()
    accelerator.end_training()


def trainer_job(folder, seen, kind, ours):
    import transformers

    class Observer(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, model, optimizer, **kwargs):
            observe(seen, state.global_step, model, optimizer)

    model, options = llama(tie_word_embeddings=kind != "tensors", attention_dropout=0.2), {}
    data = [{"input_ids": row, "labels": row} for row in torch.randint(42, (12, 6))]
    if kind == "tensors" and size() > 1:
        model = split_by_tensors(model, seen.with_name(f"{seen.name}-base"))
    settings = {"per_device_train_batch_size": 2, "learning_rate": 0.01, "disable_tqdm": True, "report_to": []}
    if kind.startswith("fsdp"):
        shape = "FULL_STATE_DICT" if kind.endswith("whole") else "SHARDED_STATE_DICT"
        options = {"fsdp": True, "fsdp_config": {"state_dict_type": shape}}
    if kind == "tensors" and not ours:
        options = {"save_only_model": True}  # the stock Trainer allows no more
    args = transformers.TrainingArguments(
        str(folder), max_steps=STEPS, save_steps=2, save_total_limit=2, use_cpu=True, **settings, **options
    )
    if kind.startswith("fsdp") or (kind == "tensors" and size() > 1):
        allow_fsdp_on_cpu()
    trainer = (ws.transformers if ours else transformers).Trainer(
        model, args, train_dataset=data, callbacks=[Observer()]
    )
    trainer.train(resume_from_checkpoint=any(folder.glob("checkpoint-*")))


def accelerate_by_name(folder, callers):
    """Under DDP, either every rank calls save_state, or only the main one."""
    accelerator, model = ws.accelerate.Accelerator(cpu=True), net()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    torch.manual_seed(accelerator.process_index)
    for accelerator.background_saves in (False, True):
        accelerator.backward(loss_of(model, rows(2)))
        optimizer.step()
        if accelerator.process_index in callers:
            accelerator.save_state(folder)
    weight, drawn = model.module[0].weight.clone(), torch.rand(1)
    optimizer.step()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        accelerator.load_state(folder)
    took_part = accelerator.process_index in callers
    assert torch.equal(model.module[0].weight, weight) and torch.equal(torch.rand(1), drawn) == took_part
    assert any("took no part" in str(each.message) for each in caught) != took_part
