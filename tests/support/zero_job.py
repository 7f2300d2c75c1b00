"""A small job with all that makes ZeRO's layout hard: uneven sizes, two groups, ties, frozen weights and buffers."""

import os

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 7)
        self.frozen = nn.Linear(7, 5).requires_grad_(False)
        self.mix = nn.Conv1d(5, 7, 3, padding=1)
        self.again = self.mix
        self.gain = nn.Parameter(torch.ones(1))
        self.head = nn.Linear(7, 11, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("shift", torch.rand(7))
        self.register_buffer("seen", torch.tensor(2**40 + 1))

    def forward(self, tokens):
        hidden = self.mix(self.frozen(self.embed(tokens)).transpose(1, 2)).transpose(1, 2)
        return self.head(hidden * self.gain + self.shift.to(hidden.dtype)).float().square().mean()


def optimizer_for(model):
    trained = [each for each in model.parameters() if each.requires_grad]
    matrices, others = [each for each in trained if each.ndim > 1], [each for each in trained if each.ndim == 1]
    return torch.optim.AdamW([{"params": matrices}, {"params": others, "lr": 0.03, "weight_decay": 0.0}], lr=0.01)


def batch(step):
    return torch.randint(11, (2, 4), generator=torch.Generator().manual_seed(step))


def leave():
    """End a rank at once. DeepSpeed keeps gloo's threads alive, and one that enters Python as it exits aborts it."""
    torch.distributed.barrier()
    os._exit(0)
