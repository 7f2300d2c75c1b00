"""What each of four ranks does in test_models.py."""

import torch
import torch.distributed as dist
from support import ranks
from support.models import adapted, logits, mixtral, tiny
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, init_device_mesh

import warmstart as ws

MODELS = {"mixture": mixtral, "tied": lambda: tiny(tie_word_embeddings=True), "adapted": lambda: adapted(tiny())}


def sharded(model, axis=0):
    placement = {"shard_placement_fn": lambda each: Shard(axis if each.ndim == 3 else 0)}
    return fully_shard(model, mesh=init_device_mesh("cpu", (4,)), **placement)


def save_in_pieces(folder, kind, axis):
    with ws.Run(folder, {"model": sharded(MODELS[kind](), axis)}, group=dist.group.WORLD) as run:
        run.save(1)


def restore_in_pieces(folder, axis):
    with torch.device("meta"):
        model = mixtral()
    ws.restore(sharded(model, axis), folder, group=dist.group.WORLD)
    assert torch.equal(logits(model), logits(mixtral()))


def save_with_own(folder, name, value):
    """The last rank has its own value under one name."""
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    for parameter in model.parameters():
        torch.nn.init.ones_(parameter)
    state = {"model": model, "position": 0}
    if dist.get_rank() == 3 and name == "position":
        state["position"] = value
    elif dist.get_rank() == 3:
        model.state_dict()[name].fill_(value)
    ws.save(state, folder, group=dist.group.WORLD)


if __name__ == "__main__":
    import peft  # noqa: F401  # once, and not in each rank

    mixtral(), tiny()
    ranks.serve(globals())
