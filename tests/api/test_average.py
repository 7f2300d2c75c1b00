import ml_dtypes
import numpy as np
import pytest
import torch
from support import assert_same, contents, flip, need
from support.commands import run

import warmstart as ws


@pytest.fixture
def mean(tmp_path):
    """Save states, and give their average."""

    def of(states, **options):
        for at, state in enumerate(states):
            ws.save(state, tmp_path / f"s{at}")
        ws.average([tmp_path / f"s{at}" for at in range(len(states))], tmp_path / "mean", **options)
        return ws.load(tmp_path / "mean")

    return of


def tied_model():
    model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 9, bias=False))
    model[2].weight = model[0].weight
    return model


def train(folder, steps=6):
    """Give each step's state_dict."""
    model, seen = tied_model(), []
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    with ws.Run(folder, {"model": model, "optim": optimizer, "rng": ws.RandomState()}, every=1) as job:
        for _ in job.loop(steps):
            model(torch.randint(9, (5,))).square().mean().backward()
            optimizer.step()
            seen.append({name: each.clone() for name, each in model.state_dict().items()})
    return seen


def test_a_runs_last_steps_become_their_mean_with_ties_and_the_last_counters(tmp_path):
    seen = train(tmp_path / "run")
    assert "warning" not in run("average", tmp_path / "run", "--last", 4, tmp_path / "mean")
    model = tied_model()
    optimizer = torch.optim.AdamW(model.parameters())
    ws.restore({"model": model, "optim": optimizer, "rng": ws.RandomState()}, tmp_path / "mean")
    for name, got in model.state_dict().items():
        steps = torch.stack([each[name] for each in seen[-4:]])
        assert torch.equal(got, steps.double().mean(0).float() if got.is_floating_point() else steps[-1]), name
    assert optimizer.state[model[0].weight]["step"] == 6
    with ws.open(tmp_path / "mean") as result:
        assert result.tensors["model.2.weight"].tied_to == "model.0.weight"


@pytest.mark.parametrize("kind", ["f2", "f4", "f8", "c8", "c16", ml_dtypes.bfloat16, ml_dtypes.float8_e5m2], ids=str)
@pytest.mark.parametrize("weights", [None, [0.1, 0.7, 0.3], [2, -1, 0]], ids=str)
def test_what_every_source_has_alike_stays_exact(mean, every_core, kind, weights):
    values = np.array([*np.random.default_rng(0).normal(size=999), np.inf, -np.inf, ml_dtypes.finfo(kind).max], kind)
    assert_same(mean([values] * 3, weights=weights), values)


@pytest.mark.parametrize(("count", "size"), [(1, 1), (2, 700), (5, 2_500_001), (40, 300_000)])
def test_the_weighted_mean_is_numpys_rounded_once(mean, count, size):
    rng = np.random.default_rng(count)
    states, weights = rng.normal(size=(count, size)).astype("f4"), rng.random(count) + 0.01
    want = np.average(states.astype("f8"), 0, weights)
    np.testing.assert_allclose(mean([each.copy() for each in states], weights=weights), want, rtol=6.1e-8, atol=1e-14)


def test_a_wider_dtype_keeps_what_the_sources_own_would_round_away(mean):
    states = [torch.tensor([256.0, 1]).bfloat16(), torch.tensor([1.0, 1]).half()]
    assert_same(mean(states, dtype="float32"), torch.tensor([128.5, 1]))


def test_a_source_of_weight_zero_adds_no_nan(mean):
    assert_same(mean([np.array([1.0]), np.array([np.nan])], weights=[1, 0]), np.array([1.0]))


def test_views_go_on_sharing_memory(mean):
    def state(value):
        fused = torch.arange(24.0).view(6, 4) + value
        return {"all": fused, "rows": fused[2:4], "turned": fused.T}

    got = mean([state(0), state(2)])
    assert_same(got, state(1))
    assert got["all"].data_ptr() == got["turned"].data_ptr() == got["rows"].data_ptr() - 32


def test_tensors_that_are_tied_in_only_one_source_get_means_of_their_own(mean):
    tied = torch.ones(2, 3).T
    got = mean([{"a": torch.zeros(3, 2), "b": torch.full((3, 2), 2.0)}, {"a": tied, "b": tied}])
    assert_same(got, {"a": torch.full((3, 2), 0.5), "b": torch.full((3, 2), 1.5)})


def test_sources_may_differ_in_format_and_strides(tmp_path):
    values = [torch.randn(300, 4000) for _ in range(4)]
    torch.save({"w": values[0].T.contiguous().T}, tmp_path / "0")
    need("safetensors.torch").save_file({"w": values[1]}, tmp_path / "1")
    ws.save({"w": values[2]}, tmp_path / "2", compress=True)
    with open(tmp_path / "3", "wb") as file:
        np.savez_compressed(file, w=values[3].numpy().astype(">f4"))
    ws.average(sorted(tmp_path.iterdir(), reverse=True), tmp_path / "mean.pt")
    assert torch.equal(torch.load(tmp_path / "mean.pt")["w"], torch.stack(values).double().mean(0).float())


def test_every_mismatch_is_listed_before_anything_is_written(mean, tmp_path):
    first = {"gone": np.ones(1), "shape": np.ones(2), "type": np.ones(1, "f4"), "kind": np.ones(1, int)}
    with pytest.raises(ws.MismatchError) as caught:
        mean([first, {"new": np.ones(1), "shape": np.ones(3), "type": np.ones(1), "kind": np.ones(1)}])
    for words in ("has gone", "lacks new", "shape is (2,) and not (3,)", "type as float32", "`dtype`", "kind as int64"):
        assert words in str(caught.value)
    assert not (tmp_path / "mean").exists()


def test_integers_that_differ_are_named(mean):
    def state(value):
        return {"w": torch.ones(1), "same": torch.ones(2, 2).char(), "q": torch.full((2, 2), value)}

    with pytest.warns(UserWarning, match="differ in q, which are integers"):
        assert_same(mean([state(1), state(2)]), state(2))


def test_a_weight_that_is_named_like_a_counter_is_averaged_in_a_module_and_named_elsewhere(mean):
    modules = [torch.nn.ParameterDict({"inner_lr": torch.tensor(value), "w": torch.ones(2)}) for value in (1.0, 3.0)]
    assert mean(modules)["inner_lr"] == 2
    with pytest.warns(UserWarning, match="differ in inner_lr"):
        assert mean([dict(module.state_dict()) for module in modules])["inner_lr"] == 3


def test_a_damaged_source_is_named_and_the_target_stays(mean, tmp_path):
    mean([{"w": np.ones(999)}] * 3)
    flip(tmp_path / "s1", -9)
    before = contents(tmp_path)
    with pytest.raises(ws.CorruptError, match=r"s1: .* They hold w"):
        ws.average([tmp_path / f"s{at}" for at in range(3)], tmp_path / "mean")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("weights", [[1], [0, 0], [1, -2], [1, np.nan], [1, np.inf]], ids=str)
def test_weights_that_make_no_mean_are_refused(mean, weights):
    with pytest.raises(ValueError, match="weight"):
        mean([np.ones(1)] * 2, weights=weights)


def test_the_command_takes_weights_and_the_options_of_convert(tmp_path):
    for name, value in (("a", 1.0), ("b", 5.0)):
        ws.save({"model": {"w": np.array([value]), "junk": np.ones(int(value))}}, tmp_path / name)
    options = ["--weights", "3,1", "--at", "model", "--exclude", "junk", "--rename", "w=v", "--metadata", "k=a=b"]
    run("average", tmp_path / "a", tmp_path / "b", tmp_path / "mean", *options)
    with ws.open(tmp_path / "mean") as result:
        assert (list(result.tensors), result.read("v")[0], result.metadata) == (["v"], 2, {"k": "a=b"})


def test_a_forgotten_target_overwrites_no_step(tmp_path):
    train(tmp_path, 3)
    steps, before = sorted(tmp_path.glob("step-*")), contents(tmp_path)
    assert "meant as a source" in run("average", *steps, code=2)
    assert "two or more" in run("average", *steps[:2], code=2)
    assert "the run itself" in run("average", tmp_path, "--last", 2, f"{tmp_path}/", code=2)
    assert "has 3 steps, and not 4" in run("average", tmp_path, "--last", 4, tmp_path / "mean", code=2)
    assert contents(tmp_path) == before


def test_convert_warns_of_an_exclude_or_a_rename_that_finds_nothing(path, tmp_path):
    ws.save({"model": {"w": np.ones(1)}, "step": 1}, path, metadata={"a": "1", "b": "2"})
    options = [
        "--exclude",
        "step",
        "--exclude",
        "optm",
        "--rename",
        "w=v",
        "--rename",
        "model=net",
        "--metadata",
        "b=3",
    ]
    first, second = run("convert", path, tmp_path / "out", *options, "--json")["warnings"]
    assert "exclude finds no 'optm' in" in first and "rename finds no 'w' in" in second
    with ws.open(tmp_path / "out") as result:
        assert (list(result.tensors), dict(result.values), result.metadata) == (["net.w"], {}, {"a": "1", "b": "3"})
