"""match, the errors' advice, and the options that it names."""

import copy
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same, flip, need
from support.restoring import each_saver, layers, partly, refusal, step, suggested
from torch import nn

import warmstart as ws

pytestmark = pytest.mark.filterwarnings("error:warmstart")


def test_match_sorts_every_name_and_changes_nothing(path):
    ws.save({"a": np.ones(1), "half": np.ones(1, "f2"), "short": np.ones(1), "old": {"x": np.ones(1)}, "n": 1}, path)
    live = {"a": np.zeros(1), "half": np.zeros(1), "short": np.zeros(2), "new": np.zeros(1), "n": 0}
    before = copy.deepcopy(live)
    report = ws.match(live, path, cast=True)
    assert (report.restored, report.cast) == (["a", "half", "n"], ["half"])
    assert (report.missing, report.unexpected, report.mismatched) == (["new"], ["old.x"], ["short"])
    assert not report.fits and pickle.loads(pickle.dumps(report)) == report
    assert_same(live, before)


def test_match_reads_no_data(path, monkeypatch):
    model = layers("a", "b")
    state = {"model": model, "optim": step(torch.optim.Adam(model.parameters()))}
    ws.save(state, path)
    monkeypatch.setattr("warmstart.engine.reader.Reader.fetch", lambda *args: pytest.fail("data was read"))
    report = ws.match(state, path)
    assert report.fits and "optim.state.model.a.weight.exp_avg" in report.restored


def test_alike_differences_share_a_line(path):
    def blocks(dtype):
        return nn.ModuleDict({"h": nn.ModuleList(layers("attn", "c_attn") for _ in range(12))}).to(dtype)

    masks = {f"h.{at}.attn.mask": torch.ones(1) for at in range(12)}
    safetensors.torch.save_file({**blocks(torch.bfloat16).state_dict(), **masks}, path)
    error = refusal(blocks(torch.float32), path)
    assert len(str(error).splitlines()) <= 6 and "48 tensors are bfloat16 in the file and float32 here" in str(error)
    assert suggested(error) == {"cast": True, "optional": ["h.*.attn.mask"]}


@pytest.mark.parametrize(
    ("saved", "live", "advice"),
    [
        ("transformer.", "", {"at": "transformer"}),
        ("", "transformer.", {"rename": {"": "transformer"}}),
        ("encoder.", "backbone.", {"rename": {"encoder": "backbone"}}),
    ],
)
def test_another_prefix_is_found(saved, live, advice, path):
    weights = layers("a", "b").state_dict()
    safetensors.torch.save_file({saved + name: tensor for name, tensor in weights.items()}, path)
    state = {live + name: torch.zeros_like(tensor) for name, tensor in weights.items()}
    assert suggested(refusal(state, path)) == advice
    assert_same(list(ws.restore(state, path, **advice).values()), list(weights.values()))


def test_resume_is_never_told_to_pass_at(tmp_path):
    with ws.Run(tmp_path, {"model": layers("a")}) as run:
        run.save(1)
        run.state = layers("a")
        with pytest.raises(ws.MismatchError) as caught:
            run.resume()
        assert run.resume(**suggested(caught.value)) == 1


NAMES = st.lists(st.sampled_from(["a", "b", "0", "1", "x[0]", "*"]), min_size=3, max_size=3).map(".".join)
SIDES = st.dictionaries(NAMES, st.sampled_from([(1, "f4"), (1, "f8"), (2, "f4")]), max_size=7)


@given(SIDES, SIDES)
@settings(max_examples=150)
def test_the_suggested_optional_leaves_out_what_differs_and_nothing_else(tmp_path_factory, saved, live):
    path = tmp_path_factory.getbasetemp() / "advice"
    ws.save({"same": np.ones(1), **{name: np.ones(*kind) for name, kind in saved.items()}}, path)
    state = {"same": np.zeros(1), **{name: np.zeros(*kind) for name, kind in live.items()}}
    report = ws.match(state, path, rename={})  # with a rename of the caller's, no other is guessed
    ws.restore(state, path, **suggested(report))
    for name, (size, _) in live.items():
        assert state[name].all() == (name in saved and saved[name][0] == size), name


def test_a_name_from_the_file_stays_text(path):
    name = '\x1b[2J"), print("'
    ws.save({"a": np.ones(1), name: np.ones(1)}, path)
    error = refusal({"a": np.ones(1)}, path)
    assert "\x1b" not in str(error) and error.report.unexpected == [name]


def test_strict_false_warns_once_of_all_that_it_left(path):
    ws.save({"a": np.ones(1), "half": np.ones(1, "f2"), "old": 1}, path)
    live = {"a": np.zeros(1), "half": np.zeros(1), "new": 2}
    report = partly(live, path)
    assert (report.missing, report.unexpected, report.mismatched) == (["new"], ["old"], ["half"])
    assert_same(live, {"a": np.ones(1), "half": np.zeros(1), "new": 2})


def test_strict_false_is_silent_when_all_fits(path):
    ws.save({"a": np.ones(1)}, path)
    assert ws.restore({"a": np.zeros(1)}, path, strict=False)["a"] == 1


@pytest.mark.parametrize("pattern", ["model.b.*", "model.b", "*.b.*", "model.module.b", "net.b"])
def test_ignore_takes_a_name_or_a_branch_from_either_side(pattern, path):
    saved, live = layers("a", "b"), layers("a", "b")
    ws.save({"net": saved}, path)
    before = live.b.weight.clone()
    ws.restore({"model": nn.DataParallel(live)}, path, rename={"net": "model"}, ignore=pattern)
    assert torch.equal(live.a.weight, saved.a.weight) and torch.equal(live.b.weight, before)


def test_ignore_keeps_the_rest_strict(path):
    ws.save(layers("a", "b", "c"), path)
    assert refusal(layers("a"), path, ignore=["b.*"]).report.unexpected == ["c.weight", "c.bias"]


def test_ignore_reaches_plain_values(path):
    ws.save({"w": np.ones(1), "epoch": 3, "config": {"lr": 1, "batch": 8, "old": 0}}, path)
    live = {"w": np.zeros(1), "epoch": 0, "config": {"lr": 2, "batch": 4, "new": 5}}
    ws.restore(live, path, ignore=["epoch", "config.lr", "*.old", "*.new"])
    assert (live["epoch"], live["config"]) == (0, {"lr": 2, "batch": 8, "new": 5})


FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn]


@pytest.mark.parametrize("saved", FLOATS, ids=str)
@pytest.mark.parametrize("live", FLOATS, ids=str)
def test_cast_rounds_as_copy_does(saved, live, path):
    values = torch.cat([torch.randn(5000) * 100, torch.tensor([0.0, -0.0, 1e-8])]).to(saved)
    ws.save([values, values[:1].clone()], path)
    restored = ws.restore([torch.empty(len(values), dtype=live), torch.empty(1, dtype=live)], path, cast=True)
    assert_same(restored, [torch.empty(each.shape, dtype=live).copy_(each) for each in (values, values[:1])])


@each_saver
def test_cast_takes_any_layout_on_either_side(save, path):
    big = torch.randn(1500, 2000).bfloat16()
    saved = {"big": big, "turned": torch.randn(1700, 1500).bfloat16().t(), "slice": big[5:900:2, 7], "none": big[:0]}
    save(saved, path)
    for blank in (torch.empty, lambda shape: torch.empty(shape[::-1]).permute(*reversed(range(len(shape))))):
        live = ws.restore({name: blank(tensor.shape) for name, tensor in saved.items()}, path, cast=True)
        assert_same(live, {name: tensor.float() for name, tensor in saved.items()})


def test_cast_reaches_a_device(queue, path):
    values = np.random.default_rng(0).random((1200, 1000)).astype("f2")
    ws.save([values, values.T], path)
    live = [need("pyopencl.array").zeros(queue, shape, "f4") for shape in (values.shape, values.T.shape)]
    ws.restore(live, path, cast=True)
    assert_same([each.get() for each in live], [values.astype("f4"), values.T.astype("f4")])


def test_cast_is_only_between_floating_dtypes(path):
    ws.save({"n": np.ones(1, "i4"), "z": np.ones(1, "c8")}, path)
    assert refusal({"n": np.ones(1), "z": np.ones(1, "c16")}, path, cast=True).report.mismatched == ["n", "z"]


def test_cast_never_rounds_a_counter(path):
    ws.save({"step": torch.tensor(301.0), "epoch": torch.tensor(3.0)}, path)
    live = {name: torch.tensor(0, dtype=torch.bfloat16) for name in ("step", "epoch")}
    report = refusal(live, path, cast=True).report
    assert (report.mismatched, report.cast) == (["step"], ["epoch"])


def test_cast_keeps_a_sparse_tensor_sparse(path):
    saved, live = torch.eye(3).half().to_sparse(), torch.zeros(3, 3).to_sparse()
    ws.save([saved], path)
    assert refusal([live], path).report.mismatched == ["0"]
    assert_same(ws.restore([live], path, cast=True), [saved.float()])


def test_damage_is_noticed_through_a_cast(path):
    ws.save({"w": np.ones(1 << 20, "f2")}, path)
    flip(path, -5)
    with pytest.raises(ws.CorruptError, match="They hold w"):
        ws.restore({"w": np.zeros(1 << 20)}, path, cast=True)


def weights(*names):
    return {name: np.full(2, float(at)) for at, name in enumerate(names, 1)}


def test_a_suggested_optional_spares_what_the_suggested_rename_moves(path):
    ws.save(weights("net.encoder.w", "net.encoder.b", "net.pool.x", "net.pool.y"), path)
    live = {"backbone.w": np.zeros(2), "backbone.b": np.zeros(2)}
    advice = suggested(refusal(live, path))
    assert advice == {"rename": {"net.encoder": "backbone"}, "optional": ["net.pool.*"]}
    assert ws.restore(live, path, **advice)["backbone.b"][0] == 2


def test_no_rename_is_suggested_where_two_would_fit(path):
    ws.save(weights("same", "q.w"), path)
    error = refusal(weights("same", "key.w", "query.w"), path)
    assert "rename" not in suggested(error) and "The file's q.w may be the state's" in str(error)


def test_no_rename_is_suggested_for_a_branch_that_only_half_fits(path):
    ws.save({"same": np.ones(1), "pool.weight": np.ones((2, 2)), "pool.bias": np.ones(2)}, path)
    assert "rename" not in suggested(refusal({"same": np.ones(1), **weights("norm.weight", "norm.bias")}, path))


def test_every_branch_that_fits_is_named(path):
    ws.save({"ema": layers("a"), "model": layers("a")}, path)
    error = refusal(layers("a"), path)
    assert suggested(error) == {"at": "model"} and '"ema"' in str(error)


def test_an_absent_tied_name_is_not_missing_for_want_of_a_cast(path):
    live = layers("embed", "head")
    live.head.weight = live.embed.weight
    ws.save({name: tensor.half() for name, tensor in live.named_parameters()}, path)
    assert suggested(refusal(live, path)) == {"cast": True}


@pytest.mark.parametrize("wrap", [nn.DataParallel, torch.compile])
def test_rename_sees_through_wrappers(wrap, path):
    saved, live = layers("a", "b"), layers("a", "b")
    ws.save({"model": wrap(saved)}, path)
    ws.restore({"model": live}, path, rename={"model.a": "model.b", "model.b": "model.a"})
    assert_same([live.a.state_dict(), live.b.state_dict()], [saved.b.state_dict(), saved.a.state_dict()])
