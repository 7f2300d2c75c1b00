"""Gives loading random streams of its own, within the generators that training uses too."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from warmstart.frameworks.data.parts import own_streams
from warmstart.frameworks.streams import Stream, global_streams, seed_from, set_states

T = TypeVar("T")


class Private:
    """Within `with`, the streams go on from where the last block left them. Afterwards they are the program's again.

    Until `states` or `seeds` are set, they go on from the program's. A worker has nothing to shield, as no other code
    draws there.
    """

    def __init__(self, streams: Mapping[str, Stream], *, shields: bool = True, goes_on: bool = True) -> None:
        self.streams, self._shields, self._goes_on = streams, shields, goes_on
        self.seeds: Mapping[str, int] = {}
        self.states: Mapping[str, Any] = {}
        self._outer: Mapping[str, Any] = {}

    def _present(self) -> dict[str, Any]:
        return {name: stream.quick_state() for name, stream in self.streams.items()}

    def __enter__(self) -> None:
        self._outer = self._present() if self._shields else {}
        set_states(self.streams, self.states)
        for name, seed in self.seeds.items():
            if name in self.streams:
                self.streams[name].seed(seed)
        self.seeds, self.states = {}, {}

    def __exit__(self, *details: object) -> None:
        if self._shields and self._goes_on:
            self.states = self._present()
        set_states(self.streams, self._outer)


class SeededCalls:
    """Makes each call under seeds of its own, for the global generators and for those that some objects hold."""

    def __init__(self, holders: list[Any], *, shields: bool) -> None:
        self._holders, self._shields = holders, shields
        self._private: Private | None = None

    def call(self, seed: int, function: Callable[[], T]) -> T:
        """The first is made again if it has made a generator, as some collators do."""
        if self._private is not None:
            return self._call(self._private, seed, function)
        before = self._found()
        result = self._call(before, seed, function)
        self._private = self._found()
        return result if self._private.streams.keys() == before.streams.keys() else self.call(seed, function)

    def _found(self) -> Private:
        return Private({**global_streams(), **own_streams(self._holders)}, shields=self._shields, goes_on=False)

    def _call(self, private: Private, seed: int, function: Callable[[], T]) -> T:
        private.seeds = {name: seed_from(seed, name) for name in private.streams}
        with private:
            return function()
