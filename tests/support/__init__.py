"""Helpers that tests share."""

import contextlib
import dataclasses
import importlib
import io
import os
import pathlib
import struct
import subprocess
import sys
import tempfile
import textwrap
import time
from collections import deque

import numpy as np
import pytest

ROOT = pathlib.Path(__file__).parents[2]
_ONLY_IN_THE_SOAK = {"tensorboard", "gymnasium", "stable_baselines3", "datasets", "pandas", "litdata", "timm"}
is_in_a_quick_test = False


def missing(what):
    """A test dependency that is missing skips on a laptop, and fails in CI."""
    if os.environ.get("CI"):
        pytest.fail(f"{what} is needed in CI")
    pytest.skip(f"{what} is not available", allow_module_level=True)


def need(module):
    """What only `make soak` installs is refused to other tests, even where it happens to be there."""
    if is_in_a_quick_test and module.partition(".")[0] in _ONLY_IN_THE_SOAK:
        pytest.fail(f"`make test` does not install {module}, so mark this test as slow")
    try:
        return importlib.import_module(module)
    except ImportError:
        missing(module)


def slow(*values):
    """A case of a parametrized test that only `make soak` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


posix = pytest.mark.skipif(sys.platform == "win32", reason="needs what only POSIX has")


def gpus(count=1):
    """Mark a test that needs GPUs. It skips without them, in CI too."""
    return pytest.mark.skipif(need("torch").cuda.device_count() < count, reason=f"needs {count} GPU(s)")


def wait_until(is_so, seconds=180, explain=str):
    deadline = time.monotonic() + seconds
    while not is_so():
        assert time.monotonic() < deadline, explain()
        time.sleep(0.2)


def command(code, *args):
    return [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]


def environment(**extra):
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")])),
        **{key: str(value) for key, value in extra.items()},
    }


def python(code, *args, check=True, cwd=None, **env):
    """Run code in a new process."""
    done = subprocess.run(command(code, *args), capture_output=True, text=True, env=environment(**env), cwd=cwd)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def torchrun(ranks, *args, **env):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
    port = importlib.import_module("support.s3").free_port()
    return subprocess.run(
        [*launcher, f"--master-port={port}", *args], capture_output=True, text=True, env=environment(**env)
    )


def jax_hosts(count, *args):
    """Run a script as the processes of one jax.distributed job, which it joins from PORT, SIZE and RANK."""
    shared = {"PORT": importlib.import_module("support.s3").free_port(), "SIZE": count, "JAX_PLATFORMS": "cpu"}
    shared["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"
    with tempfile.TemporaryFile("w+") as log:
        hosts = [
            subprocess.Popen([sys.executable, *args], stderr=log, env=environment(RANK=rank, **shared))
            for rank in range(count)
        ]
        try:
            while None in (ends := [host.poll() for host in hosts]) and not any(ends):
                time.sleep(0.05)
        finally:
            for host in hosts:
                host.kill()
                host.wait()
        log.seek(0)
        assert not any(ends), log.read()[-6000:]


def start(code, *args, **env):
    pipe = subprocess.PIPE
    return subprocess.Popen(command(code, *args), stdin=pipe, stdout=pipe, text=True, env=environment(**env))


def cli(*args):
    """Run the command line in this process, and give its status, output and errors."""
    out, errors = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(errors), pytest.raises(SystemExit) as ended:
        importlib.import_module("warmstart.cli").main(list(map(str, args)))
    return ended.value.code, out.getvalue(), errors.getvalue()


def flip(path, offset, mask=0x10):
    with open(path, "r+b") as file:
        file.seek(offset, os.SEEK_SET if offset >= 0 else os.SEEK_END)
        byte = file.read(1)
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte[0] ^ mask]))


def resident_bytes():
    return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def on_host(tensors):
    return {name: tensor.detach().cpu() for name, tensor in tensors.items()}


def raw(tensor):
    """Give a torch tensor's values as bytes."""
    torch = sys.modules["torch"]
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    flat.view(tensor.shape).copy_(tensor.detach().resolve_conj().resolve_neg())
    return flat.view(torch.uint8).numpy().tobytes()


def assert_same(got, want, path="state"):
    """Compare trees bit for bit, and type for type."""
    assert type(got) is type(want), f"{path}: {type(got)} is not {type(want)}"
    torch = sys.modules.get("torch")
    if isinstance(want, np.ndarray) and want.dtype.kind in "OT":
        assert_same(got.tolist(), want.tolist(), path)
    elif isinstance(want, np.ndarray) and want.dtype.names:  # NumPy's own copies leave the padding undefined
        assert got.dtype == want.dtype, path
        assert_same([got[name] for name in want.dtype.names], [want[name] for name in want.dtype.names], path)
    elif isinstance(want, (np.ndarray, np.generic)):
        assert (got.dtype, got.shape, got.tobytes()) == (want.dtype, want.shape, want.tobytes()), path
    elif torch and isinstance(want, torch.Tensor):
        for name in ("dtype", "shape", "layout", "requires_grad"):
            assert getattr(got, name) == getattr(want, name), f"{path}: {name}"
        if want.is_quantized:
            assert torch.equal(got.int_repr(), want.int_repr()) and torch.equal(got.dequantize(), want.dequantize())
        else:
            assert raw(got.to_dense()) == raw(want.to_dense()), path
    elif isinstance(want, dict):
        assert_same(list(got), list(want), f"{path} keys")
        for (key, item), other in zip(want.items(), got.values()):
            assert_same(other, item, f"{path}.{key!r}")
    elif isinstance(want, (list, tuple, deque)):
        assert len(got) == len(want), path
        for at, (a, b) in enumerate(zip(got, want)):
            assert_same(a, b, f"{path}.{at}")
    elif dataclasses.is_dataclass(want):
        for field in dataclasses.fields(want):
            assert_same(getattr(got, field.name), getattr(want, field.name), f"{path}.{field.name}")
    elif isinstance(want, (float, complex)):
        assert struct.pack("dd", got.real, got.imag) == struct.pack("dd", want.real, want.imag), path
    else:
        assert got == want, path


def contents(folder):
    """Give the bytes of every file under a folder, by relative path."""
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
