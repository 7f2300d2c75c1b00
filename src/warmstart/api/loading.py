"""load and open."""

from __future__ import annotations

import copy
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import Any

import numpy as np
from msgspec.structs import replace

from warmstart.core import overlap
from warmstart.core.bases import Computed, Extent, Sharded, part_of
from warmstart.core.fields import plain_leaves
from warmstart.core.index import Index, warn_of_other_ranks
from warmstart.core.patterns import Globs
from warmstart.core.tensor import Placement, Tensor, restrided, row_major, strides_of
from warmstart.core.tree import Node
from warmstart.devices import registry
from warmstart.engine import fill
from warmstart.engine.progress import Progress, ProgressCounter
from warmstart.engine.reader import Reader
from warmstart.errors import LimitError, MismatchError, listing, parsing, printable
from warmstart.frameworks.allocate import Allocation, FrameworkName
from warmstart.frameworks.classes import Classes
from warmstart.kernels import trust
from warmstart.restoring.build import Builder
from warmstart.series.opening import Opened
from warmstart.stores.locate import Location, with_options
from warmstart.stores.paths import StorageOptions
from warmstart.transforms.renaming import Rename
from warmstart.transforms.stage import Transform


def load(
    source: Location,
    *,
    framework: FrameworkName | None = None,
    device: object = None,
    at: str | None = None,
    select: Globs | None = None,
    exclude: Globs | None = None,
    rename: Rename | None = None,
    dtype: object = None,
    mmap: bool = False,
    verify: bool = True,
    progress: Progress | None = None,
    storage_options: StorageOptions | None = None,
) -> Any:
    """Return the checkpoint at `source`, of any format, as a new tree in memory of its own. Runs none of its code.

    Tensors come back on the CPU in the framework that saved them, or as NumPy if that is missing, unless
    `framework` or `device` says otherwise. A run's folder stands for its newest step.

    These apply in order. `at` takes one branch. `select` keeps the names under it that match its globs, and
    `exclude` drops the names and branches that match. `rename` maps old names or branches to new ones, or is a
    function of the name. `dtype` rounds the floating tensors as torch does, except quantized ones and counters such as
    Adam's step.

    `mmap` maps a local file copy-on-write. `verify=False` skips the checksums. `progress(done_bytes, total_bytes)`
    is called from the calling thread. `storage_options` are for the store of a URL.

    Tensors are writable, are freed one by one, and are aligned to 64 bytes unless they are views or mapped. As after
    `torch.load`, clone one before you call `resize_` on it. A tensor stays NumPy if its framework lacks its dtype. With
    `device="shared"` they can go to workers without a copy. For OpenCL, `device` may be your own queue.

    From a pickle, a cycle, a class or a function is an `Opaque`, and attributes that were set on a tensor are left out.
    Several arrays or pickles in a row are a list, but from a file object each call reads one. DCP, Orbax, Flax and T5X
    turn keys into text, and only `restore` turns them back.

    Raises FormatError if the source is no checkpoint, and CorruptError if it is damaged.
    """
    transform = Transform(at, select, exclude, rename, dtype)
    allocation = Allocation(framework, registry.device_of(device), mmap=mmap, whole_storages=not transform.narrows)
    with Opened(with_options(source, storage_options), lenient=not verify) as index:
        warn_of_other_ranks(index)
        tree, tensors = transform.apply(index.tree, index.tensors, index.name)
        return read_tree(index, Reader(index, verify=verify), tree, tensors.values(), allocation, progress, verify)


def read_tree(
    index: Index,
    reader: Reader,
    tree: Node,
    tensors: Iterable[Tensor],
    allocation: Allocation,
    progress: Progress | None = None,
    verify: bool = True,
    known: Classes | None = None,
) -> Any:
    try:
        allocation.add(tensors)
    except MemoryError:
        raise LimitError(f"{index.name} does not fit in memory. Load part of it with select, or use mmap.") from None
    jobs = allocation.jobs if verify else [job for job in allocation.jobs if job[1] is not None]
    counter = ProgressCounter(progress, sum([src.nbytes for src, _ in jobs]) if progress else 0)
    fill.read(jobs, reader, counter)
    counter.finish()
    with trust.reading(index.files):
        return Builder(index.name, allocation.value, known).build(tree)


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """What the index says of a tensor: its `shape`, the `device` that it was saved from, and so on.

    `tied_to` names the first tensor that shares its memory, if any.
    The `dtype` and `nbytes` of a quantized tensor in a GGUF file are those that it is stored with. It reads as float32.
    """

    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    device: str
    tied_to: str | None = None


class Checkpoint:
    """An open checkpoint. Only its index has been read. Several threads may read from it at once.

    `source` and `storage_options` are as in `open`, which is the usual way to get one.
    """

    def __init__(self, source: Location, *, storage_options: StorageOptions | None = None) -> None:
        self._opened = Opened(with_options(source, storage_options))
        self._index: Index = self._opened.index
        self._sound: set[Extent] = set()
        self._closed = False
        self.format: str = self._index.format
        self.metadata: dict[str, str] = self._index.metadata
        self.checksummed: bool = self._index.checksummed
        self.classes: list[str] = self._index.classes  # what its pickles name; none is ever imported
        self.details: dict[str, Any] = self._index.details.as_dict()  # shards, ranks, step, metrics, compressed

    @cached_property
    def tensors(self) -> Mapping[str, TensorInfo]:
        """Every tensor, by dotted name."""
        ties: dict[Tensor, str] = {}
        tensors = self._index.tensors
        names = {tensor: name for name, tensor in tensors.items()}
        for views in overlap.by_base(tensors.values()):
            for group in overlap.overlapping(views) if len(views) > 1 else ():
                ties.update(dict.fromkeys(group[1:], names[group[0]]))
        return MappingProxyType({name: self._info(tensor, ties.get(tensor)) for name, tensor in tensors.items()})

    def _info(self, tensor: Tensor, tied_to: str | None) -> TensorInfo:
        shape, device = tensor.traits.packed_shape or tensor.shape, tensor.traits.device
        if quantized := self._index.quantized.get(tensor):
            return TensorInfo(quantized.type_name, shape, quantized.nbytes, device, tied_to)
        return TensorInfo(tensor.dtype.name, shape, tensor.nbytes, device, tied_to)

    def _showing(self, index: Index) -> Checkpoint:
        """Give another view of the same open files."""
        view = copy.copy(self)
        view._index = index
        for cached in ("tensors", "values"):
            vars(view).pop(cached, None)
        return view

    def _check_walk(self, names: Iterable[str]) -> None:
        """Raise LimitError if going through every value of these tensors would take far longer than reading them."""
        with parsing(self._index.name, "its tensors"):
            overlap.check_walk(self._index.tensors[name] for name in names)

    @cached_property
    def values(self) -> Mapping[str, Any]:
        """Everything that is not a tensor, by dotted name. Objects stay Opaque, so nothing is imported."""
        return MappingProxyType(plain_leaves(self._index.tree))

    def read(self, name: str, index: Any = None, *, framework: FrameworkName | None = None) -> Any:
        """Return the tensor called `name`, or the part of it that `index` picks by NumPy's rules.

        Slices read little more than their bytes. `framework` is as in `load`.
        """
        if name not in self._index.tensors:
            raise MismatchError(
                f"{self._index.name} has no tensor {printable(name)!r}. It has {listing(self._index.tensors)}."
            )
        tensor, rest = self._index.tensors[name], None
        if index is not None:
            tensor, rest = _narrowed(tensor, index)
        allocation = Allocation(framework)
        if rest is None:
            return read_tree(self._index, self._live_reader(), tensor, [tensor], allocation)
        plain = replace(tensor, traits=replace(tensor.traits, big_endian=False))
        whole = read_tree(self._index, self._live_reader(), plain, [plain], Allocation("numpy"))
        return allocation.adopt(np.asarray(whole[rest]), plain)

    def verify(self, progress: Progress | None = None) -> None:
        """Read all the data, and raise CorruptError if any is damaged.

        Where `checksummed` is false, this shows only that the file is whole and readable. `progress` is as in `load`.
        """
        self._live_reader()
        Reader(self._index).verify(ProgressCounter(progress))

    def _live_reader(self) -> Reader:
        """Each read has its own, so that one thread's verdict is never taken for another's."""
        if self._closed:
            raise ValueError(f"{self._index.name} has been closed")
        return Reader(self._index, sound=self._sound)

    def close(self) -> None:
        """Close its files. What has been read stays valid."""
        self._closed = True
        self._opened.close()

    def __enter__(self) -> Checkpoint:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Checkpoint {self._index.name}: {self.format}, {len(self._index.tensors)} tensors>"


def open(source: Location, *, storage_options: StorageOptions | None = None) -> Checkpoint:
    """Read only the index of the checkpoint at `source`, to list its tensors, read some of them, or verify it.

    `storage_options` are for the store of a URL. Raises FormatError if the source is no checkpoint.
    """
    return Checkpoint(source, storage_options=storage_options)


def _narrowed(tensor: Tensor, index: Any) -> tuple[Tensor, Any]:
    """Return the part of a tensor that an index needs, and what is left of the index to apply to that."""
    parts = index if isinstance(index, tuple) else (index,)
    if not all(
        part is ... or (isinstance(part, (slice, int, np.integer)) and not isinstance(part, bool)) for part in parts
    ):
        return tensor, index
    np.broadcast_to(np.uint8(0), tensor.shape)[parts]  # for NumPy's own errors
    at = next((at for at, part in enumerate(parts) if part is ...), len(parts))
    given = [part for part in parts if part is not ...]
    parts = (*given[:at], *[slice(None)] * (len(tensor.shape) - len(given)), *given[at:])
    picks = [range(size)[part] for size, part in zip(tensor.shape, parts)]
    spans = [pick if isinstance(pick, range) else range(pick, pick + 1) for pick in picks]
    if isinstance(tensor.base, (Sharded, Computed)):
        starts = [min(span[0], span[-1]) if span else 0 for span in spans]
        sizes = [abs(span[-1] - span[0]) + 1 if span else 0 for span in spans]
        rest = tuple(slice(None, None, pick.step) if isinstance(pick, range) else 0 for pick in picks)
        return part_of(tensor, starts, sizes), rest
    strides = strides_of(tensor)
    kept = [(len(pick), step * pick.step) for pick, step in zip(picks, strides) if isinstance(pick, range)]
    offset = tensor.offset + sum(map(operator.mul, (span.start for span in spans), strides)) * all(spans)
    view = restrided(tensor, tuple(size for size, _ in kept), tuple(step for _, step in kept), offset)
    if view.strides and min(view.strides) < 0:
        view.placement = Placement(row_major(view.shape, view.dtype.itemsize))
    else:
        view.placement = None
    return view, None
