"""Statistics of training: the values between two summaries, and a mean that resists glitches."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Literal, Protocol

import numpy as np
from numpy.typing import ArrayLike

from simherd.specs import Array

Aggregation = Literal["mean", "latest", "sum", "histogram"]

REWARD = "Environment/Cumulative Reward"
GROUP_REWARD = "Environment/Group Cumulative Reward"
ELO = "Self-play/ELO"
SPEED = "Speed/Steps per Second"
TRAINERS_OWN = ("Environment/", "Policy/", "Losses/", "Self-play/", SPEED)
_MOST_TAGS = 5000
_LONE_GAP, _SHARED_GAP = 10.0, 1e8
"""Gaps that mark outliers, as multiples of all lower rewards. Several may be rare successes."""
_MOST_SHARING = 0.1
"""The share of episodes that can be outliers together, as when a glitch reaches a whole group."""
_log = logging.getLogger(__name__)


@dataclass
class Stat:
    """The values of one statistic since the last summary. A histogram keeps each of them."""

    aggregation: Aggregation
    total: float = 0.0
    count: int = 0
    latest: float = 0.0
    kept: list[Array] = field(default_factory=list)

    @property
    def value(self) -> float:
        if self.aggregation == "latest":
            return self.latest
        return self.total if self.aggregation == "sum" else self.total / self.count

    @property
    def values(self) -> Array:
        return np.concatenate(self.kept)


@dataclass(frozen=True)
class Summary:
    """One behavior's statistics over the last `summary_freq` steps, by tag."""

    behavior: str
    step: int
    elapsed_s: float
    is_training: bool
    stats: dict[str, Stat]


class StatsWriter(Protocol):
    """Something that takes a behavior's summaries, such as the console or TensorBoard."""

    def write(self, summary: Summary) -> None: ...

    def close(self) -> None: ...


class StatsAccumulator:
    """Gathers values by tag until the next summary takes them."""

    def __init__(self, keeps_values: bool = False) -> None:
        """With `keeps_values`, every statistic keeps each of its values, as a histogram does."""
        self._keeps_values = keeps_values
        self._stats: dict[str, Stat] = {}
        self._has_warned = False

    def add(self, tag: str, values: ArrayLike, aggregation: Aggregation = "mean") -> None:
        array = np.atleast_1d(np.asarray(values, np.float64))
        if array.size and (tag in self._stats or self._has_room_for(tag)):
            stat = self._stats.setdefault(tag, Stat(aggregation))
            stat.total += float(array.sum())
            stat.count += array.size
            stat.latest = float(array[-1])
            if aggregation == "histogram":
                stat.aggregation = aggregation
            if aggregation == "histogram" or self._keeps_values:
                stat.kept.append(array)

    def _has_room_for(self, tag: str) -> bool:
        if len(self._stats) < _MOST_TAGS or tag.startswith(TRAINERS_OWN):
            return len(self._stats) < 2 * _MOST_TAGS
        if not self._has_warned:
            self._has_warned = True
            _log.warning(
                "The game has sent stats under more than %d names since the last summary. Further "
                "ones, such as %r, are dropped. Keep changing values out of the names.",
                _MOST_TAGS,
                tag[:80],
            )
        return False

    def take(self) -> dict[str, Stat]:
        stats, self._stats = self._stats, {}
        return stats


def robust_mean(
    rewards: Sequence[float], earlier: Iterable[float] = (), in_groups: bool = False
) -> float:
    """The mean of `rewards`, in which a high outlier counts as the next lower reward.

    `earlier` rewards only help to tell what is an outlier. Without one, this is the plain mean.
    Both are in the order in which the episodes ended. If agents play `in_groups`, high rewards in
    a row count as one, since a group's members share their reward and end together.
    """
    in_time = [*earlier, *rewards]
    places = sorted(range(len(in_time)), key=in_time.__getitem__)
    ordered = [in_time[place] for place in places]
    ceiling = ordered[-1]
    for above in range(1, min(max(1, int(_MOST_SHARING * len(ordered))), len(ordered) - 1) + 1):
        below = ordered[-above - 1]
        is_in_a_row = max(places[-above:]) - min(places[-above:]) < above
        gap = _LONE_GAP if above == 1 or (in_groups and is_in_a_row) else _SHARED_GAP
        if ordered[-above] - below > gap * max(1.0, abs(below), abs(ordered[0])):
            ceiling = below
    return fmean(min(reward, ceiling) for reward in rewards)
