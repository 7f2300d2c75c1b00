import io
import threading
import weakref

import numpy as np
import pytest
import torch
from support import assert_same, contents, need

import warmstart as ws

SIZES = [0, 1, 7, 1 << 20, 3_000_001, 16, 1 << 21]


def lazily(tensor):
    return ws.Lazy(tensor.dtype, tensor.shape, lambda: tensor)


def tensors():
    numbers = torch.Generator().manual_seed(0)
    flat = {f"t{at}": torch.randn(size, generator=numbers) for at, size in enumerate(SIZES)}
    return {**flat, "half": flat["t3"].bfloat16(), "scalar": torch.tensor(3), "plain": flat["t4"] + 1}


@pytest.mark.parametrize("options", [{}, {"compress": True}, {"shard_bytes": 5_000_000}], ids=str)
def test_the_file_is_the_one_that_the_tensors_themselves_give(tmp_path, options):
    real = tensors()
    for name, state in (("real", real), ("lazy", {k: x if k == "plain" else lazily(x) for k, x in real.items()})):
        (tmp_path / name).mkdir()
        ws.save(state, tmp_path / name / "x", **options)
    assert contents(tmp_path / "lazy") == contents(tmp_path / "real")


def test_each_is_made_once_in_the_callers_thread_when_the_last_has_been_freed(path):
    calls, alive = [], []

    def make():
        calls.append((threading.current_thread(), torch.is_grad_enabled(), sum(each() is not None for each in alive)))
        alive.append(weakref.ref(made := np.ones(1_500_001)))
        return made

    with torch.no_grad():
        ws.save([ws.Lazy("float64", [1_500_001], make) for _ in range(5)], path)
    assert calls == [(threading.current_thread(), False, 0)] * 5


@pytest.mark.parametrize("size", [5, 1_300_000])
@pytest.mark.parametrize("save", [ws.save, lambda *args: ws.save_async(*args).result()], ids=["now", "later"])
def test_functions_may_share_one_buffer(path, size, save):
    scratch = torch.empty(size)
    save([ws.Lazy(torch.float32, [size], lambda at=at: scratch.fill_(at)) for at in range(6)], path)
    assert_same(ws.load(path), [torch.full([size], float(at)) for at in range(6)])


def test_any_strides_byte_order_and_framework_are_taken(trip):
    matrix = np.arange(2_400_000, dtype="f4").reshape(1200, 2000)
    made = [matrix.T, matrix[::-1, ::3], matrix.astype(">f4"), need("jax.numpy").asarray(matrix), np.float32(2)]
    state = [ws.Lazy(np.float32, each.shape, lambda each=each: each) for each in made]
    assert_same(trip(state), [np.array(each, "f4") for each in made])


def test_one_lazy_under_two_names_is_a_tie(trip):
    lazy = lazily(torch.ones(3))
    loaded = trip({"embed": lazy, "head": lazy})
    assert loaded["embed"].data_ptr() == loaded["head"].data_ptr()


@pytest.mark.parametrize("target", ["file", "folder/"])
@pytest.mark.parametrize(
    ("shape", "make", "error", "words"),
    [
        ((2, 3), lambda: torch.ones(3, 2), ws.MismatchError, r"'bad' was declared as float32 \(2, 3\), but made"),
        ((2, 3), lambda: np.ones((2, 3)), ws.MismatchError, "made float64"),
        ((0,), lambda: torch.ones(1), ws.MismatchError, r"made float32 \(1,\)"),
        ((2,), lambda: None, ws.UnsupportedError, "made a NoneType"),
        ((2,), lambda: torch.ones(2).to_sparse(), ws.UnsupportedError, "not one dense array"),
        ((2,), lambda: torch.ones(2, device="meta"), ws.UnsupportedError, "'bad' made"),
        ((2,), lambda: 1 / 0, ZeroDivisionError, "division"),
    ],
)
def test_a_wrong_result_fails_the_save_and_leaves_the_old_one(tmp_path, target, shape, make, error, words):
    ws.save({"old": np.ones(1)}, f"{tmp_path}/{target}")
    before = contents(tmp_path)
    with pytest.raises(error, match=words):
        ws.save({"good": np.ones(1 << 20), "bad": ws.Lazy("float32", shape, make)}, f"{tmp_path}/{target}")
    assert contents(tmp_path) == before


def test_a_checkpoint_can_be_edited_onto_itself(root):
    ws.save({"w": np.arange(3e6)}, target := f"{root}/x")
    with ws.open(target) as old:
        ws.save({"w": ws.Lazy(np.float64, [3_000_000], lambda: -old.read("w"))}, target)
    assert_same(ws.load(target), {"w": -np.arange(3e6)})


def test_a_stream_refuses_a_function_that_gives_other_values_the_second_time():
    class Pipe(io.BytesIO):
        def seekable(self):
            return False

    with pytest.raises(ws.CorruptError, match="A Lazy must make the same values"):
        ws.save(ws.Lazy(torch.float32, [9], lambda: torch.randn(9)), Pipe())


def test_a_run_makes_it_anew_at_each_save_and_leaves_it_alone_when_told_to(tmp_path):
    weight = torch.zeros(3)
    state = {"w": weight, "double": ws.Lazy(torch.float32, [3], lambda: 2 * weight)}
    with ws.Run(tmp_path, state) as run:
        for step in (1, 2):
            weight += 1
            run.save(step)
        with pytest.raises(ws.MismatchError, match=r"double.* is a Lazy.*ignore"):
            run.resume(1)
        assert weight[0] == 2 and run.resume(ignore="double") == 2 and type(run.state["double"]) is ws.Lazy
    assert [ws.load(run.path(step))["double"][0] for step in (1, 2)] == [2, 4]


def test_a_publisher_casts_it(tmp_path):
    with ws.Publisher(tmp_path, {"w": lazily(torch.arange(3.0))}, dtype="bfloat16") as publisher:
        publisher.publish(1)
    assert_same(ws.load(tmp_path), {"w": torch.arange(3.0).bfloat16()})


def test_what_cannot_make_one_says_so():
    with pytest.raises(ws.UnsupportedError, match="is a Lazy"):
        ws.copy(lazily(torch.ones(2)), torch.ones(2))


def test_q_k_and_v_are_fused(tmp_path):
    parts = {name: torch.randn(8, 8) for name in "qkv"}
    ws.save(parts, tmp_path / "apart")
    with ws.open(tmp_path / "apart") as apart:
        fused = ws.Lazy(apart.tensors["q"].dtype, (24, 8), lambda: torch.cat([apart.read(name) for name in "qkv"]))
        ws.save({"in_proj_weight": fused}, tmp_path / "fused")
    attention = torch.nn.MultiheadAttention(8, 2, bias=False)
    ws.restore(attention, tmp_path / "fused", ignore="out_proj")
    assert torch.equal(attention.in_proj_weight, torch.cat(list(parts.values())))
