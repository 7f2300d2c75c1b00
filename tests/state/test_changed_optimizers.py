"""Each parameter keeps its moments, whatever has become of the optimizer around it."""

import pytest
import torch
from support import assert_same, need
from support.restoring import each_saver, layers, partly, refusal, step, suggested, torch_save
from torch import nn
from torch.optim import AdamW, lr_scheduler

import warmstart as ws

pytestmark = pytest.mark.filterwarnings("error:warmstart")


def job(names, groups, kind=AdamW, lr=0.1):
    """`groups` is a string such as "ab c": layers a and b in one group, and c in another."""
    model = layers(*names)
    listed = [[each for name in group for each in model[name].parameters()] for group in groups.split()]
    optimizer = kind([{"params": params, "lr": lr * (at + 1)} for at, params in enumerate(listed)])
    return {"model": model, "optim": optimizer}


def moments(state, names):
    parameters = [each for name in names for each in state["model"][name].parameters()]
    return [dict(state["optim"].state.get(each, {})) for each in parameters]


CHANGES = {
    "a group is added in front": ("abc", "c ab", "ab"),
    "a group is removed": ("abc", "b", "b"),
    "a layer joins a group": ("abcd", "ad b", "ab"),
    "a layer is removed": ("bc", "b", "b"),
    "a layer is replaced": ("dbc", "d b", "b"),
    "the groups are joined": ("abc", "ba", "ab"),
    "one parameter is left of each": ("abc", "ca b", "ab"),
}


@pytest.mark.parametrize("how", ["strict=False", "optional"])
@pytest.mark.parametrize("change", CHANGES)
def test_each_parameter_that_is_still_there_keeps_its_moments(change, how, path):
    names, groups, kept = CHANGES[change]
    saved, live = job("abc", "a b"), job(names, groups)
    step(saved["optim"])
    ws.save(saved, path)
    error = refusal(live, path, rename={})
    assert not live["optim"].state
    partly(live, path) if how == "strict=False" else ws.restore(live, path, **suggested(error))
    assert_same(moments(live, kept), moments(saved, kept))
    assert len(live["optim"].state) == 2 * len(kept)
    step(live["optim"])


def test_a_split_group_keeps_the_options_that_the_code_gave_it(path):
    saved, live = job("ab", "ab", lr=0.5), job("ab", "a b")
    step(saved["optim"])
    ws.save(saved, path)
    assert partly(live, path).mismatched == ["optim.param_groups.0", "optim.param_groups.1"]
    assert [group["lr"] for group in live["optim"].param_groups] == [0.1, 0.2]
    assert_same(moments(live, "ab"), moments(saved, "ab"))


def test_a_scheduler_gains_an_entry_for_a_new_group(path):
    def scheduled(state):
        return {**state, "sched": lr_scheduler.LambdaLR(state["optim"], lambda at: 0.5**at)}

    saved, live = scheduled(job("ab", "a", lr=8)), scheduled(job("ab", "b a", lr=1))
    step(saved["optim"])
    saved["sched"].step()
    ws.save(saved, path)
    ws.restore(live, path, ignore="optim.state.model.b")
    step(live["optim"])
    live["sched"].step()
    assert [group["lr"] for group in live["optim"].param_groups] == [1 / 4, 8 / 4]


def test_a_scheduler_alone_refuses_another_number_of_groups(path):
    saved, live = (lr_scheduler.StepLR(job("ab", groups)["optim"], 2) for groups in ("a", "a b"))
    ws.save(saved, path)
    assert "1 groups, state has 2" in str(refusal(live, path))


@each_saver
def test_a_resized_layer_starts_afresh_when_it_is_ignored(save, path):
    saved, live = job("ab", "ab"), job("ab", "a")
    live["model"]["b"] = nn.Linear(3, 5)
    live["optim"] = AdamW(live["model"].parameters())
    step(saved["optim"])
    save(saved, path)
    assert suggested(refusal(live, path)) == {"optional": ["model.b.*"]}
    ws.restore(live, path, ignore="model.b.*")
    assert_same(moments(live, "ab"), [*moments(saved, "a"), {}, {}])


@pytest.mark.parametrize(
    ("names", "groups", "kept"), [("adbc", "adbc", "abc"), ("ac", "ac", "ac"), ("dabc", "d abc", "abc")]
)
def test_positions_allow_for_layers_that_the_model_gained_or_lost(names, groups, kept, path):
    saved, live = job("abc", "abc"), job(names, groups)
    step(saved["optim"])
    torch_save(saved, path)
    ws.restore(live, path, ignore=["model.d"] if "d" in names else ["model.b"])
    assert_same(moments(live, kept), moments(saved, kept))


def test_positions_never_choose_between_groups_of_equal_shapes(path):
    saved, live = job("ab", "b"), job("ab", "a b")
    step(saved["optim"])
    torch_save(saved, path)
    partly(live, path)
    assert not live["optim"].state


@pytest.mark.parametrize("groups", ["ab", "a b"])
def test_positions_in_a_reordered_model_are_refused_until_the_optimizer_has_the_saved_order(groups, path):
    saved = job("ab", groups)
    step(saved["optim"])
    torch_save(saved, path)
    assert "order of the saved model" in str(refusal(job("ba", groups[::-1]), path))
    assert_same(moments(ws.restore(job("ba", groups), path), "ab"), moments(saved, "ab"))


def accelerated(groups):
    return need("accelerate").Accelerator(cpu=True).prepare(AdamW(groups))


@pytest.mark.parametrize(
    "kind",
    [
        accelerated,
        lambda groups: need("pytorch_optimizer").Lion(groups),
        lambda groups: need("pytorch_optimizer").MADGRAD(groups),  # it has a counter beside its parameters' state
        lambda groups: need("bitsandbytes").optim.AdamW8bit(groups),
    ],
    ids=["accelerate", "Lion", "MADGRAD", "bitsandbytes"],
)
def test_wrapped_and_overriding_optimizers_are_stored_by_name(kind, path):
    saved, live = job("ab", "ab", kind), job("ab", "ba", kind)
    step(saved["optim"])
    ws.save(saved, path)
    ws.restore(live, path)
    assert_same(*([dict(sorted(each.items())) for each in moments(state, "ab")] for state in (live, saved)))


def test_a_prepared_loader_without_a_position_is_refused_by_name(path):
    loader = need("accelerate").Accelerator(cpu=True).prepare(torch.utils.data.DataLoader(range(4)))
    with pytest.raises(ws.UnsupportedError, match="'data'.*use_stateful_dataloader"):
        ws.save({"data": loader}, path)


@each_saver
@pytest.mark.parametrize("order", [1, -1])
def test_two_libraries_adafactors_are_not_each_others(order, save, path):
    first, second = [torch.optim.Adafactor, need("transformers.optimization").Adafactor][::order]
    model = layers("a")
    save(step(first(model.parameters())), path)
    assert ws.match(first(model.parameters()), path).fits
    assert "file has the state of" in str(refusal(second(model.parameters()), path))


def scalar_and_matrix(dtype):
    model = nn.ParameterDict({"scale": torch.tensor(1.0), "weight": torch.ones(2, 2)}).to(dtype)
    return {"model": model, "optim": torch.optim.NAdam(model.parameters())}


@each_saver
@pytest.mark.parametrize("how", ["cast", "convert"])
def test_a_cast_takes_the_moments_along_and_leaves_the_counters(how, save, path, tmp_path):
    saved, live = scalar_and_matrix(torch.float32), scalar_and_matrix(torch.bfloat16)
    step(saved["optim"], 301)
    save(saved, path)
    if how == "convert":
        ws.convert(path, path := tmp_path / "half", dtype="bfloat16")
    ws.restore(live, path, cast=how == "cast")
    for name, parameter in saved["model"].items():
        state = saved["optim"].state[parameter]
        rounded = {key: value.bfloat16() if "exp_avg" in key else value for key, value in state.items()}
        assert_same(live["optim"].state[live["model"][name]], rounded)


def test_moments_that_are_one_tensor_here_get_their_own(path):
    saved, live = job("a", "a"), job("a", "a")
    step(saved["optim"])
    ws.save(saved, path)
    for parameter in live["model"].parameters():
        zeros = torch.zeros_like(parameter)
        live["optim"].state[parameter] = {"step": torch.tensor(0.0), "exp_avg": zeros, "exp_avg_sq": zeros}
    ws.restore(live, path)
    assert_same(moments(live, "a"), moments(saved, "a"))


def test_an_optimizers_load_hooks_run(path):
    saved, live, seen = job("a", "a"), job("a", "a"), []
    step(saved["optim"])
    ws.save(saved, path)
    live["optim"].register_load_state_dict_post_hook(lambda optimizer: seen.append(len(optimizer.state)))
    ws.restore(live, path)
    live["optim"].register_load_state_dict_pre_hook(lambda optimizer, state: seen.append(list(state["state"])))
    ws.restore(live, path)
    assert seen == [2, [0, 1], 2]


@each_saver
def test_an_object_in_the_state_needs_its_class_registered(save, path, monkeypatch):
    for table in ("ENCODERS", "DECODERS", "_registered"):
        monkeypatch.setattr(f"warmstart.frameworks.classes.{table}", {})
    projector = need("pytorch_optimizer.optimizer.utils.galore").GaLoreProjector

    def from_attributes(attributes):
        made = projector()
        vars(made).update(attributes)
        return made

    def build():
        model = nn.Linear(4, 4, bias=False)
        group = {"params": [model.weight], "rank": 2, "update_proj_gap": 9, "scale": 1.0, "projection_type": "std"}
        return {"model": model, "optim": need("pytorch_optimizer").GaLore([group])}

    saved, live = build(), build()
    step(saved["optim"])
    ws.register_type(projector, encode=vars, decode=from_attributes)
    save(saved, path)
    ws.restore(live, path)
    ours, theirs = (state["optim"].state[state["model"].weight]["projector"] for state in (live, saved))
    assert_same(vars(ours), vars(theirs))


def test_moments_that_positions_cannot_place_are_named_as_lost(path):
    saved, live = job("ab", "b"), job("ab", "ab")
    step(saved["optim"])
    torch_save(saved, path)
    assert "optim.state.model.b.weight" in refusal(live, path, ignore="optim.param_groups").report.missing


class Shadows:
    def __init__(self, parameters):
        self.shadow_params = [each.detach().clone() for each in parameters]


AVERAGES = {"diffusers": lambda parameters: need("diffusers.training_utils").EMAModel(parameters), "plain": Shadows}


@pytest.mark.parametrize("kind", AVERAGES)
@pytest.mark.parametrize("names", ["ba", "a", "abc"])
def test_an_average_that_goes_by_position_is_a_mismatch_when_the_model_has_changed(names, kind, path):
    def averaged(model):
        return {"model": model, "ema": AVERAGES[kind](model.parameters())}

    ws.save(averaged(layers("a", "b")), path)
    live = averaged(layers(*names))
    own = [each.clone() for each in live["ema"].shadow_params]
    error = refusal(live, path)
    assert "only by the parameters' positions" in str(error)
    ws.restore(live, path, **suggested(error))
    assert_same(live["ema"].shadow_params, own)


def test_a_bare_list_that_goes_by_position_is_a_mismatch_too(path):
    models = layers("a", "b"), layers("b", "a")
    saved, live = ({"model": model, "ema": Shadows(model.parameters()).shadow_params} for model in models)
    ws.save(saved, path)
    assert refusal(live, path).report.mismatched == ["ema"]


def test_lists_that_do_not_follow_the_changed_model_are_restored(path):
    def gan(names):
        generator = layers("a", width=2)
        history = Shadows([torch.randn(7), torch.randn(7)])
        return {"g": generator, "d": layers(*names), "ema": Shadows(generator.parameters()), "history": history}

    ws.save(saved := gan("ab"), path)
    live = ws.restore(gan("ba"), path)
    assert_same(*([state[name].shadow_params for name in ("ema", "history")] for state in (live, saved)))


def test_an_optimizer_without_its_model_goes_by_position(path):
    saved, live = job("ab", "ab"), job("ab", "ab")
    step(saved["optim"])
    ws.save(saved, path)
    ws.restore({"optim": live["optim"]}, path, ignore="model")
    assert_same(moments(live, "ab"), moments(saved, "ab"))


def test_half_of_a_parameters_state_is_refused(path):
    saved = job("a", "a")
    step(saved["optim"])
    ws.save(saved, path)
    assert "cannot do without its step" in str(refusal(job("a", "a"), path, ignore="*.step"))


@pytest.mark.parametrize("phases", [["StepLR"], ["StepLR", "CosineAnnealingLR"], ["StepLR"] * 3], ids=str)
def test_other_phases_of_a_schedule_are_a_mismatch(phases, path):
    def chained(names):
        optimizer = job("a", "a")["optim"]
        return {"sched": lr_scheduler.ChainedScheduler([getattr(lr_scheduler, name)(optimizer, 2) for name in names])}

    ws.save(chained(["StepLR"] * 2), path)
    assert refusal(chained(phases), path).report.mismatched == ["sched"]


@each_saver
@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_group_may_list_a_tied_weight_twice(save, path):
    saved, live = job("ab", "aba"), job("ab", "aba")
    step(saved["optim"])
    save(saved, path)
    ws.restore(live, path)
    assert_same(moments(live, "ab"), moments(saved, "ab"))
