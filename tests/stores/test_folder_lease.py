"""The lease that stands in for the lock on a file system that has none."""

import errno
import fcntl
import os
import shutil
import signal
import threading
import time

import numpy as np
import pytest
import support

import warmstart as ws
from warmstart.series.copying import copy
from warmstart.series.verifying import verify
from warmstart.stores import lease
from warmstart.stores.locate import folder_of
from warmstart.stores.locks import Busy

HOLDER = """
import errno, fcntl, os, sys, warmstart as ws
from warmstart.stores import lease
def refuse(*args): raise OSError(errno.ENOSYS, "Function not implemented")
os.environ["WARMSTART_PORTABLE"], fcntl.flock, lease.RENEW_S = "1", refuse, 0.05
with ws.Run(sys.argv[1], keep=ws.keep.last(1)) as run:
    step = 1
    while True:
        run.state = {"n": -step}
        print(run.save(step).exception(), flush=True)
        step = int(input())
"""


def refusing(code):
    def refuse(*args, **options):
        raise OSError(code, os.strerror(code))

    return refuse


@pytest.fixture(autouse=True)
def no_locks(monkeypatch):
    real, refuse = fcntl.fcntl, refusing(errno.ENOLCK)
    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(fcntl, "fcntl", lambda *args: (refuse if args[1] == fcntl.F_OFD_SETLK else real)(*args))
    monkeypatch.setattr(lease, "RENEW_S", 0.05)
    monkeypatch.setattr(lease, "_POLL_S", 0.01)


@pytest.fixture
def quick_expiry(monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_S", 0.3)


@pytest.fixture
def holder(tmp_path):
    """A process that has saved step 1, and saves each step that it is told to."""
    with support.start(HOLDER, tmp_path) as process:
        try:
            assert process.stdout.readline() == "None\n"
            yield process
        finally:
            process.kill()


def lock_of(folder):
    return folder_of(folder).child(".lock").as_lock()


def test_a_live_holder_refuses_other_writers_and_a_killed_one_is_replaced_at_once(tmp_path, holder):
    with pytest.raises(ws.Error, match="being written by another Run"):
        ws.Run(tmp_path).resume()
    with pytest.raises(ws.Error, match="being written by another Publisher"):
        ws.Publisher(tmp_path, {"w": np.ones(1)}).publish(1)
    holder.kill()
    holder.wait()
    started = time.monotonic()
    with ws.Run(tmp_path, {"n": 0}) as run:
        assert run.resume() == 1 and time.monotonic() - started < lease.EXPIRY_S / 2


def test_a_frozen_holder_is_robbed_and_then_commits_nothing(tmp_path, holder, quick_expiry):
    holder.send_signal(signal.SIGSTOP)
    with ws.Run(tmp_path, {"n": 0}) as run:
        run.save(run.resume() + 1)
    holder.send_signal(signal.SIGCONT)
    assert "taken over" in holder.communicate("3\n")[0] and run.steps() == [1, 2]
    (lock := lock_of(tmp_path)).acquire(wait=False)
    lock.release()
    assert lock.may_have_rival


def test_of_many_that_find_a_lease_free_or_expired_one_gets_it(tmp_path):
    def contend(lock):
        together.wait()
        try:
            lock._take(wait=False)  # `acquire` would see the others in this process
        except Busy:
            return
        winners.append(lock)

    for left_behind in (None, "7-0--gone-1-0-a", "7-0-holder-gone-1-0-a"):
        folder, winners, together = tmp_path / str(left_behind), [], threading.Barrier(4)
        if left_behind:
            (folder / ".lock.lease").mkdir(parents=True)
            (folder / ".lock.lease" / left_behind).touch()
        threads = [threading.Thread(target=contend, args=(lock_of(folder),)) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        (winner,) = winners
        winner.check()
        winner.release()
        assert sorted(os.listdir(folder)) == [".lock", ".lock.lease"]


def test_plain_saves_take_turns_and_leave_no_lease(tmp_path):
    def write(number):
        for _ in range(3):
            ws.save([np.full(9, number), np.full(9, number)], tmp_path, shard_bytes=8)

    writers = [threading.Thread(target=write, args=(number,)) for number in (1, 2)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert len(np.unique(ws.load(tmp_path))) == 1 and len(os.listdir(tmp_path)) == 3


def test_cp_leaves_a_lease_out_and_another_tools_copy_of_it_expires(tmp_path, quick_expiry, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_S", 60.0)  # a renewal in mid-copy would fail copytree
    with ws.Run(tmp_path / "run", {"n": 1}) as run:
        for step in (1, 2):  # as a tool that syncs does, which keeps the record that it brought before
            run.save(step).result()
            shutil.copytree(tmp_path / "run", tmp_path / "synced", dirs_exist_ok=True)
        copy(str(tmp_path / "run"), str(tmp_path / "copy"))
        assert [name.split("-")[2] for name in os.listdir(tmp_path / "copy/.lock.lease")] == [""]
        with ws.Run(tmp_path / "synced", {"n": 0}) as other:
            assert other.resume() == 2 and len(os.listdir(tmp_path / "synced/.lock.lease")) == 1
        run.save(3).result()


def test_a_checkpoint_with_a_lease_left_in_it_is_verified_and_copied(tmp_path, quick_expiry):
    (tmp_path / "a/.saving.lock.lease").mkdir(parents=True)
    (tmp_path / "a/.saving.lock.lease/7-0-holder-elsewhere-1-0-a").touch()
    ws.save({"w": np.ones(3)}, f"{tmp_path}/a/")
    verify(folder_of(tmp_path / "a"))
    copy(str(tmp_path / "a"), str(tmp_path / "b"))
    assert (tmp_path / "a/.saving.lock.lease").exists() and not list((tmp_path / "b").glob(".*"))


def test_a_holder_makes_its_removed_lease_again(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_S", 60.0)
    with ws.Run(tmp_path / "run", {"n": 1}) as run:
        shutil.rmtree(tmp_path / "run")
        run.save(1).result()
        assert os.listdir(tmp_path / "run/.lock.lease")


def test_a_lease_is_taken_again_on_a_full_disk(tmp_path, monkeypatch):
    with ws.Run(tmp_path):
        pass
    monkeypatch.setattr(os, "mkdir", refusing(errno.ENOSPC))
    (lock := lock_of(tmp_path)).acquire(wait=False)
    lock.check()
    lock.release()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_release_its_parents_lease(tmp_path):
    (lock := lock_of(tmp_path)).acquire(wait=False)
    if not (pid := os.fork()):
        lock.release(remove=True)
        os._exit(0)
    os.waitpid(pid, 0)
    lock.check()
    assert os.listdir(tmp_path / ".lock.lease")[0].split("-")[2]
    lock.release()


@pytest.mark.parametrize("is_done", [False, True])
@pytest.mark.parametrize("at", range(3))
def test_ctrl_c_around_any_rename_leaves_the_lease_free(at, is_done, tmp_path, monkeypatch):
    def rename(old, new, real=os.rename):
        if next(calls) != at:
            return real(old, new)
        if is_done:
            real(old, new)
        raise KeyboardInterrupt

    calls, lock = iter(range(99)), lock_of(tmp_path)
    monkeypatch.setattr(lease, "RENEW_S", 60.0)
    monkeypatch.setattr(lease.Lease, "_is_new", lambda self: False)  # so that the check renews it
    monkeypatch.setattr(os, "rename", rename)
    with pytest.raises(KeyboardInterrupt):
        lock.acquire(wait=False)
        lock.check()
        lock.release()
    lock.release()
    (other := lock_of(tmp_path)).acquire(wait=False)
    other.release(remove=True)
    assert not other.may_have_rival and not os.listdir(tmp_path)


def test_a_mount_that_cannot_rename_either_works_with_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "rename", refusing(errno.ENOSYS))
    with pytest.warns(UserWarning, match="no locks"), ws.Run(tmp_path, {"n": 1}) as run:
        run.save(1)
    assert sorted(os.listdir(tmp_path)) == [".lock", "step-000001"]
