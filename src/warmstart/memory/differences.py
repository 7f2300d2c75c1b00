"""Codes the differences between two runs of words, and adds them to a run. docs/format.md describes a code."""

from __future__ import annotations

import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmstart.core.allocation import address_of
from warmstart.core.limits import KIB
from warmstart.memory import core

MOST_BYTES = 512 * KIB  # of one run
_HEAD_BYTES = 5
_SAMPLED_CHANGES = 256
_DENSE = 0  # the first byte of a code that has every word's difference
_MOST_SHIFT, _MOST_LENGTH = 20, 31

Numbers = NDArray[np.int64]


class Pair(NamedTuple):
    old: memoryview
    new: memoryview
    word_bytes: int


class Patch(NamedTuple):
    """The next run of some words, and the length of its code."""

    nbytes: int
    word_bytes: int
    code_bytes: int


def _check_run(nbytes: int, word_bytes: int) -> None:
    if word_bytes not in (1, 2, 4) or nbytes % word_bytes or not 0 < nbytes <= MOST_BYTES:
        raise ValueError(f"{nbytes} bytes are not a run of words of {word_bytes}")


def find(pairs: Sequence[Pair], out: memoryview) -> Sequence[int]:
    """Put the pairs' codes in `out`, one after another, and give their lengths: at most a byte over each run's."""
    table = []
    for old, new, word_bytes in pairs:
        _check_run(len(new), word_bytes)
        if len(old) != len(new):
            raise ValueError("the runs of a pair differ in length")
        table += [address_of(old), address_of(new), len(new), word_bytes]
    if sum(table[2::4]) + len(pairs) > len(out):
        raise ValueError("the codes may not fit")
    if core.compiled is not None:
        return array.array("Q", core.compiled.find_differences(array.array("Q", table).tobytes(), address_of(out)))
    codes = [_encode(pair) for pair in pairs]
    joined = b"".join(codes)
    out[: len(joined)] = joined
    return [len(code) for code in codes]


def add(places: Sequence[memoryview], patches: Sequence[Patch], codes: bytes | memoryview) -> bool:
    """Add consecutive codes to the runs that fill these places. False: one is malformed, and words may have changed."""
    table: list[int] = []
    runs, waiting, place = [], iter(places), memoryview(b"")
    for nbytes, word_bytes, code_bytes in patches:
        _check_run(nbytes, word_bytes)
        if not place:
            address = address_of(place := next(waiting, place))
        if nbytes > len(place):
            raise ValueError("the patches do not fit their words")
        table += [address, nbytes, word_bytes, code_bytes]
        runs.append(place[:nbytes])
        address, place = address + nbytes, place[nbytes:]
    if place or any(waiting) or sum(table[3::4]) != len(codes):
        raise ValueError("the patches do not fit their words and codes")
    codes = memoryview(codes)
    if core.compiled is not None:
        return core.compiled.add_differences(array.array("Q", table).tobytes(), address_of(codes))
    for run, (_, word_bytes, code_bytes) in zip(runs, patches):
        if code_bytes and not _add(np.frombuffer(run, f"<u{word_bytes}"), codes[:code_bytes]):
            return False
        codes = codes[code_bytes:]
    return True


def _bit_lengths(values: Numbers) -> Numbers:
    return np.frexp(values)[1].astype(np.int64)


def _encode(pair: Pair) -> bytes:
    kind = f"<i{pair.word_bytes}"
    differences = np.frombuffer(pair.new, kind) - np.frombuffer(pair.old, kind)
    places = np.flatnonzero(differences != 0)
    if not len(places):
        return b""
    changes = differences[places].astype(np.int64)
    shift = ((len(differences) - len(places) // 2) // len(places) >> 1).bit_length()
    sample = _bit_lengths(np.abs(changes[:_SAMPLED_CHANGES]) - 1)
    order = max(int(sample.sum()) // len(sample) - 1, 0)
    gaps = np.diff(places, prepend=-1) - 1
    sizes = np.abs(changes) - 1 + (1 << order)
    lengths = _bit_lengths(sizes) - 1
    runs = _pack_runs(np.stack([gaps >> shift, lengths - order], axis=1).ravel())
    signed_sizes = (sizes - (1 << lengths)) << 1 | (changes < 0)
    fields = _pack_fields(gaps & ((1 << shift) - 1) | signed_sizes << shift, shift + 1 + lengths)
    if _HEAD_BYTES + len(runs) + len(fields) > len(pair.new):
        return bytes([_DENSE]) + bytes(differences.astype(kind).data)
    return bytes([shift + 1, order]) + len(runs).to_bytes(3, "little") + runs + fields


def _pack_runs(zeros: Numbers) -> bytes:
    ones = np.cumsum(zeros + 1) - 1
    bits = np.zeros(ones[-1] + 1, np.uint8)
    bits[ones] = 1
    return np.packbits(bits, bitorder="little").tobytes()


def _pack_fields(fields: Numbers, widths: Numbers) -> bytes:
    ends = np.cumsum(widths)
    places, shifts = np.divmod((ends - widths).astype(np.uint64), np.uint64(64))
    values, words = fields.astype(np.uint64), np.zeros(ends[-1] // 64 + 2, "<u8")
    np.add.at(words, places, values << shifts)
    np.add.at(words, places + np.uint64(1), values >> np.uint64(1) >> (np.uint64(63) - shifts))
    return words.tobytes()[: (ends[-1] + 7) // 8]


def _add(words: NDArray[np.unsignedinteger], code: memoryview) -> bool:
    if code[0] == _DENSE:
        if is_whole := len(code) == 1 + words.nbytes:
            words += np.frombuffer(code[1:], words.dtype)
        return is_whole
    if len(code) < _HEAD_BYTES:
        return False
    shift, order, fields_at = code[0] - 1, code[1], _HEAD_BYTES + int.from_bytes(code[2:5], "little")
    if shift > _MOST_SHIFT or order > _MOST_LENGTH or fields_at > len(code):
        return False
    ones = np.flatnonzero(np.unpackbits(np.frombuffer(code[_HEAD_BYTES:fields_at], np.uint8), bitorder="little"))
    zeros = np.diff(ones, prepend=-1) - 1
    lengths = zeros[1::2] + order
    widths = shift + 1 + lengths
    if len(ones) % 2 or np.any(lengths > _MOST_LENGTH) or (widths.sum() + 7) // 8 != len(code) - fields_at:
        return False
    padded = bytes(code[fields_at:]) + bytes(8)
    at_each_byte: Numbers = np.ndarray(len(padded) - 7, "<i8", padded, strides=(1,))
    starts = np.cumsum(widths) - widths
    fields = at_each_byte[starts >> 3] >> (starts & 7)
    places = np.cumsum((zeros[::2] << shift) + (fields & ((1 << shift) - 1)) + 1) - 1
    if np.any(places >= len(words)):
        return False
    sizes = (fields >> (shift + 1) & ((1 << lengths) - 1) | 1 << lengths) + 1 - (1 << order)
    words[places] += np.where(fields >> shift & 1, -sizes, sizes).astype(words.dtype)
    return True
