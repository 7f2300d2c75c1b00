"""JAX beside Orbax, in one process and in two."""

import dataclasses
import json
import os
import sys

import harness
import jax
import numpy as np
import orbax.checkpoint
from harness import GB, ROOT, WORK, Row, race
from jax.experimental.multihost_utils import sync_global_devices
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import warmstart as ws

sys.path.insert(0, str(ROOT / "tests"))


def compare(job, state, group=None):
    def together(ways, prepare):
        def before(name):
            if not jax.process_index():
                prepare(WORK / name)
            harness.touch_memory(3 * GB / jax.process_count())
            sync_global_devices("start")

        return race({name: lambda way=way: (way(), sync_global_devices("end")) for name, way in ways.items()}, before)

    theirs = orbax.checkpoint.Checkpointer(orbax.checkpoint.PyTreeCheckpointHandler(use_compression=False))
    saves = {
        "warmstart": lambda: ws.save(state, WORK / "warmstart", group=group),
        "Orbax": lambda: (theirs.save(WORK / "Orbax", state), harness.flush(WORK / "Orbax")),
    }
    yield harness.faster(f"{job}, durable save", together(saves, harness.remove))
    arguments = orbax.checkpoint.checkpoint_utils.construct_restore_args(state)
    loads = {
        "warmstart": lambda: jax.block_until_ready(ws.restore(dict(state), WORK / "warmstart", group=group)),
        "Orbax": lambda: jax.block_until_ready(theirs.restore(WORK / "Orbax", item=state, restore_args=arguments)),
    }
    for heat, prepare in (("cold", harness.evict), ("warm", harness.cache)):
        yield harness.faster(f"{job}, restore, {heat}", together(loads, prepare))


def arrays():
    import models

    return {name: tensor.numpy() for name, tensor in models.flat(models.job()).items()}


def jax_job():
    yield from compare("JAX", {name: jax.numpy.array(array) for name, array in arrays().items()})


def jax_hosts():
    import support

    support.jax_hosts(2, __file__)
    yield from (Row(**row) for row in json.loads((WORK / "rows.json").read_text()))


def spread(array):
    """Split an array along its first axis that divides evenly."""
    even = [axis for axis, size in enumerate(array.shape) if size % jax.device_count() == 0]
    axes = [*[None] * even[0], "devices"] if even else []
    sharding = NamedSharding(Mesh(np.array(jax.devices()), "devices"), PartitionSpec(*axes))
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index].copy())


if __name__ == "__main__":
    jax.distributed.initialize(f"127.0.0.1:{os.environ['PORT']}", int(os.environ["SIZE"]), int(os.environ["RANK"]))
    state = {name: spread(array) for name, array in arrays().items()}
    rows = [dataclasses.asdict(row) for row in compare("JAX on two processes", state, "jax")]
    if not jax.process_index():
        (WORK / "rows.json").write_text(json.dumps(rows))
