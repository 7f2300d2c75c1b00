import contextlib
import os
import shutil
import threading
import time

import numpy as np
import pytest
import support
from support import assert_same, flip

import warmstart as ws
from warmstart.series import folder_copy
from warmstart.stores import bucket_client

INDEX = "model.safetensors.index.json"
pytestmark = pytest.mark.filterwarnings("ignore:warmstart. the mirror .* has fallen behind")


def state_of(value):
    return {"w": np.full(50_000, value)}


def save(run, step, value=None, **metrics):
    run.state = state_of(step if value is None else value)
    run.save(step, metrics).result()


def fill(local, mirror, steps, **options):
    with ws.Run(local, mirror=mirror, **options) as run:
        run.state = state_of(0)
        run.resume()
        for step in steps:
            save(run, step)
    return run


def resumed(local, mirror, step=None):
    with ws.Run(local, state_of(-1), mirror=mirror) as run:
        return run.resume(step), int(run.state["w"][0])


def values(home):
    run = ws.Run(home)
    return {step: int(ws.load(run.path(step))["w"][0]) for step in run.steps()}


def shards(folder, step):
    return sorted((folder / f"step-{step:06}").glob("*.safetensors"), key=os.path.getsize)


class Gate:
    """Holds up each shard on its way to a mirror, or fails it."""

    def __init__(self, monkeypatch):
        self.is_open, self.reached = threading.Event(), threading.Event()
        self.failure, self.sent = None, []
        copy_shard = folder_copy.copy_shard

        def held(source, target, *args):
            self.reached.set()
            if self.failure:
                raise self.failure
            assert self.is_open.wait(60)
            copy_shard(source, target, *args)
            self.sent.append(int(target.parent().base_name[5:]))

        monkeypatch.setattr(folder_copy, "copy_shard", held)

    def wait_for(self, count):
        while len(self.sent) < count:
            time.sleep(0.01)


@pytest.fixture
def gate(monkeypatch):
    gate = Gate(monkeypatch)
    yield gate
    gate.is_open.set()


@pytest.fixture
def local(tmp_path):
    return tmp_path / "local"


@pytest.fixture
def far(tmp_path):
    return tmp_path / "far"


@pytest.mark.parametrize("compress", [False, True])
def test_a_new_machine_resumes_from_the_mirror(compress, root, local, tmp_path):
    mirror = f"{root}/far"
    fill(local, mirror, [1, 2, 3], compress=compress, keep=ws.keep.last(1), mirror_keep=ws.keep.last(2))
    assert values(local) == {3: 3} and values(mirror) == {2: 2, 3: 3}
    assert resumed(tmp_path / "new", mirror) == (3, 3)
    assert resumed(local, mirror) == (3, 3)
    with pytest.warns(UserWarning, match="later step-000003"):
        assert resumed(local, mirror, 2) == (2, 2)


def test_a_copy_has_the_very_bytes_of_the_step(local, far):
    fill(local, far, [1], config={"lr": 1})
    assert support.contents(far / "step-000001") == support.contents(local / "step-000001")


def test_a_slow_mirror_delays_no_save_and_skips_to_the_newest_step(local, far, gate):
    with ws.Run(local, mirror=far, keep=ws.keep.last(1)) as run:
        save(run, 1)
        gate.reached.wait()
        with pytest.warns(UserWarning, match="fallen behind") as heard:
            for step in range(2, 7):
                save(run, step)
        assert len(heard) == 1 and run.steps() == [1, 6] and values(far) == {}
        gate.is_open.set()
        gate.wait_for(2)
    assert gate.sent == [1, 6] and values(far) == values(local) == {6: 6}


def test_steps_that_the_mirror_wants_are_kept_until_they_are_there(local, far, gate):
    wanted = ws.keep.every(3) | ws.keep.best("loss")
    with ws.Run(local, mirror=far, keep=ws.keep.last(1), mirror_keep=wanted) as run:
        for step in range(1, 9):
            save(run, step, loss=abs(step - 4))
            gate.reached.wait()
        assert run.steps() == [1, 3, 4, 6, 8]
        gate.is_open.set()
    assert list(values(far)) == [3, 4, 6, 8] and run.steps() == [8]


def test_saves_that_never_let_up_starve_no_wanted_step(local, far, monkeypatch):
    turn, reached, copy_shard = threading.Semaphore(0), threading.Event(), folder_copy.copy_shard
    monkeypatch.setattr(folder_copy, "copy_shard", lambda *args: (reached.set(), turn.acquire(), copy_shard(*args)))
    with ws.Run(local, mirror=far, keep=ws.keep.last(1) | ws.keep.every(100)) as run:
        for step in (1, 100, 101):
            save(run, step)
            reached.wait()  # a step that is pruned just as it is chosen would use up a turn, and never arrive
        for step in range(102, 112):
            save(run, step)
            before = values(far)
            reached.clear()
            turn.release()
            while ws.Run(far).steps() == list(before):
                time.sleep(0.01)
            reached.wait()
        has_arrived = 100 in ws.Run(far).steps()
        turn.release(100)
    assert has_arrived


def test_an_ending_job_drops_an_outdated_copy_for_the_newest(local, far, gate):
    with ws.Run(local, mirror=far, keep=ws.keep.last(1)) as run:
        run.state = {"w": np.zeros(4_000_000)}  # several blocks, between which a copy can stop
        run.save(1)
        gate.reached.wait()
        save(run, 2)
        threading.Timer(0.3, gate.is_open.set).start()
    assert gate.sent == [2] and ws.Run(far).folders() == {"step-000002": "committed"}


def test_a_failed_copy_is_warned_of_and_tried_again(local, far, gate):
    gate.failure = OSError(5, "the mount has gone")
    with ws.Run(local, mirror=far) as run:
        with pytest.warns(UserWarning, match="mount has gone.*tried again") as heard:
            save(run, 1)
            while not heard:
                time.sleep(0.01)
        gate.failure = None
        gate.is_open.set()
        gate.wait_for(1)
    assert values(far) == {1: 1}


@pytest.mark.filterwarnings("ignore:.*tried again")
def test_wait_and_close_raise_a_failed_copy_and_a_restart_finishes_it(local, far, gate):
    gate.failure = OSError(28, "No space left on device")
    with (
        pytest.raises(OSError, match=r"mirror .*far failed.*No space.*local steps are intact"),
        ws.Run(local, mirror=far) as run,
    ):
        save(run, 1)
        with pytest.raises(OSError, match="No space"):
            run.wait()
        save(run, 2)
    assert values(far) == {}
    gate.failure = None
    gate.is_open.set()
    with ws.Run(local, mirror=far):
        pass
    assert values(far) == {1: 1, 2: 2}


def test_a_killed_copy_goes_on_with_the_shards_that_are_left(root, local, monkeypatch):
    code = """
        import os, sys, numpy as np, warmstart as ws
        from warmstart.series import folder_copy
        from warmstart.run import keeping
        keeping._SHARD_BYTES, copy_shard, left = 1, folder_copy.copy_shard, [2]
        folder_copy.copy_shard = lambda *args: (left[0] or os._exit(9), copy_shard(*args), left.append(left.pop() - 1))
        ws.Run(sys.argv[1], {str(n): np.full(9, n) for n in range(5)}, mirror=sys.argv[2]).save(1)
    """
    assert support.python(code, local, f"{root}/far", check=False).returncode == 9
    assert ws.Run(f"{root}/far").folders() == {"step-000001": "unfinished"}
    gate = Gate(monkeypatch)
    gate.is_open.set()
    with ws.Run(local, {str(n): np.zeros(9, int) for n in range(5)}, mirror=f"{root}/far") as run:
        run.resume()
    assert len(gate.sent) == 3
    assert_same(ws.load(f"{root}/far"), run.state)


@pytest.mark.parametrize("is_there", [True, False])
def test_exit_waits_for_the_copy_and_says_if_it_failed(is_there, local, far):
    if not is_there:
        far.write_text("a file is in the way")
    code = "import sys, warmstart as ws; run = ws.Run(sys.argv[1], {'w': [7]}, mirror=sys.argv[2]); run.save(1)"
    done = support.python(code, local, far, check=False)
    assert done.returncode == (not is_there) and ("copy to the mirror" in done.stderr) != is_there
    assert values(far if is_there else local) == {1: 7}


def test_ctrl_c_does_not_wait_for_the_mirror(local, far, gate):
    with pytest.raises(KeyboardInterrupt), ws.Run(local, mirror=far) as run:
        save(run, 1)
        gate.reached.wait()
        raise KeyboardInterrupt
    assert values(local) == {1: 1} and not gate.sent


def frozen_job(local, mirror, steps):
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(1000, 1000).requires_grad_(False), torch.nn.Linear(1000, 1))
    with ws.Run(local, model, mirror=mirror, keep=ws.keep.last(1)) as run:
        run.resume()
        for step in steps:
            model[1].weight.data += 1
            run.save(step)
            run.wait()
    return model.state_dict()


def test_an_unchanged_shard_is_uploaded_once_even_from_a_new_machine(proxied, tmp_path):
    proxy, url = proxied
    frozen_job(tmp_path / "first", url, [1, 2, 3])
    weights = frozen_job(tmp_path / "second", url, [4, 5])
    assert 4e6 < sum(sent for _, _, sent, _ in proxy.log) < 4.3e6
    assert_same(ws.load(url), weights)


def test_an_unchanged_shard_is_linked_in_a_folder_unless_it_has_decayed(local, far):
    frozen_job(local, far, [1])
    os.link(shards(far, 1)[-1], far.parent / "backbone")
    frozen_job(local, far, [2])
    assert shards(far, 2)[-1].samefile(far.parent / "backbone")
    flip(shards(far, 2)[-1], -1)
    weights = frozen_job(local, far, [3])
    assert_same(ws.load(far), weights)


@pytest.mark.parametrize("compress", [False, True])
def test_a_damaged_shard_never_reaches_the_mirror(compress, local, far, gate):
    with (
        pytest.raises(ws.CorruptError, match="step-000001 cannot be copied"),
        ws.Run(local, mirror=far, compress=compress) as run,
        pytest.warns(UserWarning, match="checksum"),
    ):
        run.state = {"w": np.random.default_rng(0).random(50_000)}
        run.save(1).result()
        flip(shards(local, 1)[0], 100_000)
        gate.is_open.set()
        with contextlib.suppress(ws.CorruptError):
            run.wait()
    assert values(far) == {}


DAMAGE = {
    "data": lambda file: flip(file, -1),
    "header": lambda file: flip(file, 30),
    "shard gone": os.unlink,
    "index": lambda file: (file.parent / INDEX).write_text(""),
    "index gone": lambda file: (file.parent / INDEX).unlink(),
}


@pytest.mark.filterwarnings("ignore:.*from the mirror instead")
@pytest.mark.parametrize("damage", DAMAGE)
def test_resume_takes_each_shard_from_the_home_in_which_it_is_sound(damage, local, far, monkeypatch):
    monkeypatch.setattr("warmstart.run.keeping._SHARD_BYTES", 1)
    state = {"a": np.full(100, 1), "b": np.full(9000, 2)}
    with ws.Run(local, state, mirror=far) as run:
        run.save(5)
    DAMAGE[damage](shards(local, 5)[0])
    if not damage.startswith("index"):
        flip(shards(far, 5)[1], -1)
    with ws.Run(local, {name: 0 * value for name, value in state.items()}, mirror=far) as run:
        assert run.resume() == 5
    assert_same(run.state, state)


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_step_that_is_damaged_in_both_homes_is_set_aside_in_both(damage, local, far):
    fill(local, far, [1, 2])
    shutil.rmtree(local / "step-000001")
    for home in (local, far):
        DAMAGE[damage](shards(home, 2)[0])
    with pytest.warns(UserWarning, match="passed over step-000002"):
        assert resumed(local, far) == (1, 1)
    assert (local / "step-000002.damaged").is_dir() and (far / "step-000002.damaged").is_dir()
    DAMAGE[damage](shards(far, 1)[0])
    with pytest.raises(ws.CorruptError, match="no sound step, and nothing was changed"):
        resumed(local, far)


def test_a_sound_local_step_is_not_downloaded(proxied, local):
    proxy, url = proxied
    fill(local, url, [1])
    proxy.log.clear()
    assert resumed(local, url) == (1, 1)
    assert not [path for _, path, _, _ in proxy.log if path.endswith(".safetensors")]


def test_the_newest_step_of_either_home_wins(local, far, tmp_path):
    fill(local, far, [1])
    fill(tmp_path / "other", far, [2])
    assert resumed(local, far) == (2, 2)
    fill(tmp_path / "other", None, [3])
    assert resumed(tmp_path / "other", far) == (3, 3) and values(far) == {1: 1, 2: 2, 3: 3}


@pytest.mark.filterwarnings("ignore:.*tried again")
def test_while_the_mirror_is_away_a_local_step_resumes_but_no_run_starts_afresh(proxied, local, tmp_path, monkeypatch):
    proxy, url = proxied
    fill(local, url, [1])
    monkeypatch.setattr(bucket_client, "PATIENCE_S", 0.1)
    monkeypatch.setattr(bucket_client, "_LITTLE_PATIENCE_S", 0.1)
    proxy.fault = lambda *_: 503
    with pytest.raises(OSError, match="may not be a new run"):
        resumed(tmp_path / "new", url)
    with ws.Run(local, state_of(0), mirror=url) as run:
        with pytest.warns(UserWarning, match="may have a newer step"):
            assert run.resume() == 1
        save(run, 2)
        proxy.fault = lambda *_: None
    assert values(url) == {1: 1, 2: 2}


@pytest.mark.filterwarnings("ignore:warmstart")
def test_a_mirror_bears_a_server_that_fails_at_random(proxied, local):
    proxy, url = proxied
    proxy.misbehave(0.1, seed=1)
    fill(local, url, range(1, 5), keep=ws.keep.last(2))
    proxy.fault = lambda *_: None
    assert values(url) == {3: 3, 4: 4}


@pytest.mark.filterwarnings("ignore:warmstart")
def test_going_back_outranks_the_later_steps_of_a_home_that_has_not_heard_of_it(local, far, tmp_path, gate):
    gate.is_open.set()
    fill(local, far, [10, 20, 30, 40])
    gate.failure = OSError("away")
    other = tmp_path / "other"
    with pytest.raises(OSError, match="away"), ws.Run(other, state_of(0), mirror=far) as run:
        run.resume(10)
        save(run, 20, value=-20)
        save(run, 25, value=-25)
    gate.failure = None
    assert ws.Run(other, mirror=far).latest() == 25
    assert resumed(other, far) == (25, -25)
    assert values(far) == {10: 10, 20: -20, 25: -25}
    assert [ws.load(far / f"step-0000{step}.superseded")["w"][0] for step in (20, 30, 40)] == [20, 30, 40]
    reader = ws.Run(local, mirror=far)
    assert list(reader.metrics()) == [10, 20, 25] and ws.load(reader.path(20))["w"][0] == -20
    assert resumed(local, far) == (25, -25) and values(far) == {10: 10, 20: -20, 25: -25}


def test_another_runs_steps_in_the_mirror_are_set_aside_and_never_pruned(local, far, tmp_path):
    fill(tmp_path / "other", far, [1, 8, 9])
    with pytest.warns(UserWarning, match="another history"), ws.Run(local, mirror=far, keep=ws.keep.last(1)) as run:
        save(run, 1, value=-1)
    assert values(far) == {1: -1}
    assert [ws.load(far / f"step-00000{step}.superseded")["w"][0] for step in (1, 8, 9)] == [1, 8, 9]


def test_a_step_that_is_saved_again_replaces_its_copy(root, local):
    with ws.Run(local, mirror=f"{root}/far") as run:
        for value in (1, 2, 3, 4):
            save(run, 7, value)
            if value != 2:  # so that two of its saves with the same shard names meet
                run.wait()
    assert values(f"{root}/far") == {7: 4} and list(ws.Run(f"{root}/far").folders()) == ["step-000007"]


@pytest.mark.filterwarnings("ignore:.*tried again")
def test_two_jobs_do_not_write_one_mirror(local, far, tmp_path):
    with ws.Run(local, mirror=far) as first:
        save(first, 1)
        first.wait()
        with pytest.raises(ws.Error, match="another Run"), ws.Run(tmp_path / "other", mirror=far) as second:
            save(second, 2)
    assert values(far) == {1: 1}


def test_a_mirror_must_be_another_place(local):
    with pytest.raises(ValueError, match="own folder"):
        ws.Run(local, mirror=local / "../local")
    with pytest.raises(ValueError, match="needs a mirror"):
        ws.Run(local, mirror_keep=ws.keep.last(1))


def job(local, mirror, losses, step=None, **options):
    """Resume, and save a step with each loss. A step's value is its loss."""
    with ws.Run(local, state_of(0), mirror=mirror, **options) as run:
        start = run.resume(step)
        for number, loss in enumerate(losses, start + 1):
            save(run, number, loss, loss=loss)
            run.wait()


@pytest.mark.filterwarnings("ignore:warmstart")
@pytest.mark.parametrize("goes_back", [False, True])
def test_a_step_that_the_run_went_on_without_wins_no_policy(goes_back, local, far, tmp_path):
    keep = ws.keep.last(2) | ws.keep.best("loss")
    job(local, far, [9, 8], keep=keep)
    job(local, far if goes_back else None, [1], keep=keep)
    job(tmp_path / "other", far, [7, 5, 6], step=2, keep=keep)
    assert ws.Run(local, mirror=far).best("loss") == 4
    job(local, far, [6, 4, 6, 6], keep=keep)
    assert values(far) == values(local) == {7: 4, 8: 6, 9: 6}
    assert ws.load(local / "step-000003.superseded")["w"][0] == 1


@pytest.mark.filterwarnings("ignore:warmstart")
def test_the_mirror_ends_with_the_history_that_went_on(local, far, tmp_path):
    job(local, far, [1, 2])
    job(local, None, [3, 4, 5])
    job(tmp_path / "other", far, [-3, -4])
    job(local, far, [6])
    assert values(far) == {step: step for step in range(1, 7)}
    assert ws.load(far / "step-000004.superseded")["w"][0] == -4


@pytest.mark.filterwarnings("ignore:warmstart")
def test_going_back_without_the_mirror_still_stands_with_it(local, far):
    job(local, far, [1, 2, 3, 4])
    job(local, None, [-2], step=1)
    assert resumed(local, far) == (2, -2) and values(far) == {1: 1, 2: -2}


def test_earlier_steps_that_a_job_never_resumed_from_are_not_pruned(local, far, tmp_path):
    job(tmp_path / "other", far, [1, 2])
    with ws.Run(local, mirror=far, keep=ws.keep.last(1)) as run:
        for step in (10, 11):
            save(run, step)
            run.wait()
    assert list(values(far)) == [1, 2, 11]


def test_steps_of_hundreds_of_earlier_jobs_are_still_pruned(local, far, monkeypatch):
    monkeypatch.setattr("warmstart.series.history._MOST_LEGS", 3)
    for number in range(7):
        job(local.with_name(str(number)), far, [number], keep=ws.keep.last(6))
    assert list(ws.Run(far).folders()) == [f"step-00000{step}" for step in range(2, 8)]


def test_a_shard_that_has_gone_from_the_mirror_is_sent_again_before_its_step_is_pruned(local, far):
    options = {"keep": ws.keep.last(1), "mirror_keep": ws.keep.every(2)}
    job(local, far, [1, 2], **options)
    shards(far, 2)[0].unlink()
    job(local, far, [3], **options)
    assert values(far) == {2: 2, 3: 3}


def test_a_reader_is_sent_to_the_mirror_for_a_step_that_lacks_a_local_shard(local, far):
    job(local, far, [1])
    shards(local, 1)[0].unlink()
    assert ws.Run(local, mirror=far).path(1) == str(far / "step-000001")


@pytest.mark.parametrize("mirror", ["", "s3:/bucket/key"])
def test_a_mirror_that_would_be_local_by_accident_is_refused(mirror, local):
    with pytest.raises(ValueError, match="mirror is a folder or a URL|Pass the URL as a string"):
        ws.Run(local, mirror=mirror)
