"""A Trainer resumes with every weight that it trains, or not at all."""

import shutil

import pytest
import torch
from integrations.jobs import transformers_job
from support import assert_same, need

import warmstart as ws

transformers, peft = need("transformers"), need("peft")
pytestmark = pytest.mark.filterwarnings("ignore")


class Layers(torch.nn.Module):
    def __init__(self, names, frozen=(), tied=False):
        super().__init__()
        self.layers = torch.nn.ModuleDict({name: torch.nn.Linear(2, 2) for name in names})
        for name in frozen:
            self.layers[name].requires_grad_(False)
        if tied:
            self.layers["b"].weight = self.layers["a"].weight

    def forward(self, x):
        for layer in self.layers.values():
            x = layer(x)
        return {"loss": x.square().mean()}


def train(folder, model, kind=None, resume=None, **options):
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True}
    args = transformers.TrainingArguments(str(folder), max_steps=4, save_steps=2, **quiet, **options)
    trainer = (kind or ws.transformers.Trainer)(model, args, train_dataset=[{"x": torch.ones(2)}] * 32)
    trainer.train(resume and str(folder / "checkpoint-2"))
    return model.state_dict()


@pytest.mark.parametrize("is_ours", [True, False])
@pytest.mark.parametrize(("names", "lost"), [("xyz", "x"), ("ayz", "y"), ("abz", "z")])
def test_weights_under_other_names_are_refused(names, lost, is_ours, tmp_path):
    train(tmp_path, Layers("abc"), None if is_ours else transformers.Trainer)
    with pytest.raises(ws.MismatchError, match=f"no weights for layers.{lost}.weight.+which the model lacks"):
        train(tmp_path, Layers(names), resume=True)


def test_weights_that_the_checkpoint_lacks_are_refused_with_no_optimizer_to_tell(tmp_path):
    train(tmp_path, Layers("a"), save_only_model=True)
    with pytest.raises(ws.MismatchError, match="no weights for layers.b.weight"):
        train(tmp_path, Layers("abc"), resume=True, save_only_model=True)


def test_a_subclass_that_wraps_the_loading_does_not_resume_with_none_of_the_weights(tmp_path):
    class Wrapping(ws.transformers.Trainer):
        def _load_from_checkpoint(self, *args):
            super()._load_from_checkpoint(*args)

    train(tmp_path, Layers("a"))
    with pytest.raises(ws.MismatchError, match="no weights for layers.x.weight"):
        train(tmp_path, Layers("x"), Wrapping, resume=True)


@pytest.mark.parametrize("options", [{"frozen": "ab"}, {"tied": True}], ids=str)
def test_a_checkpoint_without_frozen_weights_or_a_ties_second_name_resumes(options, tmp_path):
    class Sparing(ws.transformers.Trainer):
        def _save(self, output_dir, state_dict=None):
            trained = {name: each.detach() for name, each in self.model.named_parameters() if each.requires_grad}
            super()._save(output_dir, trained)

    def model():
        torch.manual_seed(0)
        return Layers("abc", **options)

    unbroken = train(tmp_path, model(), Sparing)
    assert_same(train(tmp_path, model(), Sparing, resume=True), unbroken)


def lora(name="default", **options):
    config = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True, **options)
    return lambda model: peft.get_peft_model(model, config, adapter_name=name)


def prompted(kind):
    return lambda model: peft.get_peft_model(model, kind(task_type="CAUSAL_LM", num_virtual_tokens=2))


QUICK = ("tied", "whole modules", "prompt")
SOUND = {
    "tied": lambda: lambda model: model,
    "named": lambda: lora("mine"),
    "whole modules": lambda: lora(modules_to_save=["ln_f", "lm_head"], use_dora=True),
    "biases": lambda: lora(bias="all"),
    "tokens": lambda: lora(trainable_token_indices=[1, 2]),
    "prompt": lambda: prompted(peft.PromptTuningConfig),
    "prefix": lambda: prompted(peft.PrefixTuningConfig),
}


@pytest.mark.parametrize("kind", [key if key in QUICK else pytest.param(key, marks=pytest.mark.slow) for key in SOUND])
def test_tied_weights_and_adapters_resume_from_the_stock_trainers_folder(kind, tmp_path):
    unbroken = transformers_job(tmp_path, ours=False, steps=4, change=SOUND[kind]())
    shutil.rmtree(tmp_path / "checkpoint-4")
    assert_same(transformers_job(tmp_path, steps=4, change=SOUND[kind]()), unbroken)


@pytest.mark.parametrize(
    ("saved", "live"),
    [
        (lora(target_modules=["c_attn"]), lora(target_modules=["c_fc"])),
        (lora("one"), lora("other")),
        (lambda model: model, lora()),
    ],
    ids=["other layers", "another name", "no adapter"],
)
def test_an_adapter_that_the_checkpoint_lacks_is_refused(saved, live, tmp_path):
    transformers_job(tmp_path, steps=2, change=saved)
    with pytest.raises(ws.MismatchError, match="no weights for .+lora_A"):
        transformers_job(tmp_path, steps=4, change=live)
