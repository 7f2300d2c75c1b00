import io
import itertools
import json
import os
import pathlib
import shutil

import numpy as np
import pytest
import safetensors.numpy
import torch
import xxhash
from golden import make
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same, flip, need, samples

import warmstart as ws
from warmstart.memory.checksums import BlockHasher

GOLDEN = pathlib.Path(make.__file__).parent / "v1"
SMALL = {"w": np.arange(6, dtype=np.float32), "n": np.arange(3, dtype=np.uint8), "step": 3}


def saved(state, **options):
    file = io.BytesIO()
    ws.save(state, file, **options)
    return file.getvalue()


@pytest.mark.parametrize("compress", [False, True])
def test_every_flipped_byte_and_every_cut_is_an_error(compress):
    data = saved(SMALL, compress=compress)
    for at in range(len(data)):
        masks = (1, 2, 4, 8, 16, 32, 64, 128, 255) if at < 700 or at > len(data) - 40 else (1 << at % 8,)
        for damaged in (data[:at], *(data[:at] + bytes([data[at] ^ mask]) + data[at + 1 :] for mask in masks)):
            with pytest.raises(ws.Error) as caught:
                ws.load(io.BytesIO(damaged))
            assert "another tool" not in str(caught.value)


def test_every_flipped_byte_of_a_folders_index_is_an_error_or_harmless(tmp_path):
    ws.save(SMALL, tmp_path, shard_bytes=8)
    index = tmp_path / "model.safetensors.index.json"
    for at in range(index.stat().st_size):
        flip(index, at, 1 << at % 8)
        try:
            assert_same(ws.load(tmp_path), SMALL)
        except ws.Error as error:
            assert isinstance(error, ws.CorruptError)
        flip(index, at, 1 << at % 8)


def test_the_same_state_gives_the_same_bytes(path, both_paths):
    state = {**make.state(), "large": np.arange(3_000_000, dtype=np.float32)}
    for compress in (False, True):
        ws.save(state, path, compress=compress)
        assert path.read_bytes() == saved(state, compress=compress)


def test_weights_start_on_cache_lines_and_writes_on_round_offsets(path, monkeypatch):
    state = {name: [np.float32(1)[...], np.arange(1_100_000, dtype=np.float32), np.ones(3, bool)] for name in "abc"}
    offsets, write = [], os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda *args: (offsets.append(args[2]), write(*args))[1])
    ws.save(state, path)
    assert {4 << 20, 8 << 20, 12 << 20} <= set(offsets)
    assert [part[1].ctypes.data % 64 for part in ws.load(path, mmap=True).values()] == [0, 0, 0]


@given(st.binary(max_size=100), st.integers(1, 8), st.integers(0, 20), st.randoms())
def test_blocks_hash_alike_however_the_runs_are_cut_and_ordered(data, block_bytes, first_cut, rng):
    cuts = sorted({0, *range(first_cut, len(data), 3 * block_bytes), len(data)})
    hasher = BlockHasher(len(data), block_bytes)
    for start, stop in rng.sample(list(itertools.pairwise(cuts)), len(cuts) - 1):
        hasher.add(start, memoryview(data)[start:stop])
    blocks = [data[at : at + block_bytes] for at in range(0, len(data), block_bytes)]
    assert hasher.digests == list(map(xxhash.xxh3_64_intdigest, blocks))


def test_a_second_reader_can_be_written_from_the_format_page():
    data = (GOLDEN / "state.safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    ours = header.pop("__metadata__")
    size = int(ours["warmstart.block_bytes"])
    assert start % 4096 == 0
    assert ours["warmstart.header_xxh3"] == xxhash.xxh3_64_hexdigest(data[:50] + data[66:start])
    assert ours["warmstart.blocks_xxh3"] == "".join(
        xxhash.xxh3_64_hexdigest(data[at : at + size]) for at in range(start, len(data), size)
    )
    tag, _, note = json.loads(ours["warmstart.manifest"])["tree"]["numpy"]["row"]
    at = start + header[note["entry"]]["data_offsets"][0] + note["offset"]
    assert tag == "tensor" and np.frombuffer(data, note["dtype"], note["shape"][0], at).tolist() == [6, 7, 8, 9, 10, 11]
    for entry in header.values():
        assert entry["data_offsets"][0] % (int("".join(filter(str.isdigit, entry["dtype"])) or 8) // 8) == 0


@pytest.mark.parametrize("name", ["state.safetensors", "compressed.safetensors", "folder"])
def test_golden_files_open_whole(name):
    assert_same(ws.load(GOLDEN / name), make.state())


def test_golden_runs_and_ranks_open_whole():
    job = make.job()
    assert ws.open(GOLDEN / "run/step-000007").details["metrics"] == {"loss": 0.25}
    job["optim"].step()
    ws.restore(job, GOLDEN / "run/step-000007")
    assert job["model"].bias.tolist() == [0.75, 0.75]
    assert job["optim"].state[job["model"].bias]["momentum_buffer"].tolist() == [0.5, 0.5]
    with pytest.warns(UserWarning, match="rank 0's"):
        loaded = ws.load(GOLDEN / "ranks")
    assert_same(loaded, {"sharded": torch.arange(15.0).reshape(5, 3), "same": torch.ones(2), "own": torch.tensor([0])})


def test_the_golden_run_goes_on(tmp_path):
    shutil.copytree(GOLDEN / "run", tmp_path / "run")
    with ws.Run(tmp_path / "run", job := make.job(), keep=ws.keep.last(1)) as run:
        job["optim"].step()
        run.save(run.resume() + 1)
    assert run.folders() == {"step-000008": "committed"}
    assert_same(ws.load(run.path(8)), ws.load(GOLDEN / "run"))
    assert '"warmstart.version": "1"' in (tmp_path / "run/step-000008/model.safetensors.index.json").read_text()


def test_the_golden_folder_of_version_2_opens_whole():
    with pytest.warns(UserWarning, match="rank 0's"):
        loaded = ws.load(GOLDEN / "../v2/stages")
    assert_same(loaded, {"sharded": torch.arange(15.0).reshape(5, 3), "stage": torch.zeros(2)})


def test_the_golden_jax_file_opens_whole():
    jax, loaded = need("jax"), ws.load(GOLDEN / "jax.safetensors")
    assert loaded["rate"] == 0.5 and loaded["rate"].weak_type and loaded["key"] == jax.random.key(7)
    assert loaded["half"].dtype == "bfloat16" and loaded["half"].tolist() == [0, 1, 2]


def test_the_golden_run_with_objects_opens_whole():
    need("torchao")
    state = ws.restore(make.with_objects(0), GOLDEN / "objects")
    assert state["config"] == make.with_objects(1)["config"]
    for moment in (state["moment"], ws.load(GOLDEN / "objects")["moment"]):
        assert (moment.codes.tolist(), moment.scale.tolist(), moment.signed) == ([1] * 4, [0.5], True)
    assert ws.open(GOLDEN / "objects").details["config"] == {"optim": {"lr": 0.25}}


def test_a_newer_version_asks_for_an_upgrade():
    data = bytearray(saved(SMALL).replace(b'version":"1"', b'version":"2"'))
    data[50:66] = xxhash.xxh3_64_hexdigest(data[:50] + data[66:4096]).encode()
    with pytest.raises(ws.UnsupportedError, match="version 2.*Upgrade"):
        ws.load(io.BytesIO(data))


def test_a_file_that_another_tool_rewrote_is_told_from_damage(path):
    ws.save(SMALL, path)
    with safetensors.safe_open(path, "np") as file:
        metadata = file.metadata()
    safetensors.numpy.save_file({"w": np.ones(2)}, path, metadata)
    with pytest.raises(ws.FormatError, match="another tool.*verify=False"):
        ws.load(path)
    assert_same(ws.load(path, verify=False), {"w": np.ones(2)})


def test_other_readers_refuse_a_compressed_file_and_convert_makes_it_plain(path, tmp_path):
    state = {"h": torch.randn(3_000_001).bfloat16(), "f": np.random.default_rng(0).normal(size=999_999), **SMALL}
    state["f"] = state["f"].astype(np.float32)
    ws.save(state, path, compress=True)
    assert path.stat().st_size < 0.8 * len(saved(state))
    with pytest.raises(safetensors.SafetensorError):
        safetensors.numpy.load_file(path)
    assert_same(ws.load(path), state)
    assert_same(ws.open(path).read("f", slice(130_000, 140_000, 3)), state["f"][130_000:140_000:3])
    ws.convert(path, tmp_path / "plain")
    assert (tmp_path / "plain").read_bytes() == saved(state)
    flip(path, 5000)
    with pytest.raises(ws.CorruptError, match="They hold"):
        ws.load(path)


def test_metadata_is_the_users_own(path):
    for metadata in ({}, {"note": "é"}, {"format": "pt"}):
        ws.save(SMALL, path, metadata=metadata)
        assert ws.open(path).metadata == metadata
    with pytest.raises(TypeError, match="strings"):
        ws.save(SMALL, path, metadata={"step": 1})
    with pytest.raises(ValueError, match="reserved"):
        ws.save(SMALL, path, metadata={"warmstart.version": "9"})


def plain(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(shape=(1,), offsets=(0, 4), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


@pytest.mark.parametrize(
    ("data", "kind", "words"),
    [
        (b"", ws.CorruptError, "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", ws.FormatError, "git lfs pull"),
        (b"\n<!DOCTYPE html><html>404</html>", ws.FormatError, "HTML"),
        (b'{"error": "Entry not found"}', ws.FormatError, "JSON"),
        (bytes(5000), ws.CorruptError, "zeros"),
        (b"GGUF\1\0\0\0........", ws.UnsupportedError, "GGUF"),
        (b"some other text file", ws.FormatError, "not a checkpoint"),
        (saved(SMALL)[:-1], ws.CorruptError, "cut short"),
        (saved(SMALL) + b"x", ws.CorruptError, "after its last"),
        ((200_000_000).to_bytes(8, "little") + b"{}", ws.LimitError, "header"),
        (plain(b"{nonsense"), ws.FormatError, "malformed"),
        (plain({"a": entry(dtype="F33")}, bytes(4)), ws.UnsupportedError, "F33"),
        (plain({"a": entry(shape=[2])}, bytes(4)), ws.FormatError, "4 bytes"),
        (plain({"a": entry(shape=[-1, -1])}, bytes(4)), ws.FormatError, "negative"),
        (plain({"a": entry(shape=[1] * 65)}, bytes(4)), ws.LimitError, "dimensions"),
        (plain({"a": entry(), "b": entry()}, bytes(4)), ws.FormatError, "overlap"),
        (plain({"a": entry(offsets=[4, 8])}, bytes(8)), ws.FormatError, "gap"),
        (plain({"a": entry([2**40], [0, 2**42])}), ws.CorruptError, "cut short"),
        (plain({"\x1b[2J": 1}), ws.FormatError, r"\\x1b"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_checkpoint_is_named_for_what_it_is(data, kind, words, path):
    path.write_bytes(data)
    with pytest.raises(kind, match=words) as caught:
        ws.load(path)
    assert str(path) in str(caught.value)


def test_plain_safetensors_load_whatever_their_name(tmp_path):
    arrays = {name: np.ascontiguousarray(samples.numpy_arrays()[name]) for name in ("base", "empty")}
    safetensors.numpy.save_file(arrays, tmp_path / "weights.pt", {"by": "them"})
    assert_same(dict(sorted(ws.load(tmp_path / "weights.pt").items())), arrays)
    opened = ws.open(os.fsencode(tmp_path / "weights.pt"))
    assert (opened.format, opened.metadata, opened.checksummed) == ("safetensors", {"by": "them"}, False)


def test_a_file_saved_on_a_gpu_opens_on_the_cpu():
    data = bytearray(saved(torch.ones(2)))
    head = data[:4096].replace(b'\\"torch\\"', b'\\"torch\\",\\"device\\":\\"cuda:3\\"')[:4096]
    head[50:66] = xxhash.xxh3_64_hexdigest(head[:50] + head[66:]).encode()
    assert ws.open(io.BytesIO(head + data[4096:])).tensors["tensor"].device == "cuda:3"
    assert_same(ws.load(io.BytesIO(head + data[4096:])), torch.ones(2))
