"""Random chains of torch operations, traced on stored tensors, against the same on real ones."""

import random

import pytest
import torch
from support import assert_same

import warmstart as ws
from warmstart.api.loading import read_tree
from warmstart.core import dtype, pieces
from warmstart.core.bases import part_of
from warmstart.engine.reader import Reader
from warmstart.frameworks.allocate import Allocation
from warmstart.frameworks.torch.tracing import Trace
from warmstart.models.source import Source
from warmstart.series.opening import Opened
from warmstart.transforms.casting import cast_tensor


def in_pieces(tensor):
    halves = [(0, 1), (1, tensor.shape[1] - 1)]
    parts = [pieces.PlacedTensor((0, at, 0), part_of(tensor, (0, at, 0), (4, size, 2))) for at, size in halves]
    return pieces.joined("w", tensor.shape, parts)


STORED = [lambda tensor: tensor, in_pieces, lambda tensor: cast_tensor(in_pieces(tensor), dtype.BY_NAME["float32"])]


def operation(rng, rank):
    axis, other = rng.randrange(rank), rng.randrange(rank)
    return rng.choice(
        [
            lambda x: x.chunk(2, axis)[-1],
            lambda x: x.unbind(axis)[-1].unsqueeze(other),
            lambda x: x.transpose(axis, other),
            lambda x: x.contiguous(),
            lambda x: torch.cat([x, x.narrow(axis, 0, 1)], axis),
            lambda x: torch.stack([x, x], axis)[0 if axis else 1],
            lambda x: torch.stack([x, -x], -1).flatten(-2),
            lambda x: x.reshape(x.shape[::-1]),
            lambda x: x[:, [0, -1]],
            lambda x: x[::2],
        ]
    )


@pytest.mark.parametrize("seed", range(6))
def test_a_traced_chain_gives_torchs_own_values(seed):
    rng, values = random.Random(seed), torch.randn(4, 6, 2)
    ws.save({"row-major": values, "turned": values.permute(2, 0, 1).contiguous().permute(1, 2, 0)}, "file")
    torch.save(ws.load("file"), "file.pt")
    with (opened := Opened(rng.choice(["file", "file.pt"]))) as index:
        for _ in range(25):
            chain = [operation(rng, 3) for _ in range(rng.randint(1, 5))]
            trace = Trace("file", Source.of(opened).read)
            ours, theirs = trace.stand_in(rng.choice(STORED)(rng.choice(list(index.tensors.values())))), values
            for step in chain:
                theirs = step(theirs)
                with trace.following():
                    ours = step(ours)
            tensor = trace.tensor_of(ours)
            got = read_tree(index, Reader(index), tensor, [tensor], Allocation("torch"))
            assert_same(
                got.contiguous().clone(memory_format=torch.contiguous_format).flatten(), theirs.flatten().clone()
            )
