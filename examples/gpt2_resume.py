"""Trains the real GPT-2 for a few AdamW steps, saves, and checks the next losses in a new process."""

import subprocess
import sys
import tempfile

import safetensors
import torch
import transformers

import warmstart as ws

NAME = "openai-community/gpt2"
model = transformers.AutoModelForCausalLM.from_pretrained(NAME).train()
tokens = transformers.AutoTokenizer.from_pretrained(NAME)(
    "A warm start is half the work.", return_tensors="pt"
).input_ids
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
state = {"model": model, "optim": optimizer, "rng": ws.RandomState()}


def step():
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


if len(sys.argv) > 1:
    ws.restore(state, sys.argv[1])
    print([step() for _ in range(3)])
    sys.exit()

with tempfile.TemporaryDirectory() as folder:
    path = f"{folder}/gpt2.safetensors"
    print("before the save: ", [step() for _ in range(3)])
    ws.save(state, path)
    with safetensors.safe_open(path, "pt") as file:
        for name, weight in model.named_parameters():
            assert torch.equal(file.get_tensor(f"model.{name}"), weight)
            assert torch.equal(file.get_tensor(f"optim.state.model.{name}.exp_avg"), optimizer.state[weight]["exp_avg"])
    going_on = str([step() for _ in range(3)])
    restored = subprocess.run(
        [sys.executable, __file__, path], stdout=subprocess.PIPE, text=True, check=True
    ).stdout.strip()
print("going on:        ", going_on)
print("in a new process:", restored)
sys.exit(restored != going_on)
