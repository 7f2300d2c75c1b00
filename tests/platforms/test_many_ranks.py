"""32 ranks save and resume one run, at the costs for each rank that the manual's simulated table has."""

import json
import os
import re

import pytest
import torch
import torch.distributed as dist
from support import ROOT, forked
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import warmstart as ws
from warmstart.ranks.sockets import SocketLink
from warmstart.stores.local import LocalPath

RANKS = 32


def state_of(value, mesh):
    rank = dist.get_rank()
    pieces = [torch.full((2, 8), value + rank + at / 1000) for at in range(444)]
    model = {str(at): DTensor.from_local(piece, mesh, [Shard(0)]) for at, piece in enumerate(pieces)}
    steps = {str(at): {"step": torch.tensor(value)} for at in range(148)}
    return {"model": model, "optim": {"state": steps}, "own": torch.tensor([value + rank])}


def spy_on(kind, name, note):
    def call(*args, real=getattr(kind, name)):  # noqa: B008
        note(args, result := real(*args))
        return result

    setattr(kind, name, call)


def job(folder):
    dist.init_process_group("gloo")
    mesh, world, sent, received, opened = init_device_mesh("cpu", (RANKS,)), dist.group.WORLD, [], [], set()
    with ws.Run(folder / "run", state_of(1.0, mesh), group=world) as run:
        run.save(1)
    with ws.Run(folder / "run", state := state_of(0.0, mesh), group=world) as run:
        assert run.resume() == 1
    expected = state_of(1.0, mesh)
    assert state["own"] == expected["own"]
    assert all(state["model"][name].to_local().equal(each.to_local()) for name, each in expected["model"].items())

    spy_on(SocketLink, "send", lambda args, _: sent.append(len(args[2])))
    spy_on(SocketLink, "receive", lambda _, data: received.append(len(data)))
    ws.save(state, f"{folder}/plain/", group=world)
    costs = {"messages": len(sent) + len(received), "received": sum(received)}
    spy_on(LocalPath, "open", lambda args, _: opened.add(args[0].base_name))
    ws.restore(state, folder / "plain", group=world)
    (folder / f"costs-{dist.get_rank()}").write_text(json.dumps(costs | {"opened": sorted(opened)}))
    dist.barrier()


def in_the_table(row):
    """Give the figure for 1,000 ranks."""
    cell = re.search(rf"\| {row}[^|]*\| ([\d,.]+)( MB)? \|", (ROOT / "docs/scaling.md").read_text())
    return float(cell[1].replace(",", "")) * (1e6 if cell[2] else 1)


@pytest.mark.slow
def test_the_costs_agree_with_the_table(tmp_path):
    assert forked.on_ranks(RANKS, job, tmp_path) == [0] * RANKS
    first, last = (json.loads((tmp_path / f"costs-{rank}").read_text()) for rank in (0, RANKS - 1))
    assert len(os.listdir(tmp_path / "plain")) / RANKS == in_the_table("Files") / 1000
    assert first["messages"] / (RANKS - 1) == in_the_table("Messages") / 999
    assert first["received"] / (RANKS - 1) == pytest.approx(in_the_table("Bytes that") / 999, rel=0.25)
    assert {name[:10] for name in last["opened"]} == {"model.safe", "rank-00000", f"rank-{RANKS - 1:05}"}
