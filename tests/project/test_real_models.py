import shutil
import subprocess
import sys

import pytest
import torch
from support import ROOT, need
from support.restoring import suggested

import warmstart as ws

pytestmark = pytest.mark.slow


def test_gpt2_trains_on_with_identical_losses():
    subprocess.run([sys.executable, ROOT / "examples/gpt2_resume.py"], check=True)


def test_smollm2_is_served_through_a_feed_with_identical_logits():
    subprocess.run([sys.executable, ROOT / "examples/serve_while_training.py"], check=True)


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_model_converted_to_torch_and_back_gives_identical_logits(name, tmp_path):
    auto, hub = need("transformers").AutoModelForCausalLM, need("huggingface_hub")
    snapshot = hub.snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
    ws.convert(snapshot, tmp_path / "model.pt")
    ws.convert(tmp_path / "model.pt", tmp_path / "sharded", shard_bytes=100_000_000)
    shutil.copy(f"{snapshot}/config.json", tmp_path / "sharded")
    assert torch.load(tmp_path / "model.pt", weights_only=True).keys() == ws.open(snapshot).tensors.keys()
    logits = [
        auto.from_pretrained(folder)(torch.arange(100, 120)[None]).logits for folder in (snapshot, tmp_path / "sharded")
    ]
    assert torch.equal(*logits) and len(list((tmp_path / "sharded").glob("*.safetensors"))) > 2


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", {"cast": True}),
        ("openai-community/gpt2", {"rename": {"": "transformer"}, "ignore": ["*.attn.bias"]}),
    ],
)
def test_a_published_folder_restores_into_a_float32_model_with_one_call(name, options):
    transformers, hub = need("transformers"), need("huggingface_hub")
    auto, tokens = transformers.AutoModelForCausalLM, torch.arange(100, 120)[None]
    snapshot = hub.snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
    model = auto.from_config(transformers.AutoConfig.from_pretrained(snapshot), dtype=torch.float32).eval()
    assert ws.match(model, snapshot, **suggested(ws.match(model, snapshot))).fits
    ws.restore(model, snapshot, **options)
    assert torch.equal(model(tokens).logits, auto.from_pretrained(snapshot, dtype=torch.float32)(tokens).logits)
