from warmstart.kernels.store import BinaryStore


def test_uses_in_quick_succession_keep_their_order(tmp_path):
    used, unused, new = (letter * 64 for letter in "abc")
    for attempt in range(50):
        store = BinaryStore(str(tmp_path / str(attempt)), max_bytes=300)
        store.put(used, bytes(100))
        store.put(unused, bytes(100))
        store.get(used)
        store.put(new, bytes(100))
        assert [store.get(key) is not None for key in (used, unused, new)] == [True, False, True]
