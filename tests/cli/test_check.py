"""`warmstart check`, on NumPy scripts, which start quickly. test_check_frameworks.py has the others."""

import os
import sys

import numpy as np
import pytest
from support import contents
from support.checking import check, write
from support.commands import run

import warmstart as ws

slow = pytest.mark.slow

SETUP = """
import numpy as np
import warmstart as ws

rng = np.random.default_rng(0)
w = np.random.randn(3, 2)
state = {"w": w, "rng": rng}

def train():
    w[:] += rng.normal(size=w.shape)
"""
LOOPS = {
    "loop": """
        with ws.Run("run", state, every=100, mirror="mirror") as run:
            for step in run.loop(STEPS):
                train()
            open("exported", "w")
    """,
    "due": """
        run = ws.Run("run", state, every=4)
        try:
            for step in range(run.resume(), STEPS):
                train()
                if run.due(step + 1):
                    rng.normal()  # as an evaluation may
                    run.save(step + 1)
        finally:
            open("exported", "w")
    """,
    "save": """
        def fit(run):
            for step in range(run.resume(), STEPS):
                train()
                if step % 2:
                    run.save(step + 1)

        fit(ws.Run("run", state))
        open("exported", "w")
    """,
    "epochs": """
        with ws.Run("run", state) as run:
            for epoch in range(STEPS // 2):
                for step in run.loop(2 * epoch + 2):
                    train()
        open("exported", "w")
    """,
}
QUICK = [("loop", 10**6), ("due", 6)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def loop(body="train()", before="", arguments=""):
    return f"{before}\nwith ws.Run('run', state, {arguments}) as run:\n    for step in run.loop(10**6):\n        {body}"


def real_run(name="run", steps=5):
    with ws.Run(name, {"w": np.full((3, 2), 7.0), "rng": np.random.default_rng(0)}, every=1) as real:
        list(real.loop(steps))


@pytest.mark.parametrize(
    ("shape", "steps"),
    [
        pytest.param(shape, steps, marks=() if (shape, steps) in QUICK else slow)
        for shape in LOOPS
        for steps in (6, 10**6)
    ],
)
def test_a_sound_script_is_exact_and_leaves_nothing_behind(shape, steps):
    found = check(SETUP, f"STEPS = {steps}", LOOPS[shape], status=0)
    assert (found["notes"], len(found["durations_s"])) == ([], 3)
    assert os.listdir() == ["train.py"]


@pytest.mark.parametrize("shape", [pytest.param(shape, marks=() if shape == "save" else slow) for shape in LOOPS])
def test_a_generator_that_is_not_in_the_state_is_named(shape):
    found = check(SETUP, "STEPS = 40; del state['rng']", LOOPS[shape], status=1)
    assert found["step"] == found["saved_at"] + (2 if shape == "save" else 1)
    assert (found["names"], found["causes"]) == (["w"], ["the generator `rng` is not in the state."])


def test_a_batch_that_is_fetched_a_step_ahead_is_named():
    found = check(SETUP, loop("w += ahead; ahead = rng.normal(size=2)", before="ahead = rng.normal(size=2)"), status=1)
    assert "`ahead`" in found["causes"][0]


def test_a_shell_wrapper_goes_no_further_and_a_finished_run_is_not_touched(tmp_path):
    real_run()
    write(SETUP, "STEPS = 5", LOOPS["loop"])
    before, changed = contents(tmp_path), os.stat("run").st_mtime_ns
    said = run("check", "--", "sh", "-c", f"{sys.executable} train.py; touch uploaded")
    assert said.startswith("exact: a resume from step")
    assert (contents(tmp_path), os.stat("run").st_mtime_ns) == (before, changed)


def test_data_that_no_seed_fixes_is_not_right_merely_through_the_checks_own():
    data = "import numpy as np\ndata = np.random.randn(5)"  # before warmstart is imported
    found = check(data, SETUP, loop("w += data[step % 5]"), status=1)
    assert found["causes"][0].startswith("`data` (ndarray) is not in the state, and each start makes it differently")


@slow
def test_the_order_of_a_set_is_not_right_merely_through_the_checks_own_seed(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    found = check(
        SETUP, loop("w += ord(letters[step % 26])", "letters = list(set(map(chr, range(97, 123))))"), status=1
    )
    assert "`letters`" in found["causes"][0]


@slow
def test_a_wrapper_that_replaces_the_path_still_gets_a_scratch_folder():
    write(SETUP, loop())
    run("check", "--", "env", "PYTHONPATH=.", sys.executable, "train.py")
    assert os.listdir() == ["train.py"]


@slow
def test_the_users_own_sitecustomize_still_runs(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import builtins; builtins.RATE = 2")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    check(SETUP, loop("w += RATE"), status=0)


def test_an_average_that_is_not_in_the_state_is_found_before_it_matters():
    found = check(SETUP, loop("train(); ema += 0.1 * (w - ema)", "ema = np.zeros((3, 2))"), status=1)
    assert found["names"] == ["ema"]


@slow
def test_a_target_network_is_waited_for():
    body = "w += 0.1 * target + 1; target[:] = w if step % 60 == 59 else target"
    found = check(SETUP, loop(body, "target = np.zeros((3, 2))"), status=1)
    assert found["saved_at"] >= 60 and found["causes"] == ["`target` (ndarray) is not in the state."]


@slow
def test_training_that_begins_late_is_waited_for():
    body = "buffer.append(rng.normal()); w += buffer[rng.integers(len(buffer))] if step >= 1000 else 0"
    found = check(SETUP, loop(body, "buffer = []"), status=1)
    assert found["saved_at"] > 1000 and found["causes"] == ["`buffer` (list) is not in the state."]


@slow
def test_steps_reaches_what_goes_wrong_only_later():
    script = loop("count += 1; w += 1 + (count > 60)", "count = 0")
    assert "`count`" in check(SETUP, script, status=0)["notes"][0]
    found = check(SETUP, script, status=1, options=["--steps", 100])
    assert (found["step"], found["causes"]) == (61, ["`count` (int) is not in the state."])


@slow
def test_what_an_objects_state_dict_leaves_out_is_named():
    decay = """
        class Decay:
            rate = 1.0
            def __init__(self): self.rate = 1.0
            def state_dict(self): return {}
            def load_state_dict(self, state): pass

        decay = state["decay"] = Decay()
    """
    found = check(SETUP, decay, loop("decay.rate *= 0.9; w += decay.rate"), status=1)
    assert found["causes"][0].startswith("`decay.rate` (float) did not come back")


@slow
def test_logs_and_clocks_do_not_count_against_a_script():
    body = "train(); losses.append(w.sum()); state['time'] = time.time()"
    found = check(SETUP, loop(body, "import time; losses = []; state['time'] = 0.0"), status=0)
    assert "`losses`" in found["notes"][0] and found["notes"][1].endswith(": time.")


@slow
@pytest.mark.parametrize(
    ("arguments", "status"),
    [("every=5", 0), ("every=5, signals=[15]", 1), ("every=5, memory_every=1", 1), ("every=10, memory_every=5", 0)],
)
def test_a_script_may_rely_on_where_it_saves_unless_a_signal_or_a_snapshot_can_move_that(arguments, status):
    body = "total = 1 + total * (step % 5 > 0); w += total"
    check(SETUP, loop(body, "total = 0", arguments), status=status)


@slow
@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("run = ws.Run('run', state)\nfor step in range(30): train(); run.save(step + 1)", "did not resume"),
        (loop(before="import os").replace("'run'", "f'run-{os.getpid()}'"), "each start has another folder"),
    ],
)
def test_a_script_that_begins_again_is_not_exact(script, cause):
    assert cause in check(SETUP, script, status=1)["causes"][0]


def test_a_runs_refusal_is_the_finding():
    found = check(SETUP, loop(before="import threading; state['lock'] = threading.Lock()"), status=1)
    assert "state entry 'lock'" in found["output"]


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("train()", "has no Run"),
        (loop("1 / (3 - step)"), "ZeroDivisionError"),
        pytest.param("import nothing_of_that_name", "ModuleNotFoundError", marks=slow),
        pytest.param(loop("pass"), "no weights of the state change", marks=slow),
        (loop(before="rng = state['rng'] = np.random.default_rng()"), "the generator `rng` has no fixed seed"),
        pytest.param("train(); ws.Run('run', state).save(1); open('exported', 'w')", "no step", marks=slow),
    ],
)
def test_it_says_why_it_cannot_tell(script, words):
    write(SETUP, script)
    said = run("check", "--", sys.executable, "train.py", code=2)
    assert said.startswith("cannot tell") and words in said
    assert os.listdir() == ["train.py"]


@pytest.mark.parametrize("words", [[], ["--"], ["--steps", 1, "--", "true"], ["--", "no-such-program"]])
def test_a_wrong_call_is_an_error(words):
    assert "error:" in run("check", *words, code=2)


@slow
@pytest.mark.parametrize(
    "script",
    [
        loop("assert step >= 5; train()", arguments="start_from='run'").replace("Run('run'", "Run('fork'"),
        loop("assert step >= 3; train()").replace("10**6", "10**6, step=3"),
        "run = ws.Run('run', state); run.rollback(3)\nfor step in run.loop(99): assert step >= 3; train()",
        loop(before="assert ws.Run('run').latest() == 5").replace("Run('run', state", "Run('new', state"),
        loop(
            "w += teacher['w']",
            "teacher = {'w': np.random.randn(3, 2), 'rng': np.random.default_rng()}\n"
            "with ws.Run('run', teacher) as other: other.resume()",
        ).replace("Run('run', state", "Run('new', state"),
    ],
    ids=["start_from", "resume(step)", "rollback", "a reader", "a teacher"],
)
def test_the_real_steps_that_a_script_asks_for_are_only_read(script, tmp_path):
    real_run()
    write(SETUP, script)
    before = contents(tmp_path), {path: path.stat().st_ctime_ns for path in tmp_path.rglob("*")}
    run("check", "--", sys.executable, "train.py")
    assert (contents(tmp_path), {path: path.stat().st_ctime_ns for path in tmp_path.rglob("*")}) == before


@slow
def test_a_rollback_within_the_loop_is_followed():
    body = "train()\n        if step == 9 and not seen: seen.append(9); run.rollback(5)"
    check(SETUP, loop(body, "seen = []", "every=5"), status=0)


@slow
@pytest.mark.parametrize("resumes", [False, True])
def test_a_second_run_gets_a_scratch_folder_too(resumes):
    before = (
        "ema = np.zeros((3, 2)); second = ws.Run('second', {'ema': ema}, every=100)" + "; second.resume()" * resumes
    )
    body = "train(); ema += w\n        if second.due(step + 1): second.save(step + 1)"
    assert check(SETUP, loop(body, before), status=0 if resumes else 1)["names"] == ([] if resumes else ["ema"])
    assert os.listdir() == ["train.py"]
