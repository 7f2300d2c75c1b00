import pytest
import torch
from support import assert_same, cli
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import warmstart as ws


def own_module(inner):
    return nn.ModuleDict({"module": inner})


def net(wrap=lambda part: part):
    torch.manual_seed(0)
    return nn.Sequential(wrap(nn.Linear(2, 2)), nn.BatchNorm1d(2))


MODELS = {
    "compiled": lambda: (torch.compile(net()), net()),
    "parallel": lambda: (nn.DataParallel(net()), net()),
    "both, and again inside": lambda: (torch.compile(nn.DataParallel(net(torch.compile))), net()),
    "parallel inside": lambda: (net(nn.DataParallel), net()),
    "checkpointed": lambda: (net(checkpoint_wrapper), net()),
    "a module of its own": lambda: (own_module(net()), own_module(net())),
    "its own, in parallel": lambda: (nn.DataParallel(own_module(net(own_module))), own_module(net(own_module))),
}


@pytest.mark.filterwarnings("error:warmstart")
@pytest.mark.parametrize("target", ["published/", "published.pt"])
@pytest.mark.parametrize("kind", MODELS)
def test_published_weights_have_the_bare_models_names(kind, target, tmp_path, path):
    wrapped, bare = MODELS[kind]()
    ws.save({"model": wrapped, "step": 1}, path)
    assert cli("convert", path, f"{tmp_path}/{target}", "--at", "model")[0] == 0
    published = ws.load(tmp_path / target)
    assert_same(dict(published), dict(bare.state_dict()))
    assert published._metadata.keys() >= bare.state_dict()._metadata.keys()
    assert cli("diff", path, tmp_path / target, "--at", "model")[0] == 0


def test_wrappers_stay_when_asked_for_or_without_a_branch(tmp_path, path):
    model = torch.compile(nn.DataParallel(net()))
    ws.save({"model": model}, path)
    cli("convert", path, tmp_path / "kept", "--at", "model", "--keep-wrappers")
    ws.convert(path, tmp_path / "whole")
    assert list(ws.load(tmp_path / "kept")) == list(ws.load(tmp_path / "whole")["model"]) == list(model.state_dict())


def test_in_a_plain_state_dict_module_is_ddps_only_if_nothing_is_beside_it(tmp_path, path):
    averaged = torch.optim.swa_utils.AveragedModel(net()).state_dict()
    torch.save({"model": nn.DataParallel(net()).state_dict(), "averaged": averaged}, tmp_path / "old.pt")
    with pytest.warns(UserWarning, match="taken for DDP's"):
        ws.convert(tmp_path / "old.pt", path, at="model")
    assert list(ws.load(path)) == list(net().state_dict())
    ws.convert(tmp_path / "old.pt", path, at="averaged")
    assert list(ws.load(path)) == list(averaged)


def test_a_rename_still_sees_the_files_own_names(tmp_path, path):
    ws.save({"model": nn.DataParallel(net())}, path)
    ws.convert(path, tmp_path / "out", at="model", rename=lambda name: name.replace("module.", "body."))
    assert list(ws.load(tmp_path / "out")) == [f"body.{name}" for name in net().state_dict()]
