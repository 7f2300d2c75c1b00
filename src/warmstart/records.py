"""The raw records inside torch's 2016 tar format, on any descriptor, file object, pipe or socket.

All integers are 8 bytes, little-endian. A read takes exactly one record from the stream, and nothing after it.
"""

from __future__ import annotations

import os
import stat
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from warmstart.core.device import Device
from warmstart.core.dtype import dtype_named
from warmstart.core.storage import Storage
from warmstart.core.tensor import Tensor
from warmstart.devices import registry
from warmstart.engine.gather import Gatherer
from warmstart.errors import CorruptError, LimitError, UnsupportedError
from warmstart.formats.torch import records
from warmstart.formats.torch.records import TensorMetadata
from warmstart.memory import staging
from warmstart.memory.addresses import host_memory
from warmstart.saving.capture import capture
from warmstart.stores import descriptors
from warmstart.stores.stream import name_of

__all__ = ["TensorMetadata", "read_storage", "read_tensor_metadata", "write_storage", "write_tensor_metadata"]

_COUNT = struct.Struct("<q")  # of a storage record's elements


def write_storage(stream: Any, storage: Any, dtype: object = None) -> None:
    """Write a storage record: the element count, and then the elements.

    `stream` is a descriptor, a binary file object or a socket. `storage` is a Storage, or a dense array on any device.
    `dtype` says what the elements are. By default they are an array's own, or for a Storage, which is untyped, bytes.

    Raises UnsupportedError if `storage` is anything else, and ValueError if it is not a whole number of elements.
    """
    tensor = capture(storage).tree
    if type(tensor) is not Tensor:
        raise UnsupportedError(f"a storage record holds a Storage or a dense array, not {type(storage).__name__}.")
    element = tensor.dtype if dtype is None else dtype_named(dtype)
    if tensor.nbytes % element.itemsize:
        raise ValueError(f"{tensor.nbytes} bytes are not a whole number of {element} elements")
    descriptors.write_stream(stream, memoryview(_COUNT.pack(tensor.nbytes // element.itemsize)))
    for chunk in Gatherer().chunks(tensor):
        descriptors.write_stream(stream, chunk)


def read_storage(stream: Any, dtype: object = "uint8", *, device: Device | str = "cpu") -> Storage:
    """Return all of the next storage record's elements, as a Storage. Its `.view(dtype)` gives them a type.

    `stream` is a descriptor, a binary file object or a socket. `dtype` says what the elements are, which a record does
    not. `device` is where the Storage is made.

    Raises CorruptError if the stream ends within the record, FormatError if it is not at a record's start, and
    LimitError if the record does not fit in memory.
    """
    nbytes = records.decode_count(_read(stream, _COUNT.size)) * dtype_named(dtype).itemsize
    if (left := _bytes_left(stream)) is not None and nbytes > left:
        raise _cut_short(stream, left, nbytes)
    try:
        storage = Storage(nbytes, device)  # host pages cost nothing until the stream fills them
    except (MemoryError, OverflowError, ValueError):
        raise LimitError(f"{name_of(stream)}: a storage record declares {nbytes} bytes, which do not fit.") from None
    with staging.borrowed(registry.staging_for([storage])) as buffer:
        for start in range(0, nbytes, staging.BLOCK_BYTES):
            count = min(staging.BLOCK_BYTES, nbytes - start)
            direct = storage.address is not None
            block = host_memory(storage, start, count) if direct else host_memory(buffer, 0, count)
            if (got := descriptors.read_stream(stream, block)) < count:
                raise _cut_short(stream, start + got, nbytes)
            if not direct:
                registry.transfer(buffer, 0, storage, start, count)
    return storage


def write_tensor_metadata(stream: Any, shape: Any, strides: Sequence[int] | None = None, offset: int = 0) -> None:
    """Write a tensor record, which says how a tensor views its storage.

    `stream` is a descriptor, a binary file object or a socket. `shape`, `strides` and `offset` are counted in elements,
    and the strides are by default those of a contiguous tensor. In place of all three, `shape` may be a torch tensor or
    a TensorMetadata.

    Raises ValueError if a number is negative, there are too many dimensions, or there is not one stride for each.
    """
    if isinstance(shape, TensorMetadata):
        shape, strides, offset = shape
    elif hasattr(shape, "storage_offset"):
        shape, strides, offset = shape.shape, shape.stride(), shape.storage_offset()
    elif strides is None:
        strides = [int(np.prod(shape[axis + 1 :], dtype=np.int64)) for axis in range(len(shape))]
    assert strides is not None
    descriptors.write_stream(stream, memoryview(records.encode_tensor(shape, strides, offset)))


def read_tensor_metadata(stream: Any) -> TensorMetadata:
    """Return the next tensor record's shape, strides and offset.

    `stream` is a descriptor, a binary file object or a socket. Raises CorruptError if it ends within the record,
    FormatError if it is not at a record's start, and LimitError if the record has too many dimensions.
    """
    return records.decode_tensor(lambda nbytes: _read(stream, nbytes))


def _read(stream: Any, nbytes: int) -> bytearray:
    data = bytearray(nbytes)
    if (got := descriptors.read_stream(stream, memoryview(data))) < nbytes:
        raise _cut_short(stream, got, nbytes)
    return data


def _bytes_left(stream: Any) -> int | None:
    if isinstance(stream, int):
        status = os.fstat(stream)
        return status.st_size - os.lseek(stream, 0, os.SEEK_CUR) if stat.S_ISREG(status.st_mode) else None
    if type(stream).__module__ != "_io" or not stream.seekable():  # seeking may mean unpacking the rest
        return None
    here, end = stream.tell(), stream.seek(0, os.SEEK_END)
    stream.seek(here)
    return int(end - here)


def _cut_short(stream: Any, got: int, wanted: int) -> CorruptError:
    name = f"descriptor {stream}" if isinstance(stream, int) else name_of(stream)
    return CorruptError(f"{name} ends after {got} of the {wanted} bytes that a record needs. Its writer stopped early.")
