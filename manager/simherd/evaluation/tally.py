"""Which episodes count, and what they add up to."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean, stdev
from typing import NamedTuple

Agent = tuple[int, Hashable]
"""A worker, and an id there."""

_T_OF_FEW = {1: 12.706, 2: 4.303, 3: 3.182}


class Estimate(NamedTuple):
    mean: float
    std: float | None
    ci95: tuple[float, float] | None
    """Of the mean, by Student's t. Like `std`, None for a single episode."""
    min: float
    max: float


@dataclass
class Episode:
    reward: float = 0.0
    group_reward: float = 0.0
    length: int = 0
    left_early: bool = False
    """Its group went on, so its `group_reward` is not the group's."""


class Tally:
    """Counts the first episodes to *begin*, since the first to end are the short ones.

    Agents get equal shares too, in case the episodes of some are always shorter.
    """

    def __init__(self, wanted: int) -> None:
        self.finished: list[Episode] = []
        self.lost = 0
        """To a failure. Others are played in their place."""
        self._wanted = wanted
        self._counted: dict[Agent, Episode] = {}
        self._playing: set[Agent] = set()
        self._turns: Counter[Agent] = Counter()

    @property
    def is_complete(self) -> bool:
        return len(self.finished) == self._wanted

    def decide(self, agents: Sequence[Agent], rewards: Sequence[tuple[float, float]]) -> None:
        beginning = [agent for agent in agents if agent not in self._playing]
        for agent, reward in zip(agents, rewards, strict=True):
            self.earn(agent, reward)
        self._playing.update(beginning)
        share = math.ceil(self._wanted / max(1, len(self._playing)))
        for agent in beginning:
            has_turn = self._turns[agent] < share
            if has_turn and len(self.finished) + len(self._counted) < self._wanted:
                self._turns[agent] += 1
                self._counted[agent] = Episode()

    def earn(self, agent: Agent, reward: tuple[float, float], steps: int = 1) -> None:
        if episode := self._counted.get(agent):
            episode.reward += reward[0]
            episode.group_reward += reward[1]
            episode.length += steps

    def end(self, agent: Agent, reward: tuple[float, float], left_early: bool = False) -> None:
        self.earn(agent, reward)
        self._playing.discard(agent)
        if episode := self._counted.pop(agent, None):
            episode.left_early = left_early
            self.finished.append(episode)

    def lose(self, agents: Sequence[Agent]) -> None:
        for agent in agents:
            self._playing.discard(agent)
            if self._counted.pop(agent, None):
                self._turns[agent] -= 1
                self.lost += 1

    def agents_of(self, worker_id: int) -> list[Agent]:
        return [agent for agent in self._playing if agent[0] == worker_id]


def estimate(values: Sequence[float]) -> Estimate:
    mean = fmean(values)
    if len(values) < 2:
        return Estimate(mean, None, None, mean, mean)
    spread = stdev(values)
    margin = _students_t(len(values) - 1) * spread / math.sqrt(len(values))
    return Estimate(mean, spread, (mean - margin, mean + margin), min(values), max(values))


def _students_t(freedom: int) -> float:
    """The two-sided 95% quantile, by Fisher's expansion around the normal one."""
    z = NormalDist().inv_cdf(0.975)
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
    )
    expansion = z + sum(term / freedom**power for power, term in enumerate(terms, 1))
    return _T_OF_FEW.get(freedom, expansion)
