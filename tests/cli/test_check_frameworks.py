"""`warmstart check` with torch, JAX, ranks and the trainers. Each test starts one of them three times."""

import os
import subprocess
import sys

import pytest
from support import contents, need
from support.checking import check, torchrun, write

pytestmark = pytest.mark.slow

TORCH = """
import copy, os, torch
import warmstart as ws

torch.manual_seed(0)
data = torch.randn(40, 4)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
loader = torch.utils.data.DataLoader(data, batch_size=4, shuffle=True)
state = {"model": model, "optim": optimizer}

def train(batch, model=model):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    need("torch")
    monkeypatch.chdir(tmp_path)


def test_a_compiled_model_that_accumulates_is_exact():
    script = """
        compiled = torch.compile(model, backend="eager")
        with ws.Run("run", state, every=1000) as run:
            for step in run.loop(10**6):
                compiled(torch.randn(4, 4)).square().mean().backward()
                if step % 16 == 15:
                    optimizer.step()
                    optimizer.zero_grad()
    """
    found = check(TORCH, script, status=0)
    assert found["saved_at"] > 16 and found["saved_at"] % 16 and not found["notes"]


def test_a_loaders_position_is_named():
    script = """
        with ws.Run("run", state) as run:
            for step, batch in zip(run.loop(10), loader):
                train(batch)
    """
    assert "the data loader `loader`" in check(TORCH, script, status=1)["causes"][0]


def test_a_loader_that_is_the_loops_data_is_exact():
    script = """
        with ws.Run("run", state) as run:
            for step, batch in run.loop(100, data=torch.utils.data.DataLoader(data, 4, True, num_workers=1)):
                train(batch)
    """
    check(TORCH, script, status=0)


@pytest.mark.slow
def test_a_stateful_loader_is_exact():
    need("torchdata")
    script = """
        from torchdata.stateful_dataloader import StatefulDataLoader

        loader = state["data"] = StatefulDataLoader(data, batch_size=4, shuffle=True, num_workers=1)

        def batches():
            while True:
                yield from loader

        with ws.Run("run", state) as run:
            for step, batch in zip(run.loop(100), batches()):
                train(batch)
    """
    check(TORCH, script, status=0)


def test_a_seed_that_is_set_after_the_resume_is_named():
    script = """
        with ws.Run("run", state) as run:
            steps = run.loop(100)
            torch.manual_seed(1)
            for step in steps:
                train(data)
    """
    assert check(TORCH, script, status=1)["causes"][0].startswith("torch's global generator came back, but")


@pytest.mark.parametrize(("arguments", "names"), [("", ["ema"]), ("leave_out=[ema]", [])])
def test_an_average_is_missed_unless_it_is_left_out(arguments, names):
    script = f"""
        ema = torch.optim.swa_utils.AveragedModel(model)
        with ws.Run("run", state, {arguments}) as run:
            for step in run.loop(100):
                train(data)
                ema.update_parameters(model)
    """
    assert check(TORCH, script, status=len(names))["names"] == names


@pytest.mark.parametrize(("noise", "status"), [("torch.default_generator", 0), ("own", 1)])
def test_ranks_under_torchrun(noise, status):
    script = f"""
        torch.distributed.init_process_group("gloo")
        own = torch.Generator().manual_seed(torch.distributed.get_rank())
        parallel = state["model"] = torch.nn.parallel.DistributedDataParallel(model)
        with ws.Run("run", state, group=torch.distributed.group.WORLD) as run:
            for step in run.loop(100):
                train(torch.randn(4, 4, generator={noise}), parallel)
        open("exported", "w")
    """
    found = check(TORCH, script, status=status, launcher=torchrun())
    assert (found["ranks"], found["causes"]) == ([0, 1] * status, ["the generator `own` is not in the state."] * status)
    assert os.listdir() == ["train.py"]


def test_a_sharded_model_under_torchrun():
    script = """
        from torch.distributed.fsdp import fully_shard

        torch.distributed.init_process_group("gloo")
        fully_shard(model, mesh=torch.distributed.device_mesh.init_device_mesh("cpu", (2,)))
        optimizer = state["optim"] = torch.optim.Adam(model.parameters())
        with ws.Run("run", state, group=torch.distributed.group.WORLD) as run:
            for step in run.loop(100):
                train(torch.randn(4, 4))
    """
    check(TORCH, script, status=0, launcher=torchrun())


@pytest.mark.parametrize("saves_the_key", [True, False])
def test_jax_whose_state_is_assigned_only_for_a_save(saves_the_key):
    need("jax")
    script = f"""
        import jax
        import warmstart as ws

        step_of = jax.jit(lambda w, key: w + jax.random.normal(key, w.shape))
        w, key = jax.numpy.zeros((3, 2)), jax.random.key(0)
        state = lambda: {{"w": w, "key": key}} if {saves_the_key} else {{"w": w}}
        with ws.Run("run", state(), every=1000) as run:
            start = run.resume()
            w, key = run.state["w"], run.state.get("key", key)
            for step in range(start, 10**6):
                key, used = jax.random.split(key)
                w = step_of(w, used)
                if run.due(step + 1):
                    run.state = state()
                    run.save(step + 1)
    """
    found = check(script, status=0 if saves_the_key else 1)
    assert found["causes"][:1] == ([] if saves_the_key else ["the generator `key` is not in the state."])


TRAINERS = {
    "accelerate": """
        from warmstart.accelerate import Accelerator

        accelerator = Accelerator(cpu=True)
        model, optimizer = accelerator.prepare(model, optimizer)
        start = 0
        if os.path.isdir("out") and (names := sorted(name for name in os.listdir("out") if "step" in name)):
            accelerator.load_state(f"out/{names[-1]}")
            start = torch.load(f"out/{names[-1]}/progress.pt")
        for step in range(start, 30):
            train(noisy(data), model)
            if step % 5 == 4:
                accelerator.save_state(f"out/step_{step + 1:03}")
                torch.save(step + 1, f"out/step_{step + 1:03}/progress.pt")
    """,
    "accelerate, naming automatically": """
        import contextlib
        from accelerate.utils import ProjectConfiguration
        from warmstart.accelerate import Accelerator

        project = ProjectConfiguration("out", automatic_checkpoint_naming=True, total_limit=1)
        accelerator = Accelerator(cpu=True, project_config=project)
        model, optimizer = accelerator.prepare(model, optimizer)
        with contextlib.suppress(FileNotFoundError):
            accelerator.load_state()
        for step in range(5 * project.iteration, 30):
            train(noisy(data), model)
            if step % 5 == 4:
                accelerator.save_state()
    """,
    "Fabric": """
        import lightning
        from warmstart.lightning import CheckpointIO

        fabric = lightning.Fabric(accelerator="cpu", plugins=[CheckpointIO()])
        model, optimizer = fabric.setup(model.eval(), optimizer)
        state = {"model": model, "optim": optimizer, "step": 0}
        if os.path.exists("out/last.ckpt"):
            fabric.load("out/last.ckpt", state)
        for state["step"] in range(state["step"] + 1, 31):
            torch.manual_seed(state["step"])
            train(noisy(data), model)
            if state["step"] % 5 == 0:
                fabric.save("out/last.ckpt", state)
    """,
    "Lightning": """
        import lightning
        from warmstart.lightning import CheckpointIO

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = model

            def training_step(self, batch):
                return self.net(noisy(batch)).square().mean()

            def configure_optimizers(self):
                return optimizer

        keeper = lightning.pytorch.callbacks.ModelCheckpoint("out", save_last=True)
        trainer = lightning.Trainer(max_epochs=3, callbacks=[keeper], plugins=[CheckpointIO()], accelerator="cpu")
        trainer.fit(Model(), loader, ckpt_path="out/last.ckpt" if os.path.exists("out/last.ckpt") else None)
    """,
    "transformers": """
        import transformers
        from warmstart.transformers import Trainer

        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.net = model

            def forward(self, x):
                return {"loss": self.net(noisy(x)).square().mean()}

        arguments = transformers.TrainingArguments("out", max_steps=30, use_cpu=True, gradient_accumulation_steps=2)
        trainer = Trainer(Model(), arguments, train_dataset=[{"x": row} for row in data])
        trainer.train(resume_from_checkpoint=os.path.isdir("out/checkpoint-30") or None)
    """,
}


def trainer_script(trainer, generator):
    need(trainer.partition(",")[0].lower().replace("fabric", "lightning"))
    noise = f"own = torch.Generator()\nnoisy = lambda x: x + torch.randn(x.shape, generator={generator})"
    return TORCH, noise, TRAINERS[trainer], "open('exported', 'w')"


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_trainer_is_exact_and_its_finished_job_is_not_touched(trainer, tmp_path):
    script = trainer_script(trainer, "torch.default_generator")
    write(*script)
    subprocess.run([sys.executable, "train.py"], check=True, capture_output=True)
    os.remove("exported")
    before = contents(tmp_path), sorted(tmp_path.rglob("*"))
    assert check(*script, status=0)["notes"] == []
    assert (contents(tmp_path), sorted(tmp_path.rglob("*"))) == before


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_trainer_that_lacks_a_generator_is_not_exact_and_makes_no_folder(trainer):
    found = check(*trainer_script(trainer, "own"), status=1)
    assert found["causes"] == ["the generator `own` is not in the state."] and len(found["durations_s"]) == 3
    assert os.listdir() == ["train.py"]
