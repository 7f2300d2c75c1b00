"""Fast, crash-safe, checksummed checkpoints for PyTorch, JAX and NumPy."""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING

from warmstart.errors import CorruptError as CorruptError
from warmstart.errors import DivergenceWarning as DivergenceWarning
from warmstart.errors import Error as Error
from warmstart.errors import FormatError as FormatError
from warmstart.errors import LimitError as LimitError
from warmstart.errors import MismatchError as MismatchError
from warmstart.errors import PartialRestoreWarning as PartialRestoreWarning
from warmstart.errors import UnsupportedError as UnsupportedError
from warmstart.runtime import exiting as _exiting  # noqa: F401
from warmstart.runtime import forking as _forking  # noqa: F401

if TYPE_CHECKING:
    from warmstart import accelerate as accelerate
    from warmstart import dcp as dcp
    from warmstart import keep as keep
    from warmstart import libtorch as libtorch
    from warmstart import lightning as lightning
    from warmstart import records as records
    from warmstart import testing as testing
    from warmstart import transformers as transformers
    from warmstart.api.converting import average as average
    from warmstart.api.converting import convert as convert
    from warmstart.api.copying import copy as copy
    from warmstart.api.exporting import export as export
    from warmstart.api.loading import Checkpoint as Checkpoint
    from warmstart.api.loading import TensorInfo as TensorInfo
    from warmstart.api.loading import load as load
    from warmstart.api.loading import open as open
    from warmstart.api.restoring import match as match
    from warmstart.api.restoring import restore as restore
    from warmstart.api.saving import save as save
    from warmstart.api.saving import save_async as save_async
    from warmstart.core.device import Allocator as Allocator
    from warmstart.core.device import Device as Device
    from warmstart.core.patterns import Globs as Globs
    from warmstart.core.storage import Storage as Storage
    from warmstart.core.tree import Opaque as Opaque
    from warmstart.devices.registry import register_copy as register_copy
    from warmstart.devices.registry import register_device as register_device
    from warmstart.engine.progress import Progress as Progress
    from warmstart.feed.publisher import Publisher as Publisher
    from warmstart.feed.subscriber import Subscriber as Subscriber
    from warmstart.frameworks.allocate import FrameworkName as FrameworkName
    from warmstart.frameworks.classes import register_type as register_type
    from warmstart.frameworks.data.batches import Batches as Batches
    from warmstart.frameworks.lazy import Lazy as Lazy
    from warmstart.frameworks.rng import RandomState as RandomState
    from warmstart.kernels.inductor import CompiledKernels as CompiledKernels
    from warmstart.kernels.opencl import KernelCache as KernelCache
    from warmstart.ranks.groups import Timeout as Timeout
    from warmstart.report import Report as Report
    from warmstart.run.run import Run as Run
    from warmstart.saving.pending import Pending as Pending
    from warmstart.stores.locate import Location as Location
    from warmstart.stores.paths import StorageOptions as StorageOptions
    from warmstart.transforms.renaming import Rename as Rename

__version__ = "0.1.0"

# Each name is imported at its first use, so that a program pays only for what it calls.
_HOMES = {
    "Allocator": "core.device",
    "Batches": "frameworks.data.batches",
    "Checkpoint": "api.loading",
    "CompiledKernels": "kernels.inductor",
    "Device": "core.device",
    "FrameworkName": "frameworks.allocate",
    "Globs": "core.patterns",
    "KernelCache": "kernels.opencl",
    "Lazy": "frameworks.lazy",
    "Location": "stores.locate",
    "Opaque": "core.tree",
    "Pending": "saving.pending",
    "Progress": "engine.progress",
    "Publisher": "feed.publisher",
    "RandomState": "frameworks.rng",
    "Rename": "transforms.renaming",
    "Report": "report",
    "Run": "run.run",
    "Storage": "core.storage",
    "StorageOptions": "stores.paths",
    "Subscriber": "feed.subscriber",
    "TensorInfo": "api.loading",
    "Timeout": "ranks.groups",
    "average": "api.converting",
    "convert": "api.converting",
    "copy": "api.copying",
    "export": "api.exporting",
    "load": "api.loading",
    "match": "api.restoring",
    "open": "api.loading",
    "register_copy": "devices.registry",
    "register_device": "devices.registry",
    "register_type": "frameworks.classes",
    "restore": "api.restoring",
    "save": "api.saving",
    "save_async": "api.saving",
}
_MODULES = ("accelerate", "dcp", "keep", "libtorch", "lightning", "records", "testing", "transformers")

if not TYPE_CHECKING:  # or a type checker would let any misspelt name pass
    __all__ = sorted([*_HOMES, "keep", *(name for name in globals() if name.endswith(("Error", "Warning")))])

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


if "WARMSTART_CHECK" in os.environ:  # this process is being tried by `warmstart check`
    importlib.import_module(f"{__name__}.checking.startup")
