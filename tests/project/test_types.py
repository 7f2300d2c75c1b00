"""What a user's own type checker and `help` see."""

import importlib
import inspect
import os
import re
import subprocess
import sys

import pytest
from support import ROOT

import warmstart as ws

MODULES = ["accelerate", "dcp", "keep", "libtorch", "lightning", "records", "testing", "transformers"]
PROGRAM = """
from dataclasses import dataclass
from typing import assert_type

import warmstart as ws

@ws.register_type
@dataclass
class State:
    step: int

def copy(source: ws.Location, globs: ws.Globs, rename: ws.Rename, show: ws.Progress, wait: ws.Timeout) -> None:
    ws.average([source], "mean", select=globs, rename=rename, progress=show)
    ws.save({"w": ws.Lazy("float32", [2], list)}, "file", timeout=wait)

assert_type(ws.restore(State(0), "file"), State)
assert_type(ws.Run("run", State(0), keep=ws.keep.last(1)).state, State)
assert_type(ws.open("file").tensors["w"], ws.TensorInfo)
reader: ws.Run = ws.Run("run")
names = ws.dcp.StorageReader, ws.lightning.CheckpointIO, ws.transformers.Trainer, ws.accelerate.Accelerator

ws.load("file", framework="pytorch")  # type: ignore[arg-type]
ws.keep.best("loss", mode="minimum")  # type: ignore[arg-type]
reader.loop(9, strct=False)  # type: ignore[call-overload]
for number, word in reader.loop(9, data=ws.Batches(["a"])):
    word.upper() * number
    word + 1  # type: ignore[operator]
ws.restor  # type: ignore[attr-defined]
ws.dcp.nothing  # type: ignore[attr-defined]

from warmstart.core.tree import Node

tree: Node = {"layers": [{"width": 3}], "names": ("a", None)}
stranger: Node = {"layers": [{"width": object()}]}  # type: ignore[dict-item]
"""


def test_a_users_program_passes_strict_mypy_and_its_mistakes_do_not(tmp_path):
    """Strict mypy also reports an ignore that is not needed."""
    (tmp_path / "program.py").write_text(PROGRAM)
    options = ["--strict", "--python-version=3.11", "--follow-imports=silent", tmp_path / "program.py"]
    done = subprocess.run(
        [sys.executable, "-m", "mypy", *options],
        capture_output=True,
        text=True,
        cwd=ROOT,
        env={**os.environ, "MYPYPATH": str(ROOT / "src")},
    )
    assert done.returncode == 0, done.stdout + done.stderr


def is_ours(value):
    return getattr(value, "__module__", "").startswith("warmstart") and (
        inspect.isclass(value) or inspect.isfunction(value)
    )


def faults_of(name, value, owner=None):
    text = inspect.getdoc(value) or ""
    if not text or text.startswith(f"{value.__name__}("):  # as a dataclass without one has
        yield f"{name} has no docstring"
    function = vars(value).get("__init__") if inspect.isclass(value) else value
    is_override = owner is not None and any(hasattr(base, value.__name__) for base in owner.__mro__[1:])
    if function is not None and not is_override and function.__code__.co_filename.endswith(".py"):
        text += inspect.getdoc(function) or ""
        for argument in inspect.signature(function, follow_wrapped=False).parameters.values():
            is_named = argument.kind not in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD)
            if is_named and argument.name not in ("self", "cls") and not re.search(rf"`{argument.name}\b", text):
                yield f"{name} does not explain {argument.name}"
    for member, method in vars(value).items() if inspect.isclass(value) else ():
        method = method.fget if isinstance(method, property) else getattr(method, "__func__", method)
        if not member.startswith("_") and inspect.isfunction(method) and is_ours(method):
            yield from faults_of(f"{name}.{member}", method, value)


@pytest.mark.parametrize("module", ["warmstart", *(f"warmstart.{name}" for name in MODULES)])
def test_every_public_name_explains_its_arguments(module):
    module = importlib.import_module(module)
    public = {name: getattr(module, name) for name in module.__all__}
    values = {name: value for name, value in public.items() if is_ours(value) and value is not ws.Pending}
    assert values and [fault for name, value in values.items() for fault in faults_of(name, value)] == []
