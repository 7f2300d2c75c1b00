"""Tiny models of transformers, diffusers and peft, and what their own libraries write for them."""

import json
from pathlib import Path

import torch

import warmstart as ws
from support import need, raw

SMALL = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 64}
TOKENS = torch.arange(3, 11)[None]


def tiny(class_name="LlamaForCausalLM", seed=0, **settings):
    kind = getattr(need("transformers"), class_name)
    torch.manual_seed(seed)
    return kind(kind.config_class(**SMALL | settings)).eval()


def mixtral(seed=0):
    return tiny("MixtralForCausalLM", seed, num_key_value_heads=2, num_local_experts=4)


def unet(seed=0):
    torch.manual_seed(seed)
    blocks = {"down_block_types": ("AttnDownBlock2D",), "up_block_types": ("UpBlock2D",), "layers_per_block": 1}
    return need("diffusers").UNet2DModel(sample_size=8, block_out_channels=(8,), norm_num_groups=4, **blocks).eval()


def adapted(model, **options):
    """Every tensor of the adapter has moved, as by training."""
    peft = need("peft")
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 2, "lora_alpha": 6} | options))
    return trained(model).eval()


def trained(model):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return model


def run_of(model, folder, **more):
    with ws.Run(folder, {"model": model, **more}) as run:
        run.save(1)
    return folder


def logits(model):
    with torch.no_grad():
        return model(input_ids=TOKENS).logits


def loaded(kind, folder, **options):
    """Load a folder with its own library, which must find nothing amiss."""
    model, report = kind.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model.eval()


def contents(folder):
    """Give a folder's files as safetensors and JSON read them. A model card is no part of the model."""
    found = {}
    for path in sorted(Path(folder).rglob("*")):
        name = path.relative_to(folder).as_posix()
        if path.suffix == ".safetensors":
            with need("safetensors").safe_open(path, "pt") as file:
                found[name] = file.metadata()
                for key in file.keys():  # noqa: SIM118
                    tensor = file.get_tensor(key)
                    found[f"{name}:{key}"] = tensor.dtype, tuple(tensor.shape), raw(tensor)
        elif path.suffix == ".json":
            settings = json.loads(path.read_bytes())
            is_a_set = path.name == "adapter_config.json"  # which peft writes in any order
            found.update(
                {
                    f"{name}:{key}": sorted(item)
                    if is_a_set and key.endswith(("_modules", "_parameters")) and type(item) is list
                    else item
                    for key, item in settings.items()
                }
            )
        elif path.is_file() and path.name != "README.md":
            found[name] = path.read_bytes()
    return found


def assert_same_folder(ours, theirs):
    ours, theirs = contents(ours), contents(theirs)
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if ours[name] != theirs[name]] == []
