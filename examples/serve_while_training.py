"""Trains the real SmolLM2 while a second process serves it through a feed, and compares their logits."""

import hashlib
import subprocess
import sys
import tempfile
import time

import torch
import transformers

import warmstart as ws

NAME, STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", 5
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
tokens = tokenizer("A server that is kept warm never has to load its weights twice.", return_tensors="pt").input_ids


def fingerprint(model):
    with torch.inference_mode():
        return hashlib.sha256(model(tokens).logits.float().numpy().tobytes()).hexdigest()[:16]


def served_model():
    return transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16).eval()


def serve(feed):
    model = served_model()
    subscriber = ws.Subscriber(feed, model)
    while subscriber.version != STEPS:
        if subscriber.fetch() is None:  # a server would go on answering requests during this download
            time.sleep(0.05)
        else:
            subscriber.update()
            print(subscriber.version, fingerprint(model), flush=True)


def train(feed, answers):
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), 2e-6)
    reference, seen = served_model(), set()
    with ws.Publisher(feed, model, dtype="bfloat16") as publisher:
        for step in range(1, STEPS + 1):
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            publisher.publish(step)

            reference.load_state_dict(model.state_dict())  # torch's own rounding
            wanted, answer = f"{step} {fingerprint(reference)}", answers.readline().strip()
            with ws.open(feed) as version:
                print(f"trainer {wanted}, server {answer}, {version.details['stored_bytes'] / 1e6:.1f} MB sent")
            seen.add(wanted.split()[1])
            if answer != wanted:
                sys.exit("the logits differ")
    if len(seen) < STEPS:
        sys.exit("the training changed nothing")


if len(sys.argv) > 1:
    serve(sys.argv[1])
else:
    with tempfile.TemporaryDirectory() as folder:
        server = subprocess.Popen([sys.executable, __file__, folder], stdout=subprocess.PIPE, text=True)
        try:
            train(folder, server.stdout)
        finally:
            server.kill()
