"""Gives loading random streams of its own, within the generators that training uses too."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from warmstart.frameworks.streams import Stream, set_states, states_of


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

    def __enter__(self) -> None:
        self._outer = states_of(self.streams) if self._shields else {}
        set_states(self.streams, self.states)
        for name, seed in self.seeds.items():
            if name in self.streams:
                self.streams[name].seed(seed)
        self.seeds, self.states = {}, {}

    def __exit__(self, *details: object) -> None:
        if self._shields and self._goes_on:
            self.states = states_of(self.streams)
        set_states(self.streams, self._outer)
