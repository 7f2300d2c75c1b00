"""What each of four ranks does in test_feeds.py."""

import pathlib
import random
import warnings

import pytest
import torch
import torch.distributed as dist
from support import assert_same, ranks
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

import warmstart as ws

MESHES = {}


def values(version):
    generator = torch.Generator().manual_seed(0)
    state = {f"w{n}": torch.randn(shape, generator=generator) for n, shape in enumerate([(301, 517), (7, 5), (3, 1)])}
    for tensor in state.values():
        tensor += 0.01 * ((version + torch.randint(20, tensor.shape, generator=generator)) // 20)
    return state


def spread(state, rng):
    shape = rng.choice([(4,), (2, 2)])
    if shape not in MESHES:
        MESHES[shape] = init_device_mesh("cpu", shape)
    choices = [Replicate(), Shard(0), Shard(1)]
    layouts = {name: [rng.choice(choices) for _ in shape] for name in state}
    return {name: distribute_tensor(state[name], MESHES[shape], layouts[name], src_data_rank=None) for name in state}


def whole(state):
    return {name: each.full_tensor() if hasattr(each, "full_tensor") else each for name, each in state.items()}


def rounded(version):
    return {name: each.bfloat16() for name, each in values(version).items()}


def followed_on_other_layouts(folder, seed):
    """The full version is gone after the first update, and a second publisher takes over in the middle."""
    feed, seed = pathlib.Path(folder), int(seed)
    states = [rounded(99), spread(rounded(99), random.Random(seed)), spread(rounded(99), random.Random(seed + 100))]
    subscribers = [ws.Subscriber(feed, state) for state in states]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "warmstart")
        for versions in ([0, 1], [2, 3, 4]):
            with ws.Publisher(feed, None, dtype="bfloat16", group=dist.group.WORLD) as publisher:
                for version in versions:
                    publisher.state = spread(values(version), random.Random(seed))
                    publisher.publish(version).result()
                    if version == 2:
                        assert_same(ws.load(feed), rounded(2))
                        dist.barrier()
                        for path in feed.glob("*/*.safetensors"):
                            path.unlink(missing_ok=True)
                        continue
                    for subscriber in subscribers:
                        assert subscriber.update() == version
                        assert_same(whole(subscriber.state), rounded(version))


def drift_in_a_part(folder):
    state = spread(values(9), random.Random(0))
    state["w0"] = distribute_tensor(values(9)["w0"], init_device_mesh("cpu", (4,)), [Shard(1)], src_data_rank=None)
    subscriber = ws.Subscriber(folder, state)
    with ws.Publisher(folder, values(0), group=dist.group.WORLD) as publisher:
        publisher.publish(0)
        subscriber.update()
        state["w0"].to_local()[5, 5] += 1
        publisher.state = values(1)
        publisher.publish(1)
    with pytest.warns(UserWarning, match="drifted.*w0"):
        subscriber.update()
    assert_same(whole(state), values(1))


def one_rank_fails(folder):
    with ws.Publisher(folder, values(0), group=dist.group.WORLD) as publisher:
        publisher.publish(0)
        publisher.state = {"code": print} if dist.get_rank() == 2 else values(1)
        with pytest.raises(ws.UnsupportedError):
            publisher.publish(1).result()
        publisher.state = values(2)
        publisher.publish(2)
    assert_same(ws.load(folder), values(2))


if __name__ == "__main__":
    ranks.serve(globals())
