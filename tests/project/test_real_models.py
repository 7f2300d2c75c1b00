import shutil
import subprocess
import sys

import pytest
import torch
from support import ROOT, cli, need, torchrun
from support.models import assert_same_folder, run_of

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


@pytest.mark.parametrize("method", ["full", "lora"])
def test_smollm2_is_tuned_on_two_ranks_and_its_export_says_the_same(method, tmp_path):
    done = torchrun(2, ROOT / "examples/tune_and_release.py", tmp_path, method)
    assert done.returncode == 0 and "released:" in done.stdout, done.stdout + done.stderr
    assert cli("diff", tmp_path / "run", tmp_path / "release")[0] == 0


@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "openai-community/gpt2",
        "distilbert/distilgpt2",
        "google-t5/t5-small",
        "google-bert/bert-base-uncased",
        "sentence-transformers/all-MiniLM-L6-v2",
    ],
)
def test_a_folder_from_the_hub_fills_a_model_on_meta_and_is_exported_again(name, tmp_path):
    transformers, hub = need("transformers"), need("huggingface_hub")
    snapshot = hub.snapshot_download(name, allow_patterns=["*config.json", "model.safetensors"])
    config = transformers.AutoConfig.from_pretrained(snapshot)
    kind = getattr(transformers, "BertForPreTraining" if "bert-base" in name else config.architectures[0])
    theirs = kind.from_pretrained(snapshot, dtype=torch.float32)
    with torch.device("meta"):
        ours = kind(config).eval()
    ws.restore(ours, snapshot, cast="SmolLM2" in name)
    tokens = torch.arange(100, 120)[None]
    inputs = {"input_ids": tokens, **({"decoder_input_ids": tokens} if "t5" in name else {})}
    assert torch.equal(ours(**inputs)[0], theirs(**inputs)[0])

    ws.export(run_of(theirs, tmp_path / "run"), tmp_path / "ours")
    theirs.save_pretrained(tmp_path / "theirs")
    assert_same_folder(tmp_path / "ours", tmp_path / "theirs")
