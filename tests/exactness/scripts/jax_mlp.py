"""A perceptron in JAX, with optax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import warmstart as ws

STEPS = 12
SAVE_EVERY = 3

key, first, second = jax.random.split(jax.random.key(0), 3)
params = {"hidden": jax.random.normal(first, (4, 16)) / 2, "out": jax.random.normal(second, (16, 1)) / 4}
optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(optax.cosine_decay_schedule(0.01, STEPS)))
moments = optimizer.init(params)


def loss(params, inputs):
    return jnp.mean((jnp.tanh(inputs @ params["hidden"]) @ params["out"] - jnp.sin(inputs[:, :1])) ** 2)


@jax.jit
def update(params, moments, key):
    key, for_data = jax.random.split(key)
    gradients = jax.grad(loss)(params, jax.random.normal(for_data, (16, 4)))
    updates, moments = optimizer.update(gradients, moments, params)
    return optax.apply_updates(params, updates), moments, key


def state():
    return {"params": params, "optim": moments, "key": key}


with ws.Run("run", state(), every=SAVE_EVERY) as run:
    run.resume()
    params = run.state["params"]
    moments = run.state["optim"]
    key = run.state["key"]
    for _step in run.loop(STEPS):
        params, moments, key = update(params, moments, key)
        run.state = state()

np.savez("weights.npz", **params)
