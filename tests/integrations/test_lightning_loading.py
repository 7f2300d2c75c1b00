"""`load_from_checkpoint`, beside Lightning's own method on Lightning's own file."""

import argparse
import dataclasses
import enum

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
    activation: type = torch.nn.ReLU
    scale = 1.0

    def __post_init__(self):
        self.scale = 1 / self.width


class Phase(enum.Enum):
    EARLY, LATE = 1, 2


class Name(str):
    pass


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


def saved(folder, module, ours=True, resume=None):
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    trainer = lightning.Trainer(max_steps=1, accelerator="cpu", plugins=[ws.lightning.CheckpointIO()] * ours, **quiet)
    trainer.fit(module, Data(rows=3), ckpt_path=resume)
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


@pytest.mark.parametrize("ours", [True, False])
def test_a_dataclass_keeps_what_its_post_init_made(ours, tmp_path):
    assert (
        ws.lightning.load_from_checkpoint(Module, saved(tmp_path, Module(Sizes(4)), ours)).hparams.config.scale == 0.25
    )


def test_enums_as_keys_and_a_subclass_of_str_equal_what_was_saved(tmp_path):
    config = argparse.Namespace(width=3, rates={Phase.LATE: 0.5}, phases={Phase.EARLY}, name=Name("resnet"))
    assert ws.lightning.load_from_checkpoint(Module, saved(tmp_path, Module(config))).hparams.config == config


def test_code_deep_in_a_hyperparameter_must_be_passed(tmp_path):
    path = saved(tmp_path, Module(Sizes(3, activation=torch.nn.GELU)))
    with pytest.raises(ws.UnsupportedError, match="config=..."):
        ws.lightning.load_from_checkpoint(Module, path)


class WithHooks(Module):
    extra = None

    def on_save_checkpoint(self, checkpoint):
        checkpoint["extra"] = self.extra

    def on_load_checkpoint(self, checkpoint):
        self.extra = checkpoint["extra"]

    def configure_optimizers(self):
        schedule = torch.optim.lr_scheduler.StepLR(optimizer := super().configure_optimizers(), 1)
        schedule.helper = min
        return [optimizer], [schedule]


@pytest.mark.parametrize("ours", [True, False])
def test_a_hook_gets_its_own_types_back_and_a_scheduler_keeps_its_code(ours, tmp_path):
    first, second = WithHooks(Sizes(3)), WithHooks(Sizes(3))
    first.extra = [Phase.LATE, Sizes(2), omegaconf.OmegaConf.create({"a": 1})]
    saved(tmp_path, second, resume=saved(tmp_path, first, ours))
    assert second.extra == first.extra and isinstance(second.extra[2], omegaconf.DictConfig)
    assert second.lr_schedulers().helper is min


def test_what_a_hook_cannot_get_back_is_named(tmp_path):
    (module := WithHooks(Sizes(3))).extra = {"function": min}
    path = saved(tmp_path, module)
    with pytest.warns(UserWarning, match="extra.function come back as Opaque"):
        saved(tmp_path, WithHooks(Sizes(3)), resume=path)
