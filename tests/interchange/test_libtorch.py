import hashlib
import pathlib
import shutil
import subprocess

import numpy as np
import pytest
import torch
from support import ROOT, assert_same, missing, python
from torch import nn, optim

import warmstart as ws
from warmstart import libtorch

KINDS = {
    "SGD": {"lr": 0.05, "momentum": 0.9, "nesterov": True},
    "Adam": {"lr": 0.01, "amsgrad": True, "weight_decay": 0.1},
    "AdamW": {"lr": 0.01, "betas": (0.8, 0.95)},
    "Adagrad": {"lr": 0.05, "lr_decay": 0.01},
    "RMSprop": {"lr": 0.01, "momentum": 0.5, "centered": True},
    "LBFGS": {"lr": 0.1, "max_iter": 4, "history_size": 2},
}


@pytest.fixture(scope="module")
def cpp():
    """Build trainer.cpp against the wheel's LibTorch, once for each version of either."""
    source, wheel = pathlib.Path(__file__).with_name("trainer.cpp"), pathlib.Path(torch.__file__).parent
    digest = hashlib.sha256(source.read_bytes() + f"{torch.__version__}{wheel}".encode()).hexdigest()[:16]
    program = ROOT / f"build/trainer-{digest}"
    if not program.exists():
        if not shutil.which("g++"):
            missing("g++")
        program.parent.mkdir(exist_ok=True)
        folders = [
            f"-I{wheel}/include",
            f"-I{wheel}/include/torch/csrc/api/include",
            f"-L{wheel}/lib",
            f"-Wl,-rpath,{wheel}/lib",
        ]
        subprocess.run(
            ["g++", "-std=c++20", "-w", source, "-o", f"{program}.new", *folders, "-ltorch_cpu", "-lc10"], check=True
        )
        pathlib.Path(f"{program}.new").rename(program)

    def run(*args):
        done = subprocess.run([program, *map(str, args)], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    return run


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.unused = nn.Parameter(torch.ones(3))
        self.body = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.BatchNorm1d(6))
        self.head = nn.Linear(6, 2, bias=False)


def build(kind, **options):
    net = Net().double()
    groups = [{"params": list(net.body.parameters())}, {"params": [net.head.weight, net.unused]}]
    return net, getattr(optim, kind)(net.parameters() if kind == "LBFGS" else groups, **options)


def train(net, optimizer, steps):
    for step in steps:
        x = (torch.arange(32.0, dtype=torch.float64).square() + step).sin().view(8, 4)

        def closure(x=x):
            optimizer.zero_grad()
            loss = (net.head(net.body(x)) - x[:, :2].cos()).square().mean()
            loss.backward()
            return loss

        optimizer.step(closure)


def numbers(state):
    """Give an optimizer's state without the differences in how the two languages hold a number."""

    def plain(value):
        return (
            [plain(item) for item in value]
            if isinstance(value, list)
            else torch.as_tensor(value, dtype=torch.float64).tolist()
        )

    return {at: {key: plain(value) for key, value in each.items()} for at, each in state["state"].items() if each}


def close(weights, archive):
    with ws.open(archive) as opened:
        for name, tensor in weights.items():
            torch.testing.assert_close(opened.read(name), tensor, rtol=1e-6, atol=1e-8, check_dtype=False)


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_started_in_cpp_goes_on_in_python(kind, cpp, tmp_path):
    cpp(kind, "none", tmp_path / "half", 0, 4)
    cpp(kind, "none", tmp_path / "whole", 0, 8)
    net, optimizer = build(kind, lr=123.0)
    libtorch.restore(net, tmp_path / "half.model")
    libtorch.restore(optimizer, tmp_path / "half.optim")
    raw = torch.jit.load(tmp_path / "half.optim")
    key = getattr(getattr(raw.param_groups, "param_groups/0"), "params/0")
    for name, value in numbers(optimizer.state_dict())[0].items():
        assert numbers({"state": {0: {name: getattr(getattr(raw.state, key), name)}}})[0][name] == value
    assert numbers(ws.load(tmp_path / "half.optim")) == numbers(optimizer.state_dict())
    build(kind)[1].load_state_dict(ws.load(tmp_path / "half.optim"))
    train(net, optimizer, range(4, 8))
    close(net.state_dict(), tmp_path / "whole.model")


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_started_in_python_goes_on_in_cpp(kind, cpp, tmp_path):
    net, optimizer = build(kind, **{**KINDS[kind], "lr": KINDS[kind]["lr"] * 0.7})
    train(net, optimizer, range(4))
    libtorch.save(net, tmp_path / "half.model")
    libtorch.save(optimizer, tmp_path / "half.optim")
    cpp(kind, tmp_path / "half", tmp_path / "echo", 4, 0)
    assert numbers(ws.load(tmp_path / "echo.optim")) == numbers(optimizer.state_dict())
    cpp(kind, tmp_path / "half", tmp_path / "end", 4, 4)
    train(net, optimizer, range(4, 8))
    close(net.state_dict(), tmp_path / "end.model")


def test_an_lbfgs_whose_history_is_not_full_goes_to_cpp(cpp, tmp_path):
    net, optimizer = build("LBFGS", lr=0.1, max_iter=1, history_size=2)
    train(net, optimizer, range(2))
    libtorch.save(net, tmp_path / "half.model")
    libtorch.save(optimizer, tmp_path / "half.optim")
    cpp("LBFGS", tmp_path / "half", tmp_path / "end", 2, 6)
    train(net, optimizer, range(2, 8))
    close(net.state_dict(), tmp_path / "end.model")


OLD = {
    "SGD": ["momentum_buffers"],
    "Adam": ["step_buffers", "exp_average_buffers", "exp_average_sq_buffers", "max_exp_average_sq_buffers"],
    "Adagrad": ["sum_buffers", "step_buffers"],
    "RMSprop": ["square_average_buffers", "momentum_buffers", "grad_average_buffers"],
    "LBFGS": ["old_dirs", "old_stps"],
}


@pytest.mark.parametrize("kind", OLD)
def test_archives_from_before_1_5_are_read_as_cpp_reads_them(kind, cpp, tmp_path):
    shapes = [(57,)] if kind == "LBFGS" else [(6, 4), (6,), (6,), (6,)][: 4 if kind == "Adagrad" else 2]
    archive = {key: torch.rand(57, dtype=torch.float64) for key in ("d", "prev_flat_grad") if kind == "LBFGS"}
    archive |= {key: torch.tensor(0.5) for key in ("t", "H_diag", "prev_loss") if kind == "LBFGS"}
    archive |= {"iteration_": torch.tensor(3)} if kind == "SGD" else {}
    for key in OLD[kind]:
        archive[f"{key}/size"] = torch.tensor(len(shapes))
        for at, shape in enumerate(shapes):
            archive[f"{key}/{at}"] = (
                torch.tensor(3) if key == "step_buffers" else torch.rand(shape, dtype=torch.float64)
            )
    libtorch.save(archive, tmp_path / "old.optim")
    cpp(kind, tmp_path / "old", tmp_path / "new", 0, 0)
    ours, theirs = (numbers(ws.load(tmp_path / name)) for name in ("old.optim", "new.optim"))
    assert ours and ours == {at: theirs[at] for at in ours}
    net = Net().double()
    optimizer = getattr(optim, kind)(net.parameters() if kind == "LBFGS" else net.body.parameters(), **KINDS[kind])
    libtorch.restore(optimizer, tmp_path / "old.optim")
    assert numbers(optimizer.state_dict()) == ours and optimizer.param_groups[0]["lr"] == KINDS[kind]["lr"]


def test_an_option_that_the_other_side_lacks_is_named(path):
    for options in ({"maximize": True}, {"decoupled_weight_decay": True}):
        with pytest.raises(ws.UnsupportedError, match=next(iter(options))):
            libtorch.save(build("Adam", **options)[1], path)
    with pytest.raises(ws.UnsupportedError, match="no NAdam"):
        libtorch.save(build("NAdam")[1], path)
    libtorch.save(build("Adam")[1], path)
    with pytest.raises(ws.UnsupportedError, match="maximize"):
        libtorch.restore(build("Adam", maximize=True)[1], path)
    with pytest.raises(ws.MismatchError, match="2 groups"):
        libtorch.restore(optim.Adam(Net().parameters()), path)
    with pytest.raises(ws.MismatchError, match="state of Adam"):
        libtorch.restore(build("SGD")[1], path)


def test_writing_needs_no_torch_and_names_stay_text(path):
    name = '"] = Tensor\n  def é(self): pass #\\'
    code = """
        import sys, numpy
        sys.modules["torch"] = None
        from warmstart import libtorch
        libtorch.save({sys.argv[2]: numpy.ones(2)}, sys.argv[1])
    """
    python(code, path, name)
    assert_same(getattr(torch.jit.load(path), name), torch.from_numpy(np.ones(2)))
