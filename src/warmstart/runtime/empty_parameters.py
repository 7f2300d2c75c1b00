"""Lets one thread build a torch module whose parameters take no memory, while its buffers have their values."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def parameters_on_meta() -> Iterator[None]:
    import torch

    thread = threading.get_ident()

    def emptied(module: Any, name: str, parameter: Any) -> Any:
        if threading.get_ident() != thread or parameter is None or parameter.is_meta:
            return None
        return torch.nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)

    with torch.nn.modules.module.register_module_parameter_registration_hook(emptied):
        yield
