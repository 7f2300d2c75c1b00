"""What the tests of restore share."""

import ast
import copy
import re
import warnings

import pytest
import torch
from torch import nn

import warmstart as ws
from support import assert_same


def torch_save(state, path):
    """Save as a user of torch would, with each object's state_dict in its place."""

    def stored(value):
        return value.state_dict() if hasattr(value, "state_dict") else value

    torch.save({key: stored(value) for key, value in state.items()} if type(state) is dict else stored(state), path)


each_saver = pytest.mark.parametrize("save", [ws.save, torch_save], ids=["ws.save", "torch.save"])


def layers(*names, width=3):
    """Equal shapes throughout, so that a mix-up passes every check of shapes."""
    return nn.ModuleDict({name: nn.Linear(width, width) for name in names})


def step(optimizer, times=1):
    for _ in range(times):
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = torch.randn_like(parameter)
        optimizer.step()
    return optimizer


def refusal(state, path, **options):
    """Return the error of a restore that must refuse, having checked that its modules are as they were."""
    objects = state.values() if type(state) is dict else [state]
    modules = [each for each in objects if isinstance(each, nn.Module)]
    before = copy.deepcopy([module.state_dict() for module in modules])
    with pytest.raises(ws.MismatchError, match="nothing was changed") as caught:
        ws.restore(state, path, **options)
    assert_same([module.state_dict() for module in modules], before)
    assert caught.value.report == ws.match(state, path, **options)
    return caught.value


def suggested(error):
    """Give the arguments that an error tells its reader to pass."""
    found = re.findall(r'\b(at|cast|optional|rename)=(True|"[^"]*"|\[".*"\]|\{.*\})', str(error))
    return {name: ast.literal_eval(text) for name, text in found}


def partly(state, path, **options):
    """Restore with strict=False, and return the report of the one warning that this must give."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ws.restore(state, path, strict=False, **options)
    (warning,) = [each for each in caught if each.category is ws.PartialRestoreWarning]
    assert warning.filename == __file__
    return warning.message.report


class Meddler:
    """Acts once, when a restore asks for its state: after the file is opened, and before anything is filled."""

    def __init__(self, action=None):
        self.actions = [action] if action else []

    def state_dict(self):
        while self.actions:
            self.actions.pop()()
        return {"calls": 0}

    def load_state_dict(self, state):
        pass
