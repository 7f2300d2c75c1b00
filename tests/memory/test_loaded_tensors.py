"""However a tensor was read, it is aligned, writable and its own."""

import os
import sys

import numpy as np
import pytest
import torch
from support import assert_same, flip, resident_bytes

import warmstart as ws
from warmstart.stores.local_source import LocalSource

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs direct reads and /proc")


def evict(path):
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def odd_sizes(seed):
    rng = np.random.default_rng(seed)
    counts = [int(rng.integers(1, 600_000)) * int(rng.choice([1, 16])) % 5_000_000 for _ in range(12)]
    return {str(at): torch.from_numpy(rng.integers(256, size=count, dtype=np.uint8)) for at, count in enumerate(counts)}


@pytest.fixture
def direct_reads(monkeypatch, tmp_path):
    """List how many pieces each direct read was scattered over."""
    try:
        os.close(os.open(tmp_path / "probe", os.O_CREAT | os.O_DIRECT))
    except OSError:
        pytest.skip("needs a file system with direct reads")
    pieces, read_direct = [], LocalSource.read_direct

    def counted(self, offset_bytes, nbytes, pages):
        pieces.append(len(pages))
        return read_direct(self, offset_bytes, nbytes, pages)

    monkeypatch.setattr(LocalSource, "read_direct", counted)
    monkeypatch.setattr(LocalSource, "is_warm", lambda self, *_: bool(self._open_direct()))
    return pieces


@linux
@pytest.mark.parametrize("seed", range(3))
def test_pages_go_from_the_disk_straight_into_aligned_writable_tensors(seed, every_core, direct_reads, path):
    ws.save(state := odd_sizes(seed), path)
    evict(path)
    loaded = ws.load(path)
    assert max(direct_reads) > 1
    assert_same(loaded, state)
    assert [tensor.data_ptr() % 64 for tensor in loaded.values()] == [0] * len(state)
    for at, tensor in enumerate(loaded.values()):
        tensor.fill_(at)
    assert all((tensor == at).all() for at, tensor in enumerate(loaded.values()))


@linux
@pytest.mark.parametrize("offset", [-1, -3_000_000, -4_194_304, -7_999_999])
def test_damage_is_found_where_the_disk_put_it(offset, direct_reads, path):
    ws.save({"a": torch.rand(1_000_016), "b": torch.rand(1_000_000)}, path)
    flip(path, offset)
    with pytest.raises(ws.CorruptError, match="do not match their checksum"):
        ws.load(path)


@linux
@pytest.mark.parametrize("framework", ["torch", "numpy"])
def test_each_tensor_gives_its_memory_back_and_leaves_its_neighbours_whole(framework, path):
    nbytes = 3_000_064
    ws.save([np.full(nbytes, at, np.uint8) for at in range(40)], path)
    loaded = ws.load(path, framework=framework)
    before = resident_bytes()
    kept = [tensor[-5:] for tensor in loaded[::2]]
    del loaded
    assert before - resident_bytes() == pytest.approx(20 * nbytes, rel=0.1)
    assert [tail.tolist() for tail in kept] == [[at] * 5 for at in range(0, 40, 2)]


@linux
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_has_its_own_copy(path):
    ws.save([np.full(2_000_000, 7, np.uint8)], path)
    loaded = ws.load(path)
    if not (child := os.fork()):
        is_whole = (loaded[0] == 7).all()
        loaded[0][:] = 0
        del loaded
        os._exit(0 if is_whole else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert (loaded[0] == 7).all()
