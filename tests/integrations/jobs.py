"""Three real training jobs. With DIE_AT in the environment, the process is killed at that step."""

import inspect
import os
import signal
import sys

import warmstart as ws


def maybe_die(step):
    if step == int(os.environ.get("DIE_AT", -1)):
        os.kill(os.getpid(), signal.SIGKILL)


def lightning_module():
    import lightning
    import torch

    class Module(lightning.LightningModule):
        def __init__(self, width=8, dropout=0.0, activation=torch.nn.Tanh):
            super().__init__()
            self.save_hyperparameters()
            self.net = torch.nn.Sequential(
                torch.nn.Linear(4, width), activation(), torch.nn.Dropout(dropout), torch.nn.Linear(width, 1)
            )

        def training_step(self, batch, index):
            maybe_die(self.global_step)
            loss = (self.net(batch) - batch.sum(1, keepdim=True)).square().mean()
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.02)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 2)]

    return Module


def lightning_job(
    folder, *, plugin=True, epochs=8, resume="last", hardware=(("accelerator", "cpu"),), **hyperparameters
):
    import lightning
    import torch

    import warmstart.lightning

    torch.manual_seed(0)
    module = lightning_module()(**hyperparameters)
    keeper = lightning.pytorch.callbacks.ModelCheckpoint(folder, monitor="loss", save_top_k=2, save_last=True)
    plugins = [warmstart.lightning.CheckpointIO(background=True)] * plugin
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(max_epochs=epochs, callbacks=[keeper], plugins=plugins, **dict(hardware), **quiet)
    loader = torch.utils.data.DataLoader(torch.arange(64.0).sin().view(16, 4), batch_size=4)
    trusting = {"weights_only": False} if "weights_only" in inspect.signature(trainer.fit).parameters else {}
    trainer.fit(module, loader, ckpt_path=resume, **trusting)
    return module.state_dict()


def transformers_job(
    folder, *, ours=True, steps=12, adapter=False, change=lambda model: model, callbacks=(), start=None, **options
):
    import torch
    import transformers

    import warmstart.transformers

    class Killer(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            maybe_die(state.global_step)

    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=50, bos_token_id=0, eos_token_id=0)
    )
    model = change(model)
    if adapter:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
    data = [{"input_ids": row, "labels": row} for row in torch.randint(50, (20, 8))]
    settings = {
        "per_device_train_batch_size": 4,
        "learning_rate": 0.01,
        "use_cpu": True,
        "disable_tqdm": True,
        "report_to": [],
    }
    args = transformers.TrainingArguments(
        str(folder), max_steps=steps, save_steps=2, **{"save_total_limit": 2} | settings | options
    )
    trainer = (warmstart.transformers if ours else transformers).Trainer(
        model, args, train_dataset=data, eval_dataset=data, callbacks=[Killer(), *callbacks]
    )
    has_one = any(name.startswith("checkpoint-") for name in os.listdir(folder))
    trainer.train(resume_from_checkpoint=has_one if start is None else start)
    return model.state_dict()


def optax_job(folder):
    import flax.linen
    import jax
    import optax
    from flax.training.train_state import TrainState

    model = flax.linen.Dense(3, param_dtype="bfloat16")
    params = model.init(jax.random.key(0), jax.numpy.ones((1, 4)))
    tx = optax.chain(optax.clip(1.0), optax.adamw(optax.cosine_decay_schedule(0.1, 12)))

    def advance(state):
        key, use = jax.random.split(state["key"])
        grads = jax.grad(lambda p: (model.apply(p, jax.random.normal(use, (5, 4))) ** 2).mean())(state["train"].params)
        return {"train": state["train"].apply_gradients(grads=grads), "key": key}

    advance = jax.jit(advance, donate_argnums=0)
    with ws.Run(
        folder, {"train": TrainState.create(apply_fn=model.apply, params=params, tx=tx), "key": jax.random.key(1)}
    ) as run:
        for step in range(run.resume(), 12):
            maybe_die(step)
            run.state = advance(run.state)
            run.save(step + 1)
    return run.state


if __name__ == "__main__":
    ws.save(globals()[sys.argv[1]](sys.argv[2]), sys.argv[3])
