import os
import struct
import subprocess
import sys
import warnings

import numpy as np
import pytest
import support
import xxhash
from support import ROOT, need

import warmstart as ws

cl = need("pyopencl")
SOURCE = "__kernel void answer(__global int *out) { out[0] = VALUE; }"


def answer(queue, program):
    out, buffer = np.zeros(1, np.int32), cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, 4)
    cl.Kernel(program, "answer")(queue, (1,), None, buffer)
    cl.enqueue_copy(queue, out, buffer)
    return out[0]


@pytest.fixture
def build(queue, tmp_path):
    """Build in a new cache over one folder, and give the kernel's result and whether it was a hit."""

    def run(source=SOURCE, options="-DVALUE=1", **settings):
        cache = ws.KernelCache(tmp_path / "cache", **settings)
        result = answer(queue, cache.build(queue.context, source, options))
        assert cache.hits + cache.misses == 1
        return result, cache.hits == 1

    return run


def entries(tmp_path):
    return sorted((tmp_path / "cache/binaries").glob("?" * 64))


def test_a_change_of_source_options_or_any_header_is_a_miss(build, tmp_path):
    assert [build(), build(), build(options=["-D", "VALUE=2"])] == [(1, False), (1, True), (2, False)]
    assert (tmp_path / "cache").stat().st_mode & 0o077 == 0
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/outer.h").write_text('/* note */ # include \\\n "inner.h"\n')
    results = []
    for value in (3, 3, 4):
        (tmp_path / "sub/inner.h").write_text(f"#define VALUE {value}\n")
        results.append(build('#include "sub/outer.h"\n' + SOURCE, ["-I", str(tmp_path)]))
    assert results == [(3, False), (3, True), (4, False)]
    computed = '#define NAME "sub/inner.h"\n#include NAME\n' + SOURCE
    assert [build(computed, f"-I{tmp_path}") for _ in range(2)] == [(4, False)] * 2


def test_a_damaged_or_rejected_binary_is_rebuilt_and_repaired(build, tmp_path):
    build()
    (entry,) = entries(tmp_path)
    for damaged in (
        entry.read_bytes()[:500],
        xxhash.xxh3_128_digest(entry.name.encode() + b"junk" * 99) + b"junk" * 99,
    ):
        entry.write_bytes(damaged)
        assert [build(), build()] == [(1, False), (1, True)]


def test_the_least_recently_used_entry_is_evicted(build, tmp_path):
    build()
    cap = int(entries(tmp_path)[0].stat().st_size * 2.5)
    hits = [build(options=f"-DVALUE={value}", max_bytes=cap)[1] for value in (2, 1, 3, 1, 2)]
    assert hits == [False, True, False, True, False] and len(entries(tmp_path)) == 2


@pytest.mark.parametrize("trouble", ["no folder", "open to others", "full"])
def test_an_unusable_folder_compiles_and_warns_once(trouble, queue, tmp_path, monkeypatch):
    if trouble == "no folder":
        (tmp_path / "cache").touch()
    elif trouble == "full":
        monkeypatch.setattr(os, "pwrite", lambda *args: (_ for _ in ()).throw(OSError(28, "No space left on device")))
    else:
        (tmp_path / "cache/binaries").mkdir(parents=True)
        (tmp_path / "cache/binaries").chmod(0o777)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        cache = ws.KernelCache(tmp_path / "cache")
        assert [answer(queue, cache.build(queue.context, SOURCE, f"-DVALUE={n}")) for n in (1, 2)] == [1, 2]
    assert sum("kernel cache" in str(each.message) for each in seen) == 1


BUILDER = f"""
    import os, sys, pyopencl as cl, warmstart as ws
    context, cache = cl.Context(cl.get_platforms()[0].get_devices()), ws.KernelCache(sys.argv[1])
    if len(sys.argv) > 2:
        cl.Program.build = lambda *args, **kwargs: (print("holding", flush=True), input())
    print("ready", flush=True)
    input()
    program = cache.build(context, {SOURCE!r}, "-DVALUE=1")
    print(cache.misses, len(program.devices))
"""


def test_eight_processes_compile_once_even_after_one_died_holding_the_lock(queue, tmp_path):
    doomed = support.start(BUILDER, tmp_path, "hang")
    print(file=doomed.stdin, flush=True)
    assert [doomed.stdout.readline() for _ in range(2)] == ["ready\n", "holding\n"]
    builders = [support.start(BUILDER, tmp_path) for _ in range(8)]
    for builder in builders:
        builder.stdout.readline()
    for builder in builders:
        print(file=builder.stdin, flush=True)
    doomed.kill()
    doomed.communicate()
    assert sorted(builder.communicate()[0][0] for builder in builders) == ["0"] * 7 + ["1"]


def test_another_device_is_a_miss_and_a_context_may_have_several(queue, tmp_path):
    if "pocl" not in queue.device.platform.version.lower():
        pytest.skip("only PoCL can be asked for more devices")
    results = [
        support.start(BUILDER, tmp_path, POCL_DEVICES=devices).communicate("\n")[0].split()[1:]
        for devices in ("pthread", "pthread basic", "pthread basic", "basic")
    ]
    assert results == [["1", "1"], ["1", "2"], ["0", "2"], ["0", "1"]]


@pytest.mark.parametrize("size_bytes", [4, 8])
def test_arm_compute_library_files(size_bytes, queue, tmp_path, path):
    cache = ws.KernelCache(tmp_path / "cache")
    assert cache.import_programs(queue.context, path) == {}
    cache.build(queue.context, SOURCE, "-DVALUE=1")
    cache.build(queue.context, SOURCE, "-DVALUE=2", name="two")
    cache.export_programs(path, size_bytes=size_bytes)
    data = path.read_bytes()
    lengths = struct.unpack_from("<2I" if size_bytes == 4 else "<2Q", data)
    assert data[2 * size_bytes :][: lengths[0]] == b"answer" and ws.open(path).tensors["answer"].nbytes == lengths[1]
    for ending in (b"", bytes(size_bytes), bytes(2 * size_bytes) + b"ignored"):
        path.write_bytes(data + ending)
        programs = ws.KernelCache(tmp_path / "other").import_programs(queue.context, path)
        assert {name: answer(queue, program) for name, program in programs.items()} == {"answer": 1, "two": 2}
    for cut in (data[:-1], data + b"\5"):
        path.write_bytes(cut)
        with pytest.raises(ws.CorruptError, match="cut short"):
            cache.import_programs(queue.context, path)


def test_carried_kernels_are_inert_until_restored_and_skipped_for_another_driver(queue, tmp_path, path):
    cache = ws.KernelCache(tmp_path / "first")
    cache.build(queue.context, SOURCE, "-DVALUE=1")
    ws.save({"w": np.ones(1), "kernels": cache}, path)
    tree = ws.load(path)
    (entry,) = tree["kernels"]["opencl"].values()
    assert type(entry["binary"]) is bytes
    entry["driver"] = "another driver"
    ws.save(tree, path)
    live = {"w": np.zeros(1), "kernels": ws.KernelCache(tmp_path / "cache")}
    with pytest.warns(UserWarning, match="another driver") as seen:
        ws.restore(live, path)
    assert live["w"] == 1 and len(seen) == 1 and not entries(tmp_path)


def test_the_example_is_killed_and_resumes_with_its_kernel_from_the_checkpoint_alone(queue, tmp_path):
    def run(folder, *args):
        empty = str(tmp_path / f"cache{len(os.listdir(tmp_path))}")
        os.mkdir(empty)
        env = {**os.environ, "POCL_CACHE_DIR": empty, "XDG_CACHE_HOME": empty, "TMPDIR": empty}
        command = [sys.executable, ROOT / "examples/opencl_resume.py", tmp_path / folder, *args]
        return subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True)

    unbroken = run("unbroken").stdout
    assert unbroken.startswith("from step 0, compiled 1") and run("broken", "--die-at=25").returncode == -9
    assert run("broken").stdout == "from step 20, compiled 0, result " + unbroken.split()[-1] + "\n"
