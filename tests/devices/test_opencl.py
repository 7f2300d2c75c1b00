import numpy as np
from support import assert_same, need

import warmstart as ws

cl, arrays = need("pyopencl"), need("pyopencl.array")


def test_arrays_are_tensors_in_a_state(queue, path):
    def state(values):
        base = arrays.to_device(queue, values)
        return {"base": base, "rows": base[5:9], "turned": arrays.to_device(queue, values * 2).T, "none": base[:0]}

    values = np.random.default_rng(0).random((1500, 1000), np.float32)
    expected = {"base": values, "rows": values[5:9], "turned": values.T * 2, "none": values[:0]}
    ws.save_async(state(values), path).result()
    assert_same(ws.load(path), expected)
    assert ws.open(path).tensors["rows"].tied_to == "base"
    live, loaded = state(values * 0), ws.load(path, device=queue)
    ws.restore(live, path)
    for tree in (live, loaded):
        assert_same({name: array.get() for name, array in tree.items()}, expected)
    assert loaded["rows"].base_data == loaded["base"].base_data and loaded["base"].context == queue.context


def test_a_save_waits_for_queued_kernels_and_a_restore_spares_the_gaps(queue, path):
    array = arrays.zeros(queue, 2_000_000, np.float32)
    for _ in range(20):
        array += 1
    ws.save(array[::2], path)
    assert (ws.load(path) == 20).all()
    other = arrays.zeros_like(array)
    ws.restore(other[::2], path)
    assert other.get()[:4].tolist() == [20, 0, 20, 0]


def test_buffers_copy_directly_and_across_contexts(queue):
    src, twin = arrays.arange(queue, 100, dtype=np.int32), arrays.zeros(queue, 100, np.int32)
    elsewhere = arrays.zeros(cl.CommandQueue(cl.Context([queue.device])), 100, np.int32)
    ws.copy([src, twin], [twin, elsewhere]).result()
    assert elsewhere.get().tolist() == list(range(100))
