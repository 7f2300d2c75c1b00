import shutil
import subprocess
import sys

import pytest
import torch
from support import ROOT, need

import warmstart as ws

pytestmark = pytest.mark.slow


def test_gpt2_trains_on_with_identical_losses():
    subprocess.run([sys.executable, ROOT / "examples/gpt2_resume.py"], check=True)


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
