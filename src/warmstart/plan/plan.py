"""What a restore will do, gathered before it changes anything."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from warmstart.errors import MismatchError, printable
from warmstart.frameworks import arrays
from warmstart.frameworks.allocate import Allocation
from warmstart.model.tensor import Job, Tensor
from warmstart.model.tree import Opaque, OptimizerState, has_tensors, tensors_in
from warmstart.state import classes
from warmstart.state.build import Builder
from warmstart.state.stateful import Stage

Later = Callable[[], Any]  # gives a restored value, once the reads are done
Read = Callable[[Sequence[Job]], None]


def summary(node: Any) -> str:
    if type(node) is Tensor:
        return f"{node.dtype} {node.shape}"
    if type(node) is OptimizerState:
        return "an optimizer's state"
    return printable(node.type_name) if type(node) is Opaque else type(node).__name__


class Plan:
    def __init__(self, name: str, strict: bool) -> None:
        self.name, self.strict = name, strict
        self.problems: list[tuple[str, str]] = []
        self.known: dict[str, classes.Decoder] = {}
        self.receivers: list[tuple[str, Any]] = []  # a saved tensor's name, and the live tensor that it is for
        self.checks: list[Callable[[], None]] = []  # run once the whole state has been matched
        self.trials: list[Callable[[Read], None]] = []  # run before the rest is touched
        self.preparations: list[Callable[[], None]] = []  # run once live tensors have real memory
        self.group_orders: dict[int, list[int]] = {}  # by optimizer id, where groups come in another order
        self._dtypes_differ = False
        self._actions: list[tuple[Stage, Callable[[], object]]] = []
        self._fills: list[tuple[Any, Tensor]] = []
        self._filled: list[Later] = []
        self._allocations = {name: Allocation(name) for name in (None, "torch")}
        self._wanted: dict[str | None, list[Tensor]] = {name: [] for name in self._allocations}
        self._memo: arrays.Memo = {}
        self._jobs: dict[object, Job] = {}

    def problem(self, path: str | None, text: str) -> None:
        self.problems.append((path or "the state", text))

    def unexpected(self, path: str, node: Any) -> None:
        self.problem(path, f"is in the file ({summary(node)}), but not in the state")

    def fits(self, value: Any, node: Any, path: str | None, *, shapes: bool = True) -> bool:
        """Tell whether a live dense array can take a saved node, and note the problem if not."""
        adapter = arrays.for_type(type(value))
        described = adapter and adapter.describe(value)
        assert described
        dtype, shape = described
        if type(node) is not Tensor:
            self.problem(path, f"file has {summary(node)}, state has a tensor {dtype} {shape}")
        elif node.dtype != dtype and (node.dtype.packed_bits == 0 or dtype.name != "uint8"):
            both, self._dtypes_differ = node.shape != shape, True
            self.problem(
                path, f"file has {summary(node) if both else node.dtype}, state has {dtype}{f' {shape}' * both}"
            )
        elif node.shape != shape and shapes:
            self.problem(path, f"file has {node.shape}, state has {shape}")
        else:
            return True
        return False

    def fill(self, value: Any, src: Tensor) -> Later:
        """Read a tensor straight into a live array."""
        number = len(self._fills)
        self._fills.append((value, src))
        return lambda: self._filled[number]()

    def fresh(self, node: Any, framework: str | None = None) -> Later:
        """Load a branch into memory of its own."""
        if has_tensors(node):
            self._wanted[framework] += tensors_in(node)
        return lambda: self.builder(self._allocations[framework]).build(node)

    def builder(self, allocation: Allocation | None = None) -> Builder:
        return Builder(self.name, (allocation or self._allocations[None]).value, self.known)

    def at_the_end(self, stage: Stage, action: Callable[[], object]) -> None:
        self._actions.append((stage, action))

    def learn(self, kind: type) -> None:
        """Remember a class of the live state's, so that the file's instances of it can be rebuilt."""
        if (name := classes.type_name(kind)) not in self.known and (decoder := classes.decoder_for(kind)):
            self.known[name] = self.known[kind.__name__] = decoder

    def mismatch(self, remedy: str) -> MismatchError:
        paths = [printable(path) for path, _ in self.problems]
        width = min(60, max(map(len, paths)))
        lines = "".join(f"  {path.ljust(width)}   {text}\n" for path, (_, text) in zip(paths, self.problems))
        return MismatchError(f"{self.name} does not fit this state (nothing was changed):\n{lines}{remedy}")

    def remedies(self) -> list[str]:
        """Say what would help, as far as the mismatches themselves tell."""
        found = []
        if self._dtypes_differ:
            found.append("A restore never rounds: give the state the file's dtype, or convert the file with dtype=.")
        if self._fills:
            found.append(f"Pass strict=False to restore the other {len(self._fills)} tensors.")
        return found

    def allocate(self) -> list[Job]:
        """Return all the reads. From here on the live state may change."""
        self._open_fills()
        for prepare in self.preparations:
            prepare()
        self._open_fills()
        jobs = list(self._jobs.values())
        for framework, allocation in self._allocations.items():
            allocation.add(self._wanted[framework])
            jobs += allocation.jobs
        return jobs

    def _open_fills(self) -> None:
        for value, src in self._fills[len(self._filled) :]:
            adapter = arrays.for_type(type(value))
            assert adapter is not None
            jobs, result = adapter.fill(value, src, self._memo)
            self._filled.append(result)
            for part, dst in jobs:
                assert dst is not None
                # Tied tensors are read once. If the file has them apart the last wins, as in torch.
                where = dst.base if dst.storage.address is None else dst.storage.address
                self._jobs[where, dst.offset, dst.shape, dst.strides, dst.dtype] = part, dst

    def finish(self, result: Later) -> Any:
        value = result()
        for _, action in sorted(self._actions, key=lambda entry: entry[0]):
            action()
        return value
