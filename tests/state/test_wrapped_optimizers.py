"""Wrappers whose state_dict has only a part of their state, as the usual SAM and Lookahead do."""

import collections

import pytest
import torch
from support import assert_same
from support.restoring import layers

import warmstart as ws
from warmstart.frameworks.torch.guard import StepGuard
from warmstart.saving.capture import capture

pytestmark = pytest.mark.filterwarnings("error:warmstart")


def parameters_of(optimizer):
    return [each for group in optimizer.param_groups for each in group["params"]]


class Sharpness(torch.optim.Optimizer):
    """It inherits torch's state_dict, which knows nothing of the base optimizer."""

    def __init__(self, parameters):
        super().__init__(parameters, {"rho": 0.05})
        self.base_optimizer = torch.optim.Adam(self.param_groups, lr=0.1)
        self.param_groups = self.base_optimizer.param_groups
        self.defaults.update(self.base_optimizer.defaults)

    def step(self, closure):
        closure()
        for each in parameters_of(self):
            self.state[each]["before"] = each.data.clone()
            each.data.add_(each.grad, alpha=0.05)
        closure()
        for each in parameters_of(self):
            each.data = self.state[each]["before"]
        self.base_optimizer.step()


class SharpnessWithLoader(Sharpness):
    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.base_optimizer.param_groups = self.param_groups


class SlowWeights:
    """Its state_dict is the inner optimizer's, without the slow weights or the count of steps."""

    def __init__(self, parameters, period=3):
        self.optimizer, self.period, self._steps = torch.optim.Adam(parameters, lr=0.1), period, 0
        self.state = collections.defaultdict(dict, {each: {"slow": each.data.clone()} for each in parameters_of(self)})

    param_groups = property(lambda self: self.optimizer.param_groups)

    def state_dict(self):
        return self.optimizer.state_dict()

    def load_state_dict(self, state):
        self.optimizer.load_state_dict(state)

    def step(self, closure):
        self.optimizer.step(closure)
        self._steps += 1
        for each in parameters_of(self) if self._steps % self.period == 0 else ():
            each.data.copy_(self.state[each]["slow"].lerp_(each.data, 0.5))


WRAPPERS = {"SAM": Sharpness, "SAM with a loader": SharpnessWithLoader, "Lookahead": SlowWeights}


def job(kind, names="ab"):
    model = layers(*names)
    return {"model": model, "optim": WRAPPERS[kind](model.parameters())}


def train(state, steps):
    model = state["model"]

    def closure():
        model.zero_grad()
        model.b(model.a(torch.ones(3))).square().sum().backward()

    for _ in range(steps):
        state["optim"].step(closure)
        state["optim"].param_groups[0]["lr"] *= 0.9
    return dict(sorted(model.state_dict().items()))


@pytest.mark.parametrize(("saved_at", "live_at", "names"), [(4, 0, "ab"), (4, 0, "ba"), (4, 8, "ab"), (0, 2, "ab")])
@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_wrapper_resumes_exactly(kind, saved_at, live_at, names, path):
    saved, live = job(kind), job(kind, names)
    train(saved, saved_at)
    train(live, live_at)
    ws.save(saved, path)
    ws.restore(live, path)
    assert_same(train(live, 4), train(saved, 4))


def test_a_snapshot_does_not_wait_for_the_inner_step_to_copy_the_weights():
    assert not StepGuard(capture(job("SAM with a loader"))).deferred
