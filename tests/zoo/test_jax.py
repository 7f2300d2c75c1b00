"""flax.nnx and equinox. Each is resumed from our file, and also by its own means as the reference."""

from dataclasses import dataclass

import numpy as np
import pytest
from support import assert_same, need

import warmstart as ws
from zoo.harness import COPY_SEED, ORIGINAL_SEED, refusal_allowed_if_listed
from zoo.tables import OUR_FILE

jax = need("jax")

FEATURES = 4
BEFORE_THE_SAVE = range(3)
AFTER_THE_SAVE = range(3, 6)


@dataclass(frozen=True)
class Outcome:
    losses: list
    arrays: dict


def batch_of(number):
    return jax.random.normal(jax.random.key(number), (8, FEATURES))


def arrays_in(tree):
    """Copy a tree's arrays to NumPy, by path."""
    arrays = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        if not isinstance(leaf, jax.Array):
            continue
        is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        arrays[jax.tree_util.keystr(path)] = np.array(jax.random.key_data(leaf) if is_key else leaf)
    return arrays


def make_optax():
    optax = need("optax")
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(optax.linear_schedule(0.01, 0.001, 10)))


class NnxJob:
    """nnx objects change in place, so the job trains through its own references and ignores what `restore` returns."""

    name = "flax/nnx"

    def __init__(self, seed):
        nnx = need("flax.nnx")
        rngs = nnx.Rngs(seed)
        self.model = nnx.Sequential(
            nnx.Linear(FEATURES, FEATURES, rngs=rngs),
            nnx.BatchNorm(FEATURES, rngs=rngs),
            nnx.relu,
            nnx.Dropout(0.25, rngs=rngs),
            nnx.Linear(FEATURES, FEATURES, rngs=rngs),
        )
        self.optimizer = nnx.Optimizer(self.model, make_optax(), wrt=nnx.Param)
        self.state = {"model": self.model, "optim": self.optimizer}

    def train(self, numbers):
        nnx = need("flax.nnx")

        def compute_loss(model, batch):
            return ((model(batch) - batch) ** 2).mean()

        losses = []
        for number in numbers:
            loss, gradients = nnx.value_and_grad(compute_loss)(self.model, batch_of(number))
            self.optimizer.update(self.model, gradients)
            losses.append(np.array(loss))
        return Outcome(losses, arrays_in(nnx.state((self.model, self.optimizer))))

    def restore(self, path):
        ws.restore(self.state, path)

    def take_over_by_own_means(self, original, folder):
        nnx = need("flax.nnx")
        nnx.update(self.model, nnx.state(nnx.clone(original.model)))
        nnx.update(self.optimizer, nnx.state(nnx.clone(original.optimizer)))


class EquinoxJob:
    """An equinox module is an immutable tree, and its activation functions are leaves of it."""

    name = "equinox/MLP"

    def __init__(self, seed):
        equinox = need("equinox")
        model = equinox.nn.MLP(FEATURES, FEATURES, FEATURES, depth=2, activation=jax.nn.gelu, key=jax.random.key(seed))
        self.optimizer = make_optax()
        self.state = {"model": model, "optim": self.optimizer.init(equinox.filter(model, equinox.is_array))}

    def train(self, numbers):
        equinox = need("equinox")

        def compute_loss(model, batch):
            return ((jax.vmap(model)(batch) - batch) ** 2).mean()

        losses = []
        for number in numbers:
            model = self.state["model"]
            loss, gradients = equinox.filter_value_and_grad(compute_loss)(model, batch_of(number))
            weights = equinox.filter(model, equinox.is_array)
            updates, moments = self.optimizer.update(gradients, self.state["optim"], weights)
            self.state = {"model": equinox.apply_updates(model, updates), "optim": moments}
            losses.append(np.array(loss))
        return Outcome(losses, arrays_in(self.state))

    def restore(self, path):
        self.state = ws.restore(self.state, path)

    def take_over_by_own_means(self, original, folder):
        equinox = need("equinox")
        equinox.tree_serialise_leaves(folder / "state.eqx", original.state)
        self.state = equinox.tree_deserialise_leaves(folder / "state.eqx", self.state)


each_job = pytest.mark.parametrize("kind", [NnxJob, EquinoxJob], ids=lambda kind: kind.name)


@each_job
def test_resumes_exactly(kind, path):
    original = kind(ORIGINAL_SEED)
    original.train(BEFORE_THE_SAVE)
    copy = kind(COPY_SEED)

    with refusal_allowed_if_listed(kind.name, OUR_FILE):
        ws.save(original.state, path)
        unbroken = original.train(AFTER_THE_SAVE)
        copy.restore(path)
        assert_same(copy.train(AFTER_THE_SAVE), unbroken)


@each_job
def test_the_framework_resumes_exactly_by_its_own_means(kind, tmp_path):
    original = kind(ORIGINAL_SEED)
    original.train(BEFORE_THE_SAVE)
    copy = kind(COPY_SEED)

    copy.take_over_by_own_means(original, tmp_path)
    unbroken = original.train(AFTER_THE_SAVE)
    assert_same(copy.train(AFTER_THE_SAVE), unbroken)
