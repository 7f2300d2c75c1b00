"""What a check and the processes of its command tell each other, through files in its scratch folder."""

from __future__ import annotations

import enum
import os
import platform
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

ARRAY, INEXACT, OTHER = "a", "f", "v"  # a digest's first letter. The second is for floats and text, such as a time


class Window(msgspec.Struct, frozen=True):
    """The marks, by index, at which the checkpoint is made and the comparison ends."""

    save_at: int
    save_step: int
    end_at: int


class Plan(msgspec.Struct, frozen=True):
    """What one start is to do. Without a window it is the first, which goes on until it has seen enough for one."""

    machine: str
    check: int  # the id of the check's process there
    steps: int | None = None
    window: Window | None = None
    resumes: bool = False
    inputs: tuple[str, ...] = ()  # the real folders of Runs that the script only reads
    outputs: tuple[str, ...] = ()  # the real paths of checkpoints that the script names by itself


class Chance(enum.IntEnum):
    """How good a place for the checkpoint a mark is."""

    NONE = 0
    FORCED = 1  # the script's schedule never saves there
    OWN = 2
    BEST = 3  # also unlikely to be the end of an epoch or of an accumulation, where less is needed to resume


class Kind(enum.IntEnum):
    """What a variable holds, the likeliest cause of a difference first."""

    GENERATOR = 0
    WEIGHTS = 1  # a module that has some, or arrays with the shapes of the state's
    STATEFUL = 2  # any other object with a state_dict
    LOADER = 3
    ITERATOR = 4
    COLLECTION = 5
    ARRAY = 6
    NUMBER = 7


class Variable(msgspec.Struct, array_like=True, frozen=True):
    digest: str
    kind: Kind
    type_name: str
    is_in_state: bool
    is_left_out: bool = False  # on purpose


class Joined(msgspec.Struct, tag=True):
    """Comes before a process's first mark."""

    rank: int
    ranks: int
    is_seeded_late: bool
    has_a_trainer: bool


class Opened(msgspec.Struct, tag=True):
    """A folder that has been given a scratch one in its place."""

    real: str
    scratch: str
    is_a_reader: bool = False  # a Run without a state
    has_steps: bool = False  # the real one has, and the script has asked for them


class Output(msgspec.Struct, tag=True):
    """A checkpoint that the script has named by itself."""

    real: str


class Mark(msgspec.Struct, tag=True):
    """The end of a training step. The one with the lowest index is the resume, if there was any."""

    index: int
    step: int
    folder: str
    is_a_resume: bool = False
    looks: int = 1  # a step is looked at again when it is saved, by which time the script may have done more
    chance: Chance = Chance.NONE
    every: int = 0  # the script's own period, if that would not save here
    elapsed_s: float = 0.0
    has_moved: bool = False  # the weights, since the mark before
    has_woken: bool = False  # other arrays have changed for the first time
    state: dict[str, str] = {}
    generators: dict[str, str] = {}
    variables: dict[str, Variable] = {}


class Ended(msgspec.Struct, tag=True):
    failure: str = ""
    is_refusal: bool = False  # the failure is warmstart's own
    must_start_again: bool = False  # what has been learnt of its folders came too late for this start


Event = Joined | Opened | Output | Mark | Ended
_EVENTS = msgspec.json.Decoder(Event)


@dataclass(slots=True)
class Trace:
    """What one process has told."""

    joined: Joined | None = None
    folders: list[Opened] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    resume: Mark | None = None
    marks: dict[int, Mark] = field(default_factory=dict)
    ended: Ended | None = None
    read_bytes: int = 0

    def read_on(self, file: Path) -> None:
        with file.open("rb") as stream:
            stream.seek(self.read_bytes)
            whole_lines = stream.read().rpartition(b"\n")[0]
        self.read_bytes += len(whole_lines) + bool(whole_lines)
        for event in _EVENTS.decode_lines(whole_lines):
            self._add(event)

    def _add(self, event: Event) -> None:
        if isinstance(event, Joined):
            self.joined = event
        elif isinstance(event, Opened):
            self.folders.append(event)
        elif isinstance(event, Output):
            self.outputs.append(event.real)
        elif isinstance(event, Ended):
            self.ended = event
        elif event.is_a_resume:
            self.resume = event
        else:
            self.marks[event.index] = event


class Scratch:
    """The check's folder. All starts write to the same paths in it, since a checkpoint may hold its own."""

    def __init__(self, root: str | Path) -> None:
        self.root = Path(root)
        self.folders = self.root / "folders"  # in the places of the real ones
        self.kept = self.root / "kept"  # those, as a crash just after the save would leave them
        self.start = self.root / "start"  # the plan, output and traces of the start that is under way
        self.plan = self.start / "plan.json"

    def read_plan(self) -> Plan:
        return msgspec.json.decode(self.plan.read_bytes(), type=Plan)

    def tell(self, event: Event) -> None:
        with (self.start / f"{platform.node()}-{os.getpid()}.trace").open("ab") as stream:
            stream.write(msgspec.json.encode(event) + b"\n")
