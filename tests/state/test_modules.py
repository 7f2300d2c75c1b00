"""Modules with loading code of their own, and files that hold more than a state_dict."""

import copy
import threading
import warnings

import pytest
import torch
from support import assert_same, need
from support.restoring import each_saver, layers, partly, refusal, step
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import warmstart as ws

pytestmark = pytest.mark.filterwarnings("error:warmstart")


def old_norm(width=3, bias=True):
    return nn.Sequential(nn.utils.weight_norm(nn.Linear(width, width, bias=bias)))


def new_norm(width=3, bias=True):
    return nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(width, width, bias=bias)))


def same_outputs(first, second, width=3):
    inputs = torch.randn(2, width)
    return torch.equal(first(inputs), second(inputs))


WRAPPERS = [lambda module: module, nn.DataParallel, torch.compile, checkpoint_wrapper]


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("wrap_saved", WRAPPERS[:3])
@pytest.mark.parametrize("wrap_live", WRAPPERS)
def test_names_that_a_hook_renames_meet_through_wrappers(wrap_saved, wrap_live, bias, path):
    saved, live = old_norm(bias=bias), new_norm(bias=bias)
    torch.save(wrap_saved(saved).state_dict(), path)
    assert len(ws.match(wrap_live(live), path).restored) == 2 + bias
    ws.restore(wrap_live(live), path)
    assert same_outputs(saved, live)


def test_moments_follow_a_parameter_that_a_hook_renames(path):
    saved, live = old_norm(), new_norm()
    first, second = step(torch.optim.Adam(saved.parameters())), torch.optim.Adam(list(live.parameters())[::-1])
    ws.save({"model": nn.DataParallel(saved), "optim": first}, path)
    ws.restore({"model": live, "optim": second}, path)
    weight = live[0].parametrizations.weight
    for old, new in ((saved[0].weight_g, weight.original0), (saved[0].weight_v, weight.original1)):
        assert_same(second.state[new], first.state[old])


def test_a_later_misfit_leaves_an_earlier_hooked_module_unchanged(path):
    ws.save({"a": old_norm(), "b": old_norm(4)}, path)
    report = refusal({"a": new_norm(), "b": new_norm()}, path).report
    assert "b.0.parametrizations.weight.original1" in report.mismatched


def test_a_renamed_tensor_needs_cast_like_any_other(path):
    saved, live = old_norm().bfloat16(), new_norm()
    ws.save(saved, path)
    assert len(refusal(live, path).report.mismatched) == 3
    ws.restore(live, path, cast=True)
    assert torch.equal(live[0].parametrizations.weight.original1, saved[0].weight_v.float())


def test_a_renamed_tensor_can_be_ignored_by_its_new_name(path):
    saved, live = old_norm(), new_norm()
    ws.save(saved, path)
    weight = live[0].parametrizations.weight
    before = weight.original0.clone()
    ws.restore(live, path, ignore="*.original0")
    assert torch.equal(weight.original0, before) and torch.equal(weight.original1, saved[0].weight_v)


def test_strict_false_restores_the_rest_of_a_hooked_module(path):
    saved, live = (nn.ModuleList([make(width), nn.Linear(3, 3)]) for make, width in ((old_norm, 4), (new_norm, 3)))
    ws.save(saved, path)
    before = copy.deepcopy(live[0].state_dict())
    assert len(partly(live, path).mismatched) == 3
    assert_same(live[0].state_dict(), before)
    assert same_outputs(saved[1], live[1])


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("key", ["weight", "kernel"])
def test_a_hooks_own_exception_comes_out(key, strict, path):
    def hook(*arguments):
        raise RuntimeError("the hook crashed")

    live = nn.Linear(2, 2, bias=False)
    live.register_load_state_dict_pre_hook(hook)
    ws.save({key: torch.ones(2, 2)}, path)
    with pytest.raises(RuntimeError, match="^the hook crashed"):
        ws.restore(live, path, strict=strict)


class Versioned(nn.Linear):
    """Its hook needs a value, knows the module through a closure, and writes to it."""

    def __init__(self):
        super().__init__(3, 3, bias=False)
        self.lock, self.versions = threading.Lock(), []

        def upgrade(state, prefix, *rest):
            self.versions.append(None)
            self.versions[-1] = state.pop(prefix + "version").item()
            state[prefix + "weight"] = state.pop(prefix + f"kernel{self.versions[-1]}").t()

        self._register_load_state_dict_pre_hook(upgrade)


def test_a_hook_that_needs_values_touches_the_module_only_in_the_real_load(path):
    kernel, live = torch.randn(3, 3), Versioned()
    ws.save({"version": torch.tensor(1), "kernel1": kernel}, path)
    assert ws.match(live, path).restored == ["weight"] and live.versions == []
    ws.restore(live, path)
    assert torch.equal(live.weight, kernel.t()) and live.versions == [1]


def test_a_hook_that_drops_a_weight_is_loud(path):
    ws.save(nn.Linear(2, 2), path)
    live = nn.Linear(2, 2)
    live.register_load_state_dict_pre_hook(lambda module, state, *rest: state.pop("bias"))
    with pytest.raises(ws.MismatchError, match="(?s)bias.*partly overwritten"):
        ws.restore(live, path)
    assert partly(live, path).mismatched == ["bias"]


def test_a_loader_that_passes_over_a_weight_without_a_word_is_loud(path):
    class Forgetful(nn.Linear):
        def _load_from_state_dict(self, state, prefix, *rest):
            self.weight.data.copy_(state[prefix + "weight"] * 2)

    ws.save(nn.Linear(2, 2), path)
    assert partly(Forgetful(2, 2), path).mismatched == ["bias"]


def test_a_hook_sees_the_old_weights_beside_the_new(path):
    def blend(module, state, *rest):
        state["weight"] = state["weight"] - module.weight.detach()

    saved, live = nn.Linear(2, 2), nn.Linear(2, 2)
    live.register_load_state_dict_pre_hook(blend)
    ws.save(saved, path)
    theirs = copy.deepcopy(live)
    theirs.load_state_dict(saved.state_dict())
    ws.restore(live, path)
    assert_same(live.state_dict(), theirs.state_dict())


def test_a_load_state_dict_that_passes_on_to_a_child(path):
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Linear(3, 3)

        def load_state_dict(self, state):
            return self.inner.load_state_dict(state)

    saved, live = nn.Linear(3, 3), Outer()
    ws.save(saved, path)
    ws.restore(live, path)
    assert same_outputs(saved, live.inner)
    ws.save(nn.Linear(3, 3, bias=False), path)
    assert refusal(live, path).report.missing == ["inner.bias"]


class Scaled(nn.Module):
    """It saves a copy of a plain attribute, and has no code to load it."""

    def __init__(self, scale):
        super().__init__()
        self.scale = torch.tensor([scale])

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        destination[prefix + "scale"] = self.scale.clone()


class LoadsItsScale(Scaled):
    def _load_from_state_dict(self, state, prefix, *rest):
        self.scale = state[prefix + "scale"]


@each_saver
@pytest.mark.parametrize("strict", [True, False])
def test_an_entry_that_the_module_does_not_take_back_is_an_error(save, strict, path):
    save(Scaled(2.0), path)
    with pytest.raises(ws.MismatchError, match="(?s)scale.*does not hold it.*partly overwritten") as caught:
        ws.restore(Scaled(1.0), path, strict=strict)
    assert "nothing was changed" not in str(caught.value) and caught.value.report.mismatched == ["scale"]


@pytest.mark.parametrize("live", [Scaled(2.0), LoadsItsScale(1.0)], ids=["already equal", "loaded"])
def test_an_entry_that_the_module_holds_afterwards_is_restored(live, path):
    ws.save(Scaled(2.0), path)
    assert ws.restore(live, path).scale == 2


def test_a_state_dict_of_copies_still_reaches_the_parameters(path):
    def as_copies(module, state, *rest):
        state.update({key: value.clone() for key, value in state.items()})

    saved, live = nn.Linear(3, 3), nn.Linear(3, 3)
    live.register_state_dict_post_hook(as_copies)
    ws.save(saved, path)
    assert same_outputs(saved, ws.restore(live, path))


def test_extra_state_that_is_not_set_is_loud(path):
    class Deaf(nn.Module):
        def __init__(self, extra):
            super().__init__()
            self.extra = extra

        def get_extra_state(self):
            return self.extra

        def set_extra_state(self, state):
            pass

    ws.save([Deaf({"version": 1}), Deaf(torch.ones(1))], path)
    with pytest.warns(UserWarning, match="did not take"):
        ws.restore(Deaf({"version": 2}), path, at="0")
    with pytest.raises(ws.MismatchError, match="_extra_state"):
        ws.restore(Deaf(torch.zeros(1)), path, at="1")


def test_a_four_bit_layer_restores_onto_the_same_base(path):
    def build(seed):
        torch.manual_seed(0)
        base = need("bitsandbytes").nn.Linear4bit(64, 64, quant_type="nf4", compute_dtype=torch.float32)
        torch.manual_seed(seed)
        return nn.Sequential(base, nn.Linear(64, 2)).to("cpu")

    saved, live = build(1), build(2)
    ws.save(saved, path)
    assert same_outputs(saved, ws.restore(live, path), 64)


@each_saver
def test_lazy_modules_resume_with_their_optimizer(save, path):
    def build():
        model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())
        return {"model": model, "optim": torch.optim.Adam(model.parameters())}

    saved, live = build(), build()
    saved["model"](torch.randn(2, 3))
    step(saved["optim"])
    save(saved, path)
    assert ws.match(live, path).fits and live["model"][0].has_uninitialized_params()
    ws.restore(live, path)
    assert_same(live["optim"].state_dict(), saved["optim"].state_dict())
    assert same_outputs(saved["model"], live["model"])


def test_a_hooked_module_on_the_meta_device_gets_its_values(path):
    saved = old_norm()
    ws.save(saved, path)
    with torch.device("meta"):
        live = new_norm()
    assert same_outputs(saved, ws.restore(live, path))


def test_two_matrices_do_not_go_into_one_tied_weight(path):
    saved, live = layers("a", "b"), layers("a", "b")
    live.b.weight = live.a.weight
    ws.save(saved, path)
    assert refusal(live, path).report.mismatched == ["b.weight"]
    assert torch.equal(ws.restore(live, path, ignore="a.weight").a.weight, saved.b.weight)


def test_two_equal_matrices_go_into_one_tied_weight(path):
    saved, live = layers("a", "b"), layers("a", "b")
    live.b.weight, saved.b.weight.data = live.a.weight, saved.a.weight.data.clone()
    ws.save(saved, path)
    assert_same(ws.restore(live, path).state_dict(), saved.state_dict())


def test_a_weight_that_two_modules_now_share_is_a_mismatch(path):
    ws.save({"a": nn.Linear(2, 2), "b": nn.Linear(2, 2)}, path)
    live = {"a": nn.Linear(2, 2), "b": nn.Linear(2, 2)}
    live["b"].weight = live["a"].weight
    assert refusal(live, path).report.mismatched == ["b.weight"]


class WithAttributes(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.noise = nn.LSTM(3, 3), torch.randn(3)
        self.register_buffer("cache", torch.randn(3), persistent=False)

    def forward(self, inputs):
        return self.rnn(inputs)[0] + self.noise + self.cache


WHOLE = {
    "scripted": lambda module, path: torch.jit.script(module).save(path),
    "traced": lambda module, path: torch.jit.trace(module, torch.ones(1, 3)).save(path),
    "pickled": torch.save,
}


@pytest.mark.parametrize("target", [None, "warmstart", "torch", "safetensors"])
@pytest.mark.parametrize("kind", WHOLE)
def test_plain_attributes_of_a_whole_module_are_no_mismatch(kind, target, path, tmp_path, monkeypatch):
    monkeypatch.setattr(WithAttributes, "__module__", "support.restoring")
    monkeypatch.setattr("support.restoring.WithAttributes", WithAttributes, raising=False)
    saved, live = WithAttributes(), WithAttributes()
    if kind != "pickled":
        monkeypatch.undo()
    WHOLE[kind](saved, path)
    if target is not None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of the plain values that the target cannot hold
            ws.convert(path, path := tmp_path / "converted", format=target)
    assert_same(ws.restore(live, path).state_dict(), saved.state_dict())


def test_a_buffer_that_became_a_plain_attribute_is_still_a_mismatch(path):
    saved = WithAttributes()
    torch.save({**saved.state_dict(), "noise": saved.noise}, path)
    assert refusal(WithAttributes(), path).report.unexpected == ["noise"]


def test_a_parameter_that_only_a_torchscript_file_has_is_a_mismatch(path):
    torch.jit.script(nn.Linear(2, 2)).save(path)
    assert refusal(nn.Linear(2, 2, bias=False), path).report.unexpected == ["bias"]


@pytest.mark.parametrize("hidden", [False, True])
def test_a_patched_loader_never_reaches_the_module_before_the_real_load(hidden, path):
    saved, live = layers("old"), layers("new")
    original = live.load_state_dict
    holder = {"load": original}  # where no copy of the function can find it

    def load(state, strict):
        return (holder["load"] if hidden else original)({k.replace("old", "new"): v for k, v in state.items()}, strict)

    live.load_state_dict = load
    ws.save(saved, path)
    before = copy.deepcopy(live.state_dict())
    assert ws.match(live, path).fits != hidden
    assert_same(live.state_dict(), before)


def test_a_hook_that_is_a_method_may_resize_a_buffer(path):
    class Queue(nn.Module):
        def __init__(self, size):
            super().__init__()
            self.register_buffer("items", torch.randn(size))
            self._register_load_state_dict_pre_hook(self.resize)

        def resize(self, state, prefix, *rest):
            self.items = torch.zeros(state[prefix + "items"].shape)

    saved = Queue(5)
    ws.save(saved, path)
    assert torch.equal(ws.restore(Queue(2), path).items, saved.items)


@pytest.mark.parametrize("wrap", WRAPPERS[:3])
def test_a_models_own_loader_is_called_strictly_under_any_wrapper(wrap, path):
    class Noting(nn.Linear):
        def load_state_dict(self, state, strict=True):
            self.was_strict = strict
            return super().load_state_dict(state, strict)

    ws.save(nn.Linear(2, 2), path)
    ws.restore(wrap(live := Noting(2, 2)), path)
    assert live.was_strict
    ws.restore(wrap(live), path, ignore="bias")
    assert not live.was_strict


def test_an_offloaded_layer_is_refused(path):
    ws.save(nn.Sequential(nn.Linear(2, 2)), path)
    live = need("accelerate").cpu_offload(nn.Sequential(nn.Linear(2, 2)), torch.device("cpu"))
    assert ws.match(live, path).mismatched == ["0.weight", "0.bias"]


def test_a_float_file_does_not_fit_a_quantized_model(path):
    ws.save(model := nn.Sequential(nn.Linear(2, 2)), path)
    assert "0.scale" in ws.match(torch.ao.quantization.quantize_dynamic(model), path).missing


def test_ignore_reaches_into_extra_state(path):
    class Noted(nn.Module):
        def get_extra_state(self):
            return self.notes

        def set_extra_state(self, notes):
            self.notes = notes

    saved, live = Noted(), Noted()
    saved.notes, live.notes = {"a": 1, "b": 1}, {"a": 0, "b": 0}
    ws.save(saved, path)
    assert ws.restore(live, path, ignore="_extra_state.a").notes == {"a": 0, "b": 1}


def test_a_pickled_module_is_not_passed_through_hooks_that_expect_a_state_dict(path):
    def transpose(module, state, *rest):
        state["weight"] = state["weight"].t()

    torch.save(nn.Linear(2, 2), path)
    live = nn.Linear(2, 2)
    live.register_state_dict_post_hook(transpose)
    live.register_load_state_dict_pre_hook(transpose)
    assert refusal(live, path).report.mismatched == ["weight"]


def test_a_stamp_that_changes_at_every_save_has_to_be_ignored(path):
    stamps, live = iter(range(9)), nn.Linear(2, 2)
    live.register_state_dict_post_hook(lambda module, state, *rest: state.update(saved_at=next(stamps)))
    ws.save(live, path)
    with pytest.raises(ws.MismatchError, match="(?s)saved_at.*pass `ignore`"):
        ws.restore(live, path)
    assert ws.restore(live, path, ignore="saved_at") is live
