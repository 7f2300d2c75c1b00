"""Orbax, Flax, equinox and pickled JAX arrays, against what their own libraries were given."""

import json
import pickle
import shutil

import numpy as np
import pytest
from support import assert_same, need

import warmstart as ws

pytestmark = pytest.mark.filterwarnings("error:warmstart")
jax, optax, ocp = need("jax"), need("optax"), need("orbax.checkpoint")
equinox, serialization = need("equinox"), need("flax.serialization")
jnp = jax.numpy


def on_mesh(array, *axes):
    mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 2), ("x", "y"))
    return jax.device_put(array, jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*axes)))


def state_of(seed):
    rng = np.random.default_rng(seed)
    params = {
        "large": on_mesh(rng.random((1200, 1000), np.float32), "x", "y"),
        "rows": on_mesh(rng.random((8, 3)).astype(jnp.bfloat16), "x"),
        "layers": [jnp.array(rng.integers(9, size=3), jnp.int8), jnp.zeros(2)],
    }
    optim = optax.adamw(0.1).init({"w": jnp.ones(2)})
    optim = jax.tree.map(lambda leaf: leaf + seed, optim)
    return {"params": params, "optim": optim, "step": seed, "rate": seed / 3, "host": rng.random(3), "none": None}


def leaves(tree):
    return [np.asarray(leaf) for leaf in jax.tree.leaves(tree)]


@pytest.mark.parametrize("ocdbt", [True, False])
@pytest.mark.parametrize("zarr3", [True, False])
@pytest.mark.parametrize("compression", [True, False])
def test_an_orbax_tree_restores_from_any_layout(tmp_path, ocdbt, zarr3, compression):
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=ocdbt, use_zarr3=zarr3, use_compression=compression)
    ocp.Checkpointer(handler).save(tmp_path / "tree", state_of(1))
    assert_same(leaves(ws.restore(state_of(2), tmp_path / "tree")), leaves(state_of(1)))
    ws.convert(tmp_path / "tree", tmp_path / "ours")
    assert_same(leaves(ws.restore(state_of(2), tmp_path / "ours")), leaves(state_of(1)))


@pytest.fixture(scope="module")
def managed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manager")
    with ocp.CheckpointManager(folder) as manager:
        for step in (9, 10):
            state = {**state_of(step), "key": jax.random.key(step, impl="rbg"), "name": "é"}
            items = {"state": ocp.args.PyTreeSave(state), "data": ocp.args.JsonSave({"at": step})}
            manager.save(step, args=ocp.args.Composite(**items))
    return folder


def test_a_managers_folder_stands_for_its_newest_finished_step(managed, tmp_path):
    folder = shutil.copytree(managed, tmp_path / "copy")
    shutil.copytree(folder / "9", folder / "11.orbax-checkpoint-tmp")
    with ws.open(folder) as checkpoint:
        assert (checkpoint.details["step"], checkpoint.values["step"], checkpoint.values["name"]) == (10, 10, "é")
        assert checkpoint.metadata == {"data": '{"at": 10}'}


def test_a_key_comes_back_as_its_kind(managed):
    assert ws.load(managed)["key"] == jax.random.key(10, impl="rbg")


def test_slices_of_a_sharded_array_are_read_in_any_order(managed):
    whole = np.asarray(state_of(10)["params"]["large"])
    with ws.open(managed) as checkpoint:
        for index in (np.s_[900:, 400:700], np.s_[:5], np.s_[::-7, 3]):
            assert np.array_equal(checkpoint.read("params.large", index), whole[index])


def test_orbax_opens_inside_an_archive(managed, tmp_path):
    archive = shutil.make_archive(tmp_path / "packed", "tar", managed, "10")
    assert_same(leaves(ws.load(archive, at="params")), leaves(state_of(10)["params"]))


@pytest.mark.parametrize("chunk", ["params.large/1.1", "params.rows/1.0"])
@pytest.mark.parametrize("harm", ["lost", "cut"])
def test_a_harmed_chunk_is_an_error_and_never_zeros(tmp_path, chunk, harm):
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False)).save(tmp_path / "tree", state_of(1))
    file = tmp_path / "tree" / chunk
    file.unlink() if harm == "lost" else file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(ws.CorruptError, match=chunk.partition("/")[0]):
        ws.load(tmp_path / "tree")


def test_flax_msgpack_gives_flaxs_values(path, monkeypatch):
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 1_000_004)
    values = {"z": 1 + 2j, "scalar": np.float32(1.5), "text": "é" * 40, "raw": b"x", "ints": [-1, -200, 2**63, 70000]}
    path.write_bytes(serialization.to_bytes({**state_of(3), **values}))
    assert_same(ws.load(path), serialization.msgpack_restore(path.read_bytes()))


def test_flax_msgpack_restores_into_the_state_that_made_it(path):
    path.write_bytes(serialization.to_bytes(state_of(3)))
    assert_same(leaves(ws.restore(state_of(4), path)), leaves(state_of(3)))


def mlp(seed):
    return equinox.nn.MLP(2, 3, 4, 2, key=jax.random.key(seed), dtype=jnp.bfloat16)


@pytest.mark.parametrize("first_line", [b"", b'{"width": 4}\n'])
def test_an_equinox_file_is_the_list_of_its_leaves(path, first_line):
    with path.open("wb") as file:
        file.write(first_line)
        equinox.tree_serialise_leaves(file, mlp(0))
    assert_same(ws.load(path), leaves(equinox.filter(mlp(0), equinox.is_array)))


def test_pickled_jax_arrays_are_tensors(path):
    state = {"w": jnp.arange(6, dtype=jnp.bfloat16).reshape(2, 3), "weak": jnp.asarray(1.0)}
    path.write_bytes(pickle.dumps(state))
    tree = ws.load(path)
    assert_same(leaves(tree), leaves(state))
    assert isinstance(tree["w"], jax.Array) and tree["weak"].weak_type


def save_with(library, state, path):
    if library == "flax":
        path.write_bytes(serialization.to_bytes(state))
    else:
        ocp.PyTreeCheckpointer().save(path, state)


@pytest.mark.parametrize("library", ["flax", "orbax"])
@pytest.mark.parametrize("is_converted", [False, True])
def test_the_state_tells_the_types_that_the_format_lost(tmp_path, library, is_converted):
    def state(n):
        return {
            "w": np.ones(1) * n,
            "losses": [0.5] * n,
            "shapes": [(n, 4)],
            "names": dict.fromkeys(range(n), "a"),
            "no": [],
        }

    save_with(library, state(2), source := tmp_path / "theirs")
    if is_converted:
        ws.convert(source, source := tmp_path / "ours")
    assert_same(ws.restore(state(1), source), state(2))


@pytest.mark.parametrize("library", ["flax", "orbax"])
def test_an_empty_key_is_a_key(tmp_path, library):
    save_with(library, {"": np.ones(2), "a": np.zeros(2)}, tmp_path / "theirs")
    assert_same(ws.load(tmp_path / "theirs"), {"": np.ones(2), "a": np.zeros(2)})


@pytest.mark.parametrize("is_pure", [False, True])
def test_an_nnx_model_is_restored_from_its_state(tmp_path, is_pure):
    nnx = need("flax.nnx")
    saved, live = (nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(seed))) for seed in (0, 1))
    save_with("orbax", nnx.to_pure_dict(nnx.state(saved)) if is_pure else nnx.state(saved), tmp_path / "theirs")
    ws.restore(live, tmp_path / "theirs")
    assert_same(leaves(nnx.state(live)), leaves(nnx.state(saved)))


@pytest.mark.parametrize(
    "make",
    [
        lambda seed: (mlp(seed), equinox.nn.Dropout(seed / 4), {"step": seed, "name": "a"}),
        lambda seed: equinox.nn.Embedding(3, 2, key=jax.random.key(seed)),
    ],
)
def test_an_equinox_file_restores_into_its_model(path, make):
    equinox.tree_serialise_leaves(path, make(1))
    assert equinox.tree_equal(ws.restore(make(2), path), equinox.tree_deserialise_leaves(path, make(2)), typematch=True)


def test_an_equinox_file_of_another_model_is_refused(path):
    equinox.tree_serialise_leaves(path, mlp(0))
    with pytest.raises(ws.MismatchError, match="6 leaves"):
        ws.restore(equinox.nn.Linear(2, 4, key=jax.random.key(0)), path)


def test_a_vast_chunk_of_a_small_array_is_refused(tmp_path):
    ocp.PyTreeCheckpointer(use_ocdbt=False).save(tmp_path / "tree", {"w": np.ones(3)})
    about = tmp_path / "tree/w/.zarray"
    about.write_text(json.dumps({**json.loads(about.read_text()), "chunks": [2**40]}))
    with pytest.raises(ws.LimitError, match="unpacks"):
        ws.open(tmp_path / "tree")


def test_optaxs_empty_states_come_back_from_orbax(tmp_path):
    state = need("optax").adamw(1e-3).init({"w": np.ones(2, "f4")})
    save_with("orbax", {"opt": state}, tmp_path / "theirs")
    assert_same(ws.restore({"opt": state}, tmp_path / "theirs")["opt"][1:], state[1:])
