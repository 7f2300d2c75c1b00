"""Small states and files of our own making, for the tests and as the fuzzer's seeds."""

import argparse
import collections
import datetime as dt
import decimal
import fractions
import io
import pathlib
import pickle
import struct
import tarfile
import uuid
import zipfile
import zoneinfo

import numpy as np


def plain_values():
    return {
        "none": None,
        "bools": [True, False],
        "ints": (0, -1, 2**53 + 1, -(2**200)),
        "floats": [1.0, -0.0, 1e-320, float("inf"), float("-inf"), float("nan")],
        "complex": complex(-0.0, float("inf")),
        "text": ["", "é\0\U0001f600", "\ud800", '"quoted"'],
        "bytes": [b"", b"\0\xff", bytearray(b"ab")],
        "ranges": [range(1, 9, 2), slice(None, 3, -1), ...],
        "sets": [{1, "a", (2, 3)}, frozenset({None})],
        "keys": {1: "a", (1, "x"): "b", None: "c", 2.5: "d", b"k": "e", dt.date(2020, 1, 2): "f"},
        "ordered": collections.OrderedDict(b=1, a=2),
        "default": collections.defaultdict(list, a=[1]),
        "counter": collections.Counter("abca"),
        "deque": collections.deque([1, 2], maxlen=5),
        "paths": [pathlib.Path("a/b"), pathlib.PureWindowsPath("C:/x")],
        "times": [
            dt.datetime(2020, 1, 2, 3, 4, 5, 6),
            dt.datetime(2020, 1, 2, tzinfo=dt.timezone(dt.timedelta(hours=2), "two")),
            dt.datetime(2020, 6, 2, tzinfo=zoneinfo.ZoneInfo("Europe/Paris")),
            dt.time(1, 2),
            dt.timedelta(1, 2, 3),
        ],
        "numbers": [decimal.Decimal("1.10"), fractions.Fraction(2, 3), uuid.UUID(int=7)],
        "namespace": argparse.Namespace(lr=0.1, out=pathlib.Path("out"), seed=np.int64(3)),
        "scalars": [np.float32(1.5), np.float64("nan"), np.bool_(True), np.str_("x"), np.datetime64("2020-01-01")],
        "dtype": np.dtype("float16"),
    }


def numpy_arrays():
    base = np.arange(24, dtype=np.float32).reshape(4, 6)
    record = np.dtype([("id", "<i4"), ("xy", "<f4", (2,)), ("name", "S3")], align=True)
    return {
        "base": base,
        "row": base[1],
        "fortran": np.asfortranarray(base * 2),
        "scalar": np.array(7, np.int16),
        "empty": np.zeros((0, 3), np.uint8),
        "complex": np.array([1 + 2j], np.complex128),
        "strings": np.array(["a", "bcd"]),
        "dates": np.array(["2020-01-01", "NaT"], "M8[s]"),
        "records": np.zeros(2, record),
    }


def torch_tensors():
    import torch

    base = torch.arange(24.0).reshape(4, 6)
    scales, zeros = torch.tensor([0.1, 0.2, 0.3, 0.4]), torch.tensor([0, 1, 2, 3])
    return {
        "base": base,
        "column": base[:, 2],
        "parameter": torch.nn.Parameter(base.clone().t()),
        "half": base.bfloat16(),
        "unsigned": base.to(torch.uint16),
        "conjugated": torch.tensor([1 + 2j]).conj(),
        "coo": base.to_sparse(),
        "csr": base.to_sparse_csr(),
        "quantized": torch.quantize_per_tensor(base, 0.5, 3, torch.quint8),
        "per_channel": torch.quantize_per_channel(base, scales, zeros, 0, torch.qint8),
        "small": [torch.float16, torch.device("cuda:1"), torch.Size([2, 3])],
    }


def rezip(data, change=lambda name, body: body, compression=zipfile.ZIP_STORED, rename=lambda name: name, zip64=False):
    out = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(out, "w", compression) as new:
        for name in old.namelist():
            if (body := change(name, old.read(name))) is not None:
                with new.open(rename(name), "w", force_zip64=zip64) as member:
                    member.write(body)
    return out.getvalue()


def _old_string(text):
    return b"U" + bytes([len(text)]) + text.encode()


def torch_tar(junk=b"\xde\xad\xbe\xef", device="cpu"):
    """A file as Python 2 and torch 0.1 wrote it: `weight` is 0..5 as 2x3 and `bias` views its last three."""

    def record(key, storage, shape, strides, offset):
        opening = b"\x80\x02K" + bytes([key]) + b"K" + bytes([storage]) + b"ctorch\nFloatTensor\n\x87."
        return (
            opening
            + struct.pack("<i", len(shape))
            + junk
            + struct.pack(f"<{2 * len(shape) + 1}q", *shape, *strides, offset)
        )

    def parameter(key):
        return b"ctorch.nn.parameter\nParameter\n)\x81(" + _old_string(str(key)) + b"QNN\x88\x89tb"

    package = b"torch" if device == "cpu" else b"torch.cuda"
    storages = pickle.dumps(1, 2) + b"\x80\x02K\x01" + _old_string(device) + b"c" + package + b"\nFloatStorage\n\x87."
    storages += struct.pack("<q6f", 6, *range(6)) + pickle.dumps([(2, 1, 3, 3)], 2)
    pairs = b"".join(b"](" + _old_string(name) + parameter(key) + b"e" for name, key in (("weight", 10), ("bias", 11)))
    members = {
        "sys_info": pickle.dumps({"protocol_version": 1000, "little_endian": True}, 2),
        "pickle": b"\x80\x02ccollections\nOrderedDict\n](" + pairs + b"e\x85R.",
        "tensors": pickle.dumps(2, 2) + record(10, 1, (2, 3), (3, 1), 0) + record(11, 2, (3,), (1,), 0),
        "storages": storages,
    }
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w", format=tarfile.PAX_FORMAT) as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return out.getvalue()
