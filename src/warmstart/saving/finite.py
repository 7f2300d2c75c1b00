"""Counts the bytes of a file's entries that hold NaN or infinity, while it is written."""

from __future__ import annotations

from collections.abc import Mapping

from msgspec.structs import replace

from warmstart.core import dtype as dtypes
from warmstart.core.tensor import Tensor, dense, distinct, restrided
from warmstart.engine.gather import Gatherer
from warmstart.engine.making import make_now
from warmstart.formats.native.file import FilePlan
from warmstart.formats.native.folder import OWN, piece_name
from warmstart.formats.native.layout import Layout
from warmstart.memory.probes import Probes, are_finite
from warmstart.transforms.encodings import packed_weights


class FiniteCheck:
    """An entry is probed as its own dtype, but for the few whose bytes the state reads in another way."""

    def __init__(self, layout: Layout, gatherer: Gatherer) -> None:
        self._gatherer = gatherer
        bits = packed_weights(layout.entries.values())
        self._bits = {name for name, each in layout.entries.items() if each in bits} if bits else set()
        self._views: dict[str, list[Tensor]] = {}  # by entry, those that a probe would miss. Offsets are within it
        for name, note in layout.notes.items():
            if "dtype" in note and (entry := layout.entries.get(key := note.get("entry", name))) is not None:
                dtype = dtypes.from_json(note["dtype"])
                may_have_nan = dtype.is_floating or "complex" in dtype.name
                if may_have_nan and (dtype != entry.dtype or dtype.descr is not None) and "tiling" not in note:
                    view = dense(entry.base, dtype, tuple(note["shape"]), note.get("offset", 0))
                    if strides := note.get("strides"):
                        view = distinct(restrided(view, view.shape, strides, view.offset))
                    self._views.setdefault(key, []).append(view)

    def watch(self, plan: FilePlan) -> None:
        plan.probes = Probes([tensor.dtype.name for tensor in plan.tensors], plan.offsets)

    def count(self, plan: FilePlan, entries: Mapping[str, Tensor]) -> int:
        """Give the count for a file that was watched, and has been written."""
        assert plan.probes is not None
        found = {plan.tensors[position] for position in plan.probes.found()}
        if not found and not self._views:
            return 0
        count = 0
        for entry, tensor in entries.items():
            name = entry.removesuffix(OWN)
            if tensor in found:
                count += 0 if name.partition(piece_name(""))[0] in self._bits else tensor.nbytes
            elif name in self._views:
                count += 0 if self._are_finite(tensor, self._views[name]) else tensor.nbytes
        return count

    def _are_finite(self, entry: Tensor, views: list[Tensor]) -> bool:
        make_now([entry := replace(entry)])
        copy = self._gatherer.copy_of(entry, 0, entry.nbytes)
        return all(are_finite(replace(view, base=copy).numpy(), view.dtype) for view in views)
