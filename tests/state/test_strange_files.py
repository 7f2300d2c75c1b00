"""Whatever a file holds in place of any value, planning a restore reports it and does not crash."""

import dataclasses
import warnings

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import need
from support.restoring import step
from torch import nn

import warmstart as ws

Record = dataclasses.make_dataclass("Record", ["size", "array"])
STRANGE = [
    None,
    3,
    "text",
    [],
    [1],
    (np.ones(2), 1),
    {},
    {"x": 1},
    {0: np.ones(1)},
    np.ones((2, 2), "f4"),
    np.ones((), "i8"),
    ws.Opaque("unknown.Class", (1,), {"x": np.ones(1)}),
    ws.Opaque("unknown.Class", state=[1]),
    ws.Opaque("global unknown.function"),
    ws.Opaque("torch.subclass"),
    ws.Opaque("torch.sparse"),
    ws.Opaque("types.Record", state=3),
]


def build():
    model = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)), nn.BatchNorm1d(2))
    optimizer = step(torch.optim.Adam(model.named_parameters()))
    phases = [torch.optim.lr_scheduler.StepLR(optimizer, 2)]
    return {
        "model": model,
        "optim": optimizer,
        "sched": torch.optim.lr_scheduler.ChainedScheduler(phases),
        "moment": need("torchao.optim.subclass_8bit").OptimState8bit.zeros((256,)),
        "sparse": torch.eye(2).to_sparse(),
        "record": Record(1, np.ones(2)),
        "records": [Record(1, None)],
    }


def places(node):
    """Yield each container of a loaded tree with each of its keys."""
    if isinstance(node, ws.Opaque):
        yield from places([node.state])
    elif isinstance(node, (dict, list)):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from places(node[key])


@given(st.data())
@settings(max_examples=200)
def test_match_reports_any_value_in_any_place(tmp_path_factory, data):
    path, state = tmp_path_factory.getbasetemp() / "strange", build()
    ws.save(state, path)
    tree = ws.load(path, framework="numpy")
    found = list(places(tree))
    container, key = found[data.draw(st.integers(0, len(found) - 1))]
    container[key] = data.draw(st.sampled_from(STRANGE))
    ws.save(tree, path)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        report = ws.match(state, path, cast=data.draw(st.booleans()))
    assert report.restored and str(report)
