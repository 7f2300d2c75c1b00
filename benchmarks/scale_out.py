"""Several ranks, and a bucket."""

import dataclasses
import json
import os
import sys
import time
import typing

import harness
import msgspec
from harness import GB, ROOT, WORK, Row, faster, race

import warmstart as ws

sys.path.insert(0, str(ROOT / "tests"))


def torchrun(ranks, function):
    import support

    done = support.torchrun(ranks, __file__, function, GLOO_SOCKET_IFNAME="lo")
    sys.stderr.write(done.stderr)
    done.check_returncode()
    return [Row(**row) for row in json.loads((WORK / "rows.json").read_text())]


def ranks():
    yield from torchrun(2, "two_ranks")
    yield from torchrun(3, "three_ranks")


def replicas():
    yield from torchrun(4, "four_replicas")


def four_replicas():
    import models
    import torch
    import torch.distributed as dist

    torch.manual_seed(0)
    state, world = models.job(), dist.group.WORLD
    state_bytes = sum(tensor.nbytes for tensor in models.flat(state).values())
    with ws.Run(WORK / "run", state, group=world, link=False, keep=ws.keep.last(1)) as run:
        held = largest(dist, harness.extra_memory(lambda: run.save(1).result()))
        stalls = []
        for step in range(2, 5):
            dist.barrier()
            start = time.perf_counter()
            pending = run.save(step)
            stalls.append(largest(dist, time.perf_counter() - start))
            pending.result()
    yield Row("four replicas: memory that each holds for a save", f"{held / state_bytes:.2f} of the state", "", "")
    yield Row("four replicas on two cores: stall of `Run.save`", harness.seconds(min(stalls)), "", "")
    harness.evict(WORK / "run")
    dist.barrier()
    before, start = harness.bytes_from_disk(), time.perf_counter()
    with ws.Run(WORK / "run", state, group=world) as run:
        run.resume()
    took_s, fetched = time.perf_counter() - start, torch.tensor(harness.bytes_from_disk() - before)
    dist.all_reduce(fetched)
    ours = f"{fetched / state_bytes:.2f} of the state, in {harness.seconds(took_s)}"
    yield Row("four replicas: bytes fetched by all on resume", ours, "", "")


def sharded_job():
    import models
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import init_device_mesh

    model, mesh = models.gpt2(), init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (*model.transformer.h, model):
        fully_shard(part, mesh=mesh)
    return {"model": model, "optim": models.stepped(model)}, dist


def largest(dist, value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return max(values)


def two_ranks():
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict

    state, dist = sharded_job()
    theirs, world = dict(zip(state, get_state_dict(*state.values()))), dist.group.WORLD

    def together(ways, prepare):
        def before(name):
            if not dist.get_rank():
                prepare(WORK / name)
            harness.touch_memory(1.5 * GB)
            dist.barrier()

        return race(
            {name: lambda way=way, name=name: (way(WORK / name), dist.barrier()) for name, way in ways.items()}, before
        )

    peak = harness.extra_memory(
        lambda: (ws.save(state, WORK / "first", group=world), ws.restore(state, WORK / "first", group=world))
    )
    saves = {
        "warmstart": lambda path: ws.save(state, path, group=world),
        "DCP": lambda path: dcp.save(theirs, checkpoint_id=path),
    }
    yield faster("two ranks, FSDP2, durable save", together(saves, harness.remove))
    loads = {
        "warmstart": lambda path: ws.restore(state, path, group=world),
        "DCP": lambda path: dcp.load(theirs, checkpoint_id=path),
    }
    for heat, prepare in (("cold", harness.evict), ("warm", harness.cache)):
        yield faster(f"two ranks, FSDP2, restore, {heat}", together(loads, prepare))
    yield harness.memory("extra memory per rank", largest(dist, peak))


def three_ranks():
    state, dist = sharded_job()
    harness.evict(WORK / "warmstart")
    dist.barrier()
    before = harness.bytes_from_disk()
    ws.restore(state, WORK / "warmstart", group=dist.group.WORLD)
    kept_bytes = 3 * sum(parameter.to_local().nbytes for parameter in state["model"].parameters())
    ratio = largest(dist, (harness.bytes_from_disk() - before) / kept_bytes)
    yield Row("bytes read for each byte kept, from two ranks to three", f"{ratio:.2f}", "", "")


def bucket():
    import models
    import s3fs
    import torch
    from support import s3

    state, url = models.job(), f"s3://{s3.BUCKET}"
    with s3.server(WORK / "minio") as port:
        os.environ.update(s3.settings(port))
        files = s3fs.S3FileSystem(key=s3.KEY, secret=s3.SECRET, endpoint_url=os.environ["AWS_ENDPOINT_URL"])

        def through_s3fs(mode, action):
            with files.open(f"{url}/theirs", mode) as file:
                return action(file)

        peak = harness.extra_memory(lambda: (ws.save(state, f"{url}/ours"), ws.restore(state, f"{url}/ours")))
        saves = {
            "warmstart": lambda: ws.save(state, f"{url}/ours"),
            "torch.save + s3fs": lambda: through_s3fs("wb", lambda file: torch.save(models.trees(state), file)),
        }
        yield faster("save to MinIO on loopback", race(saves, touch=2 * GB))
        loads = {
            "warmstart": lambda: ws.load(f"{url}/ours"),
            "torch.load + s3fs": lambda: through_s3fs("rb", torch.load),
        }
        yield faster("load from MinIO on loopback", race(loads, touch=3 * GB))
        yield harness.memory("extra memory with a bucket", peak)


class Planned(typing.NamedTuple):
    seconds: float
    pieces: int
    index_bytes: int
    sent_bytes: int


def planned(count):
    """Run the real planner and index writer on the reports that ranks would send. No rank exists."""
    from warmstart.core.tensor import NO_TRAITS
    from warmstart.formats.native import folder_index
    from warmstart.ranks.planner import Inventory, RankPart, WholeEntry, plan_shares

    shapes = [(4 * 16384, 16384), (16384, 16384), (16384, 4 * 16384), (16384,)] * 111
    steps = {f"optim.state.{at}.step": WholeEntry("0" * 32, 4) for at in range(148)}
    messages, pieces = [], 0
    for rank in range(count):
        parts = {}
        for shape in set(shapes):
            rows = -(-shape[0] // count)
            own = max(0, min(rows, shape[0] - rank * rows))
            box = ((rank * rows, 0)[: len(shape)], (own, *shape[1:])) if own else None
            parts[shape] = RankPart("float32", shape, box, 4 * own * (*shape, 1)[1])
        named = {f"model.{at}": parts[shape] for at, shape in enumerate(shapes)}
        pieces += sum(part.box is not None for part in named.values())
        messages.append(Inventory(str(rank), NO_TRAITS, steps, named))
    start = time.perf_counter()
    plan = plan_shares(messages)
    shards = {
        f"rank-{rank:05}-{at:05}.safetensors": folder_index.Shard("0" * 16, rank, nbytes=10**9)
        for rank in range(count)
        for at in (1, 2)
    }
    manifest = folder_index.FolderManifest(
        shards=shards, ranks=count, own_trees=list(range(1, count)), tilings=plan.tilings
    )
    index = folder_index.encode(manifest, dict.fromkeys(steps, next(iter(shards))), 0)
    elapsed = time.perf_counter() - start
    return Planned(elapsed, pieces, len(index), len(msgspec.msgpack.encode(messages[0])) * count)


def planning():
    per_piece = {}
    for count in (1000, 10_000):
        elapsed, pieces, index_bytes, sent_bytes = planned(count)
        per_piece[count] = elapsed / pieces
        ours = f"{harness.seconds(elapsed)}, index {index_bytes / 1e6:.1f} MB, reports {sent_bytes / 1e6:.0f} MB"
        growth = per_piece[count] / per_piece[1000]
        verdict = f"{growth:.2f}× the time per shard" if count > 1000 else ""
        yield Row(f"planning {pieces:,} shards on {count:,} simulated ranks", ours, "", verdict)


if __name__ == "__main__":
    import torch.distributed

    torch.distributed.init_process_group("gloo")
    rows = [dataclasses.asdict(row) for row in globals()[sys.argv[1]]()]
    if not torch.distributed.get_rank():
        (WORK / "rows.json").write_text(json.dumps(rows))
    torch.distributed.barrier()  # gloo can abort if Python exits while its thread still holds a gathered tensor
    torch.distributed.destroy_process_group()
