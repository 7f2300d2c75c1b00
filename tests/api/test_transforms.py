"""at, select, exclude, rename and dtype, which load, convert and restore share."""

import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same
from support.restoring import each_saver, layers, partly, step
from torch.optim import lr_scheduler

import warmstart as ws

pytestmark = pytest.mark.filterwarnings("error:warmstart")


def part(number):
    return {"w": np.full(2, number, "f4"), "step": number}


@pytest.fixture(params=["load", "convert"])
def through(request, path, tmp_path):
    """Save a state, and read it through the options of either function."""

    def run(state, **options):
        ws.save(state, path)
        if request.param == "load":
            return ws.load(path, **options)
        ws.convert(path, tmp_path / "converted", **options)
        return ws.load(tmp_path / "converted")

    return run


def test_the_options_apply_in_order(through):
    state = {"job": {"a": part(1), "b": part(2), "c": part(3)}, "other": 0}
    got = through(state, at="job", select="[ab].*", exclude="b.step", rename={"a": "c"}, dtype="float64")
    assert_same(got, {"c": {"w": np.ones(2), "step": 1}, "b": {"w": np.full(2, 2.0)}})


def test_exclude_takes_a_branch_or_a_glob(through):
    state = {"a": part(1), "b": part(2), "list": [np.ones(1), np.ones(1)]}
    assert_same(
        through(state, exclude=["a", "*.step", "list.0"]), {"b": {"w": part(2)["w"]}, "list": [None, np.ones(1)]}
    )


def test_select_reaches_the_fields_of_a_record(through):
    config = dataclasses.make_dataclass("Config", ["width", "depth"])(3, 4)
    assert through({"config": config, "step": 1}, select="config.w*")["config"].state == {"width": 3}
    assert through({"config": config, "step": 1}, select="config")["config"].state == {"width": 3, "depth": 4}


@pytest.mark.parametrize(
    ("rename", "wanted"),
    [
        ({"a": "b", "b": "a"}, {"b": part(1), "a": part(2)}),
        ({"a": "b.inner"}, {"b": {**part(2), "inner": part(1)}}),
        ({"a": ""}, {**part(1), "b": part(2)}),
        ({"a": "c", "a.step": "c.epoch"}, {"c": {"w": part(1)["w"], "epoch": 1}, "b": part(2)}),
        (lambda name: name.replace("a.", "c."), {"c": part(1), "b": part(2)}),
        (lambda name: None if name.startswith("a.") else name, {"b": part(2)}),
    ],
)
def test_rename_moves_all_of_a_branch(rename, wanted, through):
    assert_same(through({"a": part(1), "b": part(2)}, rename=rename), wanted)


KEYS = st.sampled_from("abc")
TREES = st.recursive(st.none(), lambda inner: st.dictionaries(KEYS, inner, min_size=1), max_leaves=8)
PATHS = st.lists(KEYS, min_size=1, max_size=3).map(".".join)


def numbered(tree, count):
    if tree is not None:
        return {key: numbered(child, count) for key, child in tree.items()}
    count.append(len(count))
    return np.array(count[-1]) if count[-1] % 2 else count[-1]


def flat(tree, prefix=""):
    if not isinstance(tree, dict):
        return [(prefix[:-1], int(tree))]
    return [leaf for key, child in tree.items() for leaf in flat(child, f"{prefix}{key}.")]


@given(st.dictionaries(KEYS, TREES, min_size=1), st.dictionaries(PATHS, PATHS, max_size=3))
@settings(max_examples=400)
def test_every_leaf_ends_under_the_name_that_its_longest_prefix_gives(tmp_path_factory, shape, rename):
    def new_name(name):
        prefixes = [old for old in rename if f"{name}.".startswith(f"{old}.")]
        return rename[old := max(prefixes, key=len)] + name[len(old) :] if prefixes else name

    path, tree = tmp_path_factory.getbasetemp() / "renamed", numbered(shape, [])
    ws.save(tree, path)
    wanted = sorted((new_name(name), value) for name, value in flat(tree))
    names = [name for name, _ in wanted]
    try:
        assert sorted(flat(ws.load(path, rename=rename))) == wanted
    except ws.MismatchError:  # only for two leaves of one name, or a leaf where a branch is
        assert any(f"{later}.".startswith(f"{name}.") for at, name in enumerate(names) for later in names[at + 1 :])
    else:
        assert len(set(names)) == len(names)


def training(model_key, optimizer_key, names):
    model = layers(*names)
    optimizer = torch.optim.Adam(model.parameters())
    return {model_key: model, optimizer_key: optimizer, "sched": lr_scheduler.StepLR(optimizer, 1)}


@each_saver
@pytest.mark.parametrize(
    "rename",
    [
        {"net": "model", "net.gamma": "model.weight", "optimizer": "optim"},
        lambda name: name.replace("net.", "model.").replace("optimizer.", "optim.").replace("gamma", "weight"),
    ],
    ids=["mapping", "function"],
)
def test_a_restore_renames_an_optimizer_too(rename, save, path):
    saved, live = training("net", "optimizer", ["gamma"]), training("model", "optim", ["weight"])
    step(saved["optimizer"])
    save(saved, path)
    ws.restore(live, path, rename=rename)
    assert_same(live["optim"].state_dict(), saved["optimizer"].state_dict())


def test_a_table_that_raises_for_other_names_than_the_tensors_leaves_those_values_alone(path):
    ws.save({"old": np.ones(1), "step": 3, "config": {"lr": 1}}, path)
    live = ws.restore({"new": np.zeros(1), "step": 0, "config": {}}, path, rename={"old": "new"}.__getitem__)
    assert_same(live, {"new": np.ones(1), "step": 3, "config": {"lr": 1}})


def test_a_converted_optimizer_calls_its_parameters_by_their_new_names(path, tmp_path):
    saved, live = training("net", "optim", "ab"), training("model", "optim", "ba")
    step(saved["optim"])
    ws.save({"job": saved}, path)
    ws.convert(path, tmp_path / "new", at="job", rename={"net": "model"})
    ws.restore(live, tmp_path / "new")
    assert_same(live["optim"].state[live["model"].a.weight], saved["optim"].state[saved["net"].a.weight])


def test_dtype_leaves_counters_under_flat_names(through):
    state = {"optim.w.step": torch.tensor(301.0), "ema.num_updates": torch.tensor([301.0]), "w": torch.tensor(301.0)}
    state["optax"] = {"hyperparams": {"b2": torch.tensor(0.999)}}
    assert_same(through(state, dtype="bf16"), {**state, "w": state["w"].bfloat16()})


@pytest.mark.parametrize("mmap", [False, True])
def test_load_with_a_dtype_keeps_ties(mmap, path):
    weight = torch.randn(4, 4)
    ws.save({"a": weight, "row": weight[1]}, path)
    loaded = ws.load(path, dtype="float16", mmap=mmap)
    assert_same(loaded, {"a": weight.half(), "row": weight[1].half()})
    assert loaded["row"].data_ptr() == loaded["a"][1].data_ptr()


LOSING = {"drops": {"w": "model.w"}.get, "moves": lambda name: f"model.{name}"}
each_losing_function = pytest.mark.parametrize("rename", LOSING.values(), ids=LOSING)


@each_losing_function
@pytest.mark.parametrize("strict", [True, False])
def test_a_function_that_loses_a_value_is_refused(rename, strict, path):
    ws.save({"w": np.ones(1), "step": 4}, path)
    live = {"model": {"w": np.zeros(1)}, "step": 0}
    with pytest.raises(ws.MismatchError, match="rename function drops step.*return its name.*`ignore`"):
        ws.restore(live, path, rename=rename, strict=strict)
    assert_same(live, {"model": {"w": np.zeros(1)}, "step": 0})


@each_losing_function
def test_a_run_refuses_a_function_that_loses_a_value_and_keeps_its_step(rename, tmp_path):
    with ws.Run(tmp_path, {"w": np.ones(1), "step": 4}) as run:
        run.save(1)
    with ws.Run(tmp_path, {"model": {"w": np.zeros(1)}, "step": 0}) as run:
        with pytest.raises(ws.MismatchError, match="rename function drops step"):
            run.resume(rename=rename, strict=False)
        assert run.resume(rename=lambda name: {"w": "model.w"}.get(name, name)) == 1
        assert_same(run.state, {"model": {"w": np.ones(1)}, "step": 4})


@each_losing_function
def test_a_subscriber_refuses_a_function_that_loses_a_value(rename, tmp_path):
    with ws.Publisher(tmp_path, {"w": np.ones(1), "step": 4}) as publisher:
        publisher.publish(1)
    subscriber = ws.Subscriber(tmp_path, {"model": {"w": np.zeros(1)}, "step": 0}, rename=rename)
    with pytest.raises(ws.MismatchError, match="rename function drops step"):
        subscriber.update()


@each_losing_function
def test_ignore_leaves_out_a_value_that_a_function_loses(rename, path):
    ws.save({"w": np.ones(1), "step": 4}, path)
    live = ws.restore({"model": {"w": np.zeros(1)}, "step": 0}, path, rename=rename, ignore=iter(["step"]))
    assert_same(live, {"model": {"w": np.ones(1)}, "step": 0})


def test_a_dropped_value_is_refused_where_the_state_would_take_any_keys(path):
    ws.save({"part": part(1)}, path)
    with pytest.raises(ws.MismatchError, match="rename function drops part.step"):
        ws.restore({"part": {}}, path, rename={"part.w": "part.v"}.get)


@each_saver
def test_an_optimizer_that_a_function_drops_has_to_be_ignored(save, path):
    def without_optimizer(name):
        return None if name.startswith("optim") else name

    saved, live = training("model", "optim", "a"), training("model", "optim", "a")
    step(saved["optim"])
    save(saved, path)
    with pytest.raises(ws.MismatchError, match="rename function drops optim"):
        ws.restore(live, path, rename=without_optimizer, strict=False)
    ws.restore(live, path, rename=without_optimizer, ignore="optim")
    assert_same(live["model"].state_dict(), saved["model"].state_dict())
    assert not live["optim"].state


def test_a_function_drops_a_tensor_from_a_partial_restore(path):
    ws.save({"body": np.ones(1), "head": np.ones(1)}, path)
    live = {"body": np.zeros(1), "head": np.zeros(1)}
    assert partly(live, path, rename={"body": "body"}.get).missing == ["head"]
    assert_same(live, {"body": np.ones(1), "head": np.zeros(1)})


def test_without_a_state_a_function_may_drop_any_value(through):
    assert_same(through({"w": np.ones(1), "step": 4}, rename={"w": "v"}.get), {"v": np.ones(1)})
