"""Whatever the stock writer takes comes back through ours as it does through theirs."""

import collections
import dataclasses
import enum
import io
import pickle

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import warmstart as ws
import warmstart.dcp

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "error:warmstart")

Pair = collections.namedtuple("Pair", "left right")
Phase = enum.Enum("Phase", "WARM HOT")


@dataclasses.dataclass
class Config:
    rate: float


class Plain:
    def __init__(self, number):
        self.number, self.inner = number, [Config(number), torch.full((2,), number)]


class Slotted:
    __slots__ = ("number",)

    def __init__(self, number):
        self.number = number


class Custom(Slotted):
    def __getstate__(self):
        return [self.number]

    def __setstate__(self, state):
        (self.number,) = state


class Stateful(Plain):
    def state_dict(self):
        return {"number": self.number}

    def load_state_dict(self, state):
        self.number = state["number"]


VALUES = {
    "array": lambda n: np.arange(3) * n,
    "arrays": lambda n: [np.ones(2) * n, np.float32(n), np.array(["a" * n])],
    "tuple of tensors": lambda n: (torch.full((2,), n), n),
    "dict": lambda n: {"a": n, 2: {"b": torch.full((2,), n)}, (1, 2): None},
    "empty list": lambda n: [1] * (n - 1),
    "set": lambda n: {n},
    "bytes": lambda n: bytes([n]) * 100_000,
    "BytesIO": lambda n: io.BytesIO(bytes([n])),
    "named tuple": lambda n: Pair(n, "x"),
    "enum": Phase,
    "dataclass": Config,
    "object": Plain,
    "slots": Slotted,
    "setstate": Custom,
    "nested Stateful": lambda n: {"a": Stateful(n)},
    "module in a tuple": lambda n: (torch.nn.LayerNorm(n),),
    "function": lambda n: torch.nn.functional.relu,
}


def described(value):
    """Give what pickle sees of a value, without the identities of its parts."""
    if isinstance(value, (torch.Tensor, np.ndarray, np.generic)):
        return type(value), str(value.dtype), value.tolist()
    if isinstance(value, dict):
        return type(value), {key: described(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value), list(map(described, value))
    if isinstance(value, (Plain, torch.nn.Module)):
        return type(value), described(vars(value))
    return pickle.dumps(value)


def round_trip(make, writer, reader, folder, flattens):
    dcp.save({"x": make(1)}, storage_writer=writer(folder), planner=dcp.DefaultSavePlanner(flattens))
    planner = dcp.DefaultLoadPlanner(flattens, flatten_sharded_tensors=flattens)
    dcp.load(state := {"x": make(2)}, storage_reader=reader(folder), planner=planner)
    return described(state)


@pytest.mark.parametrize("value", VALUES)
@pytest.mark.parametrize("flattens", [True, False])
@pytest.mark.parametrize("writer", [ws.dcp.StorageWriter, dcp.FileSystemWriter])
def test_a_value_comes_back_as_from_the_stock_pair(value, flattens, writer, tmp_path):
    expected = round_trip(VALUES[value], dcp.FileSystemWriter, dcp.FileSystemReader, tmp_path / "stock", flattens)
    assert round_trip(VALUES[value], writer, ws.dcp.StorageReader, tmp_path / "ours", flattens) == expected


def test_a_class_that_the_live_state_lacks_is_never_built(tmp_path):
    dcp.save({"x": Custom(1)}, storage_writer=ws.dcp.StorageWriter(tmp_path))
    with pytest.warns(UserWarning, match="'x' comes back with an Opaque"):
        dcp.load(state := {"x": None}, storage_reader=ws.dcp.StorageReader(tmp_path))
    assert type(state["x"]) is ws.Opaque


def test_a_numpy_array_fills_a_live_tensor(path):
    ws.save({"x": np.arange(3.0)}, path)
    dcp.load({"x": (live := torch.zeros(3))}, storage_reader=ws.dcp.StorageReader(path))
    assert live.tolist() == [0, 1, 2]
