"""ZeRO checkpoints, against what DeepSpeed itself says they hold. tests/makers/zero.py made the fixtures."""

import json
import shutil

import pytest
import torch
from support import assert_same, cli, flip, frameworks, zero_job

import warmstart as ws

pytestmark = pytest.mark.filterwarnings("error:warmstart")

SAVED = ["stage1-float32", "stage2-bfloat16", "stage3-bfloat16"]
JOBS = [(stage, ranks, dtype, {}) for stage in (1, 2, 3) for ranks in (2, 3) for dtype in ("float32", "bfloat16")]
JOBS += [
    (2, 3, "float32", {"round_robin_gradients": True}),
    (1, 2, "float32", {"elastic_checkpoint": True}),
    (3, 3, "float32", {"sub_group_size": 10, "stage3_param_persistence_threshold": 0}),
]


@pytest.fixture(params=SAVED)
def saved(request, tmp_path):
    return shutil.copytree(frameworks.FIXTURES / "zero" / request.param, tmp_path / "run")


def check_values(folder):
    right, tree = torch.load(folder / "right.pt"), ws.load(folder)
    assert tree["model"].keys() == right["model"].keys() == zero_job.Net().state_dict().keys()
    for name, tensor in (right["model"] | right["weights"]).items():
        assert_same(tree["model"][name], tensor.detach().float() if tensor.is_floating_point() else tensor, name)
    assert tree["optim"]["state"].keys() == right["weights"].keys()
    for name, state in tree["optim"]["state"].items():
        assert state["step"] == 3
        assert_same([state["exp_avg"], state["exp_avg_sq"]], [right["exp_avg"][name], right["exp_avg_sq"][name]])
    assert (tree["epoch"], tree["global_steps"]) == (5, 3)


def check_training_goes_on(folder, tolerance):
    model = zero_job.Net()
    optimizer = zero_job.optimizer_for(model)
    ws.restore({"model": model, "optim": optimizer}, folder)
    model(zero_job.batch(3)).backward()
    optimizer.step()
    assert {float(state["step"]) for state in optimizer.state.values()} == {4}
    for name, tensor in torch.load(folder / "right.pt")["next weights"].items():
        torch.testing.assert_close(model.get_parameter(name), tensor, atol=tolerance, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "ranks", "dtype", "more"), JOBS)
def test_a_real_job_gives_deepspeeds_values_and_goes_on(stage, ranks, dtype, more, tmp_path):
    frameworks.make("zero.py", tmp_path, stage, dtype, json.dumps(more), ranks=ranks)
    check_values(tmp_path)
    check_training_goes_on(tmp_path, 1e-6 if dtype == "float32" else 1e-3)


def test_weights_and_moments_are_deepspeeds_own(saved):
    check_values(saved)


def test_training_goes_on_in_plain_torch(saved):
    check_training_goes_on(saved, 1e-3)


def test_a_loaded_optimizer_counts_each_step_once(saved):
    state = ws.load(saved, at="optim")["state"]
    assert len({entry["step"].data_ptr() for entry in state.values()}) == len(state)


def test_tied_weights_stay_tied(saved):
    model = ws.load(saved / "global_step3", at="model")
    assert model["head.weight"].data_ptr() == model["embed.weight"].data_ptr()


@pytest.mark.parametrize("target", ["out/", "out.pt", "out.safetensors"])
@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_it_converts(saved, tmp_path, target, dtype):
    ws.convert(saved, f"{tmp_path}/{target}", at="model", dtype=dtype)
    whole = ws.load(saved, at="model")
    rounded = {name: each.bfloat16() if dtype and each.is_floating_point() else each for name, each in whole.items()}
    assert_same(ws.load(tmp_path / target), rounded)


def test_slices_are_those_of_the_whole(saved):
    with ws.open(saved) as checkpoint:
        for name in ("model.mix.weight", "model.frozen.weight"):
            assert_same(checkpoint.read(name, (slice(1, 4), 2)), checkpoint.read(name)[1:4, 2].contiguous())


def test_the_commands_take_it(saved):
    assert [cli(*args)[0] for args in (["inspect", "--stats", saved], ["verify", saved], ["diff", saved, saved])] == [
        0
    ] * 3


@pytest.mark.parametrize("lost", [0, -1])
def test_a_lost_rank_is_an_error(saved, lost):
    sorted(saved.glob("*/*optim_states.pt"))[lost].unlink()
    with pytest.raises(ws.CorruptError, match="rank"):
        ws.open(saved)


def test_a_flipped_bit_in_a_partition_is_an_error(saved):
    file = sorted(saved.glob("*/*optim_states.pt"))[0]
    first = torch.load(saved / "right.pt")["weights"]["embed.weight"].numpy().tobytes()[:16]
    flip(file, file.read_bytes().index(first))
    with pytest.raises(ws.CorruptError, match="embed.weight"):
        ws.load(saved, at="model")


@pytest.mark.parametrize(
    ("kind", "file"),
    [
        ("tensor", "mp_rank_01_model_states.pt"),
        ("pipeline", "layer_01-model_00-model_states.pt"),
        ("expert", "layer_0_expert_1_mp_rank_00_model_states.pt"),
    ],
)
def test_other_parallelism_is_refused_by_name(saved, kind, file):
    (saved / "global_step3" / file).touch()
    with pytest.raises(ws.UnsupportedError, match=f"{kind} parallelism"):
        ws.open(saved)


def test_latest_cannot_lead_out_of_the_folder(saved):
    (saved / "latest").write_text("../elsewhere")
    with pytest.raises(ws.FormatError, match="not a file inside"):
        ws.open(saved)


def rewrite(folder, pattern, change):
    for file in folder.glob(f"*/{pattern}"):
        states = torch.load(file, weights_only=False)
        change(states)
        torch.save(states, file)


@pytest.mark.parametrize("saved", ["stage3-bfloat16"], indirect=True)
def test_frozen_weights_that_stage_3_did_not_save_are_reported(saved):
    rewrite(saved, "*model_states.pt", lambda states: states.update(frozen_param_shapes=None))
    with pytest.warns(UserWarning, match="lacks frozen.weight, frozen.bias"):
        assert "frozen.weight" not in ws.load(saved)["model"]


def test_whole_weights_beside_a_run_stand_for_its_folder(saved):
    ws.save({"w": torch.ones(1)}, saved / "adapter_model.safetensors")
    assert list(ws.load(saved)) == ["w"]
