"""ZeRO checkpoints, against what DeepSpeed itself says they hold. tests/makers/zero.py and stage_zero.py
made the fixtures.
"""

import enum
import json
import shutil

import pytest
import torch
from support import assert_same, cli, flip, frameworks, zero_job

import warmstart as ws

pytestmark = pytest.mark.filterwarnings("error:warmstart")

SAVED = ["stage1-float32", "stage2-bfloat16", "stage3-bfloat16"]
UNPARTITIONED = ["stage0-bfloat16", "stage0-bfloat16-fused"]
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
        assert state["step"] == right.get("step", 3)
        assert_same([state["exp_avg"], state["exp_avg_sq"]], [right["exp_avg"][name], right["exp_avg_sq"][name]])
    assert (tree["epoch"], tree["global_steps"]) == (5, 3)


def check_training_goes_on(folder, tolerance):
    model = zero_job.Net()
    optimizer = zero_job.optimizer_for(model)
    ws.restore({"model": model, "optim": optimizer}, folder)
    model(zero_job.batch(3)).backward()
    optimizer.step()
    right = torch.load(folder / "right.pt")
    assert {float(state["step"]) for state in optimizer.state.values()} == {right.get("step", 3) + 1}
    for name, tensor in right["next weights"].items():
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


@pytest.mark.parametrize("saved", ["stage2-bfloat16"], indirect=True)
def test_a_folder_that_has_lost_all_its_partitions_is_not_taken_for_stage_0(saved):
    for file in saved.glob("*/*optim_states.pt"):
        file.unlink()
    with pytest.raises(ws.CorruptError, match="optim_states"):
        ws.open(saved)


@pytest.mark.slow
@pytest.mark.parametrize("job", ["float32", "bfloat16", "bfloat16 fused"])
def test_a_real_job_of_stage_0_gives_deepspeeds_values_and_goes_on(job, tmp_path):
    frameworks.make("stage_zero.py", tmp_path, *job.split(), ranks=1)
    if job != "float32":  # whose state has no names
        check_values(tmp_path)
    check_training_goes_on(tmp_path, 1e-6 if job == "float32" else 1e-3)


@pytest.mark.parametrize("saved", UNPARTITIONED, indirect=True)
def test_stage_0_gives_its_master_weights_and_goes_on(saved):
    check_values(saved)
    check_training_goes_on(saved, 1e-3)


@pytest.mark.parametrize("saved", UNPARTITIONED, indirect=True)
def test_the_file_of_stage_0_is_given_as_it_is_when_it_is_named(saved):
    tree = ws.load(saved / "global_step3/mp_rank_00_model_states.pt")
    assert tree["module"]["gain"].dtype == torch.bfloat16 and "model" not in tree


def stage_zero(folder, module, optimizer, **more):
    torch.save({"module": module, "optimizer": optimizer, **more}, folder / "mp_rank_00_model_states.pt")
    return folder


def test_stage_0_in_float32_restores_by_position(tmp_path):
    def job():
        return {"model": (model := zero_job.Net()), "optim": zero_job.optimizer_for(model)}

    saved, live = job(), job()
    saved["model"](zero_job.batch(0)).backward()
    saved["optim"].step()
    ws.restore(live, stage_zero(tmp_path, *(each.state_dict() for each in saved.values()), global_steps=1))
    assert_same(*({name: each.state_dict() for name, each in state.items()} for state in (live, saved)))


def with_masters(folder, groups, frozen=()):
    """The two norms round to the same bfloat16 values."""
    masters = {"norm1": torch.full([2], 1.001), "a": torch.rand(2), "norm2": torch.full([2], 1.002), "b": torch.rand(2)}
    module = {name: each.bfloat16() for name, each in (masters | dict.fromkeys(frozen, torch.ones(2))).items()}
    tensors = [[masters[name] for name in group.split()] for group in groups]
    inner = torch.optim.SGD([{"params": group} for group in tensors]).state_dict()
    stage_zero(folder, module, {"optimizer_state_dict": inner, "fp32_groups": tensors})
    return masters


@pytest.mark.parametrize("groups", [["norm1 norm2", "a b"], ["a norm2 b", "norm1"]])
def test_masters_that_round_alike_go_by_the_models_order(tmp_path, groups):
    masters = with_masters(tmp_path, groups)
    assert_same(ws.load(tmp_path)["model"], masters)


@pytest.mark.parametrize(
    ("groups", "frozen"), [(["norm1 norm2", "b a"], []), (["norm1", "norm2", "a b"], []), (["norm1 norm2"], ["norm3"])]
)
def test_masters_whose_names_stay_in_doubt_are_refused(tmp_path, groups, frozen):
    with_masters(tmp_path, groups, frozen)
    with pytest.raises(ws.UnsupportedError, match="which parameter"):
        ws.open(tmp_path)


FUSED = {"lr": 0.1, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.1, "bias_correction": True}
OLD_TORCH = {"lr": 0.1, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.1, "amsgrad": False}


@pytest.mark.parametrize(
    ("group", "config", "takers"),
    [
        (FUSED, None, ["AdamW"]),
        (FUSED, {"type": "Adam"}, ["AdamW"]),
        (FUSED, {"type": "Adam", "params": {"adam_w_mode": False}}, ["Adam"]),
        (FUSED, {"type": "AdamW", "params": {"adam_w_mode": False}}, ["AdamW"]),
        (FUSED | {"weight_decay": 0}, {"type": "Adam"}, ["Adam", "AdamW"]),
        (FUSED | {"bias_correction": False}, {"type": "Adam"}, []),
        (FUSED | {"max_coeff": 10.0}, {"type": "Lamb"}, []),
        (OLD_TORCH, {"type": "Adam", "params": {"torch_adam": True}}, ["AdamW"]),
        (OLD_TORCH, {"type": "Adam", "params": {"torch_adam": True, "adam_w_mode": False}}, ["Adam"]),
        (OLD_TORCH | {"decoupled_weight_decay": False}, {"type": "AdamW"}, ["Adam"]),  # the script's own optimizer
    ],
)
def test_only_an_optimizer_that_steps_alike_takes_the_state(tmp_path, group, config, takers):
    model = torch.nn.Linear(2, 2, bias=False)
    state = {0: {"step": 3, "exp_avg": torch.zeros(2, 2), "exp_avg_sq": torch.zeros(2, 2)}}
    optimizer = {"state": state, "param_groups": [group | {"params": [0]}]}
    stage_zero(tmp_path, model.state_dict(), optimizer, ds_config={"optimizer": config})
    for kind in ("Adam", "AdamW", "RAdam"):
        live = {"model": model, "optim": getattr(torch.optim, kind)(model.parameters())}
        if kind in takers:
            ws.restore(live, tmp_path)
        else:
            with pytest.raises(ws.Error, match="file has the state of"):
                ws.restore(live, tmp_path)


class Stage(enum.IntEnum):
    disabled = 0
    gradients = 2

    def __reduce_ex__(self, protocol):
        """Pickle by name, as Python 3.11.0 to 3.11.4 do."""
        return getattr, (type(self), self.name)


@pytest.mark.parametrize("saved", ["stage2-bfloat16"], indirect=True)
def test_a_stage_that_was_pickled_by_name_is_understood(saved):
    for file in saved.glob("*/*optim_states.pt"):
        states = ws.load(file)
        kept = (
            "partition_count",
            "single_partition_of_fp32_groups",
            "base_optimizer_state",
            "param_alignment_paddings",
        )
        inner = {key: item for key, item in states["optimizer_state_dict"].items() if key in kept}
        torch.save({"optimizer_state_dict": inner | {"zero_stage": Stage.gradients}}, file)
    check_values(saved)


def test_a_member_that_was_pickled_by_name_is_restored_from_any_pickle(path):
    torch.save({"stage": Stage.gradients}, path)
    live = {"stage": Stage.disabled}
    ws.restore(live, path)
    assert live["stage"] is Stage.gradients
