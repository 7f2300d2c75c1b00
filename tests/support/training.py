"""A small training job with everything that can break an exact resume."""

import random

import numpy as np
import torch
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

import warmstart as ws

OPTIMIZERS = {
    **{name: (name, {}) for name, kind in vars(torch.optim).items() if isinstance(kind, type) and name != "Optimizer"},
    "SGD": ("SGD", {"momentum": 0.9}),
    "LBFGS": ("LBFGS", {"lr": 0.05, "max_iter": 3, "history_size": 4}),
    "amsgrad": ("Adam", {"amsgrad": True, "foreach": True}),
    "centered": ("RMSprop", {"centered": True, "momentum": 0.5}),
    "fused AdamW": ("AdamW", {"fused": True}),
    "fused SGD": ("SGD", {"fused": True, "momentum": 0.9}),
    "fused Adagrad": ("Adagrad", {"fused": True}),
}


class Net(nn.Module):
    """Its layers have equal shapes, so a mix-up of their optimizer state passes every check of shapes."""

    def __init__(self, reverse=False, sparse=False):
        super().__init__()
        makers = {
            "embed": lambda: nn.Embedding(8, 8, sparse=sparse),
            "first": lambda: nn.Linear(8, 8),
            "norm": lambda: nn.BatchNorm1d(8),
            "second": lambda: nn.Linear(8, 8),
            "frozen": lambda: nn.Linear(8, 8).requires_grad_(False),
            "unused": lambda: nn.Linear(8, 8),
            "head": lambda: nn.Linear(8, 8, bias=False),
        }
        for name in reversed(makers) if reverse else makers:
            setattr(self, name, makers[name]())
        if not sparse:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        hidden = nn.functional.dropout(self.norm(self.first(self.embed(tokens))).tanh(), 0.2, self.training)
        return self.head(self.frozen(self.second(hidden)))


class Job:
    def __init__(self, kind="AdamW", *, seed=0, reverse=False, workers=0, own_generator=False, device="cpu"):
        for seed_with in (torch.manual_seed, np.random.seed, random.seed):
            seed_with(seed)
        name, options = OPTIMIZERS[kind]
        self.model = Net(reverse, sparse=name == "SparseAdam").to(device)
        parameters = list(self.model.parameters())
        groups = [
            {"params": [p for p in parameters if p.ndim == 2]},
            {"params": [p for p in parameters if p.ndim == 1], "lr": 0.003},
        ]
        groups = {"LBFGS": parameters, "Muon": groups[:1], "SparseAdam": [self.model.embed.weight]}.get(name, groups)
        self.optimizer = getattr(torch.optim, name)(groups[::-1] if reverse else groups, **options)
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(self.optimizer, 7)
        generator = torch.Generator().manual_seed(seed) if own_generator else None
        self.loader = StatefulDataLoader(
            torch.arange(28) % 8, 4, shuffle=True, num_workers=workers, generator=generator
        )
        self.state = {
            "rng": ws.RandomState(),
            "optim": self.optimizer,
            "sched": self.scheduler,
            "model": self.model,
            "data": self.loader,
        }
        self._batches = iter(())

    def step(self):
        while (tokens := next(self._batches, None)) is None:
            self._batches = iter(self.loader)
        tokens = tokens.to(self.model.embed.weight.device)
        scale = 1 + random.random() / 10 + np.random.rand() / 10

        def closure():
            self.model.zero_grad()
            loss = nn.functional.cross_entropy(self.model(tokens), (tokens + 1) % 8) * scale
            loss.backward()
            return loss

        loss = self.optimizer.step(closure)
        self.scheduler.step()
        return loss.item()

    def weights(self):
        return dict(sorted(self.model.state_dict().items()))
