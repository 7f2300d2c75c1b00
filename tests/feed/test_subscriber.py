import concurrent.futures
import shutil

import ml_dtypes
import numpy as np
import pytest
import torch
from support import assert_same, flip, need
from support.feeds import blank, file_of, publish, weights

import warmstart as ws
from warmstart.core.dtype import BY_NAME

pytestmark = pytest.mark.filterwarnings("error:warmstart")


def without_full_versions(feed):
    """Whatever is updated afterwards has been given deltas alone."""
    for path in feed.glob("*/*.safetensors"):
        path.unlink()


def joined(feed, state=None, **options):
    subscriber = ws.Subscriber(feed, blank() if state is None else state, **options)
    subscriber.update()
    return subscriber


def test_it_follows_a_feed_in_any_store_in_place(root, every_core):
    subscriber = ws.Subscriber(feed := f"{root}/feed", state := blank())
    large = state["large"]
    assert subscriber.update() is None and subscriber.version is None
    for versions in ([0, 1], [2], [3, 4, 5]):
        publish(feed, versions)
        assert subscriber.update() == subscriber.version == versions[-1]
        assert_same(state, weights(versions[-1]))
        assert subscriber.update() is None and state["large"] is large


def test_it_goes_past_a_full_version_by_deltas(tmp_path):
    publish(tmp_path, [0])
    subscriber = joined(tmp_path)
    publish(tmp_path, range(1, 6), full_every=2)
    without_full_versions(tmp_path)
    assert subscriber.update() == 5
    assert_same(subscriber.state, weights(5))


def test_it_takes_a_full_version_where_that_is_cheaper(tmp_path):
    rng, state = np.random.default_rng(0), {"w": np.zeros(50_000)}
    subscriber = ws.Subscriber(tmp_path, {"w": np.ones(50_000)})
    with ws.Publisher(tmp_path, state, full_every=5) as publisher:
        publisher.publish(0)
        subscriber.update()
        for version in range(1, 6):
            state["w"][:] = rng.random(50_000)
            publisher.publish(version)
    file_of(tmp_path, 1).unlink()
    assert subscriber.update() == 5
    assert_same(subscriber.state, state)


def test_a_named_version_may_be_an_earlier_one(tmp_path):
    publish(tmp_path, range(4))
    subscriber = joined(tmp_path)
    assert subscriber.update(1) == 1 and subscriber.update(1) is None
    assert_same(subscriber.state, weights(1))
    with pytest.raises(FileNotFoundError):
        subscriber.update(9)


HARMS = {
    "codes": lambda feed: flip(file_of(feed, 2), 20),
    "trailer": lambda feed: flip(file_of(feed, 2), -30),
    "index": lambda feed: flip(file_of(feed, 2, ".index"), 30),
    "no file": lambda feed: file_of(feed, 2).unlink(),
    "no version": lambda feed: shutil.rmtree(feed / "version-000002"),
}


@pytest.mark.parametrize("harm", HARMS)
def test_past_a_damaged_delta_it_goes_by_a_full_version(harm, tmp_path):
    publish(tmp_path, [0])
    subscriber = joined(tmp_path)
    publish(tmp_path, range(1, 5), full_every=3)
    HARMS[harm](tmp_path)
    with pytest.warns(UserWarning, match="another route.*version-000002"):
        assert subscriber.update() == 4
    assert_same(subscriber.state, weights(4))


@pytest.mark.parametrize("harm", HARMS)
def test_with_no_way_round_the_damage_it_stops_at_a_whole_version(harm, tmp_path):
    publish(tmp_path, [0])
    subscriber = joined(tmp_path)
    publish(tmp_path, range(1, 4))
    HARMS[harm](tmp_path)
    for _ in range(2):
        with pytest.raises(ws.CorruptError, match="version 3 cannot be reached, and the state holds version 1"):
            subscriber.update()
        assert subscriber.version == 1
    with pytest.raises(ws.CorruptError, match="version-000002"):
        subscriber.update(3)
    assert_same(subscriber.state, weights(1))


def test_a_damaged_full_version_does_not_cost_the_one_that_it_holds(tmp_path):
    publish(tmp_path, range(3))
    subscriber = joined(tmp_path)
    flip(file_of(tmp_path, 0, ".safetensors"), -1000)
    with pytest.raises(ws.CorruptError) as raised:
        subscriber.update(1)
    assert subscriber.version == 2 and "no whole version" not in str(raised.value)
    assert_same(subscriber.state, weights(2))


@pytest.mark.parametrize("version", [None, 1])
@pytest.mark.parametrize("name", ["large", "frozen"])
def test_a_state_that_has_drifted_goes_back_to_a_full_version(name, version, tmp_path):
    publish(tmp_path, range(2))
    subscriber = joined(tmp_path)
    publish(tmp_path, [2])
    subscriber.state[name].flat[7] += 1
    with pytest.warns(UserWarning, match=f"drifted.*{name}"):
        assert subscriber.update(version) == (version or 2)
    assert_same(subscriber.state, weights(version or 2))


def test_an_error_says_when_the_state_is_no_whole_version(tmp_path):
    publish(tmp_path, [0])
    flip(file_of(tmp_path, 0, ".safetensors"), -1000)
    with pytest.raises(ws.CorruptError, match="no whole version"):
        (subscriber := ws.Subscriber(tmp_path, blank())).update()
    assert subscriber.version is None


def test_a_state_that_does_not_fit_is_left_alone(tmp_path):
    publish(tmp_path, [0])
    with pytest.raises(ws.MismatchError):
        joined(tmp_path, state := blank() | {"more": np.ones(1)})
    assert not state["large"].any()


def test_it_may_take_a_part_under_other_names_and_still_notices_drift(tmp_path):
    publish(tmp_path, [0])
    subscriber = joined(tmp_path, {"w": blank()["small"]}, rename={"small": "w"}, ignore=["large", "frozen", "version"])
    publish(tmp_path, [1])
    subscriber.state["w"][5] = 9
    with pytest.warns(UserWarning, match="drifted"):
        subscriber.update()
    publish(tmp_path, [2])
    without_full_versions(tmp_path)
    subscriber.update()
    assert_same(subscriber.state, {"w": weights(2)["small"]})


def follow(tmp_path, source, live, change, *, by_deltas=True, **options):
    subscriber = ws.Subscriber(tmp_path, live, **options)
    with ws.Publisher(tmp_path, source) as publisher:
        for version in range(4):
            change()
            publisher.publish(version)
            if version != 2:
                assert subscriber.update() == version
            if by_deltas:
                without_full_versions(tmp_path)
    return subscriber.state


def test_every_dtype_and_every_bit_pattern_survives(tmp_path, every_core):
    kinds = [getattr(ml_dtypes, name, name) for name in BY_NAME if hasattr(ml_dtypes, name) or hasattr(np, name)]
    kinds += ["datetime64[s]", "S3", ">f4", [("a", "u1"), ("b", "u2")]]
    source, live = ({str(at): np.zeros(301, kind) for at, kind in enumerate(kinds)} for _ in range(2))
    rng = np.random.default_rng(0)

    def change():
        for array in source.values():
            array.view(np.uint8)[rng.integers(array.nbytes, size=30)] = rng.integers(
                2 if array.dtype == bool else 256, size=30
            )
        source[str(kinds.index("float32"))][:3] = rng.permutation([np.nan, -0.0, 0.0])

    assert len(kinds) > 30
    assert_same(follow(tmp_path, source, live, change), source)


def test_tied_weights_get_each_delta_once_and_untied_ones_get_it_too(tmp_path):
    shared, tied = torch.zeros(70, 9), torch.zeros(70, 9)
    live = follow(tmp_path, dict.fromkeys("abc", shared), {"a": tied, "b": tied, "c": tied.clone()}, shared[3].normal_)
    assert_same(live, dict.fromkeys("abc", shared))


def test_views_that_overlap_come_out_right(tmp_path):
    def views():
        flat = torch.zeros(100)
        return {"flat": flat, "part": flat[10:30].view(4, 5), "wide": torch.zeros(3).expand(2, 3)}

    source = views()
    with pytest.warns(UserWarning, match="cannot take a delta"):
        assert_same(follow(tmp_path, source, views(), source["flat"].normal_, by_deltas=False), source)


def test_strided_tensors_and_other_dtypes_are_updated(tmp_path):
    source = {"w": torch.zeros(700, 300), "cast": torch.zeros(5)}
    live = {"w": torch.zeros(300, 700).T, "cast": torch.zeros(5, dtype=torch.float64)}
    follow(
        tmp_path, source, live, lambda: [each[::3].normal_() for each in source.values()], by_deltas=False, cast=True
    )
    assert_same(live, {"w": source["w"], "cast": source["cast"].double()})


def test_jax_arrays_are_replaced_by_deltas(tmp_path):
    jax = need("jax")
    source = {"w": np.zeros((8, 6), np.float32)}
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "x"), jax.sharding.PartitionSpec("x"))
    live = follow(
        tmp_path, source, jax.device_put(source, sharding, may_alias=False), lambda: source["w"][::3].__iadd__(0.1)
    )
    assert live["w"].sharding == sharding and np.array_equal(live["w"], source["w"])


def test_an_opencl_buffer_is_updated_where_it_is(tmp_path, queue):
    source = {"w": np.zeros(700_000, np.float32)}
    live = {"w": need("pyopencl.array").zeros(queue, 700_000, np.float32)}
    buffer = live["w"].data
    follow(tmp_path, source, live, lambda: source["w"][::50].__iadd__(0.1))
    assert live["w"].data is buffer and np.array_equal(live["w"].get(), source["w"])


@pytest.mark.parametrize("state", [None, blank()], ids=["alone", "with a state"])
def test_changes_yields_what_has_changed_and_makes_up_for_an_early_stop(state, tmp_path):
    subscriber = ws.Subscriber(tmp_path, state)
    assert not list(subscriber.changes())
    publish(tmp_path, [0])
    first = dict(subscriber.changes())
    publish(tmp_path, [1])
    without_full_versions(tmp_path)
    next(subscriber.changes())
    assert_same(dict(subscriber.changes()), {name: weights(1)[name] for name in ("large", "small")})
    assert_same(first, {name: weights(0)[name] for name in ("large", "small", "frozen")})
    assert subscriber.version == 1 and not list(subscriber.changes())


def test_changes_follows_a_change_of_shape(tmp_path):
    subscriber = ws.Subscriber(tmp_path)
    for version, state in enumerate([{"a": np.ones(2)}, {"a": np.ones(3), "b": np.ones(1)}, {"b": np.ones(1)}]):
        with ws.Publisher(tmp_path, state) as publisher:
            publisher.publish(version)
        assert_same(dict(subscriber.changes()), state)


def test_threads_that_update_at_once_take_turns(tmp_path):
    subscriber = ws.Subscriber(tmp_path, blank())
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        for version in range(10):
            publish(tmp_path, [version])
            assert list(pool.map(subscriber.update, [None] * 3)).count(version) == 1
            assert_same(subscriber.state, weights(version))


def two_layers(*, tied=False):
    model = torch.nn.Sequential(torch.nn.Linear(9, 9), torch.nn.Linear(9, 9))
    model[1].weight = model[0 if tied else 1].weight
    return model


def publish_once(feed, state, version):
    with ws.Publisher(feed, state) as publisher:
        publisher.publish(version)


def test_a_tie_that_the_publisher_does_not_have_is_refused_once_the_values_differ(tmp_path):
    (source := two_layers())[1].weight.data.copy_(source[0].weight)
    publish_once(tmp_path, source, 0)
    subscriber = joined(tmp_path, two_layers(tied=True))
    source[1].weight.data += 1
    publish_once(tmp_path, source, 1)
    for each in (subscriber, ws.Subscriber(tmp_path, two_layers(tied=True))):
        with pytest.raises(ws.MismatchError, match="0.weight and 1.weight"):
            each.update()
    assert subscriber.version == 0


@pytest.mark.parametrize("kind", ["cast", "hooked"])
def test_tensors_that_take_no_delta_are_named_checked_for_drift_and_not_lost_to_damage(kind, tmp_path):
    live = two_layers().double() if kind == "cast" else two_layers()
    if kind == "hooked":
        live.register_load_state_dict_pre_hook(lambda *args: None)
    publish_once(tmp_path, source := two_layers(), 0)
    subscriber = joined(tmp_path, live, cast=True)
    publish_once(tmp_path, source, 1)
    with pytest.warns(UserWarning, match="cannot take a delta"):
        subscriber.update()
    live[0].weight.data.zero_()
    with pytest.warns(UserWarning, match="drifted.*0.weight"):
        subscriber.update(1)
    publish_once(tmp_path, two_layers(), 2)
    flip(file_of(tmp_path, 0, ".safetensors"), -1)
    with pytest.raises(ws.CorruptError, match="holds version 1"):
        subscriber.update()
    assert torch.equal(live[0].weight.float(), source[0].weight)


def test_an_nnx_state_follows_by_deltas(tmp_path):
    nnx = need("flax.nnx")
    source, live = (nnx.state(nnx.Linear(3, 3, rngs=nnx.Rngs(seed))) for seed in range(2))
    state = follow(tmp_path, source, live, lambda: source["kernel"].set_value(source["kernel"][...] + 1))
    assert np.array_equal(state["kernel"][...], source["kernel"][...])


def test_a_file_that_arrives_late_is_taken_when_it_has(tmp_path):
    publish(tmp_path, [0])
    (shard := file_of(tmp_path, 0, ".safetensors")).rename(tmp_path / "on its way")
    with pytest.raises(ws.CorruptError, match="missing"):
        (subscriber := ws.Subscriber(tmp_path, blank())).update()
    (tmp_path / "on its way").rename(shard)
    assert subscriber.update() == 0


def test_another_state_starts_from_nothing(tmp_path):
    publish(tmp_path, [1])
    (subscriber := joined(tmp_path)).state = blank()
    assert subscriber.version is None and subscriber.update() == 1
    assert_same(subscriber.state, weights(1))


def test_a_checkpoint_is_not_taken_for_an_empty_feed(tmp_path):
    publish(tmp_path, [1])
    with pytest.raises(ws.FormatError, match="not a feed"):
        joined(tmp_path / "version-000001")


def test_changes_ends_at_one_version_though_an_update_comes_between(tmp_path):
    publish(tmp_path, [0])
    changes = (subscriber := ws.Subscriber(tmp_path)).changes()
    served = dict([next(changes), next(changes)])
    publish(tmp_path, [1])
    subscriber.update()
    served.update(changes)
    assert_same(served, {name: weights(1)[name] for name in served})


def test_changes_gives_what_a_bare_model_loads(tmp_path):
    quantization = need("torchao.quantization")
    source, live = two_layers(), two_layers()
    for model in (source, live):
        quantization.quantize_(model[0], quantization.Int8WeightOnlyConfig())
    subscriber = ws.Subscriber(tmp_path)
    for version in range(2):
        source[1].bias.data += 1
        publish_once(tmp_path, torch.compile(source, backend="eager"), version)
        assert not live.load_state_dict(dict(subscriber.changes()), strict=not version).unexpected_keys
        assert torch.equal(live(torch.ones(1, 9)), source(torch.ones(1, 9)))
