"""Trains a small model twice: once unbroken, and once killed midway and resumed in a new process.

Then `warmstart check` tries a script that forgets a part of its state, and the same script once that is mended.
"""

import os
import pathlib
import signal
import subprocess
import sys
import tempfile

STEPS, KILLED_AT = 40, 27
# In NumPy, since a check starts its script three times, and torch takes seconds to import.
SCRIPT = """\
import numpy as np
import warmstart as ws

weights, rng = np.zeros(16), np.random.default_rng(0)
with ws.Run("runs/fit", {STATE}, every=10) as run:
    for step in run.loop(1_000_000):
        inputs = rng.normal(size=(64, 16))
        weights -= 0.01 * inputs.T @ (inputs @ weights - inputs.sum(1)) / 64
"""


def train(folder, killed_at):
    import torch

    import warmstart as ws

    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(16, 256), torch.nn.GELU(), torch.nn.Dropout(0.1), torch.nn.Linear(256, 1)
    )
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    state = {"model": model, "optim": optimizer, "sched": scheduler}

    with ws.Run(folder, state, every=10, keep=ws.keep.last(3)) as run:
        for step in run.loop(STEPS):
            if step == killed_at:
                os.kill(os.getpid(), signal.SIGKILL)
            inputs = torch.randn(64, 16)
            loss = (model(inputs) - inputs.sin().sum(1, keepdim=True)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            print(step + 1, repr(loss.item()), flush=True)
            run.note(loss=loss)


def losses(folder, killed_at=-1):
    done = subprocess.run([sys.executable, __file__, folder, str(killed_at)], stdout=subprocess.PIPE, text=True)
    if done.returncode and killed_at < 0:
        sys.exit("the training job failed")
    return dict(line.split() for line in done.stdout.splitlines())


def kill_and_resume():
    with tempfile.TemporaryDirectory() as folder:
        unbroken = losses(f"{folder}/unbroken")
        print(
            f"A job is killed with SIGKILL after step {len(losses(f'{folder}/run', KILLED_AT))}. It leaves:\n",
            flush=True,
        )
        subprocess.run([sys.executable, "-m", "warmstart", "ls", f"{folder}/run"], check=True)
        resumed = losses(f"{folder}/run")
    print(f"\nA new process resumes it.\n\n{'step':6}{'unbroken loss':24}resumed loss")
    for step in list(resumed)[::4]:
        print(f"{step:6}{unbroken[step]:24}{resumed[step]}")
    if not 0 < len(resumed) < STEPS or any(unbroken[step] != loss for step, loss in resumed.items()):
        sys.exit("the resumed job differs from the unbroken one")
    print(f"\nAll {len(resumed)} losses after the resume are identical, bit for bit.")


def check(state, expected_status):
    print("$ warmstart check -- python train.py", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, "train.py").write_text(SCRIPT.replace("STATE", state))
        command = [sys.executable, "-m", "warmstart", "check", "--", sys.executable, "train.py"]
        if subprocess.run(command, cwd=folder).returncode != expected_status:
            sys.exit("the check has not come out as it should")


def main():
    kill_and_resume()
    print("\nDoes this script resume exactly too?\n\n" + SCRIPT.replace("STATE", '"weights": weights'))
    check('"weights": weights', expected_status=1)
    print('\nWith "rng": rng added to its state:\n')
    check('"weights": weights, "rng": rng', expected_status=0)


if __name__ == "__main__":
    train(sys.argv[1], int(sys.argv[2])) if len(sys.argv) > 1 else main()
