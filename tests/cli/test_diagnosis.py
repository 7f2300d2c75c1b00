import itertools
import math
import re

import ml_dtypes
import numpy as np
import pytest
import torch
from support import cli, flip, need
from support.commands import on_terminal, run

import warmstart as ws

CULPRIT = "model.transformer.h.2"


@pytest.fixture(scope="module")
def diverged(tmp_path_factory):
    """GPT-2 under SGD, whose third block gets a learning rate that explodes after step 12. Gives the first bad step."""
    transformers, folder = need("transformers"), tmp_path_factory.mktemp("diverged")
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=64, n_embd=32, n_layer=4, n_head=2))
    block = list(model.transformer.h[2].parameters())
    rest = [each for each in model.parameters() if not any(each is other for other in block)]
    optimizer = torch.optim.SGD([{"params": rest}, {"params": block}], 0.05, momentum=0.5)
    bad_steps = []
    with ws.Run(folder, {"model": model, "optim": optimizer}, every=1) as job:
        for step in job.loop(30):
            if step >= 12:
                optimizer.param_groups[1]["lr"] *= 100
            tokens = torch.randint(16, (4, 16))
            (loss := model(tokens, labels=tokens).loss).backward()
            optimizer.step()
            optimizer.zero_grad()
            job.note(loss=loss.item())
            bad_steps += [step + 1] * any(not each.isfinite().all() for each in model.parameters())
    assert 14 < bad_steps[0] < 30
    return folder, bad_steps[0]


def save_steps(folder, states, steps=None):
    with ws.Run(folder) as job:
        for step, job.state in zip(steps or range(1, 999), states):
            job.save(step)
    return folder


def test_one_command_finds_the_step_and_the_layer_where_a_real_run_diverged(diverged):
    folder, first_bad = diverged
    text = run("history", folder)
    assert f"The first jump is at step 13, in {CULPRIT}:" in text
    assert f"The first NaN or infinity is at step {first_bad}," in text


def test_verify_names_a_runs_first_step_that_is_not_finite(diverged):
    folder, first_bad = diverged
    found = run("verify", folder, "--finite", "--json", code=1)
    assert found["first_not_finite"] == first_bad
    assert [row["health"] for row in found["steps"]] == ["ok"] * (first_bad - 1) + ["not finite"] * (31 - first_bad)
    weights = ws.load(f"{folder}/step-{first_bad:06}")["model"]
    bad = {f"model.{name}" for name, each in weights.items() if not each.isfinite().all()}
    assert bad == {name for name in found["steps"][first_bad - 1]["not_finite"] if name.startswith("model")}
    assert f"The first with NaN or infinity is step-{first_bad:06}" in run("verify", folder, "--finite", code=1)


def test_the_norms_and_changes_are_torchs(diverged, every_core):
    folder, _ = diverged
    trace = run("history", folder, "--json")["layers"][CULPRIT]
    trees = [ws.load(f"{folder}/step-{step:06}", at=CULPRIT) for step in range(1, 15)]
    flat = torch.stack([torch.cat([each.double().flatten() for each in tree.values()]) for tree in trees])
    assert trace["norms"][:14] == pytest.approx(flat.norm(dim=1).tolist())
    assert trace["changes"][1:14] == pytest.approx((flat.diff(dim=0).norm(dim=1) / flat[:-1].norm(dim=1)).tolist())


def test_the_plot_is_a_picture_with_the_names_as_text(tmp_path):
    need("matplotlib")
    save_steps(tmp_path / "run", [{"$\\oops$": np.full(2, value)} for value in (1.0, 2.0, np.nan)])
    run("history", tmp_path / "run", "--plot", tmp_path / "plot.svg")
    assert "$\\oops$" in (picture := (tmp_path / "plot.svg").read_text()) and "<image" in picture


@pytest.mark.parametrize("suffix", ["png", "PDF", "eps", "pgf", "PGF", "unknown"])
def test_no_name_reaches_tex_or_mathtext_whatever_the_settings(suffix, tmp_path, monkeypatch):
    matplotlib, name, target = need("matplotlib"), "$\\input{notes}$", tmp_path / f"plot.{suffix}"
    need("matplotlib.figure")  # its first import may start a program to find the fonts
    with ws.Run(tmp_path / "run", {name: np.ones(2)}) as job:
        job.save(1, {name: 1.0}), job.save(2, {name: 2.0})
    monkeypatch.setattr("subprocess.Popen.__init__", lambda *args, **options: pytest.fail("it started a program"))
    monkeypatch.setitem(matplotlib.rcParams, "backend", "pgf")
    with matplotlib.rc_context({"text.usetex": True, "ps.usedistiller": "xpdf"}):
        status, out, err = cli("history", tmp_path / "run", "--plot", target)  # mathtext would refuse the name
    is_refused = suffix in ("pgf", "PGF", "unknown")
    assert (bool(status), not out, "cannot write" in err, not target.exists()) == (is_refused,) * 4


@pytest.mark.parametrize("kind", ["f2", "f4", "f8", ">f4", "c8", ml_dtypes.bfloat16, ml_dtypes.float8_e5m2], ids=str)
def test_nan_and_infinity_are_counted_wherever_they_lie(path, every_core, kind):
    values = np.ones(2_200_001, kind)
    values[[0, 1_048_575, -1]], values[1_048_576] = np.nan, -np.inf
    ws.save({"first": np.ones(3, kind), "w": values, "tied": values, "ints": np.full(3, -1), "odd": values[1::2]}, path)
    found = run("verify", path, "--finite", "--json", code=1)["not_finite"]
    assert found == {"w": {"nan": 3, "inf": 1}, "tied": {"nan": 3, "inf": 1}, "odd": {"nan": 1, "inf": 0}}


@pytest.mark.parametrize("save", [ws.save, torch.save])
@pytest.mark.parametrize("name", ["floats", "ints", "left out"])
def test_finite_still_verifies_every_byte(path, save, name):
    state = {
        "floats": torch.full([400_000], 1.5),
        "ints": torch.full([400_000], 77),
        "left out": torch.full([400_000], 3.0),
    }
    save(state, path)
    assert "ok" in run("verify", path, "--finite", "--exclude", "left out")
    flip(path, path.read_bytes().index(state[name].numpy().tobytes()) + 800_000, 1)
    assert "damaged" in run("verify", path, "--finite", "--exclude", "left out", code=1)


def test_a_mask_does_not_hide_where_the_trouble_begins(tmp_path):
    mask = np.array([3.0, -np.inf])
    save_steps(tmp_path, [{"mask": mask, "w": np.array([value])} for value in (1.0, 1.0, np.inf, np.nan)])
    found = run("history", tmp_path, "--json")
    assert (found["first_not_finite"], list(found["not_finite"]), found["always_infinite"]) == (3, ["w"], ["mask"])
    assert found["layers"]["mask"]["norms"] == [3] * 4 and found["layers"]["w"]["norms"] == [1, 1, "inf", "nan"]
    assert "The first with NaN is step-000004" in run("verify", tmp_path, "--finite", code=1)


def test_scores_settings_and_limits_may_be_infinite(tmp_path):
    observers = torch.nn.Sequential(torch.ao.quantization.MinMaxObserver(), torch.ao.quantization.HistogramObserver())
    for step, best in enumerate([1.0, 1.1, math.inf]):
        callbacks = {
            "ModelCheckpoint{'monitor': 'a.b'}": {"kth_value": torch.tensor(math.inf)},
            "EarlyStopping{'mode': 'max'}": {"best_score": torch.tensor(-best)},
            "Own": {"record": torch.tensor(best)},
        }
        state = {"state_dict": {"w": torch.ones(2), **observers.state_dict()}, "callbacks": callbacks}
        state |= {"best_loss": torch.tensor([best]), "best": {"loss": torch.tensor(best)}}
        state |= {"hyperparams": {"max_norm": torch.tensor(math.inf)}, "running_min": torch.tensor([0, best])}
        ws.save(state, tmp_path / f"step-{step}.safetensors")
    assert "rightly infinite: 11 more" in run("verify", tmp_path / "step-2.safetensors", "--finite")
    assert run("verify", tmp_path / "step-2.safetensors", "--finite", "--at", "callbacks", "--json")["ok"]
    assert run("verify", tmp_path, "--finite", "--json")["first_not_finite"] is None
    found = run("history", tmp_path, "--json")
    assert (found["first_not_finite"], found["always_infinite"], found["first_jumps"]) == (None, [], [])


def test_damage_in_or_beside_bookkeeping_still_fails(path):
    def infinity(*shape):
        return torch.full(shape, math.inf)

    state = {
        "callbacks": {"EarlyStopping": {"best_score": torch.tensor(math.nan)}, "EMA": {"weights": {"t": infinity()}}},
        "observer": {"min_val": -infinity(), "max_val": infinity()},
        "best_model": {"bias": infinity(1)},
        "best_weights": infinity(2),
        "min_scale": torch.nn.Parameter(infinity()),
        "hyperparams": {"learning_rate": infinity()},
        "max_exp_avg_sq": -infinity(),
    }
    ws.save(state, path)
    assert "in 9 of 9 floating tensors" in run("verify", path, "--finite", code=1)


def test_a_history_flags_a_nan_in_a_limit(tmp_path):
    save_steps(tmp_path, [{"min_val": np.array(value)} for value in (1.0, np.inf, np.nan)])
    assert run("history", tmp_path, "--json")["first_not_finite"] == 3


def run_with_jumps(folder, jumps):
    """Each layer moves by 1 at each step, but for `jumps`, which has a distance for a layer and a step."""
    places, states = dict.fromkeys(["moment", *"abcdefgh"], 1000.0), []
    for step in range(1, 13):
        places = {name: place + jumps.get((name, step), 1) for name, place in places.items()}
        state = {name: np.array([place]) for name, place in places.items()}
        states.append({"optim": {"state": {0: {"v": state.pop("moment")}}, "param_groups": [{"params": [0]}]}, **state})
    return save_steps(folder, states)


@pytest.mark.parametrize(
    ("others", "factor"),
    [
        ({("moment", 5): 6}, 8),
        ({("moment", 5): 9000}, 400),
        ({("a", 4): 6, ("b", 5): 7, ("c", 6): 8}, 40),
        ({("h", 4): 6}, 400),
        ({("a", 4): 900}, 400),
        ({("a", 4): 6, **{(name, 11): 1e20 for name in "abcdefg"}}, 400),
    ],
    ids=["a moment", "a moment by far", "other layers", "the same layer", "another accident", "and then all diverge"],
)
def test_other_jumps_do_not_hide_an_accident(others, factor, tmp_path):
    text = run("history", run_with_jumps(tmp_path, others | {("h", 9): factor}))
    assert f"at step 9, in h: {factor} times" in text and "jump 9" in text


def test_a_longer_gap_between_steps_is_no_jump(tmp_path):
    steps = [1, 2, 3, 100, 101, 102]
    save_steps(
        tmp_path,
        [{"even": np.array([9.0 + step]), "odd": np.array([9.0 + step + 99 * (step > 101)])} for step in steps],
        steps,
    )
    found = run("history", tmp_path, "--json")
    assert [(jump["step"], jump["layer"]) for jump in found["first_jumps"]] == [(102, "odd")]


def test_tensors_may_come_go_and_change_their_shape(tmp_path):
    states = [
        {"a": np.ones(1)},
        {"a": np.ones(4), "b": np.ones(1)},
        {"a": 2 * np.ones(4)},
        {"a": np.ones(1), "b": np.ones(1)},
    ]
    layers = run("history", save_steps(tmp_path, states), "--json")["layers"]
    assert (layers["a"]["norms"], layers["a"]["changes"]) == ([1, 2, 4, 1], [None, None, 1, None])
    assert (layers["b"]["norms"], layers["b"]["changes"]) == ([None, 1, None, 1], [None] * 4)


def test_a_damaged_step_is_left_out_of_a_long_history(tmp_path):
    save_steps(tmp_path, [{"w": np.array([float(step)])} for step in range(1, 41)])
    flip(next((tmp_path / "step-000016").glob("*.safetensors")), -1)
    (tmp_path / "step-000033/model.safetensors.index.json").write_text("{")
    found, sound = run("history", tmp_path, "--json", code=1), [step for step in range(1, 41) if step not in (16, 33)]
    assert found["steps"] == found["layers"]["w"]["norms"] == sound and set(found["damaged"]) == {"16", "33"}
    assert found["layers"]["w"]["changes"][1:] == pytest.approx([b / a - 1 for a, b in itertools.pairwise(sound)])


def test_other_tools_files_and_a_feed_have_a_history(tmp_path):
    with ws.Publisher(tmp_path / "feed", None) as publisher:
        for number, value in enumerate([1.0, 2.0, math.nan]):
            publisher.state = {"w": torch.tensor([value])}
            publisher.publish(number)
            torch.save(publisher.state, tmp_path / f"{number}.pt")
    for paths in ([tmp_path / "feed"], sorted(tmp_path.glob("*.pt"))):
        assert run("history", *paths, "--json")["layers"]["w"]["norms"] == [1, 2, "nan"]
    assert run("verify", tmp_path / "feed", "--finite", "--json", code=1)["first_not_finite"] == 2


def test_every_step_in_orbaxs_folder_is_looked_through(tmp_path):
    orbax = need("orbax.checkpoint")
    with orbax.CheckpointManager(tmp_path) as manager:
        for step, value in ((9, 1.0), (10, np.nan), (11, 1.0)):
            manager.save(step, args=orbax.args.StandardSave({"w": np.array([value])}))
    assert run("verify", tmp_path, "--finite", "--json", code=1)["first_not_finite"] == 10
    assert run("history", *sorted(tmp_path.glob("[0-9]*")), "--json")["steps"] == [9, 10, 11]


def test_lightnings_files_go_by_their_steps_and_its_scores_are_no_weights(tmp_path):
    for step in (1, 2, 10):
        scores = {"ModelCheckpoint{}": {"best_k_models": {f"{at}.ckpt": torch.tensor(0.5) for at in range(step)}}}
        state = {"global_step": step, "state_dict": {"w": torch.full([2], 9.0 + step)}, "callbacks": scores}
        torch.save(state, tmp_path / f"epoch={step - 1}-step={step}.ckpt")
    for paths in ([tmp_path], sorted(tmp_path.iterdir(), reverse=True)):
        found = run("history", *paths, "--json")
        assert (found["steps"], list(found["layers"])) == ([1, 2, 10], ["state_dict"])
    run("average", tmp_path, "--last", 2, tmp_path / "mean")
    assert ws.load(tmp_path / "mean")["state_dict"]["w"][0] == 15


def test_a_moment_that_is_infinite_from_the_first_step_is_flagged(tmp_path):
    optimizer = {"state": {0: {"exp_avg_sq": torch.full([2], math.inf)}}, "param_groups": [{"params": [0]}]}
    found = run("history", save_steps(tmp_path, [{"w": torch.ones(2), "optim": optimizer}] * 2), "--json")
    assert (found["first_not_finite"], found["always_infinite"]) == (1, [])


def test_a_trainers_optimizer_and_final_weights_are_looked_through_too(tmp_path):
    for step, moment in ((5, 1.0), (10, math.inf)):
        (folder := tmp_path / f"checkpoint-{step}").mkdir()
        (folder / "trainer_state.json").write_text("{}")
        need("safetensors.torch").save_file({"w": torch.ones(2)}, folder / "model.safetensors")
        torch.save({"v": torch.tensor([moment])}, folder / "optimizer.pt")
    need("safetensors.torch").save_file({"w": torch.tensor([math.nan])}, tmp_path / "model.safetensors")
    rows = run("verify", tmp_path, "--finite", "--json", code=1)["steps"]
    assert [list(row["not_finite"]) for row in rows] == [[], ["optimizer.pt: v"], ["w"]]


def test_diff_sorts_by_relative_change_with_nan_first(tmp_path):
    before = {"small": [1e-3, 0], "large": [300, 400], "huge": [1e200, 0], "nan": [1, 1], "same": [np.nan, 1]}
    after = {"small": [1e-3, 2e-3], "large": [303, 404], "huge": [1.5e200, 0], "nan": [1, np.nan], "same": [np.nan, 1]}
    for name, state in (("a", before), ("b", after)):
        ws.save({key: np.array(values, float) for key, values in state.items()}, tmp_path / name)
    found = run("diff", tmp_path / "a", tmp_path / "b", "--top", 9, "--json", code=1)
    figures = {name: found["changed"][name]["rel_l2"] for name in found["top"]}
    assert list(figures.items()) == [
        ("nan", "nan"),
        *zip(["small", "huge", "large"], map(pytest.approx, [2, 0.5, 0.01])),
    ]
    text = run("diff", tmp_path / "a", tmp_path / "b", "--top", 2, code=1)
    assert "nan NaN NaN 1 small 2 0.002 1 different" in text and "inf" not in text


def test_inspect_gives_subtotals_that_count_a_tie_once(path):
    tied = np.ones((5, 2), "f4")
    ws.save({"model": {"embed": {"w": tied}, "head": {"w": tied, "b": np.ones(5)}}, "ema": np.ones(10, "f2")}, path)
    found = run("inspect", path, "--depth", 2, "--json")["subtotals"]
    assert {name: list(each.values()) for name, each in found.items()} == {
        "model": [3, 15, 80],
        "model.embed": [1, 10, 40],
        "model.head": [2, 5, 40],
        "ema": [1, 10, 20],
    }
    assert "model 3 15 80 B 80.0% ema 1 10 20 B 20.0%" in run("inspect", path, "--depth", 1)


def test_repeated_layers_fold_on_a_terminal_only(path):
    ws.save({"h": [{"w": np.ones(3 if at == 4 else 2)} for at in range(7)]}, path)
    assert [line.split()[0] for line in on_terminal("inspect", path)[-5:-2]] == ["h", "{0..3,5..6}.w", "4.w"]
    assert re.findall(r"(\d)\.w", run("inspect", path)) == list("0123456")


def test_flat_gives_whole_names(path):
    ws.save({"a" * 400: {"b": np.ones(1), "c": 1}}, path)
    assert [line.split()[0] for line in cli("inspect", path, "--flat")[1].splitlines() if "aaa" in line] == [
        "a" * 400 + ".b",
        "a" * 400 + ".c",
    ]


@pytest.mark.parametrize(
    "command",
    [
        "inspect RUN/step-000001 --stats",
        "inspect RUN --depth 9",
        "ls RUN",
        "verify RUN --finite",
        "diff RUN/step-000001 RUN/step-000002",
        "diff RUN/step-000001 RUN/step-000002 --top 9",
        "history RUN",
    ],
)
def test_no_number_is_broken_at_80_columns(tmp_path, command):
    with ws.Run(tmp_path) as job:
        for step, scale in enumerate([1.2345e-7, 9.8765e11, np.inf], 1):
            values = (np.linspace(-1, 3, 120_000) * scale).reshape(10, 20, 30, 20)
            job.state = {"model." + "long_name." * length + "w": values.copy() for length in range(0, 12, 3)}
            job.save(step, {f"metric_number_{name}": 0.123456 for name in "abcd"})
    args = command.replace("RUN", str(tmp_path)).split()
    lines, piped = on_terminal(*args), cli(*args)[1]
    numbers = re.compile(r"\([\d, ]+\)|-?\d[\d,.e+-]*(?: [kM]?B)?")
    assert max(map(len, lines)) <= 80
    assert [number for line in lines for number in numbers.findall(line)] == numbers.findall(piped)


@pytest.mark.parametrize("command", ["history RUN", "verify RUN --finite", "average RUN --last 2 RUN/mean"])
def test_long_work_has_a_progress_bar(tmp_path, command):
    save_steps(tmp_path, [np.ones(1 << 18), np.zeros(1 << 18)])
    assert "━" in "".join(on_terminal(*command.replace("RUN", str(tmp_path)).split(), errors=None))


def test_bare_warmstart_prints_help_and_each_commands_examples_parse():
    from warmstart.cli import app

    names = re.findall(r"(?m)^    (\w+) ", cli()[1])
    assert len(names) == 12
    for name in names:
        examples = re.findall(r"(?m)^  warmstart ([^|\n]*)", cli(name, "--help")[1])
        assert examples and all(app._parser().parse_args(each.split()).command.name == name for each in examples)
