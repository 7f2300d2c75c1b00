"""The libraries that have particulars. No object of one exists before it is imported, so only those are asked."""

from __future__ import annotations

import functools
import importlib
import sys

from warmstart.core import values
from warmstart.core.tree import Opaque
from warmstart.frameworks import arrays
from warmstart.frameworks.contracts import Decoder, Framework

_MODULES = {"torch": "torch.objects", "omegaconf": "omegaconf", "pydantic": "pydantic", "jax": "jax.pytrees"}


@functools.cache
def _named(library: str) -> Framework:
    framework: Framework = importlib.import_module(f"warmstart.frameworks.{_MODULES[library]}").FRAMEWORK
    return framework


def imported() -> list[Framework]:
    return [_named(library) for library in _MODULES if sys.modules.get(library) is not None]


def builtin_decoder(node: Opaque) -> Decoder | None:
    """Give the decoder for a standard value or for a library's own, if that library is installed."""
    name = node.type_name
    if name in values.TORCH_VALUES and arrays.is_installed("torch"):
        from warmstart.frameworks.torch.values import decoder_for

        return decoder_for(node)
    if name == values.PRNG_KEY and arrays.is_installed("jax"):
        from warmstart.frameworks.jax.arrays import decode_key

        return decode_key
    return values.DECODERS.get(name)
