"""Keeps the binaries of OpenCL programs, on disk and in checkpoints."""

from __future__ import annotations

import contextlib
import hashlib
import os
import struct
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from warmstart.core.limits import MIB
from warmstart.core.tree import Node, unused_name
from warmstart.errors import listing, require, warn
from warmstart.formats import arm_cache
from warmstart.frameworks.arrays import is_installed
from warmstart.frameworks.contracts import Carried
from warmstart.kernels import sources, trust
from warmstart.kernels.store import KEY, BinaryStore
from warmstart.runtime import exiting
from warmstart.stores.locate import folder_of


@dataclass(frozen=True, slots=True)
class _Recipe:
    context: Any
    source: bytes
    options: tuple[str, ...]

    def keys(self) -> list[str] | None:
        """Give one key for each of the context's devices."""
        headers = os.path.join(os.path.dirname(require("pyopencl", "opencl").__file__), "cl")
        text = sources.fingerprint(self.source, self.options, [headers])
        if text is None:
            return None
        return [hashlib.sha256(f"{text} {_driver_of(each)}".encode()).hexdigest() for each in self.context.devices]

    def compile(self) -> Any:
        program = require("pyopencl", "opencl").Program(self.context, self.source.decode())
        return program.build(list(self.options), cache_dir=False)


@dataclass(frozen=True, slots=True)
class _Built:
    """A program's binary for one device, and the driver that made it."""

    driver: str
    binary: bytes


@dataclass(frozen=True, slots=True)
class _Unfinished:
    """A program to whose binaries the driver may add at a kernel's first launch."""

    recipe: _Recipe
    keys: list[str]


def _driver_of(device: Any) -> str:
    platform = device.platform
    parts = (platform.name, platform.version, device.vendor, device.name, device.version, device.driver_version)
    return " | ".join(parts)


def _from_binaries(context: Any, binaries: Sequence[bytes], options: Sequence[str] = ()) -> Any:
    """Return the built program, or None if the driver rejects a binary."""
    cl = require("pyopencl", "opencl")
    try:
        return cl.Program(context, context.devices, list(binaries)).build(list(options))
    except cl.Error:
        return None


class KernelCache(Carried):
    """Builds OpenCL programs from stored binaries when it can, and never from a stale one.

    `directory` holds the binaries, and is made if need be. If it cannot be used, or others may write to it, there is
    one warning and programs compile each time. Past `max_bytes`, the least recently used binaries are deleted.
    `.hits` counts the builds that found a binary, and `.misses` those that compiled.

    In a state it carries its programs in the checkpoint. They are code, and become live only through a
    `restore` into a state that holds a KernelCache.

    Of many processes that start together, only one compiles. A source whose `#include` is computed by a macro is never
    cached.
    """

    def __init__(self, directory: str | os.PathLike[str], *, max_bytes: int = 1024 * MIB) -> None:
        self.hits: int = 0
        self.misses: int = 0
        self._store = BinaryStore(os.path.realpath(directory), max_bytes)
        self._lock = threading.RLock()
        self._carried: dict[str, bytes] = {}  # from a checkpoint
        self._used: dict[str, _Built] = {}  # what the next checkpoint carries, by key
        self._names: dict[str, str] = {}  # the key of each program's first device
        self._imported: dict[str, bytes] = {}
        self._unfinished: list[_Unfinished] = []
        self._saves = 0

    def build(
        self, context: Any, source: str | bytes, options: str | Sequence[str] = (), *, name: str | None = None
    ) -> Any:
        """Return a built pyopencl.Program, which is compiled only if no stored binary fits.

        `context` is a pyopencl.Context, for all of whose devices the program is built. `source` is its OpenCL C text,
        and `options` are the compiler's, as one string or several. `name` is what `export_programs` calls the program:
        by default, the names of its kernels.

        Raises pyopencl's own error if the source does not compile, and UnsupportedError if pyopencl is not installed.
        """
        text = source.encode() if isinstance(source, str) else source
        recipe = _Recipe(context, text, (options,) if isinstance(options, str) else tuple(options))
        keys = recipe.keys()
        if keys is None:
            self._count(hit=False)
            return recipe.compile()
        if (program := self._load(recipe, keys)) is None:
            with self._store.compiling(keys[0]):
                program = self._load(recipe, keys) or self._compile(recipe, keys)
        with self._lock:
            if keys[0] in self._used and (name or keys[0] not in self._names.values()):
                self._names[name or unused_name(program.kernel_names or keys[0], self._names)] = keys[0]
        return program

    def _count(self, *, hit: bool) -> None:
        with self._lock:
            if hit:
                self.hits += 1
            else:
                self.misses += 1

    def _load(self, recipe: _Recipe, keys: list[str]) -> Any:
        binaries = [self._store.get(key) or self._carried.get(key, b"") for key in keys]
        program = _from_binaries(recipe.context, binaries, recipe.options) if all(binaries) else None
        if program is not None:
            self._count(hit=True)
            self._note(recipe, keys, binaries)
        return program

    def _note(self, recipe: _Recipe, keys: list[str], binaries: Sequence[bytes]) -> None:
        with self._lock:
            for key, device, binary in zip(keys, recipe.context.devices, binaries):
                self._used[key] = _Built(_driver_of(device), binary)

    def _compile(self, recipe: _Recipe, keys: list[str]) -> Any:
        self._count(hit=False)
        program = recipe.compile()
        self._keep(recipe, keys, program)
        if "pocl" in recipe.context.devices[0].platform.version.lower() and os.environ.get("POCL_KERNEL_CACHE") != "0":
            with self._lock:
                if not self._unfinished:
                    exiting.at_exit(self._flush_at_exit)
                self._unfinished.append(_Unfinished(recipe, keys))
        return program

    def _keep(self, recipe: _Recipe, keys: list[str], program: Any, *, only_if_grown: bool = False) -> None:
        by_device = dict(zip(program.devices, program.binaries))
        binaries = [bytes(by_device[device]) for device in recipe.context.devices]
        if only_if_grown and sum(map(len, binaries)) <= sum(len(self._used[key].binary) for key in keys):
            return
        if all(binaries) and recipe.keys() == keys:  # or a header changed during the build
            self._note(recipe, keys, binaries)
            for key, binary in dict(zip(keys, binaries)).items():
                self._store.put(key, binary)

    def flush(self) -> None:
        """Store what the driver has compiled since `build`. Saving and leaving the process do this too.

        PoCL compiles a kernel's last stage at its first launch, and adds that only to a program that is
        built anew, which its own cache makes cheap.
        """
        with self._lock:
            for unfinished in self._unfinished:
                recipe, keys = unfinished.recipe, unfinished.keys
                if keys[0] in self._used and recipe.keys() == keys:
                    self._keep(recipe, keys, recipe.compile(), only_if_grown=True)

    def _flush_at_exit(self) -> None:
        with contextlib.suppress(Exception):
            self.flush()

    def export_programs(self, path: str | os.PathLike[str], *, size_bytes: int = struct.calcsize("N")) -> None:
        """Write the programs built or imported so far as an Arm Compute Library cache file.

        `path` is the file, which is replaced if it exists. `size_bytes` is the width of size_t where the file will be
        read: 8, or 4 for a 32-bit board. The default is this machine's.

        Raises ValueError for any other width, and OSError if the file cannot be written.
        """
        if size_bytes not in (4, 8):
            raise ValueError(f"size_bytes is 4 or 8, not {size_bytes!r}")
        self.flush()
        binaries = {**self._imported, **{name: self._used[key].binary for name, key in self._names.items()}}
        folder_of(path).write(arm_cache.encode(binaries, size_bytes))

    def import_programs(self, context: Any, path: str | os.PathLike[str]) -> dict[str, Any]:
        """Return the built programs of an Arm Compute Library cache file, by name.

        `context` is the pyopencl.Context to build them for. `path` is the file, which may have either width of size_t.
        A missing file has no programs, and those that the driver rejects are left out with a warning. So are all
        of a file that others can write.

        Raises CorruptError if a record is cut short, and LimitError if there are too many records.
        """
        try:
            source = folder_of(path).open()
        except FileNotFoundError:
            return {}
        with contextlib.closing(source):
            if (place := trust.writable_place(source.origin)) is not None:
                trust.warn_of(place)
                return {}
            records = arm_cache.read_records(source)
            binaries = {name: bytes(source.read(where.offset_bytes, where.nbytes)) for name, where in records.items()}
        built = {name: _from_binaries(context, [binary] * len(context.devices)) for name, binary in binaries.items()}
        if rejected := [name for name, program in built.items() if program is None]:
            warn(f"{source.name}: this driver rejects {listing(rejected)}. Build them from source.")
        self._imported.update({name: binary for name, binary in binaries.items() if name not in rejected})
        return {name: program for name, program in built.items() if program is not None}

    def state_dict(self) -> dict[str, Any]:
        """Return the binaries that this cache has built, loaded or restored, each with the name of its driver."""
        with self._lock:
            self._saves += 1
            # Kernels have their first launch early on, so it is enough to flush at saves 1, 2, 4, 8 and so on.
            if self._saves.bit_count() == 1:
                self.flush()
            used = sorted(self._used.items())
            return {"opencl": {key: {"driver": built.driver, "binary": built.binary} for key, built in used}}

    def fits(self, saved: dict[Any, Node]) -> bool:
        """Tell whether `saved`, the top-level entries of a file's branch, is the state of a KernelCache."""
        return "opencl" in saved

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take in the binaries of a `state` from `state_dict`, so that `build` need not compile them.

        Those for a driver that this machine lacks are skipped with one warning, as are all of a state that was read
        from where others can write.
        """
        if not state["opencl"] or trust.refuses(state):
            return
        drivers, foreign = _local_drivers(), set()
        for key, entry in state["opencl"].items():
            if entry["driver"] not in drivers or not KEY.fullmatch(key):
                foreign.add(entry["driver"])
                continue
            self._carried[key] = entry["binary"]
            self._used.setdefault(key, _Built(entry["driver"], entry["binary"]))
            if len(self._store.get(key) or b"") < len(entry["binary"]):
                self._store.put(key, entry["binary"])
        if foreign:
            warn(
                f"skipped OpenCL kernels that were built for another driver, and will compile anew: {listing(foreign)}"
            )


def _local_drivers() -> set[str]:
    if not is_installed("pyopencl"):
        return set()
    cl = require("pyopencl", "opencl")
    try:
        return {_driver_of(device) for platform in cl.get_platforms() for device in platform.get_devices()}
    except cl.Error:
        return set()
