"""Tells the `module` of DDP and its like from a submodule that a model calls so."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from warmstart.core.patterns import IS_WRAPPED
from warmstart.core.tree import Node
from warmstart.frameworks.arrays import is_a

PARALLEL_WRAPPERS = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)


def note_wrappers(module: Any, saved: Node) -> None:
    """Say which is which in the metadata of a captured state_dict, so that `convert` need not guess."""
    for path, entry in (getattr(saved, "_metadata", None) or {}).items():
        if type(path) is str and type(entry) is dict and path.rpartition(".")[2] == "module":
            with contextlib.suppress(AttributeError):  # its state_dict has names of its own making
                owner = module.get_submodule(path.rpartition(".")[0])
                is_deepspeeds = is_a(type(owner), "deepspeed", "DeepSpeedEngine")
                entry[IS_WRAPPED] = isinstance(owner, PARALLEL_WRAPPERS) or is_deepspeeds
