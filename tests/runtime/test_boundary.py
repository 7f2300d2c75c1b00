"""Only `runtime/` touches the whole process."""

import ast
import re

import pytest
from support import ROOT

SOURCE = ROOT / "src/warmstart"
EFFECTS = re.compile(
    r"""(atexit|faulthandler)\..*
    | os\.(_exit|abort|register_at_fork|fork|chdir|umask|nice|putenv|unsetenv|sched_setaffinity)
    | os\.environ\.(update|setdefault|pop|clear)
    | signal\.(signal|siginterrupt|pthread_sigmask|set_wakeup_fd|alarm|setitimer|raise_signal)
    | gc\.(disable|enable|freeze|set_threshold|get_objects|callbacks)
    | sys\.(set\w+|addaudithook|meta_path|path)
    | threading\.(_register_atexit|set\w+|stack_size)
    | warnings\.(catch_warnings|simplefilter|filterwarnings)
    | (resource\.setrlimit|logging\.basicConfig|copyreg\.pickle|numpy\.seterr)
    | torch\.(set_\w+|use_deterministic_algorithms)
    | .*\.(f_locals|add_safe_globals|register_(optimizer|module)_\w+_hook)
    | setattr | delattr""",
    re.VERBOSE,
)
ALLOWED = {
    "cli/output.py": {"warnings.catch_warnings", "warnings.showwarning ="},  # a command has its process to itself
    "core/storage.py": {"setattr"},  # on its own objects
    "frameworks/rng.py": {"torch.set_rng_state"},  # which is what the user restores
    "frameworks/torch/metrics.py": {"setattr"},  # on the metric that is restored
    "lightning/deepspeed.py": {"setattr"},  # on the optimizer that is restored
    "lightning/resuming.py": {"os.environ.pop", "os.environ[GLOBAL_SEED] ="},  # a part of the random state
    "transformers/trainer.py": {"setattr"},  # on its own trainer's arguments
}


def effects_in(code):
    """Name the calls that reach the whole process, and the assignments into what other libraries hold."""
    nodes, imported, found = list(ast.walk(ast.parse(code))), {}, set()
    for node in nodes:
        if isinstance(node, ast.Import):
            imported |= {each.asname: each.name for each in node.names if each.asname}
            imported |= {(top := each.name.split(".")[0]): top for each in node.names if not each.asname}
        elif isinstance(node, ast.ImportFrom) and not node.module.startswith("warmstart"):
            imported |= {each.asname or each.name: f"{node.module}.{each.name}" for each in node.names}
    for node in nodes:
        if isinstance(node, (ast.Name, ast.Attribute, ast.Subscript)):
            first, rest = re.match(r"(?s)(\w*)(.*)", ast.unparse(node)).groups()
            name = imported.get(first, first) + rest
            if EFFECTS.fullmatch(name):
                found.add(name)
            elif rest and first in imported and not isinstance(node.ctx, ast.Load) and "(" not in name:
                found.add(f"{name} =")
    return found


def test_no_effect_on_the_process_lies_outside_runtime():
    files = {path.relative_to(SOURCE).as_posix(): path for path in SOURCE.rglob("*.py")}
    found = {name: effects_in(path.read_text()) for name, path in files.items() if not name.startswith("runtime/")}
    assert [(name, effect) for name in found for effect in found[name] - ALLOWED.get(name, set())] == []


@pytest.mark.parametrize(
    "code",
    [
        "import atexit; atexit.register(print)",
        "from os import _exit as leave; leave(1)",
        "import os; os.environ['A'] = '1'",
        "import torch.nn; torch.nn.Module.to = None",
        "from multiprocessing import Process; Process.start = None",
        "import sys; sys.modules['a'].b = None",
        "frame.f_locals['state']",
        "setattr(kind, name, method)",
    ],
)
def test_the_search_finds_an_effect(code):
    assert effects_in(code)
