"""What each process of a jax.distributed job does in test_jax_hosts.py."""

import itertools
import os
import pathlib
import random
import signal
import sys
import time
from datetime import timedelta

import jax
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import warmstart as ws

VALUES = {f"w{n}": np.random.default_rng(n).random((12, 24, 12), np.float32) for n in range(24)}


def random_sharding(rng):
    devices = rng.sample(jax.devices(), rng.choice([2, len(jax.devices()), len(jax.devices())]))
    rows = rng.choice([n for n in range(1, len(devices) + 1) if len(devices) % n == 0])
    axes = rng.choice([*itertools.permutations(["a", "b", None]), (None, ("a", "b")), ("a",), (None, "b"), ()])
    return NamedSharding(Mesh(np.array(devices).reshape(rows, -1), ("a", "b")), PartitionSpec(*axes))


def spread(values, sharding):
    shards = [
        jax.device_put(values[at], each) for each, at in sharding.addressable_devices_indices_map(values.shape).items()
    ]
    return jax.make_array_from_single_device_arrays(values.shape, sharding, shards, dtype=values.dtype)


def save_meshes(folder):
    rng = random.Random(0)
    state = {name: spread(values, random_sharding(rng)) for name, values in VALUES.items()}
    with pytest.raises(ws.UnsupportedError, match="group='jax'"):
        ws.save(state, f"{folder}/alone{jax.process_index()}")
    pending = ws.save_async({"arrays": state, "own": jax.process_index()}, f"{folder}/meshes", group="jax")
    for array in state.values():
        array.delete()  # as a step that donates them does
    pending.result()
    ws.save({"own": jax.numpy.full(4, jax.process_index())}, f"{folder}/own", group="jax")
    everywhere = NamedSharding(Mesh(np.array(jax.devices()), "a"), PartitionSpec())
    with pytest.raises(ws.MismatchError, match="other values on each process"):
        ws.restore({"own": jax.ShapeDtypeStruct((4,), np.int32, sharding=everywhere)}, f"{folder}/own", group="jax")


def restore_meshes(folder):
    rng = random.Random(jax.process_count())
    template = {name: jax.ShapeDtypeStruct((12, 24, 12), np.float32, sharding=random_sharding(rng)) for name in VALUES}
    state = ws.restore({"arrays": dict(template), "own": -1}, f"{folder}/meshes", group="jax")
    assert state["own"] == jax.process_index() % 2
    for name, array in state["arrays"].items():
        assert array.sharding == template[name].sharding
        assert all(np.array_equal(shard.data, VALUES[name][shard.index]) for shard in array.addressable_shards)


def own_keys(seed):
    rank = jax.process_index()
    return {"own": jax.random.key(seed + rank), "old": jax.random.PRNGKey(seed + rank), "shared": jax.random.key(seed)}


def save_keys(folder):
    ws.save(own_keys(10), f"{folder}/keys{jax.process_count()}", group="jax")


def restore_keys(folder):
    """Each of three hosts lists the bits of what it gets from the saves of one host and of two."""
    for count in (1, 2):
        state = ws.restore(own_keys(20), f"{folder}/keys{count}", group="jax")
        bits = {name: np.asarray(jax.random.key_data(key)) for name, key in state.items()}
        np.savez(f"{folder}/keys{count}-{jax.process_index()}.npz", **bits)


def without_a_group(folder):
    rank = jax.process_index()
    ws.save({"w": np.ones(2)}, f"{folder}/alike.safetensors")
    try:
        ws.save({"w": np.full(2, rank)}, f"{folder}/rivals.safetensors")
    except ws.Error as error:
        pathlib.Path(folder, f"refused{rank}").write_text(str(error))

    everywhere = NamedSharding(Mesh(np.array(jax.devices()), "a"), PartitionSpec())
    template = {"w": jax.ShapeDtypeStruct((2,), np.float32, sharding=everywhere)}
    with ws.Run(f"{folder}/apart{rank}", {"w": np.ones(2, np.float32)}) as run:
        run.save(1)
        run.save(2)
    assert ws.restore(dict(template), f"{folder}/apart{rank}")["w"].addressable_data(0).all()
    with pytest.raises(ws.Error, match="the hosts restore different steps"):
        ws.restore(dict(template), run.path(1 + rank))


def trouble(folder):
    rank = jax.process_index()
    with pytest.raises(ws.UnsupportedError, match="rank 1"):
        ws.save({"bad": object() if rank else 0}, f"{folder}/bad", group="jax")
    time.sleep(1.5 * rank)
    with pytest.raises(ws.Error, match="no word") if rank == 0 else pytest.raises(ws.Error):
        ws.save({}, f"{folder}/late", group="jax", timeout=0.3)
    time.sleep(1.5 * (1 - rank))
    ws.save({f"{number:0200}": np.ones(1) for number in range(25_000)}, f"{folder}/many", group="jax")


def train(folder, name, stop_at=-1):
    mesh = Mesh(np.array(jax.devices()), ("data",))
    rows, everywhere = NamedSharding(mesh, PartitionSpec("data")), NamedSharding(mesh, PartitionSpec())
    tx = optax.adamw(0.01)

    def start():
        params = jax.lax.with_sharding_constraint(jax.random.normal(jax.random.key(0), (24, 8)), rows)
        return {"params": params, "optim": tx.init(params), "key": jax.random.key(1), "scale": jax.numpy.asarray(0.5)}

    def advance(state):
        key, use = jax.random.split(state["key"])
        grads = jax.grad(lambda w: state["scale"] * ((jax.random.normal(use, (4, 24)) @ w) ** 2).mean())(
            state["params"]
        )
        updates, optim = tx.update(grads, state["optim"], state["params"])
        return {**state, "params": state["params"] + updates, "optim": optim, "key": key}

    shardings = jax.tree.map(lambda leaf: rows if leaf.ndim else everywhere, jax.eval_shape(start))
    advance = jax.jit(advance, out_shardings=shardings, donate_argnums=0)
    homes = {"directory": f"{folder}/{name}{jax.process_index()}", "mirror": f"{folder}/{name}"}
    options = {"every": timedelta(seconds=0.1), "keep": ws.keep.last(1), "signals": [signal.SIGUSR1], "group": "jax"}
    with ws.Run(state=jax.jit(start, out_shardings=shardings)(), **homes, **options) as run:
        for step in run.loop(40):
            run.state = jax.block_until_ready(advance(run.state))
            if step == stop_at and jax.process_index() == 1:
                signal.raise_signal(signal.SIGUSR1)
    assert run.preempted == (stop_at >= 0) and (not run.preempted or stop_at < run.latest() <= stop_at + 3)


def preempted_training(folder):
    train(folder, "unbroken")
    train(folder, "broken", stop_at=11)


def resumed_training(folder):
    train(folder, "broken")


if __name__ == "__main__":
    jax.distributed.initialize(f"127.0.0.1:{os.environ['PORT']}", int(os.environ["SIZE"]), int(os.environ["RANK"]))
    for job in sys.argv[2:]:
        globals()[job](sys.argv[1])
