"""Produces any range of any tensor's values, row-major and little-endian, wherever the tensor lies."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterable, Iterator

import numpy as np
from msgspec.structs import replace

from warmstart.devices import registry, staging
from warmstart.engine.read_plan import pieces_of
from warmstart.engine.reader import Reader
from warmstart.model.bases import Converted, Sharded, part_of
from warmstart.model.dtype import to_numpy
from warmstart.model.elements import copy_elements
from warmstart.model.limits import KIB, MIB
from warmstart.model.memory import copy_bytes
from warmstart.model.storage import Storage, host_memory, host_storage
from warmstart.model.tensor import Job, Tensor, box, boxes_of_range, covering, dense, is_contiguous, span

Part = tuple[Tensor, int, int, int]  # a tensor, a range of its values in bytes, and where that goes
_SMALL_BYTES = 512 * KIB


class Gatherer:
    """Safe for several threads. `reader` serves the tensors that lie in a file."""

    def __init__(self, reader: Reader | None = None) -> None:
        self.reader = reader
        self._mirrors: dict[Tensor, tuple[Tensor, list[int]]] = {}
        self._lock = threading.RLock()

    def fill(self, parts: Iterable[Part], out: Storage) -> None:
        address, jobs, transfers = out.address, list[Job](), list[registry.Transfer]()
        assert address is not None
        for tensor, start, stop, at in parts:
            base = tensor.base
            if type(base) is Storage and not tensor.encoding and (not tensor.strides or is_contiguous(tensor)):
                if base.address is not None and stop - start < _SMALL_BYTES:
                    copy_bytes(address + at, base.address + tensor.offset + start, stop - start)
                else:
                    transfers.append((base, tensor.offset + start, out, at, stop - start))
            elif start < stop:
                self._fill_elements(tensor, start, stop, out, at, jobs)
        registry.transfer_all(transfers)
        if jobs:
            assert self.reader is not None
            self.reader.fetch(jobs)

    def chunks(self, tensor: Tensor) -> Iterator[memoryview]:
        """Yield a tensor's values in blocks. Each is valid until the next is asked for."""
        with staging.borrowed() as buffer:
            for start in range(0, tensor.nbytes, staging.BLOCK_BYTES):
                stop = min(start + staging.BLOCK_BYTES, tensor.nbytes)
                self.fill([(tensor, start, stop, 0)], buffer)
                yield host_memory(buffer, 0, stop - start)

    def _fill_elements(self, tensor: Tensor, start: int, stop: int, out: Storage, at: int, jobs: list[Job]) -> None:
        base = tensor.base
        if type(base) is Converted and tensor.dtype != base.dtype:  # raw bytes of it, which start as whole values
            start, stop = tensor.offset + start, tensor.offset + stop
            tensor = dense(base, base.dtype, (base.nbytes // base.dtype.itemsize,))
        itemsize = tensor.dtype.itemsize
        if start % itemsize or stop % itemsize:  # a block's edge runs through an element
            low, high = start - start % itemsize, stop + -stop % itemsize
            whole = self._copy_of(tensor, low, high)
            registry.transfer(whole, start - low, out, at, stop - start)
            return
        first, count = start // itemsize, (stop - start) // itemsize
        on_host = type(base) is Storage and base.address is not None
        if type(base) is Sharded or (on_host and tensor.strides):
            for starts, sizes in boxes_of_range(tensor.shape, first, first + count):
                dst = dense(out, tensor.dtype, sizes, at)
                if on_host:
                    copy_elements(box(tensor, starts, sizes), dst)
                else:
                    self._fill_pieces(part_of(tensor, starts, sizes), dst, jobs)
                at += math.prod(sizes) * itemsize
            return
        if not is_contiguous(tensor):
            self.fill([(self._mirror(tensor, stop - start), start, stop, at)], out)
            return
        src = dense(base, tensor.dtype, (count,), tensor.offset + start)
        src.encoding = tensor.encoding
        dst = dense(out, tensor.dtype, (count,), at)
        if type(base) is Converted:
            self._convert(base, src.offset, dst)
        elif type(base) is Storage:
            registry.transfer(base, src.offset, out, at, src.nbytes)
            copy_elements(replace(dst, encoding=src.encoding), dst)
        else:
            jobs.append((src, dst))

    def _fill_pieces(self, src: Tensor, dst: Tensor, jobs: list[Job]) -> None:
        for piece, to in pieces_of(src, dst):
            assert to is not None
            if type(piece.base) is not Storage:
                jobs.append((piece, to))
            elif piece.base.address is not None:
                copy_elements(piece, to)
            else:
                copy_elements(dense(self._copy_of(piece, 0, piece.nbytes), piece.dtype, piece.shape), to)

    def _copy_of(self, tensor: Tensor, start: int, stop: int) -> Storage:
        copy = host_storage(stop - start)
        self.fill([(tensor, start, stop, 0)], copy)
        return copy

    def _mirror(self, tensor: Tensor, nbytes: int) -> Tensor:
        """Bring a strided tensor to the host once, for all the blocks that need it: each touches all of it."""
        with self._lock:
            if tensor not in self._mirrors:
                start, stop = span(tensor)
                copy = self._copy_of(covering(tensor, start, stop), 0, stop - start)
                mirror = replace(tensor, base=copy, offset=tensor.offset - start, encoding=0)
                self._mirrors[tensor] = mirror, [tensor.nbytes]
            mirror, left = self._mirrors[tensor]
            left[0] -= nbytes
            if left[0] <= 0:
                del self._mirrors[tensor]
        return mirror

    def _convert(self, base: Converted, offset_bytes: int, dst: Tensor) -> None:
        source, first = base.source, offset_bytes // base.dtype.itemsize
        out = np.frombuffer(host_memory(dst.base, dst.offset, dst.nbytes), to_numpy(dst.dtype))
        step, width = 4 * MIB // source.dtype.itemsize, source.dtype.itemsize
        with staging.borrowed() as buffer:
            for at in range(0, len(out), step):
                part = out[at : at + step]
                self.fill([(source, (first + at) * width, (first + at + len(part)) * width, 0)], buffer)
                base.convert(np.frombuffer(host_memory(buffer), to_numpy(source.dtype), len(part)), part)
