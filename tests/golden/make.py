"""The states in the golden files, and how each version's were written. Those of a released version never change.

torchrun --standalone --nproc-per-node 2 tests/golden/make.py tests/golden/v2
"""

import math
import pathlib
import sys

import numpy as np
import torch

import warmstart as ws

sys.path.insert(0, str(pathlib.Path(__file__).parents[1]))
from support import samples


def state():
    grid = np.arange(60, dtype=np.int32).reshape(6, 10)
    views = {"left": grid[:, 0:2], "right": grid[:, 1:3], "expanded": np.broadcast_to(np.arange(3.0), (4, 3))}
    return {
        "values": samples.plain_values(),
        "numpy": {**samples.numpy_arrays(), **views, "big": np.arange(3, dtype=">u2")},
        "torch": samples.torch_tensors(),
    }


def job():
    model = torch.nn.Linear(2, 2)
    for parameter in model.parameters():
        parameter.data.fill_(1)
        parameter.grad = torch.full_like(parameter, 0.5)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    optimizer.step()
    return {"model": model, "optim": optimizer}


def jax_state():
    import jax

    return {"rate": jax.numpy.asarray(0.5), "half": jax.numpy.arange(3, dtype="bfloat16"), "key": jax.random.key(7)}


def with_objects(seed):
    """A state with a tensor subclass, a config and a function, whose run records a config of its own."""
    from easydict import EasyDict
    from torchao.optim.subclass_8bit import OptimState8bit

    moment = OptimState8bit(torch.full((4,), seed, dtype=torch.uint8), torch.full((1,), seed / 2), torch.ones(2), True)
    return {"moment": moment, "config": EasyDict(lr=seed / 4, shape=math.sqrt)}


def save_objects(folder):
    with ws.Run(folder / "objects", with_objects(1), config={"optim": {"lr": 0.25}}) as run:
        run.save(1)
    (folder / "objects/.lock").unlink()


def v1(folder, sharded, group):
    own = torch.tensor([group.rank()])
    ws.save({"sharded": sharded, "same": torch.ones(2), "own": own}, folder / "ranks", group=group)
    if group.rank() == 0:
        ws.save(state(), folder / "state.safetensors", metadata={"note": "golden"})
        ws.save(state(), folder / "compressed.safetensors", compress=True)
        ws.save(state(), folder / "folder", shard_bytes=700)
        ws.save(jax_state(), folder / "jax.safetensors")
        with ws.Run(folder / "run", job()) as run:
            run.save(7, {"loss": 0.25})
        (folder / "run/.lock").unlink()
        save_objects(folder)


def v2(folder, sharded, group):
    own_mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("pp", "dp"))["dp"]
    stage = distribute_tensor(torch.full((2,), float(group.rank())), own_mesh, [Shard(0)])
    ws.save({"sharded": sharded, "stage": stage}, folder / "stages", group=group)


def fed(version):
    """It has words of each width, codes of both kinds, two checksum blocks, and a tensor that never changes."""
    places = np.arange(132_000)
    return {
        "few": ((places + version * (places % 997 == 0) * (3 - places % 7)) % 65536).astype(np.uint16),
        "all": (np.arange(9, dtype=np.uint32) + 1) * np.uint32(2654435761 * version % 2**32),
        "wide": np.arange(50.0) + version * (np.arange(50) == 7),
        "bytes": (np.arange(201) + version * (np.arange(201) > 190)).astype(np.uint8),
        "still": np.ones(3, np.float32),
    }


def feed1(folder, sharded, group):
    with ws.Publisher(folder / "feed", None, group=group) as publisher:
        for version in range(4):
            publisher.state = fed(version)
            publisher.publish(version)
    (folder / "feed/.lock").unlink(missing_ok=True)


if __name__ == "__main__":
    import torch.distributed as dist
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    folder = pathlib.Path(sys.argv[1])
    sharded = distribute_tensor(torch.arange(15.0).reshape(5, 3), init_device_mesh("cpu", (2,)), [Shard(0)])
    globals()[folder.name](folder, sharded, dist.group.WORLD)
    dist.destroy_process_group()
