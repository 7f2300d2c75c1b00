"""Where the table of formats meets a file that starts with a pickle: torch's old stream, or bare pickles."""

from __future__ import annotations

from warmstart.core.index import Index
from warmstart.formats.contracts import File
from warmstart.formats.torch import legacy, tensors


def read_index(file: File) -> Index:
    return legacy.read_stream(file.source, tensors.RULES)
