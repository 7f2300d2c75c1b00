"""`load_from_checkpoint`, beside Lightning's own method on Lightning's own file."""

import dataclasses

import pytest
import torch
from support import assert_same, need

import warmstart as ws

lightning, omegaconf = need("lightning"), need("omegaconf")
pytestmark = pytest.mark.filterwarnings("ignore")


@dataclasses.dataclass
class Sizes:
    width: int
    rates: tuple = (0.1, 0.2)


class Module(lightning.LightningModule):
    def __init__(self, config, activation=torch.nn.Tanh):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Sequential(torch.nn.Linear(2, config.width), activation())

    def training_step(self, batch):
        return self.net(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Data(lightning.LightningDataModule):
    def __init__(self, rows=1):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(self.hparams.rows, 2))


def saved(folder, module, ours=True):
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    trainer = lightning.Trainer(max_steps=1, accelerator="cpu", plugins=[ws.lightning.CheckpointIO()] * ours, **quiet)
    trainer.fit(module, Data(rows=3))
    trainer.save_checkpoint(folder / "model.ckpt")
    return folder / "model.ckpt"


@pytest.mark.parametrize("ours", [True, False])
@pytest.mark.parametrize("config", [Sizes(3), omegaconf.OmegaConf.create({"a": [1, {"b": 3}], "width": "${a.1.b}"})])
def test_a_module_comes_back_with_its_kind_of_config(config, ours, tmp_path):
    model = ws.lightning.load_from_checkpoint(Module, saved(tmp_path, module := Module(config), ours))
    assert type(model.hparams.config) is type(config) and model.hparams.config == config
    assert_same(model.state_dict(), module.state_dict())


@pytest.mark.parametrize("ours", [True, False])
def test_code_that_is_not_the_default_must_be_passed(ours, tmp_path):
    path = saved(tmp_path, Module(Sizes(3), torch.nn.ReLU), ours)
    with pytest.raises(ws.UnsupportedError, match="activation=..."):
        ws.lightning.load_from_checkpoint(Module, path)
    model = ws.lightning.load_from_checkpoint(Module, path, activation=torch.nn.ReLU)
    assert isinstance(model.net[1], torch.nn.ReLU)


def test_a_data_module_has_its_own_hyperparameters(tmp_path):
    assert ws.lightning.load_from_checkpoint(Data, saved(tmp_path, Module(Sizes(3)))).hparams.rows == 3
