"""Small files that ask for vast amounts of work."""

import gzip
import json
import pickle
import struct
import zipfile

import numpy as np
import pytest
import torch
import zstandard
from support import cli, examples, need

import warmstart as ws

COLLIDING = [at * (2**61 - 1) for at in range(1, 2000)]
MANY = 5_000_000


def in_torch_zip(path, pickled):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/data.pkl", pickled)


@pytest.mark.parametrize("opcode", [b"\x8f", b"N", b"(", b"]"])
def test_a_pickle_of_millions_of_objects_is_refused(path, opcode):
    in_torch_zip(path, b"\x80\x04](" + opcode * MANY + b"e.")
    with pytest.raises(ws.LimitError, match="far more objects"):
        ws.open(path)


def header_of(text):
    return struct.pack("<Q", len(text)) + text


BOMBS = {
    "safetensors": lambda: header_of(b'{"a":[' + b"[]," * MANY + b"[]]}"),
    "msgpack": lambda: b"\x81\xa1a\xdd" + struct.pack(">I", MANY) + b"\x80" * MANY,
    "gguf": lambda: b"GGUF" + struct.pack("<IQQQ1sIIQ", 3, 0, 1, 1, b"a", 9, 0, MANY) + bytes(MANY),
    "pickles": lambda: b"\x80\x02N." * MANY,
}


@pytest.mark.parametrize("kind", BOMBS)
def test_a_compressed_file_has_the_limits_of_its_own_size(path, kind):
    path.write_bytes(gzip.compress(BOMBS[kind](), 6))
    with pytest.raises(ws.LimitError, match="far more objects"):
        ws.open(path)


@pytest.mark.parametrize("kind", [dict.fromkeys, set, frozenset])
@pytest.mark.parametrize("save", [ws.save, lambda state, path: path.write_bytes(pickle.dumps(state))])
def test_keys_that_collide_are_refused_unless_the_limits_are_lifted(path, kind, save, monkeypatch):
    save({"keys": kind(COLLIDING)}, path)
    with pytest.raises(ws.LimitError, match="share a hash"):
        ws.open(path)
    monkeypatch.setenv("WARMSTART_LIMITS", "off")
    assert ws.load(path) == {"keys": kind(COLLIDING)}


def test_a_plain_pickle_of_many_small_values_is_within_the_limits(path):
    state = [[] for _ in range(300_000)]
    path.write_bytes(pickle.dumps(state))
    assert ws.load(path) == state


def test_wrappings_without_end_are_refused(path):
    data = pickle.dumps(1)
    for _ in range(6):
        data = zstandard.compress(data)
    path.write_bytes(data)
    with pytest.raises(ws.LimitError, match="times over"):
        ws.open(path)


@pytest.mark.parametrize("strides", [(0, 0, 0), (1, 1, 1)])
def test_a_vast_broadcast_is_listed_but_not_walked(path, strides):
    torch.save({"w": torch.ones(30_000).as_strided((10_000,) * 3, strides)}, path)
    assert cli("inspect", path)[0] == 0
    for command in (["inspect", "--stats", path], ["diff", path, path]):
        status, out, _ = cli(*command, "--json")
        assert (status, json.loads(out)["error"]) == (2, "LimitError")


def test_a_vast_number_of_absent_hdf5_chunks_is_refused(path):
    with need("h5py").File(path, "w") as file:
        file.create_dataset("a", (1 << 27,), "u1", chunks=(1,))
    with pytest.raises(ws.LimitError, match="far more objects"):
        ws.open(path)


def test_a_vast_number_of_absent_zarr_chunks_is_refused(tmp_path):
    examples.FOLDERS["T5X"](tmp_path)
    about = tmp_path / "target.w/.zarray"
    about.write_text(json.dumps(json.loads(about.read_text()) | {"shape": [1 << 13] * 2, "chunks": [1, 1]}))
    with pytest.raises(ws.LimitError, match="far more objects"):
        ws.open(tmp_path)


def test_many_small_chunks_that_are_stored_are_read(path):
    values = np.arange(10_000).reshape(100, 100)
    with need("h5py").File(path, "w") as file:
        file.create_dataset("a", data=values, chunks=(1, 1))
    assert np.array_equal(ws.load(path)["a"], values)
