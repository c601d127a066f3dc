"""The values that pile up between two summaries of a behavior."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np
from numpy.typing import ArrayLike

from simherd.specs import Array

Aggregation = Literal["mean", "latest", "sum", "histogram"]

REWARD = "Environment/Cumulative Reward"
GROUP_REWARD = "Environment/Group Cumulative Reward"
ELO = "Self-play/ELO"
_TRAINERS_OWN = ("Environment/", "Policy/", "Losses/", "Self-play/")
_MOST_TAGS = 5000

_log = logging.getLogger(__name__)


@dataclass
class Stat:
    """Keeps single values only for a histogram, so memory does not grow with summary_freq."""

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
    behavior: str
    step: int
    elapsed_s: float
    is_training: bool
    stats: dict[str, Stat]


class StatsWriter(Protocol):
    def write(self, summary: Summary) -> None: ...

    def close(self) -> None: ...


class StatsBook:
    def __init__(self) -> None:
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
                stat.kept.append(array)

    def _has_room_for(self, tag: str) -> bool:
        if len(self._stats) < _MOST_TAGS or tag.startswith(_TRAINERS_OWN):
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
