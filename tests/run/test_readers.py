"""A reader beside a writer, which here saves and prunes just before each of the reader's looks at the store."""

import contextlib
import errno
import itertools
import threading

import numpy as np
import pytest

import warmstart as ws
from warmstart.stores import reopening
from warmstart.stores.bucket import BucketPath, _Object
from warmstart.stores.local import LocalPath


def state_of(step):
    return [np.full(3000, step), np.full(3000, step)]


@pytest.fixture
def at_each_look(monkeypatch):
    """Repeat a read, with a write before its first look at the store, then before its second, and so on."""
    countdown = [-1, None]

    def watched(real):
        def look(*args):
            if threading.current_thread() is threading.main_thread():
                countdown[0] -= 1
                if countdown[0] == 0:
                    writer = threading.Thread(target=countdown[1])
                    writer.start()
                    writer.join()
            return real(*args)

        return look

    for kind, name in itertools.product((LocalPath, BucketPath), ("entries", "open", "is_file", "is_folder")):
        monkeypatch.setattr(kind, name, watched(getattr(kind, name)))
    monkeypatch.setattr(_Object, "_download", watched(_Object._download))

    def run(read, write):
        for look in itertools.count(1):
            countdown[:] = look, write
            outcome = read()
            was_reached, countdown[0] = countdown[0] <= 0, -1
            yield outcome
            if not was_reached:
                return

    return run


@pytest.fixture
def writer(root):
    with ws.Run(root, keep=ws.keep.last(1) | ws.keep.every(1000)) as run:
        run.newest = -1

        def advance():
            run.newest += 1
            run.state = state_of(run.newest)
            run.save(run.newest).result()

        run.advance = advance
        advance()
        advance()
        yield run


def test_steps_always_has_one_as_new_as_any_before_the_call(writer, root, at_each_look):
    for before, steps in at_each_look(lambda: (writer.newest, ws.Run(root).steps()), writer.advance):
        assert steps[-1] >= before


def test_a_runs_folder_always_opens_as_a_step_as_new_as_any_before_the_call(writer, root, at_each_look):
    for before, opened in at_each_look(lambda: (writer.newest, ws.open(root)), writer.advance):
        assert opened.details["step"] >= before


def test_a_pruned_step_is_not_found(writer, at_each_look):
    def read():
        step = writer.newest
        with contextlib.suppress(FileNotFoundError):
            return (np.array(ws.load(writer.path(step))) == step).all()
        return "not found"

    assert set(at_each_look(read, writer.advance)) == {True, "not found"}


def test_a_step_that_is_half_pruned_is_not_found(tmp_path):
    with ws.Run(tmp_path, state_of(1)) as run:
        run.save(1)
    (tmp_path / "step-000001/model.safetensors.index.json").rename(tmp_path / "step-000001/.unfinished")
    for file in [*(tmp_path / "step-000001").iterdir(), None]:
        with pytest.raises(FileNotFoundError, match="step-000001"):
            ws.load(run.path(1))
        if file is not None and file.name != ".unfinished":
            file.unlink()


@pytest.mark.parametrize("overwrites", [1, 2])  # the second takes the first one's names again
def test_a_folder_that_is_overwritten_is_never_called_corrupt(overwrites, root, at_each_look):
    numbers = itertools.count()

    def write():
        for _ in range(overwrites):
            ws.save(state_of(next(numbers)), root, shard_bytes=1)

    write()
    for opened in at_each_look(lambda: ws.open(root), write):
        assert len(np.unique([opened.read("0"), opened.read("1")])) == 1


def test_a_shard_that_was_not_kept_open_and_is_replaced_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(reopening, "_descriptor_limit", lambda: 0)
    ws.save(state_of(1), f"{tmp_path}/")
    with ws.open(tmp_path) as opened:
        for step in (2, 3):
            ws.save(state_of(step), f"{tmp_path}/")
        with pytest.raises(OSError, match="replaced") as caught:
            opened.read("0")
    assert caught.value.errno == errno.ESTALE
