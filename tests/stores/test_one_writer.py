"""The writer's lock on a folder, and its lease on a bucket."""

import errno
import os
import shutil
import signal
import threading
import time

import numpy as np
import pytest
import support
from support import python, slow

import warmstart as ws
from warmstart.stores import lease
from warmstart.stores.locate import folder_of

QUICK = "from warmstart.stores import lease; lease.RENEW_S, lease.EXPIRY_S = 0.1, 1.0\n"


@pytest.fixture(autouse=True)
def quick_leases(monkeypatch):
    monkeypatch.setattr(lease, "RENEW_S", 0.1)
    monkeypatch.setattr(lease, "EXPIRY_S", 1.0)


def holder(root):
    """Start a process that saves step 1, and then each step that it is told to, as that step's negative."""
    code = """
import sys, numpy as np, warmstart as ws
with ws.Run(sys.argv[1], keep=ws.keep.last(1)) as run:
    step = 1
    while True:
        run.state = {"w": np.full(3, -step)}
        print(run.save(step).exception(), flush=True)
        step = int(input())
"""
    process = support.start(QUICK + code, root)
    assert process.stdout.readline() == "None\n"
    return process


def gets_in(root):
    code = "import sys, warmstart as ws; ws.Run(sys.argv[1]).__enter__()"
    done = python(QUICK + code, root, check=False)
    assert not done.returncode or "being written by another Run. Stop that job" in done.stderr
    return not done.returncode


def test_a_second_writer_is_refused_until_the_first_closes(root):
    with ws.Run(root):
        assert not gets_in(root)
        with pytest.raises(ws.Error, match=r"this same process.*close\(\)"):
            ws.Run(root).resume()
    assert gets_in(root) and gets_in(root)


def test_a_run_that_is_dropped_lets_go_after_its_last_save(root):
    ws.Run(root, {"n": 1}).save(1)
    with ws.Run(root, {"n": 0}) as run:
        assert run.resume() == 1


@pytest.mark.parametrize("machine", ["this", "another"])
def test_a_killed_writer_frees_the_run(machine, root, monkeypatch):
    process = holder(root)
    process.kill()
    process.communicate()
    if machine == "another":
        monkeypatch.setattr(lease, "_this_machine", lambda: "another")
    with ws.Run(root, {"w": np.zeros(3, int)}) as run:
        assert run.resume() == 1


def test_the_lock_survives_a_backup_of_the_folder(tmp_path, both_paths):
    with ws.Run(tmp_path / "run"):
        shutil.copytree(tmp_path / "run", tmp_path / "backup")
        assert not gets_in(tmp_path / "run")


@support.posix
def test_a_writer_whose_lock_file_was_removed_and_taken_commits_nothing(tmp_path):
    process = holder(tmp_path)
    (tmp_path / ".lock").unlink()
    with ws.Run(tmp_path) as run:
        assert "taken over" in process.communicate("2\n")[0] and run.steps() == [1]


def test_locks_follow_the_rules_of_nfs(tmp_path, monkeypatch):
    import fcntl

    def flock(descriptor, operation, real=fcntl.flock):
        if operation & fcntl.LOCK_EX and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            refused.append(descriptor)
            raise OSError(errno.EBADF, "Bad file descriptor")
        real(descriptor, operation)

    refused = []
    monkeypatch.setenv("WARMSTART_PORTABLE", "1")
    monkeypatch.setattr(fcntl, "flock", flock)
    (tmp_path / ".killed.warmstart-draft").touch()
    ws.save({"w": np.ones(1)}, f"{tmp_path}/")
    with ws.Run(tmp_path / "run", {"w": np.ones(1)}) as run:
        run.save(1)
    assert not refused and not list(tmp_path.glob("*-draft"))


def test_plain_saves_to_one_folder_take_turns(root, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_S", 30.0)  # or a busy machine could pass for a dead holder
    monkeypatch.setattr(lease, "EXPIRY_S", 60.0)

    def write(number):
        for _ in range(3):
            ws.save([np.full(9, number), np.full(9, number)], root, shard_bytes=8)

    writers = [threading.Thread(target=write, args=(number,)) for number in (1, 2)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert len(np.unique(ws.load(root))) == 1 and len(folder_of(root).entries()) == 3


@pytest.mark.parametrize(
    ("frozen_at", "step"), [slow(".unfinished", 2), slow("model-0", 2), ("index.json", 2), ("index.json", 5)]
)
def test_a_frozen_writer_that_wakes_after_a_takeover_harms_nothing(frozen_at, step, proxied):
    proxy, url = proxied
    process, frozen, thawed = holder(url), threading.Event(), threading.Event()

    def freeze(method, path):  # its request is on the way, and arrives late
        if method == "PUT" and frozen_at in path and not frozen.is_set():
            process.send_signal(signal.SIGSTOP)
            frozen.set()
            thawed.wait(60)

    proxy.fault = freeze
    print(2, file=process.stdin, flush=True)
    assert frozen.wait(60)
    time.sleep(0.5)  # a renewal that is still on its way would be a sign of life
    with ws.Run(url, {"w": np.zeros(3, int)}) as run:
        assert run.resume() == 1
        run.state["w"][:] = step
        run.save(step).result()
        thawed.set()
        process.send_signal(signal.SIGCONT)
        answers = process.communicate("3\n")[0].splitlines()
        assert ["another writer" in answer for answer in answers] == [True, True]
        assert [ws.load(run.path(step))["w"][0] for step in run.steps()] == [-1, step]
        run.save(6)


@pytest.mark.parametrize("frozen_at", ["PUT", "GET"])
def test_a_writer_that_is_frozen_as_it_prunes_removes_nothing_on_waking(frozen_at, proxied):
    proxy, url = proxied
    process, frozen = holder(url), threading.Event()

    def freeze(method, path):
        is_pruning = "step-000001/" in path and any("step-000002/model.s" in each[1] for each in list(proxy.log))
        if method == frozen_at and is_pruning and not frozen.is_set():
            process.send_signal(signal.SIGSTOP)
            frozen.set()

    proxy.log.clear()
    proxy.fault = freeze
    print(2, file=process.stdin, flush=True)
    assert frozen.wait(60)
    with ws.Run(url) as run:
        process.send_signal(signal.SIGCONT)
        assert "taken over" in process.communicate()[0]
        assert run.steps() == [1, 2] and ws.load(run.path(1))["w"][0] == -1


def test_a_lease_survives_lost_replies_and_an_outage_longer_than_its_expiry(proxied):
    proxy, url = proxied
    losses = iter(["lose", None] * 4)
    proxy.fault = lambda method, path: next(losses, None) if method == "PUT" and ".lock" in path else None
    with ws.Run(url, {"n": 1}) as run:
        run.save(1).result()
        proxy.fault = lambda *_: 503
        threading.Timer(1.5, setattr, (proxy, "fault", lambda *_: None)).start()
        run.save(2)
    assert list(folder_of(url).entries()) == ["step-000001", "step-000002"]


def test_a_renewal_that_is_under_way_does_not_bring_a_released_lease_back(proxied):
    proxy, url = proxied
    is_renewing = threading.Event()

    def fault(method, path):  # MinIO takes If-Match for an object that does not exist
        if method == "PUT" and path.endswith("/.lock") and not is_renewing.is_set():
            is_renewing.set()
            time.sleep(lease.RENEW_S)

    with ws.Run(url, {"n": 1}) as run:
        run.save(1).result()
        proxy.fault = fault
        assert is_renewing.wait(30)
    time.sleep(2 * lease.RENEW_S)
    assert list(folder_of(url).entries()) == ["step-000001"]


@pytest.mark.parametrize("answer", [404, 412])
def test_a_holder_whose_lease_was_deleted_makes_it_again(answer, proxied):
    proxy, url = proxied
    gone = threading.Event()

    def fault(method, path):  # MinIO would take If-Match for an object that does not exist
        if method == "PUT" and path.endswith("/.lock") and gone.is_set():
            if proxy.here.headers.get("If-Match"):
                folder_of(url).child(".lock").remove()
                return answer
            gone.clear()
        return None

    with ws.Run(url, {"n": 1}) as run:
        proxy.fault = fault
        gone.set()
        time.sleep(lease.RENEW_S)
        run.save(1).result()
        assert not gone.is_set() and not gets_in(url)


@pytest.mark.parametrize("trouble", ["drop", "lose", 503])
def test_the_delete_of_a_lease_is_never_sent_twice_and_the_next_writer_need_not_wait(trouble, proxied, monkeypatch):
    proxy, url = proxied
    monkeypatch.setattr(lease, "EXPIRY_S", 1e6)
    deletes = []

    def fault(method, path):
        if method in ("POST", "DELETE"):
            deletes.append(path)
            return trouble
        return None

    with ws.Run(url):
        proxy.fault = fault
    assert len(deletes) == 1
    monkeypatch.setattr(lease, "_is_dead", lambda record: pytest.fail("the lease still names a holder"))
    with ws.Run(url):
        pass


def test_a_store_without_conditional_writes_works_with_a_warning(proxied):
    proxy, url = proxied
    conditions = ("If-Match", "If-None-Match")
    proxy.fault = lambda method, path: 501 if method == "PUT" and any(map(proxy.here.headers.get, conditions)) else None
    with pytest.warns(UserWarning, match="no locks"), ws.Run(url, {"n": 1}) as run:
        run.save(1)
    assert run.steps() == [1]


def test_a_copy_made_of_hard_links_has_a_lock_of_its_own(tmp_path):
    with ws.Run(tmp_path / "a"):
        pass
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=os.link)
    with ws.Run(tmp_path / "a"):
        assert gets_in(tmp_path / "b") and not gets_in(tmp_path / "a")
