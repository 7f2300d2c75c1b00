import os
import pathlib
import random
import signal
import threading
import time

import psutil
import pytest
import support
import torch
from support import assert_same, flip, forked, python

import warmstart as ws
from warmstart.core.tensor import NO_TRAITS
from warmstart.ranks.network import Broken
from warmstart.ranks.planner import Inventory, RankPart, plan_shares
from warmstart.ranks.torch_network import TorchNetwork

pytestmark = pytest.mark.filterwarnings("ignore:warmstart.*rank 0's")
JOBS = pathlib.Path(__file__).with_name("jobs.py")


def launch(ranks, jobs, folder):
    assert forked.on_ranks(ranks, forked.script, JOBS, jobs, folder) == [0] * ranks


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    launch(4, "save_on_four", folder := tmp_path_factory.mktemp("four"))
    return folder


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_four_ranks_restore_on_fewer_bit_for_bit(ranks, saved):
    launch(ranks, "reshard", saved)


def test_strided_shards_are_saved_and_restored_stripe_by_stripe(tmp_path):
    launch(4, "strided", tmp_path)


def test_one_process_loads_slices_and_converts(saved, path):
    truth = ws.load(saved / "truth")
    ws.convert(saved / "2d", path)
    for tree in (ws.load(saved / "fsdp"), ws.load(path)):
        for name, parts in truth.items():
            assert_same({"value": tree["model"][name], **tree["optim"]["state"][f"model.{name}"]}, parts)
        assert tree["model"]["0.weight"].data_ptr() == tree["model"]["4.weight"].data_ptr()
    values = torch.arange(35.0).view(5, 7)
    with ws.open(saved / "layouts") as opened:
        assert_same(opened.read("0", (slice(None, None, -2), 4)), values[[4, 2, 0], 4])
    ws.convert(saved / "layouts", path.with_suffix(".pt"), dtype="float16")
    assert_same(torch.load(path.with_suffix(".pt")), [values.half()] * 4)
    assert ws.load(saved / "pipeline") == {"stage": {f"layer{rank}": rank for rank in range(4)}}


def test_replicated_tensors_are_written_once_and_by_all(saved):
    assert [file.stat().st_size for file in (saved / "replicated").glob("rank-*")] == [4096 + 2 * 40_000] * 4


def test_failures_and_the_dcp_storage_layer(tmp_path):
    done = support.torchrun(2, JOBS, "failures,through_dcp", tmp_path)
    assert done.returncode == 0, done.stderr[:6000]
    python(
        """
        import sys
        sys.modules["torch"] = None
        import warmstart as ws
        for folder in ("stock", "ours"):
            tree = ws.load(f"{sys.argv[1]}/{folder}")
            ws.open(f"{sys.argv[1]}/{folder}").verify()
            assert tree["extra"] == {"step": 7} and tree["optim"]["param_groups"][0]["lr"] == 0.001
            for name, parts in ws.load(f"{sys.argv[1]}/truth").items():
                assert (tree["model"][name] == parts["value"]).all()
                assert (tree["optim"]["state"][name]["exp_avg"] == parts["exp_avg"]).all()
        """,
        tmp_path,
    )
    file = tmp_path / "stock/__1_0.distcp"
    flip(file, file.read_bytes().index(ws.load(tmp_path / "truth")["1.weight"]["value"][8].numpy().tobytes()))
    with pytest.raises(ws.CorruptError, match="model.1.weight"):
        ws.load(tmp_path / "stock")


@pytest.mark.parametrize("kills", [9, pytest.param(30, marks=pytest.mark.slow)])
def test_killing_a_rank_gives_the_others_an_error_and_never_loses_a_step(kills, tmp_path):
    parent = support.start(
        """
        import gc, itertools, os, sys, torch, torch._dynamo, torch.distributed as dist, warmstart as ws
        import torch.distributed.tensor as sharded, warmstart.ranks.star
        ws.Run
        gc.freeze()
        def work(rank, meeting):
            dist.init_process_group("gloo", f"file://{sys.argv[1]}/meeting{meeting}", rank=rank, world_size=3)
            local, mesh = torch.zeros(100_000), sharded.init_device_mesh("cpu", (3,))
            state = {"w": sharded.DTensor.from_local(local, mesh, [sharded.Shard(0)])}
            with ws.Run(f"{sys.argv[1]}/run", state, keep=ws.keep.last(1), group=dist.group.WORLD) as run:
                first = run.resume()
                assert (local == first).all()
                local += 1
                run.save(first := first + 1).result()  # so that there is a step to lose, however early the kill
                os.write(1, b"saved %d\\n" % first)
                os.write(1, b"pid %d %d\\n" % (rank, os.getpid()))
                for step in itertools.count(first + 1):
                    local += 1
                    run.save(step).result()
                    os.write(1, b"saved %d\\n" % step)
        for line in sys.stdin:
            for rank in range(3):
                if not os.fork():
                    try:
                        work(rank, int(line))
                    except Exception as error:
                        os.write(1, f"error {type(error).__name__} {error!s:.60}".replace("\\n", " ").encode() + b"\\n")
                    os._exit(0)
            for rank in range(3):
                os.wait()
            print("end", flush=True)
        """,
        tmp_path,
    )
    rng, run, acknowledged = random.Random(0), ws.Run(tmp_path / "run"), 0
    for attempt in range(kills):
        print(attempt, file=parent.stdin, flush=True)
        lines, victim = [], attempt % 3
        while sum(line[0] == "pid" for line in lines) < 3:
            lines.append(parent.stdout.readline().split())
            assert lines[-1][0] in ("pid", "saved"), lines[-1]
        time.sleep(rng.uniform(0, 0.15))
        os.kill(next(int(line[2]) for line in lines if line[:2] == ["pid", str(victim)]), signal.SIGKILL)
        lines += [line.split() for line in iter(parent.stdout.readline, "end\n")]
        assert [line[1:4] for line in lines if line[0] == "error"] == [["Error", "rank", f"{victim}:"]] * 2
        acknowledged = max([acknowledged, *(int(line[1]) for line in lines if line[0] == "saved")])
        if acknowledged:
            assert (
                run.steps()[-1] >= acknowledged and (ws.load(run.path(run.steps()[-1]))["w"] == run.steps()[-1]).all()
            )
    parent.communicate()
    assert acknowledged


def die_once_bytes_flow():
    before = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
    while psutil.net_io_counters(pernic=True)["lo"].bytes_sent < before + 2**22:
        time.sleep(0.001)
    os._exit(0)


def long_message(victim):
    torch.distributed.init_process_group("gloo")
    network = TorchNetwork(torch.distributed.group.WORLD)
    link, deadline = network.line("test").connect("", 30, lambda: None), time.monotonic() + 30
    if network.rank == victim:
        threading.Thread(target=die_once_bytes_flow).start()
    with pytest.raises(Broken) as broken:
        while True:
            link.receive(0, deadline) if network.rank else link.send(1, bytes(2**26), deadline)
    assert not broken.value.timed_out


@pytest.mark.parametrize("victim", [0, 1], ids=["sender", "receiver"])
def test_a_rank_that_dies_in_the_middle_of_a_message_is_noticed_at_once(victim):
    assert forked.on_ranks(2, long_message, victim) == [0, 0]


@pytest.mark.parametrize("boxes", [[(0, 2), (3, 1)], [(0, 3), (2, 2)], [(0, 2), (1, 2)], [(0, 2), (0, 2)]])
def test_pieces_that_leave_a_gap_or_overlap_are_never_committed(boxes):
    reports = [
        Inventory("", NO_TRAITS, {}, {"w": RankPart("uint8", (4,), ((start,), (size,)), size)}) for start, size in boxes
    ]
    with pytest.raises(ws.MismatchError, match="exactly once"):
        plan_shares(reports)
