"""Which episodes count in `eval`."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple


class Episode(NamedTuple):
    """One agent's finished episode."""

    reward: float
    group_reward: float
    length: int
    left_early: bool = False
    """Whether its group played on, so that its `group_reward` is not the whole group's."""
    group_ending: tuple[int, ...] = ()
    """It is the same for the members of a group that ended together, and empty without a group."""


class EpisodeSample:
    """Chooses which episodes count: the first to begin, since the first to end are the short ones.

    Agents get equal shares too, in case the episodes of some are always shorter.
    """

    def __init__(self, wanted: int) -> None:
        self.finished: list[Episode] = []
        self.lost = 0
        """How many chosen episodes a failure has cut off. Others are played in their place."""
        self._wanted = wanted
        self._chosen: set[int] = set()
        """The agents whose open episodes count."""
        self._turns: Counter[int] = Counter()
        self._places: list[tuple[int, int]] = []
        """For each finished episode, which of its agent's it was, and the agent."""

    @property
    def is_complete(self) -> bool:
        return len(self.finished) == self._wanted

    @property
    def in_fixed_order(self) -> list[Episode]:
        """In an order that no outcome affects, so that two models' episodes can be paired."""
        return [episode for _, episode in sorted(zip(self._places, self.finished, strict=True))]

    def begin(self, agents: Sequence[int], playing: int) -> None:
        """Notes that `agents` begin episodes, and that with them `playing` agents are in one."""
        share = math.ceil(self._wanted / max(1, playing))
        for agent in agents:
            has_turn = self._turns[agent] < share
            if has_turn and len(self.finished) + len(self._chosen) < self._wanted:
                self._turns[agent] += 1
                self._chosen.add(agent)

    def end(self, agent: int, episode: Episode) -> None:
        if agent in self._chosen:
            self._chosen.remove(agent)
            self.finished.append(episode)
            self._places.append((self._turns[agent], agent))

    def lose(self, agents: Sequence[int]) -> None:
        for agent in self._chosen.intersection(agents):
            self._chosen.remove(agent)
            self._turns[agent] -= 1
            self.lost += 1
