import numpy as np
import pytest
from support import need

import warmstart as ws

jax, nnx = need("jax"), need("flax.nnx")
jnp, Spec = jax.numpy, jax.sharding.PartitionSpec


def sharded(values, spec, grid=(2, 2)):
    mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(grid), ("x", "y"))
    return jax.device_put(values, jax.sharding.NamedSharding(mesh, spec))


def test_arrays_and_keys_come_back_as_jax(trip, path):
    state = {
        "half": jnp.arange(4, dtype=jnp.bfloat16),
        "keys": jax.random.split(jax.random.key(1, impl="rbg")),
        "scalar": jnp.int32(2),
    }
    for tree in (trip(state), ws.restore(state.copy(), path)):
        for name, value in state.items():
            assert isinstance(tree[name], jax.Array) and tree[name].dtype == value.dtype and (tree[name] == value).all()
    assert ws.load(path, framework="torch")["half"].tolist() == [0, 1, 2, 3]


def test_weak_types_come_back_so_that_promotion_is_as_before(trip, path):
    state = {"rate": jnp.asarray(0.1), "grid": sharded(jnp.full((2, 4), 3), Spec("x")), "strong": jnp.float32(0.1)}
    loaded, restored = trip(state), ws.restore(state.copy(), path)
    for tree in (loaded, restored):
        assert [value.weak_type for value in tree.values()] == [True, True, False]
        assert all(np.array_equal(tree[name], value) for name, value in state.items())
        assert (jnp.ones(1, "bfloat16") * tree["rate"]).dtype == "bfloat16" and not tree["rate"].committed
    assert restored["grid"].sharding == state["grid"].sharding


def test_a_loaded_counter_does_not_pull_a_step_off_the_default_device(path):
    ws.save({"step": jnp.int32(3), "w": jnp.ones(2)}, path)
    with jax.default_device(jax.devices()[1]):  # which stands for a GPU
        state = ws.restore({"step": 0, "w": jnp.zeros(2)}, path)
        assert state["step"].device == jax.devices()[0]
        assert jax.jit(lambda state: state["w"] * state["step"])(state).device == jax.devices()[1]


def test_64_bit_values_are_never_rounded_in_silence(trip):
    with pytest.warns(UserWarning, match="jax_enable_x64"):
        loaded = trip([np.array([2**40]), np.ones(1, np.float32)], framework="jax")
    assert loaded[0][0] == 2**40 and isinstance(loaded[1], jax.Array)


@pytest.mark.parametrize("saved", [Spec("x", "y"), Spec(None, "x"), Spec()], ids=str)
@pytest.mark.parametrize("wanted", [Spec("x"), Spec(None, ("x", "y"))], ids=str)
def test_a_restore_has_the_templates_sharding(saved, wanted, path):
    values = np.arange(1200 * 1000, dtype=np.float32).reshape(1200, 1000)
    ws.save_async({"w": sharded(values, saved)}, path).result()
    assert np.array_equal(ws.load(path, framework="numpy")["w"], values)
    array = sharded(values * 0, wanted, (4, 1))
    for template in (array, jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)):
        restored = ws.restore({"w": template}, path)["w"]
        assert restored.sharding == array.sharding and np.array_equal(restored, values)


def test_registered_pytrees_and_flax_states_keep_their_structure(path):
    @jax.tree_util.register_pytree_node_class
    class Box:
        def __init__(self, label, value):
            self.label, self.value = label, value

        def tree_flatten(self):
            return (self.value,), self.label

        @classmethod
        def tree_unflatten(cls, label, children):
            return cls(label, *children)

    def build(seed):
        model = nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(seed)), nnx.Dropout(0.5, rngs=nnx.Rngs(seed)))
        return {"box": Box(print, jnp.full(2, seed)), "state": nnx.state(model)}

    ws.save(build(1), path)
    restored = ws.restore(build(2), path)
    assert jax.tree.all(jax.tree.map(lambda a, b: (a == b).all(), restored, build(1)))
    assert any("layers.0.kernel" in name for name in ws.open(path).tensors)


def test_donation_is_safe_after_a_background_save_and_after_a_load(path):
    bump = jax.jit(lambda x: x + 1, donate_argnums=0)
    weights = jnp.zeros(3_000_000)
    pending = ws.save_async([weights, weights], path)
    bump(weights).block_until_ready()
    pending.result()
    first, second = ws.load(path)
    assert bump(first)[0] == 1 and not second.any()
    donated = jnp.ones(3)
    bump(donated)
    with pytest.raises(ws.UnsupportedError, match="donated"):
        ws.save(donated, path)


def test_an_nnx_model_and_its_optimizer_stay_the_callers(path):
    def build(seed):
        model = nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(seed)), jax.nn.relu)
        return {"model": model, "optim": nnx.Optimizer(model, need("optax").adam(0.1), wrt=nnx.Param)}

    saved, live = build(0), build(1)
    saved["optim"].update(saved["model"], nnx.grad(lambda model: model(jnp.ones(2)).sum())(saved["model"]))
    ws.save(saved, path)
    model, optimizer, kernel = live["model"], live["optim"], live["model"].layers[0].kernel
    ws.restore(live, path)
    assert live["model"] is model and live["optim"] is optimizer and model.layers[0].kernel is kernel
    assert optimizer.step[...] == 1 and np.array_equal(kernel[...], saved["model"].layers[0].kernel[...])


def test_a_frozen_template_may_stand_under_two_names(path):
    freeze = need("flax.core").freeze
    ws.save({name: freeze({"layer": {"w": jnp.full(2, at)}}) for at, name in enumerate("ab", 1)}, path)
    template = freeze({"layer": {"w": jnp.full(2, 0)}})
    restored = ws.restore({"a": template, "b": template}, path)
    assert [tree["layer"]["w"][0] for tree in (template, *restored.values())] == [0, 1, 2]


def test_a_key_of_another_kind_is_a_mismatch(path):
    ws.save({"key": jax.random.key(0, impl="rbg")}, path)
    assert ws.match({"key": jax.random.key(0, impl="unsafe_rbg")}, path).mismatched == ["key"]


def test_a_sharded_array_is_cast_shard_by_shard(path):
    values = np.arange(1200 * 1000, dtype=np.float32).reshape(1200, 1000)
    ws.save({"w": sharded(values, Spec("x", "y"))}, path)
    template = sharded(np.zeros_like(values, "bfloat16"), Spec(None, "x"))
    for restored in (ws.restore({"w": template}, path, cast=True), ws.load(path, dtype="bfloat16")):
        assert restored["w"].dtype == "bfloat16" and np.array_equal(restored["w"], values.astype("bfloat16"))


def linear(seed):
    return nnx.Linear(1, 1, use_bias=False, rngs=nnx.Rngs(seed))


def test_a_state_that_is_the_whole_template_stays_as_it_is(path):
    saved, student = linear(1), linear(2)
    ws.save(nnx.state(saved), path)
    assert ws.restore(nnx.state(student), path)["kernel"][...] == saved.kernel[...]
    assert student.kernel[...] == linear(2).kernel[...]


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("is_one_object", [True, False], ids=["one state", "one variable"])
def test_one_state_for_the_weights_and_for_their_average_is_refused(is_one_object, strict, path):
    ws.save({"params": nnx.state(linear(1)), "ema": nnx.state(linear(2))}, path)
    model = linear(3)
    params = nnx.state(model)
    with pytest.raises(ws.MismatchError, match="ema.* is one object with params.*Give each its own"):
        ws.restore({"params": params, "ema": params if is_one_object else nnx.state(model)}, path, strict=strict)
    assert model.kernel[...] == linear(3).kernel[...]


def test_a_state_inside_a_container_is_filled_in_place_and_its_clone_apart(path):
    ws.save({"params": nnx.state(linear(1)), "ema": nnx.state(linear(2))}, path)
    model = linear(3)
    average = nnx.clone(nnx.state(model))
    ws.restore({"params": nnx.state(model), "ema": average}, path)
    assert [model.kernel[...], average["kernel"][...]] == [linear(seed).kernel[...] for seed in (1, 2)]


def test_a_variable_that_two_layers_now_share_is_a_mismatch(path):
    ws.save(nnx.Sequential(linear(1), linear(2)), path)
    live = nnx.Sequential(linear(1), linear(2))
    live.layers[1].kernel = live.layers[0].kernel
    assert ws.match(live, path).mismatched == ["layers.1.kernel"]


def test_an_array_that_is_kept_on_the_host_comes_back_there(path):
    array = sharded(np.arange(16.0, dtype=np.float32).reshape(4, 4), Spec("x"))
    array = jax.device_put(array, array.sharding.with_memory_kind("pinned_host"))
    ws.save({"w": array}, path)
    restored = ws.restore({"w": array}, path)["w"]
    assert restored.sharding == array.sharding and np.array_equal(restored, array)
