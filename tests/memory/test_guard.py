"""A file that changes under a mapped read is an error. It never ends the process, or gives unchecked bytes."""

import mmap
import os
import signal

import numpy as np
import pytest
from support import need, python

from warmstart.core.source import FilePlace
from warmstart.core.storage import MemoryMoved, Storage
from warmstart.memory.scatter import Delivery, Scatter

need("warmstart.memory._core")

RACE = """
    import faulthandler, os, random, sys, threading, time, numpy as np, warmstart as ws
    faulthandler.enable()
    path, damage, plain = sys.argv[1], sys.argv[2], sys.argv[3] == "True"
    saved, other = {"w": np.arange(6_000_000)}, {"w": np.full(6_000_000, -1)}
    if plain:
        import safetensors.numpy
        sound, foreign = safetensors.numpy.save(saved), safetensors.numpy.save(other)
    else:
        sound, foreign = [(ws.save(each, path), open(path, "rb").read())[1] for each in (saved, other)]
    random.seed(0)

    def spoil(delay_s, at):
        time.sleep(delay_s)
        with open(path, "r+b") as file:
            file.truncate(at) if damage == "truncated" else os.pwrite(file.fileno(), foreign[at:], at)

    refusals = 0
    for _ in range(12):
        with open(path, "r+b" if os.path.exists(path) else "wb") as file:
            file.write(sound)
        os.utime(path, (1, 1))
        spoiler = threading.Thread(target=spoil, args=(random.random() / 200, random.randrange(9_000_000, 40_000_000)))
        try:
            got = ws.load(path, progress=lambda *_: spoiler.ident or spoiler.start())
            assert np.array_equal(got["w"], saved["w"])
        except ws.CorruptError:
            refusals += 1
        spoiler.join()
    print(refusals)
"""


@pytest.mark.parametrize("plain", [False, True], ids=["ours", "without checksums"])
@pytest.mark.parametrize("damage", ["truncated", "rewritten"])
def test_a_file_that_changes_during_a_load_gives_its_old_values_or_an_error(damage, plain, path):
    done = python(RACE, path, damage, plain)
    assert done.stdout.strip().isdigit() and "Fatal" not in done.stderr


@pytest.mark.parametrize("block_bytes", [0, 4096])
def test_pages_that_have_left_a_mapping_end_only_the_batch(block_bytes, path):
    path.write_bytes(bytes(1 << 20))
    with path.open("rb") as file:
        mapped = Storage.wrap(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    out = Storage(1 << 20)
    scatter = Scatter([Delivery(0, 1 << 20, out, 0, None)], 0, 1 << 20, block_bytes, streaming=True)
    scatter.from_memory(mapped, 0)
    os.truncate(path, 5000)
    for _ in range(3):
        with pytest.raises(MemoryMoved):
            scatter.from_memory(mapped, 0)


def test_the_zeros_past_a_files_end_are_not_taken_for_data(path):
    path.write_bytes(b"x" * 5000)
    scatter = Scatter([Delivery(0, 5001, Storage(5001), 0, None)], 0, 5001)
    with path.open("rb") as file:
        assert scatter.from_page_cache(FilePlace(file.fileno(), 0)) is None


def test_only_what_is_in_the_page_cache_is_mapped(path):
    with path.open("w+b") as file:
        file.truncate(1 << 20)  # a hole, of which no page has been read
        out = np.ones(1 << 20, np.uint8)
        scatter = Scatter([Delivery(0, 1 << 20, Storage.wrap(out), 0, None)], 0, 1 << 20)
        assert scatter.from_page_cache(FilePlace(file.fileno(), 0)) is None and out.all()


BUSY = """
    import ctypes, faulthandler, os, signal, sys, threading, time, warmstart as ws
    from warmstart.memory.addresses import copy_runs
    if sys.argv[1] == "faulthandler":
        faulthandler.enable()
    a, b = ws.Storage(1 << 24), ws.Storage(1 << 24)
    threading.Thread(target=copy_runs, args=([(a, 0, b, 0, 1 << 24)] * 50_000,), daemon=True).start()
    time.sleep(0.5)
"""


@pytest.mark.parametrize("handler", ["default", "faulthandler"])
@pytest.mark.parametrize("fault", ["ctypes.string_at(8)", "os.kill(os.getpid(), signal.SIGSEGV); time.sleep(60)"])
def test_another_threads_crash_goes_where_it_would_have(fault, handler):
    done = python(f"{BUSY}    {fault}", handler, check=False)
    assert done.returncode == -signal.SIGSEGV
    assert ("Fatal Python error" in done.stderr) == (handler == "faulthandler")


@pytest.mark.parametrize("stays_on", [False, True])
def test_a_handler_that_is_installed_during_a_batch_does_not_make_a_later_crash_loop(stays_on):
    code = f"""{BUSY}
    faulthandler.enable()
    copy_runs([(a, 0, b, 0, 1)])
    {stays_on} or faulthandler.disable()
    signal.alarm(30)
    ctypes.string_at(8)
    """
    done = python(code, "default", check=False)
    assert done.returncode == -signal.SIGSEGV and done.stderr.count("Fatal Python error") == stays_on


def test_no_handler_stays_behind(path):
    code = """
        import pathlib, re, sys, numpy as np, warmstart as ws
        def caught():
            mask = int(re.search(r"SigCgt:\\s+(\\w+)", pathlib.Path("/proc/self/status").read_text())[1], 16)
            return mask & 0xFFFF
        before = caught()
        ws.save(np.ones(1 << 21), sys.argv[1])
        ws.load(sys.argv[1])
        print(caught() == before)
    """
    assert python(code, path).stdout == "True\n"
