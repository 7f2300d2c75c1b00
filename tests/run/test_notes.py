"""A metric ranks the weights that it was noted of, and no others."""

from datetime import timedelta

import numpy as np
import pytest
import torch
from support import commands, need

import warmstart as ws
from warmstart.frameworks.glimpse import glimpse_of

pytestmark = pytest.mark.usefixtures("no_other_warnings")
BY_THE_CLOCK = timedelta(hours=1)


def with_numpy(size=3):
    state = {"w": np.zeros(size), "best": np.ones(1), "epoch": 0}
    return state, lambda run: state["w"].__iadd__(1)


def with_torch(update, *, size=2000, keeps_optimizer=True):
    frozen = [torch.nn.Linear(2, 2).requires_grad_(False) for _ in range(40)]
    model = torch.nn.Sequential(*frozen, torch.nn.Linear(2, size))
    optimizer = torch.optim.AdamW(model[-1].parameters(), fused=update == "fused")

    def step(run):
        model(torch.ones(2)).sum().backward()
        model[-1].weight.data.add_(1) if update == ".data" else optimizer.step()

    return {"model": model, "best": torch.ones(()), **({"optimizer": optimizer} if keeps_optimizer else {})}, step


def with_sparse_rows():
    table = torch.nn.Embedding(100_000, 2, sparse=True)
    optimizer = torch.optim.SGD(table.parameters(), 0.1)
    return {"table": table}, lambda run: (table(torch.tensor([77])).sum().backward(), optimizer.step())


def with_jax():
    jnp = need("jax").numpy
    return {"w": jnp.zeros(3)}, lambda run: setattr(run, "state", {"w": run.state["w"] + 1})


def with_nnx():
    nnx = need("flax.nnx")
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    return {"model": model}, lambda run: nnx.update(model, need("jax").tree.map(lambda x: x + 1, nnx.state(model)))


STATES = {
    "numpy": with_numpy,
    "large numpy": lambda: with_numpy(1_000_000),
    "torch": lambda: with_torch("step"),
    "small torch": lambda: with_torch("step", size=2),
    "fused": lambda: with_torch("fused"),
    ".data": lambda: with_torch(".data", keeps_optimizer=False),
    "sparse rows": with_sparse_rows,
    "jax": with_jax,
    "nnx": with_nnx,
    "a number": lambda: ({"n": 0}, lambda run: run.state.update(n=run.state["n"] + 1)),
}


@pytest.mark.parametrize("kind", STATES)
def test_a_note_goes_to_the_save_that_has_its_weights(kind, tmp_path):
    state, train = STATES[kind]()
    with ws.Run(tmp_path, state, every=3) as run:
        for step in run.loop(6):
            if step in (3, 5):
                run.note(**{f"before {step}": step})
            train(run)
            if step in (0, 2, 3):
                run.note(**{f"after {step}": step})
            if "best" in state:
                state["best"] += 1  # which is no training
    ranked = {name: run.best(name, "min") for name in ("after 0", "after 2", "before 3", "after 3", "before 5")}
    assert ranked == {"after 0": None, "after 2": 3, "before 3": 3, "after 3": None, "before 5": None}
    assert run.metrics() == {3: {"after 2": 2, "before 3": 3}, 6: {"before 5": 5}}


def in_inference_mode():
    with torch.inference_mode():
        return torch.ones(5000)


ODD_VALUES = {
    "lazy module": lambda: torch.nn.LazyLinear(2),
    "lazy parameter": torch.nn.UninitializedParameter,
    "meta": lambda: torch.ones(2, device="meta"),
    "inference": in_inference_mode,
    "nested": lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
    "sparse": lambda: torch.eye(3).to_sparse(),
    "conjugate": lambda: torch.ones(3, dtype=torch.complex64).conj(),
    "packed": lambda: torch.zeros(5000, dtype=torch.uint8).view(torch.float4_e2m1fn_x2),
    "bits": lambda: torch.zeros(5000, dtype=torch.uint8).view(torch.uint4),
    "empty": lambda: [torch.ones(0), np.ones((0, 2))],
    "NaN": lambda: [torch.full((2,), torch.nan), np.full(2, np.nan)],
    "masked": lambda: np.ma.masked_equal([1.0, 2.0], 2.0),
    "keys": lambda: need("jax").random.split(need("jax").random.key(0)),
    "a circle": lambda: (circle := []).append(circle) or circle,
}


@pytest.mark.parametrize("kind", ODD_VALUES)
@pytest.mark.filterwarnings("ignore:.*prototype")
def test_any_value_can_be_glimpsed_and_is_like_itself(kind):
    state = {"odd": ODD_VALUES[kind]()}
    assert glimpse_of(state).is_like(glimpse_of(state)) and not glimpse_of(state).is_like(glimpse_of(np.ones(2)))


def test_a_note_after_a_save_ranks_it_in_both_homes_and_for_every_reader(tmp_path, root):
    state, mirror = {"w": np.zeros(2)}, f"{root}/far"
    with ws.Run(tmp_path / "a", state, keep=ws.keep.best("val_loss"), mirror=mirror) as run:
        followed = ws.Run(tmp_path / "a").follow(0)
        for step, loss in enumerate([3, 1, 2, 4], 1):
            state["w"] += 1
            run.save(step)
            if step == 2:
                run.wait()
            run.note(val_loss=loss)
            assert run.metrics()[step] == {"val_loss": loss}
    for home in (tmp_path / "a", mirror):
        assert ws.Run(home).metrics() == {2: {"val_loss": 1}, 4: {"val_loss": 4}}
        assert commands.run("inspect", home, "--best", "val_loss", "--json")["step"] == 2
        assert set(ws.Run(home).folders().values()) == {"committed"}
    assert list(followed) == [2, 4]


def test_a_note_after_a_resume_belongs_to_the_resumed_step(tmp_path):
    with ws.Run(tmp_path, {"w": np.ones(2)}) as run:
        run.save(5, {"loss": 1.0})
    with ws.Run(tmp_path, {"w": np.zeros(2)}) as run:
        run.resume()
        run.note(loss=2.0, accuracy=0.5)
        run.resume(ignore=["w"])
        run.note(of_other_weights=1)
    assert run.metrics() == {5: {"loss": 1.0, "accuracy": 0.5}}


def test_a_note_ranks_a_resumed_step_that_only_the_mirror_has(tmp_path):
    for machine, stop in (("a", 2), ("b", 5)):
        options = {"mirror": tmp_path / "far", "keep": ws.keep.best("loss"), "every": 1}
        with ws.Run(tmp_path / machine, {"w": np.zeros(2)}, **options) as run:
            for step in run.loop(stop):
                run.note(loss=abs(step - 2))
                run.state["w"] += 1
    assert run.best("loss") == 2 and ws.Run(tmp_path / "far").steps() == [2, 5]


def test_by_the_clock_notes_before_the_update_are_met_by_saves_ahead(tmp_path):
    losses = {0: 9, 4: 5, 8: 3, 12: 1, 16: 2, 19: 0}
    run = ws.Run(tmp_path, {"w": np.zeros(2)}, every=BY_THE_CLOCK, keep=ws.keep.best("loss"))
    with run, pytest.warns(UserWarning, match="step 19 had a new best loss") as heard:
        for step in run.loop(21):
            if step in losses:
                run.note(loss=losses[step])
            run.state["w"] += 1
    assert len(heard) == 1 and run.best("loss") == 12 == ws.load(run.path(12))["w"][0]


def scored(folder, scores, stop, **options):
    with ws.Run(folder, {"w": np.zeros(2)}, **options) as run:
        for step in run.loop(stop):
            run.state["w"] += 1
            if step + 1 in scores:
                run.note(accuracy=scores[step + 1])
    return {step: each.get("accuracy") for step, each in run.metrics().items()}


def test_by_the_clock_a_new_best_is_saved_also_after_a_restart(tmp_path):
    options = {"every": BY_THE_CLOCK, "keep": ws.keep.best("accuracy", 2) | ws.keep.last(9)}
    scores = {3: 0.5, 6: 0.7, 9: 0.4, 12: 0.6, 15: 0.55, 18: 0.9}
    assert scored(tmp_path, scores, 13, **options) == {3: 0.5, 6: 0.7, 12: 0.6, 13: None}
    assert list(scored(tmp_path, scores, 20, **options)) == [3, 6, 12, 13, 18, 20]


def test_a_metric_of_every_step_makes_no_save_due(tmp_path):
    scores = {step: step / 10 for step in range(1, 9)}
    assert scored(tmp_path, scores, 8, every=BY_THE_CLOCK, keep=ws.keep.best("accuracy", 9)) == {8: 0.8}


def test_notes_that_always_miss_the_saves_are_warned_of_once(tmp_path):
    with pytest.warns(UserWarning, match="accuracy has been noted only of weights that were not saved") as heard:
        found = scored(tmp_path, dict.fromkeys(range(1, 20, 4), 1.0), 20, every=4, keep=ws.keep.best("accuracy"))
    assert len(heard) == 1 and found == dict.fromkeys([4, 8, 12, 16, 20])


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *[(name, "min") for name in ("loss", "val_loss", "eval/loss", "valLoss", "top1_error", "perplexity", "losses")],
        *[(name, "max") for name in ("accuracy", "val_acc", "reward", "episode_rewards", "f1", "macro-F1", "acc@5")],
        *[(name, None) for name in ("score", "val", "neg_loss", "reward_loss", "loss_scale", "lossless", "reward_std")],
    ],
)
def test_a_plain_name_gives_the_direction_and_any_other_needs_a_mode(name, mode):
    if mode is None:
        with pytest.raises(ValueError, match="mode='min' or mode='max'"):
            ws.keep.best(name)
    else:
        assert ws.keep.best(name).kept({1: {name: 1}, 2: {name: 2}}) == {1 if mode == "min" else 2}
