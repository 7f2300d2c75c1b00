"""Under Lightning, DeepSpeed goes on exactly from saves between two updates. Usage: FOLDER STAGE PRECISION [offload]"""

import sys
from pathlib import Path

import deepspeed
import lightning
import torch
from support import zero_job

import warmstart as ws

folder, stage, precision, *offloads = Path(sys.argv[1]), *sys.argv[2:]


class OnCpu(lightning.pytorch.strategies.DeepSpeedStrategy):
    """Lightning allows it only on GPUs."""

    def setup_environment(self):
        lightning.pytorch.strategies.DDPStrategy.setup_environment(self)

    def setup_distributed(self):
        self.set_world_ranks()
        deepspeed.init_distributed("gloo")

    def setup(self, trainer):
        self.parallel_devices = [torch.device("cpu", 0)] * 2
        super().setup(trainer)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 7), torch.nn.Dropout(), torch.nn.Linear(7, 1))

    def training_step(self, batch):
        losses.append((loss := self.net(batch).square().mean()).item())
        return loss

    def on_train_batch_end(self, *_):
        if self.trainer.ckpt_path is None and len(losses) in SAVES:
            self.trainer.save_checkpoint(folder / f"{len(losses)}.ckpt")

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.05)


def losses_from(path):
    torch.manual_seed(0)
    losses.clear()
    zero = {"stage": int(stage)} | ({"offload_optimizer": {"device": "cpu"}} if offloads else {})
    config = {"zero_optimization": zero, "zero_force_ds_cpu_optimizer": False, "zero_allow_untested_optimizer": True}
    lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=OnCpu(config=config),
        precision=precision,
        accumulate_grad_batches=3,
        max_epochs=3,
        plugins=ws.lightning.CheckpointIO(),
        **dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False),
    ).fit(Module(), torch.utils.data.DataLoader(torch.randn(10, 4), shuffle=True), ckpt_path=path)
    return list(losses)


SAVES = (2, 4, 5, 6)  # an epoch has five batches, and DeepSpeed counts on through its end
losses = []
unbroken = losses_from(None)
for count in SAVES:
    resumed = losses_from(folder / f"{count}.ckpt")
    assert resumed == unbroken[count:], (count, resumed, unbroken[count:])
zero_job.leave()
