"""A resume reads a step once, into the memory that the first save will use, and damage still changes nothing."""

import numpy as np
import pytest
from support import assert_same, flip
from support.restoring import Meddler

import warmstart as ws
from warmstart.engine import snapshot
from warmstart.memory import room


def weights(seed):
    rng = np.random.default_rng(seed)
    return {f"w{count}": rng.random(count, np.float32) for count in (3_000_001, 70_000, 5)}


def save_steps(folder, *steps, **options):
    with ws.Run(folder, **options) as run:
        for step in steps:
            run.state = {**weights(step), "meddler": Meddler()}
            run.save(step)


def spoil(step_folder):
    for shard in step_folder.glob("*.safetensors"):
        flip(shard, shard.stat().st_size // 2)


@pytest.fixture
def short_of_memory(monkeypatch):
    monkeypatch.setattr(room, "available_bytes", lambda: 1 << 20)


@pytest.mark.parametrize("compress", [False, True])
def test_the_bytes_that_were_checked_are_the_ones_that_are_restored(compress, every_core, tmp_path):
    save_steps(tmp_path, 1, compress=compress)
    state = weights(0)
    with ws.Run(tmp_path, {**state, "meddler": Meddler(lambda: spoil(tmp_path / "step-000001"))}) as run:
        assert run.resume() == 1
    assert_same(state, weights(1))
    with pytest.raises(ws.CorruptError):
        ws.load(tmp_path)


@pytest.mark.parametrize(("is_short", "passes"), [(False, 1), (True, 2)])
def test_a_bucket_is_downloaded_once_unless_memory_is_short(is_short, passes, proxied, request):
    proxy, bucket = proxied
    save_steps(f"{bucket}/run", 1)
    if is_short:
        request.getfixturevalue("short_of_memory")
    state = weights(0)
    proxy.log.clear()
    with ws.Run(f"{bucket}/run", {**state, "meddler": Meddler()}) as run:
        run.resume()
    downloaded = sum(nbytes for method, _, _, nbytes in proxy.log if method == "GET")
    assert downloaded / sum(array.nbytes for array in state.values()) == pytest.approx(passes, abs=0.05)
    assert_same(state, weights(1))


@pytest.mark.parametrize("is_short", [False, True])
def test_a_damaged_step_changes_nothing(is_short, tmp_path, request):
    save_steps(tmp_path, 1)
    spoil(tmp_path / "step-000001")
    if is_short:
        request.getfixturevalue("short_of_memory")
    state = weights(0)
    with ws.Run(tmp_path, {**state, "meddler": Meddler()}) as run, pytest.raises(ws.CorruptError):
        run.resume(1)
    assert_same(state, weights(0))


def test_one_buffer_serves_a_damaged_step_the_sound_one_before_it_and_the_next_save(tmp_path, monkeypatch):
    save_steps(tmp_path, 1, 2)
    spoil(tmp_path / "step-000002")
    allocated, allocate = [], snapshot.host_storage
    monkeypatch.setattr(snapshot, "host_storage", lambda *args, **more: allocated.append(1) or allocate(*args, **more))
    state = weights(0)
    with ws.Run(tmp_path, {**state, "meddler": Meddler()}) as run:
        with pytest.warns(UserWarning, match="step-000002"):
            assert run.resume() == 1
        run.save(2)
    assert len(allocated) == 1
    assert_same(ws.load(tmp_path, exclude="meddler"), weights(1))


def test_new_values_do_not_share_the_buffer_that_the_next_save_overwrites(tmp_path):
    save_steps(tmp_path, 1)
    with ws.Run(tmp_path, {**dict.fromkeys(weights(0)), "meddler": Meddler()}) as run:
        run.resume()
        resumed = {name: run.state[name] for name in weights(0)}
        run.state = weights(2)
        run.save(2)
    assert_same(resumed, weights(1))
