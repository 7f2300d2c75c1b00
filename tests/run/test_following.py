import threading

import pytest
import support

import warmstart as ws


def fill(folder, losses, **options):
    with ws.Run(folder, {}, **options) as run:
        run.resume()
        for step, loss in losses.items():
            run.save(step, {} if loss is None else {"loss": loss})


def test_a_reader_finds_the_latest_and_the_best_step(root):
    run = ws.Run(f"{root}/run")
    assert (run.latest(), run.best("loss"), run.metrics()) == (None, None, {})
    fill(f"{root}/run", {1: float("nan"), 2: 0.5, 3: 0.25, 4: 0.75, 5: None})
    assert (run.latest(), run.best("loss", "min"), run.best("loss", mode="max"), run.best("lose")) == (5, 3, 4, None)
    assert list(run.metrics()) == [1, 2, 3, 4, 5] and run.metrics()[3] == {"loss": 0.25}
    with pytest.raises(ValueError, match="mode"):
        run.best("loss", "least")


def test_readers_change_nothing(tmp_path):
    fill(tmp_path / "run", {1: 1.0})
    (tmp_path / "run/.lock").unlink()
    before = support.contents(tmp_path), sorted(tmp_path.rglob("*"))
    for run in (ws.Run(tmp_path / "run", mirror=tmp_path / "far"), ws.Run(tmp_path / "new", mirror=tmp_path / "run")):
        assert (run.latest(), run.best("loss"), list(run.follow(0))) == (1, 1, [1])
        assert run.path(1) == str(tmp_path / "run/step-000001")
        run.close()
    assert (support.contents(tmp_path), sorted(tmp_path.rglob("*"))) == before


def test_follow_yields_each_step_once_while_another_writes(root):
    fill(f"{root}/run", {1: 1.0})
    writer = threading.Thread(target=fill, args=(f"{root}/run", dict.fromkeys(range(2, 8), 1.0)))
    writer.start()
    steps = ws.Run(f"{root}/run").follow()
    assert [next(steps) for _ in range(7)] == list(range(1, 8))
    writer.join()
    assert list(ws.Run(f"{root}/run").follow(timeout=0.05)) == list(range(1, 8))


def test_follow_leaves_out_a_step_that_was_pruned_while_the_reader_was_busy(tmp_path):
    fill(tmp_path, dict.fromkeys([1, 2, 3]))
    steps = ws.Run(tmp_path).follow(timeout=0)
    assert next(steps) == 1
    fill(tmp_path, {4: None}, keep=ws.keep.last(2))
    assert list(steps) == [3, 4]


@pytest.mark.filterwarnings("ignore:warmstart")
def test_follow_yields_a_number_again_after_the_run_has_gone_back(tmp_path):
    fill(tmp_path, dict.fromkeys([1, 2, 3]))
    steps = ws.Run(tmp_path).follow(timeout=0)
    assert [next(steps) for _ in range(3)] == [1, 2, 3]
    fill(tmp_path, {2: None})
    assert next(steps) == 2
    fill(tmp_path, {3: None})
    assert list(steps) == [3]
