import collections
import dataclasses
import enum
import io
import itertools
import random
import typing

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same, raw, samples

import warmstart as ws

NAMES = """bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64 complex32 complex64
complex128 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2"""
TORCH_DTYPES = [getattr(torch, name) for name in NAMES.split() if hasattr(torch, name)]


@dataclasses.dataclass
class Config:
    lr: float
    weights: object = None


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    size: int


class Pair(typing.NamedTuple):
    left: object
    right: object


class Phase(enum.Enum):
    WARM = "warm"
    COLD = (1, 2)


@pytest.mark.parametrize("make", [samples.plain_values, samples.numpy_arrays, samples.torch_tensors])
def test_types_come_back_as_they_went_in(make, trip, both_paths):
    assert_same(trip(make()), make())


def test_containers_keep_their_settings(trip):
    loaded = trip({**samples.plain_values(), "module": torch.nn.BatchNorm1d(2)})
    assert loaded["default"].default_factory is list and loaded["deque"].maxlen == 5
    assert loaded["module"]._metadata == {"": {"version": 2}}


@pytest.mark.parametrize("dtype", TORCH_DTYPES, ids=str)
def test_every_torch_dtype_keeps_every_bit(dtype, trip, path):
    bits = torch.randint(0, 2 if dtype is torch.bool else 256, (3, 16), dtype=torch.uint8)
    loaded = trip({"x": bits.view(dtype)})["x"]
    assert loaded.dtype == dtype and torch.equal(loaded.view(torch.uint8), bits)
    assert safetensors.deserialize(path.read_bytes())[0][1]["data"] == bits.numpy().tobytes()
    assert ws.load(path, framework="numpy")["x"].tobytes() == bits.numpy().tobytes()


@pytest.mark.parametrize(
    "dtype",
    [
        ">f4",
        ">c16",
        ">M8[ms]",
        "m8[D]",
        "S5",
        ">U2",
        "V3",
        "g",
        ml_dtypes.bfloat16,
        ml_dtypes.int4,
        [("a", ">i2"), ("b", "u1")],
    ],
    ids=str,
)
@pytest.mark.parametrize("view", [lambda a: a, lambda a: a.T, lambda a: a[::-1, ::2], lambda a: a[0, 0, ...]])
def test_unusual_numpy_dtypes_keep_every_bit(dtype, view, trip):
    array = view(np.frombuffer(bytes(range(1, 7)) * 32, dtype, 12).reshape(3, 4))
    assert_same(trip(array), array)


def test_object_and_string_arrays_and_long_bytes(trip, path):
    state = {
        "o": np.array([[1, "a"], [None, (2,)]], object),
        "t": np.array(["x"], "T"),
        "blob": bytes(range(256)) * 999,
    }
    assert_same(trip(state), state)
    assert int.from_bytes(path.read_bytes()[:8], "little") < 4096


def test_a_packed_dtype_that_no_framework_has_lists_and_copies_as_bytes(path, tmp_path):
    header = b'{"w":{"dtype":"F6_E2M3","shape":[2,2],"data_offsets":[0,3]}}'
    path.write_bytes(len(header).to_bytes(8, "little") + header + b"abc")
    ws.convert(path, tmp_path / "ours")
    with ws.open(tmp_path / "ours") as opened:
        assert (opened.tensors["w"].shape, opened.tensors["w"].nbytes) == ((2, 2), 3)
        assert opened.read("w").tobytes() == b"abc"
    assert safetensors.deserialize((tmp_path / "ours").read_bytes()) == safetensors.deserialize(path.read_bytes())


def test_other_readers_see_values_whatever_the_layout(path):
    base = torch.randn(2, 3, 4, 5, dtype=torch.complex64)
    state = {
        "turned": base.real.clone().permute(3, 1, 0, 2),
        "last": base.imag.clone().contiguous(memory_format=torch.channels_last),
        "pointwise": torch.randn(4, 3, 1, 1).to(memory_format=torch.channels_last),
        "conj": base.clone().conj(),
        "neg": base.clone().conj().imag,
        "grad": torch.ones(2, requires_grad=True) * 2,
    }
    ws.save({**state, "big": np.arange(3, dtype=">i4")}, path)
    theirs, ours = safetensors.torch.load_file(path), ws.load(path)
    assert theirs.pop("big").tolist() == [0, 1, 2] and theirs.keys() == state.keys()
    for name, tensor in state.items():
        assert raw(theirs[name]) == raw(ours[name]) == raw(tensor)
        assert ours[name].stride() == tensor.stride() or name == "neg"


def test_tied_weights_are_stored_once_and_tied_again(trip, path):
    weight = torch.nn.Parameter(torch.randn(100, 100))
    loaded = trip({"embed": weight, "head": weight, "array": weight.detach().numpy()[3]})
    assert path.stat().st_size == 4096 + 40_000 and loaded["embed"] is loaded["head"]
    loaded["array"][0] = 5
    assert loaded["head"][3, 0] == 5


def test_views_write_only_their_own_bytes(trip, path):
    big = torch.empty(1 << 14, 1 << 14)
    big[:3, :8] = torch.arange(24.0).view(3, 8)
    tall = big[:: 1 << 13]
    tall[:, :8] = 1
    state = {
        "slice": big[1, :5],
        "a": tall[:, 0:2],
        "b": tall[:, 1:3],
        "c": tall[:, 4],
        "wide": big[2, :3].expand(10**6, 3),
    }
    loaded = trip(state)
    assert_same(loaded, state)
    assert path.stat().st_size < 4096 + 100 and loaded["wide"].stride() == (0, 1)
    loaded["a"][1, 1] = 7
    assert loaded["b"][1, 0] == 7 and loaded["c"].untyped_storage().nbytes() == 8


def test_names_that_would_collide_stay_distinct(trip, path):
    keys = ["a.b", 1, "1", "__metadata__", "\ud800", "", "a.b~2"]
    state = {"a": {"b": np.array(-1)}, **{key: np.array(at) for at, key in enumerate(keys)}}
    assert_same(trip(state), state)
    theirs = safetensors.numpy.load_file(path)
    assert len(theirs) == 8 and (theirs["a.b"], theirs["1"], theirs["a.b~2"]) == (0, 2, 6)


def test_a_bare_tensor_is_named_tensor(trip, path):
    assert trip(np.ones(2)).tolist() == [1, 1] and list(ws.open(path).tensors) == ["tensor"]


def test_generators_go_on_where_they_were(trip):
    kinds = [np.random.MT19937, np.random.PCG64, np.random.Philox, np.random.SFC64]
    state = [*(np.random.Generator(kind(3)) for kind in kinds), np.random.RandomState(4), random.Random(5)]
    twister = torch.Generator().manual_seed(6)
    for each in state:
        each.random()
    *loaded, loaded_twister = trip([*state, twister])
    assert [each.random() for each in loaded] == [each.random() for each in state]
    assert loaded[1].spawn(1)[0].random() == state[1].spawn(1)[0].random()
    assert torch.rand(1, generator=loaded_twister) == torch.rand(1, generator=twister)


def test_a_users_classes_load_as_opaque_and_restore_as_themselves(trip, path):
    state = {"c": Config(0.1, np.ones(2)), "f": Frozen(2), "p": Pair(1, [Phase.COLD]), "by": {Phase.WARM: 1}}
    loaded = trip(state)
    assert loaded["c"].type_name.endswith(".Config") and loaded["c"].state["weights"].tolist() == [1, 1]
    assert list(ws.open(path).tensors) == ["c.weights"]
    assert_same(trip(loaded), loaded)
    live = {"c": Config(0, np.zeros(2)), "f": Frozen(0), "p": Pair(0, []), "by": {Phase.COLD: 0}}
    config = live["c"]
    assert_same(ws.restore(live, path), state)
    assert live["c"] is config


def test_registered_types_load_as_themselves(trip):
    class Vocabulary:
        def __init__(self, counts):
            self.counts = counts

    @dataclasses.dataclass
    class Known:
        size: int

    ws.register_type(Vocabulary, "test.vocabulary", lambda value: {"counts": value.counts}, lambda s: Vocabulary(**s))
    ws.register_type(Known)
    loaded = trip([Vocabulary(np.arange(2)), Known(3)])
    assert loaded[0].counts.tolist() == [0, 1] and loaded[1] == Known(3)
    with pytest.raises(ValueError, match="already registered"):
        ws.register_type(Config, "test.vocabulary")


def test_register_type_as_a_decorator_leaves_the_class_in_place(trip):
    @ws.register_type
    @dataclasses.dataclass
    class Decorated:
        size: int

    assert trip([Decorated(3)]) == [Decorated(3)]


def cyclic():
    loop = []
    loop.append(loop)
    return loop


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (print, "register_type"),
        (cyclic(), "cycle"),
        (torch.empty(1, device="meta"), "meta"),
        (collections.defaultdict(lambda: 0), "factory"),
        ({torch.ones(1): 1}, "key"),
        (np.ma.masked_array([1]), "mask"),
    ],
)
def test_anything_else_is_refused_with_its_path_before_a_byte_is_written(value, words, path):
    with pytest.raises(ws.UnsupportedError, match=rf"'config\.1.*{words}"):
        ws.save({"config": [0, value]}, path)
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: {"k": x}, lambda x: collections.OrderedDict({1: x}), Config])
def test_depth_is_limited_on_both_sides_of_the_limit(wrap, trip, path):
    state = np.ones(1)
    for _ in range(190):
        state = wrap(state)
    trip(state)
    ws.restore(state, path)
    for _ in range(20):
        state = wrap(state)
    with pytest.raises(ws.LimitError):
        ws.save(state, path)


@st.composite
def views(draw, bases):
    array = draw(st.sampled_from(bases))
    for _ in range(draw(st.integers(0, 3))):
        step = draw(st.sampled_from(["slice", "turn", "expand", "retype", "pick"]))
        if step == "slice":
            array = array[(*(draw(st.slices(size)) for size in array.shape), ...)]
        elif step == "turn":
            array = array.transpose(draw(st.permutations(range(array.ndim))))
        elif step == "expand":
            array = np.lib.stride_tricks.as_strided(array, (2, *array.shape), (0, *array.strides))
        elif step == "pick" and array.ndim and len(array):
            array = array[draw(st.integers(0, len(array) - 1)), ...]
        elif array.ndim and array.flags.c_contiguous:
            array = array.view(np.uint8)
    as_torch = draw(st.booleans()) and min(array.strides, default=0) >= 0
    return torch.from_numpy(array) if as_torch else array


@given(st.data())
@settings(max_examples=200)
def test_trees_of_overlapping_views_round_trip(data):
    bases = [np.arange(60, dtype=np.float32).reshape(3, 4, 5), np.arange(24, dtype=np.int16).reshape(4, 6)]
    leaves = data.draw(st.lists(views(bases), min_size=1, max_size=6))
    tree = data.draw(
        st.recursive(
            st.sampled_from(leaves) | st.integers() | st.floats() | st.text(max_size=2),
            lambda inner: (
                st.lists(inner)
                | st.tuples(inner)
                | st.dictionaries(st.text("a.", max_size=3) | st.integers(0, 2), inner)
            ),
            max_leaves=5,
        )
    )
    state, file = {"tree": tree, "leaves": leaves}, io.BytesIO()
    ws.save(state, file)
    loaded = ws.load(io.BytesIO(file.getvalue()))
    assert_same(loaded, state)
    for i, j in itertools.combinations(range(len(leaves)), 2):
        before, after = (
            np.shares_memory(np.asarray(each[i]), np.asarray(each[j])) for each in (leaves, loaded["leaves"])
        )
        assert before == after
    blanks = [np.zeros(leaf.shape[::-1], np.asarray(leaf).dtype).T for leaf in leaves]
    ws.restore(blanks, io.BytesIO(file.getvalue()), at="leaves")
    entries = dict(safetensors.deserialize(file.getvalue()))
    for at, leaf in enumerate(map(np.asarray, leaves)):
        assert blanks[at].tobytes() == leaf.tobytes() == entries.get(f"leaves.{at}", {"data": leaf.tobytes()})["data"]
    as_torch, copy = ws.load(io.BytesIO(file.getvalue()), framework="torch")["leaves"], io.BytesIO()
    assert [raw(tensor) for tensor in as_torch] == [np.asarray(leaf).tobytes() for leaf in leaves]
    ws.convert(io.BytesIO(file.getvalue()), copy)
    assert_same(ws.load(io.BytesIO(copy.getvalue())), state)
