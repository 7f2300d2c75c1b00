import argparse
import collections
import copy

import numpy as np
import pytest
import safetensors.torch
import torch
from support import assert_same, flip
from torch import nn

import warmstart as ws


def tied(outputs=5):
    model = nn.Sequential(
        collections.OrderedDict(embed=nn.Embedding(5, 4), norm=nn.BatchNorm1d(4), head=nn.Linear(4, outputs))
    )
    if outputs == 5:
        model.head.weight = model.embed.weight
    return model


def test_live_objects_are_filled_in_place(path):
    def state(seed):
        rng = np.random.default_rng(seed)
        plain = {"step": seed, "history": [seed] * seed, "seen": {seed}, "args": argparse.Namespace(lr=seed)}
        return {"model": tied(), "list": [rng.random(3), (rng.random(2), seed)], "rng": rng, **plain}

    saved, live = state(2), state(1)
    ws.save(saved, path)
    before, array, address = dict(live), live["list"][0], live["model"].embed.weight.data_ptr()
    assert ws.restore(live, path) is live
    assert all(live[key] is before[key] for key in live if key != "step")
    assert live["list"][0] is array and live["model"].head.weight.data_ptr() == address
    assert live.pop("rng").random() == saved.pop("rng").random()
    assert_same(live.pop("model").state_dict(), saved.pop("model").state_dict())
    assert_same(live, saved)


def test_what_cannot_be_written_is_replaced(path):
    ws.save((np.arange(3.0), np.arange(3.0), 5, {"best": np.ones(1)}), path)
    fixed = np.zeros(3)
    fixed.flags.writeable = False
    restored = ws.restore((fixed, np.broadcast_to(0.0, 3), 0, {"best": None}), path)
    assert_same(restored, ws.load(path))
    assert not fixed.any()


def test_every_mismatch_is_in_one_error_and_nothing_is_changed(path):
    ws.save({"model": tied(), "extra": np.ones(1), "x": np.ones(1, np.float32)}, path)
    live = {"model": tied(outputs=2), "absent": 3, "x": np.zeros(1)}
    before = copy.deepcopy(live["model"].state_dict())
    with pytest.raises(ws.MismatchError) as caught:
        ws.restore(live, path)
    text = " ".join(str(caught.value).split())
    for part in (str(path), "model.head.weight file has (5, 4), state has (2, 4)", "head.bias", "extra is in the file"):
        assert part in text
    assert "absent is in the state" in text and "float32, state has float64" in text and "other 6 tensors" in text
    assert_same(live["model"].state_dict(), before)
    ws.restore(live, path, strict=False)
    assert torch.equal(live["model"].embed.weight, ws.load(path)["model"]["embed.weight"])
    assert torch.equal(live["model"].head.weight, before["head.weight"]) and live["absent"] == 3


def test_damage_midway_says_that_the_state_is_partly_overwritten(path):
    ws.save({"a": np.ones(1 << 20), "b": np.ones(1 << 20)}, path)
    flip(path, -5)
    with pytest.raises(ws.CorruptError, match="They hold b\\..*partly overwritten"):
        ws.restore({"a": np.zeros(1 << 20), "b": np.zeros(1 << 20)}, path)


def test_nested_and_flat_spellings_meet(path):
    model, live = tied(), tied()
    flat = {f"job.model.{key}": value for key, value in model.state_dict().items() if key != "head.weight"}
    safetensors.torch.save_file(flat, path)
    for restore in (lambda: ws.restore({"job": {"model": live}}, path), lambda: ws.restore(live, path, at="job.model")):
        nn.init.zeros_(live.embed.weight)
        restore()
        assert_same(live.state_dict(), model.state_dict())
    with pytest.raises(ws.MismatchError, match="no branch 'modle'"):
        ws.restore(live, path, at="modle")


@pytest.mark.parametrize(
    "rename",
    [
        {"old": "new"},
        {"old.": "new."},
        {"old.weight": "new.weight", "old.bias": "new.bias"},
        lambda n: n.replace("old", "new"),
    ],
)
def test_rename_maps_the_files_names(rename, path):
    saved, live = (nn.ModuleDict({name: nn.Linear(2, 2), "same": nn.Linear(2, 2)}) for name in ("old", "new"))
    ws.save({"model": saved}, path)
    ws.restore(live, path, at="model", rename=rename)
    assert_same(list(live.parameters()), list(saved.parameters()))


def test_rename_refuses_to_merge_two_tensors(path):
    ws.save({"a": np.ones(1), "b": np.ones(1)}, path)
    with pytest.raises(ws.MismatchError, match="two tensors"):
        ws.restore({"b": np.ones(1)}, path, rename={"a": "b"})


class Tricky(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.module = nn.Parameter(torch.randn(2, 2)), nn.Linear(2, 2)


WRAPPERS = [lambda m: m, nn.DataParallel, lambda m: nn.ModuleDict({"_orig_mod": nn.DataParallel(m)})]


@pytest.mark.parametrize("wrap_saved", WRAPPERS)
@pytest.mark.parametrize("wrap_live", [*WRAPPERS, lambda m: nn.DataParallel(m).state_dict(), torch.compile])
def test_wrappers_on_either_side_and_a_real_submodule_called_module(wrap_saved, wrap_live, path):
    saved, live = Tricky(), Tricky()
    ws.save({"model": wrap_saved(saved)}, path)
    ws.restore({"model": wrap_live(live)}, path)
    assert_same(live.state_dict(), saved.state_dict())


def test_a_meta_model_gets_real_memory_and_keeps_its_ties(path):
    saved = tied()
    ws.save(saved, path)
    with torch.device("meta"):
        live = tied()
    weight = live.embed.weight
    ws.restore(live, path)
    assert live.head.weight is weight and type(weight) is nn.Parameter and weight.requires_grad
    assert_same(live.state_dict(), saved.state_dict())


def test_a_meta_rnn_can_be_restored_and_trained(path):
    saved, inputs = nn.LSTM(2, 2), torch.ones(1, 2)
    ws.save(saved, path)
    with torch.device("meta"):
        live = nn.LSTM(2, 2)
    ws.restore(live, path)
    for model in (saved, live):
        model(inputs)[0].sum().backward()
    assert torch.equal(live.weight_ih_l0.grad, saved.weight_ih_l0.grad)


def test_autograd_notices_a_restore(path):
    model = nn.Linear(2, 2)
    ws.save(model, path)
    loss = model.weight.square().sum()
    ws.restore(model, path)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


class Hooked(nn.Linear):
    def __init__(self, outputs=2):
        super().__init__(2, outputs)
        self.notes, self.loads = {}, 0
        self.register_load_state_dict_pre_hook(self.upgrade)
        self.register_load_state_dict_post_hook(lambda module, keys: setattr(module, "loads", module.loads + 1))

    @staticmethod
    def upgrade(module, state, prefix, *rest):
        if prefix + "kernel" in state:
            state[prefix + "weight"] = state.pop(prefix + "kernel").t()

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state


@pytest.mark.parametrize("old_names", [False, True])
def test_hooks_and_extra_state_take_part(old_names, path):
    saved, live = nn.Sequential(Hooked(), nn.Linear(2, 2)), nn.Sequential(Hooked(), nn.Linear(2, 2))
    saved[0].notes = {"seen": torch.arange(3), "name": "x"}
    state = saved.state_dict()
    if old_names:
        state["0.kernel"] = state.pop("0.weight").t()
    ws.save(state, path)
    ws.restore(live, path)
    assert_same(live.state_dict(), saved.state_dict())
    assert live[0].loads == 1


def test_a_misfit_that_hooks_cannot_settle_changes_nothing(path):
    ws.save(nn.Sequential(Hooked(3), nn.Linear(2, 2)), path)
    live = nn.Sequential(Hooked(), nn.Linear(2, 2))
    before = copy.deepcopy(live.state_dict())
    with pytest.raises(ws.MismatchError, match="0.weight"):
        ws.restore(live, path)
    assert_same(live.state_dict(), before)


def test_lazy_sparse_and_quantized_modules(path):
    def build(lazy):
        model = nn.Sequential(nn.LazyLinear(2) if lazy else nn.Linear(3, 2), nn.Linear(2, 2))
        model.register_buffer("graph", torch.randn(2, 2).relu().to_sparse())
        return model, torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(2, 2)))

    saved, live = build(False), build(True)
    ws.save(saved, path)
    ws.restore(live, path)
    assert_same(live[0].state_dict(), saved[0].state_dict())
    assert torch.equal(live[1](torch.ones(1, 2)), saved[1](torch.ones(1, 2)))


def test_any_object_with_a_state_dict_decides_its_own_keys(path):
    class Average:
        def __init__(self, **state):
            self.state = state

        def state_dict(self):
            return self.state

        def load_state_dict(self, state):
            self.state = state

    saved = Average(shadow=[np.ones(2), np.ones(3)], count=4)
    ws.save(saved, path)
    first = np.zeros(2)
    live = Average(shadow=[first])
    ws.restore(live, path)
    assert_same(live.state, saved.state)
    assert not first.any()  # its loader gets tensors of its own
    with pytest.raises(ws.MismatchError, match="shadow.0"):
        ws.restore(Average(shadow=[np.zeros(9)]), path)


def test_a_mismatch_names_the_remedy_that_fits(path, tmp_path):
    model = nn.Linear(2, 2)
    state = {"other": nn.Linear(3, 3), "model": model, "optim": torch.optim.SGD(model.parameters())}
    ws.save(state, path)
    for live, options, remedy in (
        (model, {}, 'Pass at="model"'),
        (nn.Linear(4, 4), {}, "`rename`"),
        (nn.Linear(2, 2).half(), {"at": "model"}, "never rounds"),
        ({"model": model}, {}, r"an optimizer's state(?s:.*)strict=False"),
    ):
        with pytest.raises(ws.MismatchError, match=remedy):
            ws.restore(live, path, **options)
    with ws.Run(tmp_path / "run", state) as run:
        run.save(3)
        run.state = {"model": model}
        with pytest.raises(ws.MismatchError, match=r'optional=\["other.\*", "optim"\]'):
            run.resume()
        run.state = None
        with pytest.raises(TypeError, match="no state to save"):
            run.save(4)
