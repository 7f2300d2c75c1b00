"""Fast, crash-safe, checksummed checkpoints for PyTorch, JAX and NumPy."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from warmstart import exiting as _exiting  # noqa: F401
from warmstart.errors import (
    CorruptError,
    Error,
    FormatError,
    LimitError,
    MismatchError,
    PartialRestoreWarning,
    UnsupportedError,
)

if TYPE_CHECKING:
    from warmstart import accelerate as accelerate
    from warmstart import dcp as dcp
    from warmstart import keep
    from warmstart import libtorch as libtorch
    from warmstart import lightning as lightning
    from warmstart import records as records
    from warmstart import testing as testing
    from warmstart import transformers as transformers
    from warmstart.api.converting import average, convert
    from warmstart.api.copying import copy
    from warmstart.api.loading import Checkpoint, TensorInfo, load, open
    from warmstart.api.restoring import match, restore
    from warmstart.api.saving import save, save_async
    from warmstart.core.device import Allocator, Device
    from warmstart.core.patterns import Globs
    from warmstart.core.storage import Storage
    from warmstart.core.tree import Opaque
    from warmstart.devices.registry import register_copy, register_device
    from warmstart.engine.pending import Pending
    from warmstart.engine.progress import Progress
    from warmstart.feed.publisher import Publisher
    from warmstart.feed.subscriber import Subscriber
    from warmstart.frameworks.allocate import FrameworkName
    from warmstart.frameworks.lazy import Lazy
    from warmstart.frameworks.rng import RandomState
    from warmstart.kernels.inductor import CompiledKernels
    from warmstart.kernels.opencl import KernelCache
    from warmstart.plan.report import Report
    from warmstart.ranks.groups import Timeout
    from warmstart.restoring.classes import register_type
    from warmstart.run.run import Run
    from warmstart.stores.locate import Location
    from warmstart.stores.paths import StorageOptions
    from warmstart.transforms.renaming import Rename

__version__ = "0.1.0"

# Each name is imported at its first use, so that a program pays only for what it calls.
_HOMES = {
    "Allocator": "core.device",
    "Checkpoint": "api.loading",
    "CompiledKernels": "kernels.inductor",
    "Device": "core.device",
    "FrameworkName": "frameworks.allocate",
    "Globs": "core.patterns",
    "KernelCache": "kernels.opencl",
    "Lazy": "frameworks.lazy",
    "Location": "stores.locate",
    "Opaque": "core.tree",
    "Pending": "engine.pending",
    "Progress": "engine.progress",
    "Publisher": "feed.publisher",
    "RandomState": "frameworks.rng",
    "Rename": "transforms.renaming",
    "Report": "plan.report",
    "Run": "run.run",
    "Storage": "core.storage",
    "StorageOptions": "stores.paths",
    "Subscriber": "feed.subscriber",
    "TensorInfo": "api.loading",
    "Timeout": "ranks.groups",
    "average": "api.converting",
    "convert": "api.converting",
    "copy": "api.copying",
    "load": "api.loading",
    "match": "api.restoring",
    "open": "api.loading",
    "register_copy": "devices.registry",
    "register_device": "devices.registry",
    "register_type": "restoring.classes",
    "restore": "api.restoring",
    "save": "api.saving",
    "save_async": "api.saving",
}
_MODULES = ("accelerate", "dcp", "keep", "libtorch", "lightning", "records", "testing", "transformers")

__all__ = [
    "Allocator",
    "Checkpoint",
    "CompiledKernels",
    "CorruptError",
    "Device",
    "Error",
    "FormatError",
    "FrameworkName",
    "Globs",
    "KernelCache",
    "Lazy",
    "LimitError",
    "Location",
    "MismatchError",
    "Opaque",
    "PartialRestoreWarning",
    "Pending",
    "Progress",
    "Publisher",
    "RandomState",
    "Rename",
    "Report",
    "Run",
    "Storage",
    "StorageOptions",
    "Subscriber",
    "TensorInfo",
    "Timeout",
    "UnsupportedError",
    "average",
    "convert",
    "copy",
    "keep",
    "load",
    "match",
    "open",
    "register_copy",
    "register_device",
    "register_type",
    "restore",
    "save",
    "save_async",
]


if not TYPE_CHECKING:  # or a type checker would let any misspelt name pass

    def __getattr__(name: str) -> object:
        if name in _MODULES:
            return importlib.import_module(f"{__name__}.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        importlib.import_module(f"{__name__}.devices")
        value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
