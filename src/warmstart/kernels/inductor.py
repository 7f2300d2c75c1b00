"""Carries what `torch.compile` has built: torch's artifacts, its C++ libraries and its tests of the processor."""

from __future__ import annotations

import contextlib
import functools
import os
import platform
import re
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from warmstart.core.tree import Node
from warmstart.errors import FormatError, listing, printable, require, warn
from warmstart.frameworks.contracts import Carried
from warmstart.kernels import trust
from warmstart.runtime import patches
from warmstart.stores.local import LocalPath

_LOADERS = ("CppCodeCache", "CppPythonBindingsCodeCache", "CppWrapperCodeCache")
# Torch's test programs. Where one is optional, the attribute that says whether it passed.
_PROBES = {
    "_avx_code": "",
    "_avx512_vnni_code": "",
    "_amx_code": "",
    "_avx512_bf16_code": "_is_avx512_bf16_supported",
    "_amx_fp16_code": "_is_amx_fp16_supported",
}
_OF_ANOTHER_TORCH = (AttributeError, TypeError)  # what a change to its private names would raise
_KEY = re.compile(r"[a-z0-9]{20,64}")


class CompiledKernels(Carried):
    """Stands in a state for what `torch.compile` has built in this process.

    That is code. It becomes live only through a `restore` into a state that holds this object, and only
    under the same torch, compiler and processor.

    Restore it before the first compiled call. Dynamo still traces the Python code. torch knows its C++ kernels by the
    path where it is installed, so those compile again if that differs.
    """

    def __init__(self) -> None:
        self._restored: dict[str, Any] | None = None

    def state_dict(self) -> dict[str, Any]:
        """Return the kernels that this process has used, or those that were restored if it has used none yet.

        If this torch keeps its kernels in an unknown way, this warns and returns a state without any.
        """
        try:
            return self._collect()
        except _OF_ANOTHER_TORCH as error:
            warn(f"saved no torch.compile kernels, because this torch keeps them in a way that is not known: {error}")
            return _nothing()

    def _collect(self) -> dict[str, Any]:
        artifacts = libraries = None
        if "torch._inductor.codecache" in sys.modules:
            artifacts = require("torch", "torch").compiler.save_cache_artifacts()
            libraries = _used_libraries()
        if not artifacts and not libraries:  # nothing has run yet, so what was restored travels on
            return self._restored or _nothing()
        return {
            "environment": _environment(),
            "artifacts": artifacts[0] if artifacts else b"",
            "libraries": libraries,
            "probes": _probes(),
            "folder": _folder_in_keys(),
        }

    def fits(self, saved: dict[Any, Node]) -> bool:
        """Tell whether `saved`, the top-level entries of a file's branch, is the state of a CompiledKernels."""
        return "artifacts" in saved

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Put the kernels of a `state` from `state_dict` into torch's cache. Call it before the first compiled call.

        Kernels for another torch, Python, compiler, processor or GPU are skipped with a warning, as they are if the
        cache cannot be written, or if the state was read from where others can write.

        Raises FormatError if a kernel's key could lead out of the cache, and UnsupportedError if there are kernels and
        torch is not installed.
        """
        if not state["environment"] or trust.refuses(state):
            return
        here, then = _environment(), state["environment"]
        if changed := [f"{key} was {then.get(key)}" for key in here if here[key] != then.get(key)]:
            warn(f"skipped the torch.compile kernels, which will compile anew, because {listing(changed)}.")
            return
        if state["libraries"] and state.get("folder", "") != _folder_in_keys():
            warn(
                "torch.compile will build its C++ kernels anew, because this torch knows them by its cache folder. "
                f"Set TORCHINDUCTOR_CACHE_DIR to {printable(state.get('folder'))}, as it was, or upgrade torch."
            )
        try:
            _install_probes(state["probes"])
            _install_libraries(state["libraries"])
            if state["artifacts"]:
                require("torch", "torch").compiler.load_cache_artifacts(state["artifacts"])
        except OSError as error:
            warn(f"skipped the torch.compile kernels, because torch's cache folder cannot be written: {error}")
        except _OF_ANOTHER_TORCH as error:
            warn(
                f"skipped the torch.compile kernels, because this torch takes them in a way that is not known: {error}"
            )
        self._restored = state

    def __repr__(self) -> str:
        return "CompiledKernels()"


def _nothing() -> dict[str, Any]:
    return {"environment": {}, "artifacts": b"", "libraries": {}, "probes": {}}


@functools.cache
def _environment() -> dict[str, str]:
    torch = require("torch", "torch")
    try:
        compiler = subprocess.run([os.environ.get("CXX", "g++"), "--version"], capture_output=True, text=True).stdout
    except OSError:
        compiler = ""
    features: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    supported = sorted(name for name, value in features.items() if value is True)
    processor = supported or [torch.backends.cpu.get_cpu_capability()]
    return {
        "torch": f"{torch.__version__} {torch.version.git_version}",
        "python": str(sys.implementation.cache_tag),
        "compiler": compiler.partition("\n")[0],
        "processor": " ".join([platform.machine(), *processor]),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else "",
    }


def _folder_in_keys() -> str:
    """Torch 2.7's kernels include a header by its path in the cache."""
    codecache = require("torch._inductor.codecache", "torch")
    return str(codecache.cache_dir()) if hasattr(codecache, "cpp_prefix_path") else ""


def _path(key: str, suffix: str) -> str:
    if not _KEY.fullmatch(key):
        raise FormatError(f"a carried kernel has the key {printable(key)!r}, which could lead out of the cache.")
    _name, _folder, path = require("torch._inductor.codecache", "torch").get_path(key, suffix)
    return str(path)


@functools.lru_cache(maxsize=4096)
def _contents(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def _write(path: str, data: bytes) -> None:
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        if file.read() == data:
            return
    LocalPath(path).write(data)


class _CarriedLibrary:
    """Takes the place of torch's own loader, which would first precompile headers that it does not need."""

    def __init__(self, loader: Any, key: str) -> None:
        self._loader, self._key, self.library = loader, key, None

    def __call__(self) -> Any:
        if self.library is None:
            self.library = self._loader._load_library(_path(self._key, "main.so"), self._key)
        return self.library


def _used_libraries() -> dict[str, dict[str, bytes]]:
    """Collect the built C++ libraries, which torch's own artifacts leave out."""
    codecache = sys.modules["torch._inductor.codecache"]
    found: dict[str, dict[str, bytes]] = {}
    for name in _LOADERS:
        for key, load in sorted(vars(getattr(codecache, name, object)).get("cache", {}).items()):
            if not isinstance(load, _CarriedLibrary) or load.library is not None:
                for suffix in ("main.so", "so"):  # the second is torch 2.7's
                    with contextlib.suppress(FileNotFoundError):
                        found.setdefault(name, {})[key] = _contents(_path(key, suffix))
    return found


def _install_libraries(libraries: dict[str, dict[str, bytes]]) -> None:
    codecache = require("torch._inductor.codecache", "torch")
    for name in _LOADERS:
        for key, library in libraries.get(name, {}).items():
            _write(_path(key, "main.so"), library)
            getattr(codecache, name).cache.setdefault(key, _CarriedLibrary(getattr(codecache, name), key))


def _probes() -> dict[str, list[str]]:
    """Name the tests of vector instructions that passed. Torch compiles each and runs it in a new process."""
    isa = require("torch._inductor.cpu_vec_isa", "torch")
    usable = isa.valid_vec_isa_list() if isa.valid_vec_isa_list.cache_info().currsize else []
    return {str(each): [code for code in _PROBES if _has_passed(each, code)] for each in usable}


def _has_passed(isa: Any, code: str) -> bool:
    flag = _PROBES[code]
    return hasattr(isa, code) and bool(not flag or getattr(isa, flag))


def _install_probes(probes: dict[str, list[str]]) -> None:
    """Answer those tests from the record, since the compiler and the processor are the same."""
    for each in require("torch._inductor.cpu_vec_isa", "torch").supported_vec_isa_list:
        if passed := {getattr(each, code) for code in probes.get(str(each), ()) if code in _PROBES}:
            try:
                patches.apply(__name__, each, "check_build", functools.partial(_answering, passed))
                bool(each)  # torch runs the tests now, and remembers the answers
            finally:
                patches.undo(__name__)


def _answering(passed: set[str], check_build: Callable[[str], bool]) -> Callable[[str], bool]:
    return lambda code: code in passed or check_build(code)
