import gc
import pickle

import numpy as np
import pytest

import warmstart as ws


class Counting(ws.Allocator):
    def __init__(self):
        super().__init__()
        self.live = []

    def allocate(self, nbytes):
        self.live.append(bytearray(nbytes))
        return self.live[-1]

    def free(self, buffer):
        del self.live[next(at for at, each in enumerate(self.live) if each is buffer)]


def test_resizing_keeps_the_bytes_and_frees_each_buffer_once():
    allocator = Counting()
    storage = ws.Storage(4, allocator=allocator)
    storage.numpy()[:] = [1, 2, 3, 4]
    storage.resize(6)
    assert storage.numpy().tolist() == [1, 2, 3, 4, 0, 0] and len(allocator.live) == 1
    del storage
    assert not allocator.live


@pytest.mark.parametrize("view", [lambda s: s.numpy()[1:], lambda s: s.view("int16"), lambda s: s.view().numpy()])
@pytest.mark.parametrize("change", [lambda s: s.resize(2), ws.Storage.reset, lambda s: ws.Storage(1).swap(s)])
def test_a_buffer_does_not_move_while_a_view_could_dangle(view, change):
    storage = ws.Storage(8)
    held = view(storage)
    with pytest.raises(ws.Error, match="dangle"):
        change(storage)
    del held
    change(storage)
    assert storage.nbytes != 8


def test_only_a_storage_with_an_allocator_can_be_resized():
    for storage in (ws.Storage.wrap(bytearray(4)), ws.Storage(4, resizable=False)):
        assert not storage.resizable
        with pytest.raises(ws.Error, match="cannot resize"):
            storage.resize(8)


@pytest.mark.parametrize("reset", [True, False])
def test_foreign_memory_is_shared_and_its_deleter_runs_once(reset):
    memory, calls = np.zeros(4, np.uint8), []
    storage = ws.Storage.wrap(memory.ctypes.data, 4, deleter=lambda: calls.append(1))
    other = ws.Storage(2)
    storage.swap(other)
    del storage
    view = other.numpy()
    view[0] = 9
    assert memory[0] == 9 and not calls
    del view
    if reset:
        other.reset()
        other.reset()
        assert calls == [1]
    del other
    gc.collect()
    assert calls == [1]


def test_views_have_strides_and_stay_inside():
    storage = ws.Storage.wrap(np.arange(12, dtype=np.int32))
    view = storage.view("int32", (2, 3), (1, 4), 1)
    assert view.numpy().tolist() == [[1, 5, 9], [2, 6, 10]] and view.storage is storage
    assert pickle.loads(pickle.dumps(view)).numpy().tolist() == view.numpy().tolist()
    for geometry in [((13,),), ((2,), (12,)), ((2,), (-1,)), ((1,), (1,), 12)]:
        with pytest.raises(ValueError, match="outside"):
            storage.view("int32", *geometry)


def test_read_only_memory_stays_read_only():
    assert not ws.Storage.wrap(b"abc").numpy().flags.writeable
    with pytest.raises(ws.Error, match="cannot be written"):
        ws.copy(b"xyz", ws.Storage.wrap(b"abc"))


def test_devices_are_parsed():
    assert ws.Device("cuda:1") == ws.Device("cuda", 1) != ws.Device("cuda")
    with pytest.raises(ValueError, match="not a device"):
        ws.Device("cuda:x")
    with pytest.raises(ws.UnsupportedError, match="register_device"):
        ws.Storage(1, "abacus")
