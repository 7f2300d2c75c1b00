"""Sizes past which a state or a file is refused before anything is allocated."""

KIB = 1 << 10
MIB = 1 << 20
PAGE_BYTES = 4096
CACHE_LINE_BYTES = 64

MAX_HEADER_BYTES = 100_000_000  # safetensors' own
MAX_DEPTH = 200
MAX_DIMENSIONS = 64
MAX_TENSORS = 1_000_000
MAX_SPAN_BYTES = 1 << 40  # address space under views that overlap with gaps between them


def round_up(value: int, multiple: int) -> int:
    return value + -value % multiple
