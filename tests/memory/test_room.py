import psutil
import pytest

from warmstart.memory import room

VERSION_2 = {
    "job/memory.max": "9000",
    "job/memory.current": "5000",
    "job/memory.stat": "anon 4000\nactive_file 600\ninactive_file 400\n",
    "job/task/memory.max": "max",
    "job/task/memory.current": "10",
    "job/task/memory.stat": "anon 10\n",
}
VERSION_1 = {
    "memory/memory.limit_in_bytes": "9000",
    "memory/memory.usage_in_bytes": "5000",
    "memory/memory.stat": "active_file 1\ntotal_active_file 600\ntotal_inactive_file 400\n",
}


def join_groups(membership, files, folder, monkeypatch):
    for name, text in {"membership": membership, **files}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    monkeypatch.setattr(room, "MEMBERSHIP", folder / "membership")
    monkeypatch.setattr(room, "GROUPS", folder)


@pytest.mark.parametrize(
    ("membership", "files"),
    [("0::/job/task\n", VERSION_2), ("5:cpu,cpuacct:/\n4:memory:/docker/a:b\n0::/\n", VERSION_1)],
    ids=["a parent's limit", "a container that sees only its own group"],
)
def test_a_groups_limit_counts_and_its_page_cache_is_free(membership, files, tmp_path, monkeypatch):
    join_groups(membership, files, tmp_path, monkeypatch)
    assert room.available_bytes() == 5000


def test_without_a_limit_the_machines_memory_counts(tmp_path, monkeypatch):
    join_groups("0::/\n", {}, tmp_path, monkeypatch)
    assert 1 << 20 < room.available_bytes() <= psutil.virtual_memory().total
