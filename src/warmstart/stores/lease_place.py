"""What a lease asks of the place where it is kept: one small record, and a compare-and-swap."""

from __future__ import annotations

import abc
from dataclasses import dataclass
from typing import Generic, TypeVar

import msgspec

Version = TypeVar("Version")


class Record(msgspec.Struct):
    holder: str = ""  # empty once it is released
    machine: str = ""
    pid: int = 0
    was_taken_over: bool = False
    nonce: str = ""  # a version is made from the record, so each renewal needs a new one


@dataclass(frozen=True)
class Sighting(Generic[Version]):
    record: Record
    version: Version
    age_s: float


class LeasePlace(abc.ABC, Generic[Version]):
    """`brief` asks for little patience with a store that is in trouble."""

    has_late_writes = False  # what a process has sent may arrive after its death
    is_always_removed = False  # or only if its holder asks, and else it is marked as released

    def refresh(self) -> None:
        """Take up the program's present credentials."""

    @abc.abstractmethod
    def read(self, *, brief: bool = False) -> Sighting[Version] | None: ...

    @abc.abstractmethod
    def swap(self, old: Version | None, record: Record, *, brief: bool = False) -> Version | None:
        """Replace that version, or with None create the record, and give the new version.

        None: something else is there, or nothing any longer. OSError with ENOTSUP: this place cannot compare and swap.
        """

    @abc.abstractmethod
    def delete(self, version: Version) -> bool:
        """Remove the record that has just been written. False: it is still there."""
