import io
import os
import socket
import struct
import threading

import numpy as np
import pytest
import torch

import warmstart as ws
from warmstart import records


def test_the_bytes_are_those_that_torch_reads_and_writes(path):
    values = torch.arange(5.0)
    with open(path, "wb", buffering=0) as file:
        records.write_storage(file.fileno(), values)
        values.untyped_storage()._write_file(file, True, True, 4)
    assert path.read_bytes() == struct.pack("<q5f", 5, *range(5)) * 2
    stream = io.BytesIO()
    records.write_tensor_metadata(stream, torch.ones(4, 6)[1:, 2:].t())
    assert stream.getvalue() == struct.pack("<6q", 2, 4, 3, 1, 6, 8)


def test_junk_above_the_dimension_count_is_ignored():
    stream = io.BytesIO(struct.pack("<iI3q", 1, 0xDEADBEEF, 7, 2, 3))
    assert records.read_tensor_metadata(stream) == ((7,), (2,), 3)


@pytest.mark.parametrize("kind", ["pipe", "socket", "non-blocking"])
def test_records_follow_one_another_on_any_stream(kind):
    out, into = socket.socketpair() if kind == "socket" else os.pipe()
    if kind == "non-blocking":
        os.set_blocking(out, False)
        os.set_blocking(into, False)
    values = np.arange(1_200_000)

    def write():
        records.write_storage(into, ws.Storage.wrap(values), "int64")
        records.write_tensor_metadata(into, (2, 3))

    writer = threading.Thread(target=write)
    writer.start()
    assert np.array_equal(records.read_storage(out, "int64").view("int64").numpy(), values)
    assert records.read_tensor_metadata(out) == ((2, 3), (3, 1), 0)
    writer.join()
    for end in (out, into):
        end.close() if kind == "socket" else os.close(end)


@pytest.mark.parametrize(
    "data", [b"", b"\1\0\0", struct.pack("<qf", 2, 1), struct.pack("<q", -1), struct.pack("<q", 2**60)]
)
def test_a_short_or_absurd_record_is_an_error(data):
    out, into = os.pipe()
    os.write(into, data)
    os.close(into)
    for stream in (out, io.BytesIO(data)):
        with pytest.raises(ws.Error):
            records.read_storage(stream, "float32")
    os.close(out)
