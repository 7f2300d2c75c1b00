"""What the server of forked.py imports once for all its processes."""

import contextlib
import gc
import importlib

import warmstart as ws

LIBRARIES = [
    "support",
    "torch._dynamo",
    "torch.distributed.checkpoint.state_dict",
    "lightning",
    "gcsfs",  # which Lightning imports to look at any path
    "omegaconf",
    "torchdata.stateful_dataloader",
    "transformers.trainer",
    "transformers.models.llama.modeling_llama",
]

for library in LIBRARIES:
    with contextlib.suppress(ImportError):  # its tests skip
        importlib.import_module(library)
for name in ("Run", "load", "restore", "save"):  # but not our trainers: a stock job runs without them
    getattr(ws, name)
gc.freeze()  # or each process would copy all these objects' pages in its first collection
