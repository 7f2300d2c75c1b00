"""What stock DCP loses of a state, and the live objects or the groups can give back."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import assert_same

import warmstart as ws

pytestmark = pytest.mark.filterwarnings("error:warmstart", "ignore:torch.distributed is")


def job(kind, steps):
    model = torch.nn.Linear(2, 2)
    optimizer = kind(model.parameters(), lr=1.0)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4])
    for _ in range(steps):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        schedule.step()
    return {"model": model, "optim": optimizer, "schedule": schedule}


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
@pytest.mark.parametrize("steps", [0, 1])
def test_a_plain_optimizer_and_its_schedule_come_back(tmp_path, kind, steps):
    saved, live = job(kind, 3), job(kind, steps)
    dcp.save(saved, checkpoint_id=tmp_path)
    ws.restore(live, tmp_path)
    for name, each in saved.items():
        assert_same(live[name].state_dict(), each.state_dict(), name)


def test_a_loaded_optimizer_has_its_numbers_again(tmp_path):
    saved = job(torch.optim.AdamW, 1)
    dcp.save(saved, checkpoint_id=tmp_path)
    assert_same(ws.load(tmp_path)["optim"], saved["optim"].state_dict())
