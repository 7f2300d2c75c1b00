"""A feed of SmolLM2's weights in bfloat16, over real steps of AdamW, beside XOR followed by zstd at level 1."""

import concurrent.futures
import itertools
import os
import pathlib
import sys
import tempfile
import time

import harness
import numpy as np
import torch
import transformers
import zstandard
from harness import MB, ROOT, WORK, Measured, Row

import warmstart as ws

sys.path.insert(0, str(ROOT / "tests"))

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHANGES = {"one step at 1e-6": (1e-6, 1), "one step at 2e-5": (2e-5, 1), "ten steps at 2e-5": (2e-5, 10)}
EARLIER_STEPS = 3  # Adam's first is unlike the others
PEER, CHUNK_BYTES = "XOR and zstd", 1 << 20


def before_and_after(rate, steps):
    """Give the float32 weights on both sides of some steps."""
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).train()
    tokens = transformers.AutoTokenizer.from_pretrained(NAME)(pathlib.Path(os.__file__).read_text()).input_ids
    batches = iter(torch.tensor(tokens).split(128))
    optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)

    def weights_after(count):
        for batch in itertools.islice(batches, count):
            model(batch[None], labels=batch[None]).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return {name: each.detach().clone() for name, each in model.named_parameters()}

    return weights_after(EARLIER_STEPS), weights_after(steps)


def rounded(weights):
    return {name: each.bfloat16() for name, each in weights.items()}


def chunks(weights):
    """Cut them so that the peer works within the processor's cache."""
    words = (each.view(-1).view(torch.int64).numpy() for each in weights.values())
    return [each[at : at + CHUNK_BYTES // 8] for each in words for at in range(0, len(each), CHUNK_BYTES // 8)]


def in_threads(work, *columns):
    """Give each thread a compressor, a decompressor and a buffer of its own."""

    def share(first):
        tools = zstandard.ZstdCompressor(level=1), zstandard.ZstdDecompressor(), np.empty(CHUNK_BYTES // 8, np.int64)
        return [work(*tools, *row) for row in list(zip(*columns))[first::threads]]

    threads = len(os.sched_getaffinity(0))
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        shares = list(pool.map(share, range(threads)))
    return [shares[at % threads][at // threads] for at in range(len(columns[0]))]


def encode_chunk(compressor, _, buffer, old, new):
    return compressor.compress(np.bitwise_xor(old, new, out=buffer[: len(old)]))


def apply_chunk(_, decompressor, buffer, live, code):
    decompressor.stream_reader(code).readinto(buffer[: len(live)])
    live ^= buffer[: len(live)]


def deltas():
    for job, (rate, steps) in CHANGES.items():
        with tempfile.TemporaryDirectory(dir="/dev/shm") as feed:
            yield from one_change(job, [rounded(each) for each in before_and_after(rate, steps)], pathlib.Path(feed))


def one_change(job, sides, feed):
    """The feed is in memory, and goes back and forth between the two sides. The peer stores and checks nothing."""
    numbers, (old, new) = itertools.count(), map(chunks, sides)
    ours, theirs = ({name: each.clone() for name, each in sides[0].items()} for _ in range(2))
    subscriber, live = ws.Subscriber(feed, ours), chunks(theirs)
    with ws.Publisher(feed, None, full_every=None, keep=None) as publisher:

        def publish():
            publisher.state = sides[(number := next(numbers)) % 2]
            pending, start = publisher.publish(number), time.perf_counter()
            pending.result()
            return Measured(time.perf_counter() - start)

        publish(), publish()
        codes, total_bytes = in_threads(encode_chunk, old, new), sum(each.nbytes for each in old)
        our_bytes, their_bytes = harness.size_of(feed / "version-000001"), sum(map(len, codes))
        changed = sum(int((a.view(np.int16) != b.view(np.int16)).sum()) for a, b in zip(old, new))
        our_size = f"{our_bytes / total_bytes:.2%}, with {2 * changed / total_bytes:.2%} of the elements changed"
        their_size = f"{PEER} {their_bytes / total_bytes:.2%}"
        yield Row(f"size of a delta, {job}", our_size, their_size, f"{our_bytes / their_bytes:.2f} of its size")
        encodings = {"warmstart": publish, PEER: lambda: in_threads(encode_chunk, old, new)}
        yield harness.faster(f"encoding, {job}", harness.sprint(encodings))
        subscriber.update()
        applyings = {"warmstart": subscriber.update, PEER: lambda: in_threads(apply_chunk, live, codes)}
        yield harness.faster(f"applying, {job}", harness.sprint(applyings, lambda name: name == PEER or publish()))
    assert all(torch.equal(ours[name], each) for name, each in publisher.state.items())


def feed_latency():
    """Both ways round float32 weights, and end when a model in this process has them."""
    from support import s3

    sides, numbers = before_and_after(*CHANGES["one step at 2e-5"]), itertools.count()
    live, other = rounded(sides[0]), rounded(sides[0])
    with s3.server(WORK / "minio") as port, s3.throttled(port, 100 * MB) as slow_port:
        os.environ.update(s3.settings(slow_port))
        feed, file = f"s3://{s3.BUCKET}/feed", f"s3://{s3.BUCKET}/weights.safetensors"
        subscriber = ws.Subscriber(feed, live)
        with ws.Publisher(feed, None, dtype="bfloat16", full_every=None, keep=None) as publisher:

            def by_the_feed():
                publisher.state = sides[(number := next(numbers)) % 2]
                publisher.publish(number).result()
                assert subscriber.update() == number

            def in_full():
                ws.save(rounded(sides[1]), file)
                ws.restore(other, file)

            by_the_feed(), by_the_feed()
            times = harness.race({"warmstart": by_the_feed, "a full save and restore": in_full})
    yield harness.faster("from `publish` to an updated subscriber, MinIO at 100 MB/s", times)
