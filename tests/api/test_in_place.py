"""A background save writes its snapshot from where that lies, whatever has changed since the last one."""

import contextlib
import io
import random

import numpy as np
import pytest
from support import assert_same, contents, slow

import warmstart as ws
from warmstart.engine import writer
from warmstart.engine.snapshot import Buffers

KINDS = ["uint8", "float16", "float32", "int64"]


@pytest.fixture
def staged(monkeypatch):
    """Lists the sizes of the blocks that pass through staging."""
    sizes, block = [], writer._Blocks._block
    monkeypatch.setattr(writer._Blocks, "_block", lambda *args: sizes.append(args[2] - args[1]) or block(*args))
    monkeypatch.setattr(writer, "_IN_PLACE_BYTES", 4 << 20)
    return sizes


def some_array(rng):
    length = rng.choice([0, 1, 77, 1024, 40_001, 700_000, 1 << 20])
    array = np.random.default_rng(rng.getrandbits(32)).integers(200, size=length).astype(rng.choice(KINDS))
    return rng.choice([array, array, array[::2], array[::-1]])


def change(state, rng):
    """Train some entries, and now and then add, drop, tie or reorder one."""
    for name in rng.sample(sorted(state), rng.randrange(len(state) + 1)):
        state[name] += 1
    name, other = (f"w{rng.randrange(14)}" for _ in range(2))
    match rng.randrange(7):
        case 0:
            state[name] = some_array(rng)
        case 1 if len(state) > 1:
            state.pop(name, None)
        case 2 if other in state:
            state[name] = state[other]
        case 3 if name in state:
            state[name] = state.pop(name)


@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 12))])
@pytest.mark.parametrize("shard_bytes", [None, 5 << 20])
def test_its_bytes_are_those_of_a_blocking_save(shard_bytes, seed, staged, both_paths, tmp_path):
    rng = random.Random(seed)
    state = {f"w{at}": some_array(rng) for at in range(10)}
    for turn in range(4):
        change(state, rng)
        ws.save(state, tmp_path / f"now/{turn}", shard_bytes=shard_bytes)
        ws.save_async(state, tmp_path / f"behind/{turn}", shard_bytes=shard_bytes).result()
    assert contents(tmp_path / "behind") == contents(tmp_path / "now")


@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 12))])
def test_every_step_of_a_changing_state_comes_back(seed, staged, every_core, tmp_path, monkeypatch):
    monkeypatch.setattr("warmstart.run.keeping._SHARD_BYTES", 9 << 20)
    rng, saved = random.Random(seed), []
    state = {f"w{at}": some_array(rng) for at in range(10)}
    with ws.Run(tmp_path, state) as run:
        for step in range(7):
            change(state, rng)
            saved.append({name: array.copy() for name, array in state.items()})
            run.save(step)
    for step, expected in enumerate(saved):
        assert_same(ws.load(run.path(step)), expected)


def test_nothing_is_staged_once_the_shards_have_settled_and_nan_is_still_found(staged, tmp_path, monkeypatch):
    monkeypatch.setattr("warmstart.run.keeping._SHARD_BYTES", 9 << 20)
    state = {name: np.zeros(length, np.float32) for name, length in zip("abcde", (1 << 20, 700_001, 5, 1 << 21, 3))}
    with ws.Run(tmp_path, state, keep=ws.keep.last(1)) as run:
        for step in range(5):
            for name in "abde":
                state[name] += 1
            state["d"][1_500_000] = np.nan if step == 4 else 0
            staged.clear()
            run.save(step).result()
    assert not staged and run.steps() == [3, 4]


def test_a_bucket_and_a_stream_take_it_too(staged, root):
    state = {"a": np.arange(1_500_001), "b": np.ones(7, np.uint8)}
    ws.save_async(state, f"{root}/a").result()
    ws.save_async(state, stream := io.BytesIO()).result()
    assert not staged
    assert_same([ws.load(f"{root}/a"), ws.load(io.BytesIO(stream.getvalue()))], [state, state])


@pytest.mark.parametrize("has_room", [True, False])
def test_the_first_save_of_a_loop_finds_its_memory_ready_if_there_is_room(has_room, tmp_path, monkeypatch):
    found, take = [], Buffers.take
    monkeypatch.setattr(Buffers, "take", lambda *args: found.append(args[0].spare_bytes >= args[1]) or take(*args))
    monkeypatch.setattr("warmstart.memory.room.available_bytes", lambda: 1 << 40 if has_room else 1 << 20)
    with contextlib.closing(ws.Run(tmp_path, state := {"w": np.zeros(3 << 20)}, every=3)) as run:
        for _ in run.loop(3):
            state["w"] += 1
    assert found == ([False, True] if has_room else [False])
