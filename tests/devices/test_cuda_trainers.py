"""Each trainer on a GPU, resumed in the middle of an epoch. It must end as the job that saved does."""

import pytest
import torch
from devices.gpu_jobs import Recurrent, loss_of, rows
from support import assert_same, gpus, need, on_host
from torch.utils.data import DataLoader

import warmstart as ws

pytestmark = [gpus(), pytest.mark.filterwarnings("ignore", "error:warmstart", "ignore:.*of another history")]


def loader(workers):
    return DataLoader(rows(), 8, shuffle=True, num_workers=workers, pin_memory=True)


def with_lightning(folder, workers, *, resumes):
    lightning = need("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Recurrent(0.3)

        def training_step(self, batch):
            return loss_of(self.net, batch)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.01)

    keeper = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=2, save_top_k=-1)
    options = {"devices": 1, "precision": "16-mixed", "accumulate_grad_batches": 2, "logger": False}
    trainer = lightning.Trainer(max_steps=8, callbacks=[keeper], plugins=[ws.lightning.CheckpointIO()], **options)
    trainer.fit(module := Module(), loader(workers), ckpt_path=folder / "step=4.ckpt" if resumes else None)
    return module


def with_transformers(folder, workers, *, resumes):
    class Model(Recurrent):
        def forward(self, batch):
            return {"loss": loss_of(super().forward, batch)}

    options = {"fp16": True, "gradient_accumulation_steps": 2, "dataloader_num_workers": workers, "report_to": []}
    args = need("transformers").TrainingArguments(str(folder), max_steps=8, save_steps=2, learning_rate=0.01, **options)
    trainer = ws.transformers.Trainer(model := Model(0.3), args, train_dataset=[{"batch": row} for row in rows()])
    trainer.train(resume_from_checkpoint=str(folder / "checkpoint-4") if resumes else None)
    return model


def with_accelerate(folder, workers, *, resumes):
    loading = need("accelerate").DataLoaderConfiguration(use_stateful_dataloader=True, non_blocking=True)
    accelerator, model = ws.accelerate.Accelerator(mixed_precision="fp16", dataloader_config=loading), Recurrent(0.3)
    model, optimizer, data = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.01), loader(workers))
    if resumes:
        accelerator.load_state(folder)
    for epoch in range(2):
        for number, batch in enumerate(data):
            accelerator.backward(loss_of(model, batch))
            optimizer.step()
            optimizer.zero_grad()
            if (epoch, number, resumes) == (0, 3, False):
                accelerator.save_state(folder)
    return model


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("train", [with_lightning, with_transformers, with_accelerate])
def test_a_resume_in_float16_with_cudnns_dropout_is_exact(train, workers, tmp_path):
    saved = on_host(train(tmp_path, workers, resumes=False).state_dict())
    assert_same(on_host(train(tmp_path, workers, resumes=True).state_dict()), saved)
