"""One interface to the random generators of Python, NumPy and torch, whether global or the user's own."""

from __future__ import annotations

import abc
import functools
import random
import struct
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import xxhash

from warmstart.core.values import checked_generator_state, without_arrays
from warmstart.memory.addresses import twister_bytes

ACCELERATORS = ("cuda", "xpu", "mps", "npu", "hpu", "mlu", "musa", "sdaa")  # the last five come with their plug-ins
_REMEMBERED = 4


def seed_from(*parts: object) -> int:
    """Mix plain values into a seed of 63 bits, which every process and release makes alike."""
    return xxhash.xxh3_64_intdigest(repr(parts).encode()) >> 1


class Stream(abc.ABC):
    @abc.abstractmethod
    def state(self) -> Any:
        """Give it as plain values."""

    @abc.abstractmethod
    def set_state(self, state: Any) -> None: ...

    @abc.abstractmethod
    def seed(self, seed: int) -> None: ...

    def quick_state(self) -> Any:
        """Give one that is not to be stored."""
        return self.state()

    def as_seeded(self) -> object:
        """Give a value that is equal for streams that the script has seeded alike."""
        return self.state()

    def draw_seed(self) -> int:
        """Give a seed, and move on so that the next one is another."""
        seed = seed_from(self.state())
        self.seed(seed_from(seed))
        return seed


# Loading swaps states for each batch, and most of them have not changed since the last.
@functools.lru_cache(_REMEMBERED)
def _unpacked(words: bytes) -> tuple[int, ...]:
    return struct.unpack(f"<{len(words) // 4}I", words)


class _PythonStream(Stream):
    def __init__(self, generator: Any) -> None:
        self._generator = generator

    def state(self) -> Any:
        version, words, spare_gaussian = self._generator.getstate()
        return version, struct.pack(f"<{len(words)}I", *words), spare_gaussian

    def quick_state(self) -> Any:
        return self._generator.getstate()

    def set_state(self, state: Any) -> None:
        version, words, spare_gaussian = state
        self._generator.setstate((version, _unpacked(words) if type(words) is bytes else words, spare_gaussian))

    def seed(self, seed: int) -> None:
        self._generator.seed(seed)

    def draw_seed(self) -> int:
        return int(self._generator.getrandbits(63))


class _NumpyStream(Stream):
    """A RandomState, a Generator or a BitGenerator. `np.random` stands for the global one."""

    def __init__(self, generator: Any) -> None:
        self._generator = generator
        self._is_legacy = generator is np.random or isinstance(generator, np.random.RandomState)
        self._known: dict[bytes, Any] = {}  # recent states of a Mersenne Twister, which are slow to ask for

    @property
    def _bits(self) -> Any:
        generator = self._generator
        if generator is np.random:
            return generator.get_bit_generator()
        return generator._bit_generator if self._is_legacy else getattr(generator, "bit_generator", generator)

    def state(self) -> Any:
        if type(bits := self._bits) is not np.random.MT19937:  # the others are a few numbers
            return without_arrays(self._whole_state())
        state = self._known.get(raw := twister_bytes(bits))
        if state is None or state.get("has_gauss"):  # a spare number is used up without a draw
            state = self._whole_state()
            state["state"]["key"] = state["state"]["key"].astype("<u4").tobytes()
            self._known = dict([*self._known.items(), (raw, self._known.get(raw, state))][-_REMEMBERED:])
        return state

    def _whole_state(self) -> Any:
        return self._generator.get_state(legacy=False) if self._is_legacy else self._bits.state

    def set_state(self, state: Any) -> None:
        state = dict(checked_generator_state(state))
        if type(key := state["state"].get("key")) is bytes:
            state["state"] = {**state["state"], "key": _unpacked(key)}  # which NumPy reads faster than an array
        if self._generator is np.random and type(self._bits).__name__ != state["bit_generator"]:
            self._generator.set_bit_generator(getattr(np.random, state["bit_generator"])())
        if self._is_legacy:
            self._generator.set_state(state)
        else:
            self._bits.state = state

    def seed(self, seed: int) -> None:
        if self._is_legacy and type(self._bits) is np.random.MT19937:
            self._generator.seed(seed >> 31)  # torch takes the low bits, into a generator of the same kind
        elif self._is_legacy:
            self._generator.set_state(type(self._bits)(seed).state)
        else:
            self._bits.state = type(self._bits)(seed).state

    def draw_seed(self) -> int:
        return int(self._bits.random_raw()) >> 1


class _TorchStream(Stream):
    def __init__(self, generator: Any) -> None:
        self._generator = generator

    def state(self) -> Any:
        return self._generator.get_state().numpy().tobytes()

    def set_state(self, state: Any) -> None:
        torch = sys.modules["torch"]
        self._generator.set_state(torch.frombuffer(bytearray(memoryview(state)), dtype=torch.uint8))

    def seed(self, seed: int) -> None:
        self._generator.manual_seed(seed)

    def as_seeded(self) -> object:
        return self._generator.initial_seed()

    def draw_seed(self) -> int:
        torch, generator = sys.modules["torch"], self._generator
        return int(torch.empty((), dtype=torch.int64, device=generator.device).random_(generator=generator))


def stream_of(generator: Any) -> Stream:
    """`generator` is one that `is_generator` knows."""
    if isinstance(generator, random.Random):
        return _PythonStream(generator)
    return _TorchStream(generator) if hasattr(generator, "manual_seed") else _NumpyStream(generator)


def host_streams() -> dict[str, Stream]:
    """Give the host's global generators. Torch's is among them only if it has been imported."""
    streams: dict[str, Stream] = {"python": _PythonStream(random), "numpy": _NumpyStream(np.random)}
    if torch := sys.modules.get("torch"):
        streams["torch"] = _TorchStream(torch.default_generator)
    return streams


def accelerator_streams() -> dict[str, Stream]:
    """Give the generator of the present device, for each backend that has started and shows its generators."""
    backends: dict[str, Any] = {name: sys.modules.get(f"torch.{name}") for name in ACCELERATORS}
    return {
        name: _TorchStream(each.default_generators[each.current_device()])
        for name, each in backends.items()
        if getattr(each, "default_generators", ()) and each.is_initialized()  # in a forked worker it is not
    }


def global_streams() -> dict[str, Stream]:
    return host_streams() | accelerator_streams()


def states_of(streams: Mapping[str, Stream]) -> dict[str, Any]:
    return {name: stream.state() for name, stream in streams.items()}


def set_states(streams: Mapping[str, Stream], states: Mapping[str, Any]) -> None:
    for name, stream in streams.items():
        if name in states:
            stream.set_state(states[name])
