"""What a restore will do, gathered before it changes anything."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import msgspec

from warmstart.core.bases import Computed
from warmstart.core.dtype import DType
from warmstart.core.fields import leaves
from warmstart.core.patterns import Patterns
from warmstart.core.tensor import Base, ReadRequest, Shape, Tensor, view_key
from warmstart.core.tree import Node, tensors_in
from warmstart.frameworks.plan.findings import WHOLE_STATE, Difference, DtypeNames, Finding, summary
from warmstart.frameworks.plan.records import Assign, Call, FillArray, HandOver, Keep, LoadValue, NewArray, Step
from warmstart.transforms.casting import can_cast, cast_tensor
from warmstart.transforms.counters import is_counter

Record = FillArray | NewArray | LoadValue | Assign | HandOver
R = TypeVar("R", bound=Record)
_QUANTIZE_FIRST = "Quantize the model in the same way first, or restore weights that are not quantized"


class Contents(Protocol):
    """A file's data. Planning reads some only where the index cannot tell whether a restore would be right."""

    def read(self, jobs: list[ReadRequest]) -> None: ...

    def digest(self, tensor: Tensor) -> str: ...


@dataclass(frozen=True, slots=True)
class RestoreRequest:
    """What is to be restored, and on what terms."""

    file_name: str
    tree: Node  # under `at`, and renamed
    contents: Contents
    at: str | None = None
    strict: bool = True
    cast: bool = False
    ignore: Patterns = field(default_factory=lambda: Patterns(()))
    optional: Patterns = field(default_factory=lambda: Patterns(()))
    origins: dict[str, str] = field(default_factory=dict)  # the old name of each value that has been renamed
    has_text_keys: bool = False  # the file's format lost the keys' types, so the state has to tell them
    keeps_order: bool = True  # the file has a module's tensors in the order that the module had them
    extras: frozenset[str] = frozenset()  # values of the file that need no place in the state
    takes_at: bool = True  # whether the function that was called has that argument, for an error to suggest
    is_whole_module: bool = False  # the file was converted from one that held modules with all their attributes
    own_bases: Collection[Base] = ()  # as in the index
    members: tuple[int, ...] = ()  # which rank of this job stands for each saved one, if they are as many
    has_other_ranks: bool = False  # in number, than saved it
    twins: dict[Any, Any] = field(default_factory=dict)  # of the models on meta, which all walks share
    quantized: Callable[[], Collection[Tensor]] = tuple  # gives the file's weights that have scales, and those


class Pairing(msgspec.Struct, gc=False):
    """A live array, and the tensor that the file has for it. Optimizers find their parameters' names by these."""

    name: str
    live: Any
    saved: Tensor | None


class Plan:
    """`barred` holds what an earlier walk found out too late to leave it out itself.

    `left_out` is the optional names for which an earlier walk found no partner that fits. They count as ignored.
    """

    def __init__(self, request: RestoreRequest, barred: dict[str, Finding], left_out: Collection[str] = ()) -> None:
        self.request, self.barred, self.left_out = request, barred, left_out
        self.records: list[Record] = []
        self.calls: list[Call] = []
        self.result: Step = Keep(None)
        self.findings: list[Finding] = []
        self.warnings: list[str] = []
        self.pairings: list[Pairing] = []
        self.strays: dict[Tensor, str] = {}  # the file's tensors that have no place, with their names here
        self.collections: dict[str, Node] = {}  # lists of tensors, and the containers that plain objects hold
        self.random: dict[str, Any] = {}  # the generators, and the objects of our own that may have some
        self.late: dict[str, Finding] = {}  # about what had been planned already, and is barred in the next walk
        self._ignore = self._with_new_names(request.ignore).with_names(left_out)
        self._optional = self._with_new_names(request.optional)
        self.ignores_any = bool(self._ignore)
        self._casts: dict[object, Tensor] = {}

    def _with_new_names(self, patterns: Patterns) -> Patterns:
        return patterns.with_names(new for new, old in self.request.origins.items() if patterns.cover(old))

    def add(self, record: R) -> R:
        self.records.append(record)
        return record

    def restored(self) -> Iterator[tuple[str, bool]]:
        """Yield each name that gets its saved value, and whether that is cast on the way."""
        for record in self.records:
            match record:
                case FillArray() | NewArray():
                    yield record.name, type(record.source.base) is Computed
                case LoadValue(name=str(name)):
                    yield name, any(type(tensor.base) is Computed for tensor in tensors_in(record.node))
                case HandOver():
                    yield record.name, record.is_cast
                case Assign():
                    yield record.name, False

    def usable_names(self) -> set[str]:
        """Name what is restored, or would be with cast=True."""
        return {name for name, _ in self.restored()} | {finding.name for finding in self.findings if finding.dtypes}

    def lasting_findings(self) -> list[Finding]:
        """List the findings that neither a cast nor settling another one would settle."""
        return [finding for finding in self.findings if not finding.dtypes and not finding.is_echo]

    def ignores(self, name: str | None, node: Node = None) -> bool:
        """Tell whether `ignore` covers a name of the state's, or the name that its tensor has in the file."""
        return self.ignores_any and self._covers(self._ignore, name, node)

    def needs_no_partner(self, name: str) -> bool:
        return self.ignores(name) or self._optional.cover(name)

    def optional_misfits(self) -> set[str]:
        """Name the findings that `optional` covers. One that a cast would settle has a partner, and still stands."""
        if not self._optional:
            return set()
        saved = {name: tensor for tensor, name in self.strays.items()}
        saved.update({pairing.name: pairing.saved for pairing in self.pairings if pairing.saved is not None})
        findings = [finding for finding in self.findings if not finding.dtypes]
        covered = [each for each in findings if self._covers(self._optional, each.name, saved.get(each.name))]
        # An echo may end with its cause, and then has a partner after all.
        causes = {finding.name for finding in covered if not finding.is_echo}
        return causes or {finding.name for finding in covered}

    def _covers(self, patterns: Patterns, name: str | None, node: Node) -> bool:
        if patterns.cover(name):
            return True
        at = self.request.at
        return type(node) is Tensor and patterns.cover(node.name.removeprefix(f"{at}.") if at else node.name)

    def note(self, finding: Finding) -> None:
        if not self.ignores(finding.name):
            self.findings.append(finding)

    def missing(self, name: str) -> None:
        self.note(Finding(name or WHOLE_STATE, Difference.MISSING))

    def mismatch(self, name: str | None, detail: str) -> None:
        self.note(Finding(name or WHOLE_STATE, Difference.MISMATCHED, detail))

    def unexpected(self, path: str, node: Node) -> None:
        for name, leaf in leaves(node, path):
            assert name is not None
            if type(leaf) is Tensor:
                self.strays[leaf] = name
            if not self.ignores(name, leaf) and name not in self.request.extras:
                self.findings.append(Finding(name, Difference.UNEXPECTED, summary(leaf)))

    def is_barred(self, name: str) -> bool:
        if name in self.barred:
            self.note(self.barred[name])
        return name in self.barred

    def fit(self, name: str, node: Node, dtype: DType, shape: Shape, *, is_weight: bool = False) -> Tensor | None:
        """Return the tensor to read into a live array of this dtype and shape, or note why there is none.

        What `is_weight` is never taken for a counter, whatever it is called.
        """
        if type(node) is not Tensor:
            self.mismatch(name, f"file has {summary(node)}, state has a tensor {dtype} {shape}")
            return None
        same_dtype = node.dtype == dtype or (node.dtype.packed_bits > 0 and dtype.name == "uint8")
        if node.shape != shape:
            theirs, ours = (node.shape, shape) if same_dtype else (summary(node), f"{dtype} {shape}")
            self.mismatch(name, f"file has {theirs}, state has {ours}")
            return None
        if self.barred and self.is_barred(name):
            return None
        if same_dtype:
            return node
        if node.dtype.itemsize == 1 and node in self.request.quantized():
            self.mismatch(name, f"is quantized to {node.dtype} in the file, with scales. {_QUANTIZE_FIRST}")
            return None
        if not is_weight and can_cast(node.dtype, dtype) and is_counter(name, node) and self._rounds(node, dtype):
            self.mismatch(name, f"is a counter that {dtype} cannot hold exactly. Keep it in {node.dtype}")
            return None
        return self.cast(node, dtype) if self.allows_cast(name, node.dtype, dtype) else None

    def allows_cast(self, name: str, saved: DType, live: DType) -> bool:
        """Tell whether the caller asked for this change of dtype, and note the mismatch if not."""
        castable = can_cast(saved, live)
        if not (castable and self.request.cast):
            dtypes = DtypeNames(saved.name, live.name) if castable else None
            self.note(Finding(name, Difference.MISMATCHED, f"file has {saved}, state has {live}", dtypes))
        return castable and self.request.cast

    def cast(self, tensor: Tensor, dtype: DType) -> Tensor:
        """Tensors that are tied in the file stay tied."""
        key = (view_key(tensor), dtype)
        if key not in self._casts:
            self._casts[key] = cast_tensor(tensor, dtype)
        return self._casts[key]

    def _rounds(self, tensor: Tensor, dtype: DType) -> bool:
        there_and_back = cast_tensor(cast_tensor(tensor, dtype), tensor.dtype)
        return self.request.contents.digest(there_and_back) != self.request.contents.digest(tensor)
