"""A group's connections, and what keeps the ranks' meetings on each paired rightly after one has gone wrong."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from warmstart.errors import Error
from warmstart.ranks.channel import Channel
from warmstart.ranks.network import Network


class Lane:
    """A connection, on which one meeting at a time takes place.

    A blocking call cannot be paired with the wrong one of another rank, because the job's own collectives hold the
    ranks at one step. A background save can, and would then commit a mix of two steps.
    """

    def __init__(self, network: Network, name: str, *, repeats_topics: bool) -> None:
        self.channel = Channel(network.line(name))
        self.turn = threading.RLock()
        self.is_in_meeting = False
        self.meetings = 0
        self.doubtful: set[str] = set()  # topics at which this rank may be one save away from the others
        self._repeats_topics = repeats_topics  # as plain saves to one path do, and a run's steps do not
        self._other_topics: Collection[str] = ()  # for which other ranks came to the last meeting
        self._doomed: Collection[str] = ()  # at which they have failed, and to which this rank is about to come

    def begin_meeting(self, topic: str) -> None:
        doomed, self._doomed = self._doomed, ()
        if topic in doomed:
            raise Error(f"the other ranks are ahead of this one, and their {topic} has already failed.")
        self.meetings += 1

    def catch_up(self, topic: str, *, is_blocking: bool) -> None:
        """Account for the meetings that the others gave up before this rank came."""
        while (closure := self.channel.next_closure()) is not None:
            if closure.meeting < self.meetings:
                continue
            if closure.topic == topic and not is_blocking:
                self.meetings = closure.meeting
                if self._repeats_topics:  # this may be the save that they gave up, or the one after
                    self.doubtful.add(topic)
                raise Error(f"the other ranks have given up on this {topic}: {closure.reason}")
            self.meetings = closure.meeting + 1

    def compare(self, topic: str, topics: Mapping[str, str], *, is_in_doubt: bool, is_blocking: bool) -> None:
        """Raise unless all have come for this topic. `topics` gives the ranks that have come for each."""
        earlier, self._other_topics = self._other_topics, topics.keys() - {topic}
        if self._other_topics:
            if topic in earlier:  # twice running the others were one save ahead, so leave one out to draw level
                self._doomed = self._other_topics
            sides = "; ".join(f"rank {ranks} for the {each}" for each, ranks in topics.items())
            raise Error(f"the ranks disagree, so nothing was done. These came: {sides}. All must make the same calls.")
        if is_in_doubt:
            raise Error(
                f"a rank missed an earlier {topic}, so this one could mix two steps, and was not made. Call save() "
                "once on every rank to bring them level, or use a Run, whose steps have numbers."
            )
        if is_blocking:
            self.doubtful.clear()


class Lanes:
    """One lane for the plain calls, and one for each Run, numbered as the Runs first need them."""

    def __init__(self, network: Network) -> None:
        _generations[network.name, network.members] += 1  # a group that is destroyed and made again has the same name
        self._prefix = _generations[network.name, network.members]
        self._numbers = itertools.count()
        self.shared = Lane(network, f"{self._prefix}/shared", repeats_topics=True)
        self.spare: list[Lane] = []

    def take(self, network: Network) -> Lane:
        if self.spare:
            return self.spare.pop()
        return Lane(network, f"{self._prefix}/{next(self._numbers)}", repeats_topics=False)


_generations: Counter[object] = Counter()
_lanes: weakref.WeakKeyDictionary[Any, Lanes] = weakref.WeakKeyDictionary()


def lanes_of(network: Network) -> Lanes:
    if network.group not in _lanes:
        _lanes[network.group] = Lanes(network)
    return _lanes[network.group]
