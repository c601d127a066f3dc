"""What a collector hands to an algorithm."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from simherd.specs import Array

PARTIAL = -1
"""Stands for the lesson of an episode whose beginning was cut off or dropped."""
_Columns = TypeVar("_Columns", "Rollout", "Episodes", "Groupmates")


@dataclass(frozen=True)
class Episodes:
    """The episodes that ended in a rollout, with totals over all rollouts that they spanned."""

    ended_at: Array
    """How many of the rollout's rows lie up to and including the episode's last."""
    reward: Array
    group_reward: Array
    length: Array
    """In transitions."""
    lesson: Array | None = None
    """The stamp of the environment parameters under which each began, or `PARTIAL`."""

    def began_under(self, stamp: int) -> Array:
        return np.ones(len(self.reward), np.bool_) if self.lesson is None else self.lesson == stamp

    @property
    def is_whole(self) -> Array:
        return np.ones(len(self.reward), np.bool_) if self.lesson is None else self.lesson >= 0


@dataclass(frozen=True)
class Groupmates:
    """What the other members of each row's group saw and did.

    The first three are a table with each such decision once. Indices into it are -1 for none.
    """

    observations: list[Array]
    continuous: Array
    discrete: Array
    of_rows: Array
    """[rows, most mates]: each mate's current decision, when this row's was made."""
    of_finals: Array
    """[trajectories, most mates]: their latest observations when the trajectory ended."""
    reward: Array
    """For each row, what its mates earned for themselves meanwhile."""
    go_on: Array
    """For each trajectory, whether some mate's episode outlasts it."""


@dataclass(frozen=True)
class Rollout:
    """Trajectories laid end to end, one row for each transition of one agent.

    A trajectory ends with its episode, at `time_horizon`, or where its simulator failed or its
    agent vanished.
    """

    observations: list[Array]
    action_mask: Array
    continuous: Array
    discrete: Array
    log_probs: Array
    entropy: Array
    reward: Array
    """What followed the row's action."""
    group_reward: Array
    team: Array
    group: Array
    policy_version: Array

    lengths: Array
    """One value for each trajectory, like the next five."""
    terminated: Array
    """True only for a real ending. After any other, the future still has a value."""
    final_observations: list[Array]
    """What followed the trajectory's last action."""
    agent: Array
    begins: Array
    """Whether it is the first of its episode."""
    continues: Array
    """Whether it was cut at `time_horizon`, so that the agent's next one follows on."""

    episodes: Episodes
    memory: Array | None = None
    """The actor's, before each row."""
    final_memory: Array | None = None
    """After each trajectory."""
    mates: Groupmates | None = None
    """Only where groups are tracked: for POCA and self-play."""
    abandoned: tuple[int, ...] = ()
    """Agents whose latest trajectory, here or earlier, `continues`, but was cut off after all."""

    def __len__(self) -> int:
        return len(self.reward)

    @property
    def stayed_to_the_end(self) -> Array:
        """For each episode, whether its group ended with it, so that it saw the outcome."""
        if not self.mates:
            return np.ones(len(self.episodes.reward), np.bool_)
        return ~self.mates.go_on[self.last_trajectories]

    @property
    def last_trajectories(self) -> Array:
        """For each of `episodes`, the trajectory that ends it."""
        return np.searchsorted(self.lengths.cumsum(), self.episodes.ended_at)


def join(rollouts: Sequence[Rollout]) -> Rollout:
    """Copies them end to end. No two may use one agent key for different agents."""
    rows = _starts(map(len, rollouts))
    episodes = [
        replace(each.episodes, ended_at=each.episodes.ended_at + start)
        for each, start in zip(rollouts, rows, strict=True)
    ]
    mates = [each.mates for each in rollouts if each.mates]
    abandoned: set[int] = set()
    for each in rollouts:
        if abandoned:  # A simulator's successor reuses its agents' ids.
            abandoned.difference_update(each.agent[each.continues].tolist())
        abandoned.update(each.abandoned)
    return _joined(
        rollouts,
        episodes=_joined(episodes),
        mates=_joined_mates(mates) if mates else None,
        abandoned=tuple(sorted(abandoned)),
    )


def _joined_mates(parts: list[Groupmates]) -> Groupmates:
    starts = _starts(len(part.continuous) for part in parts)

    def renumbered(tables: list[Array]) -> Array:
        width = max(table.shape[1] for table in tables)
        joined = np.full((sum(map(len, tables)), width), -1)
        for table, start, row in zip(tables, starts, _starts(map(len, tables)), strict=True):
            joined[row : row + len(table), : table.shape[1]] = np.where(
                table < 0, -1, table + start
            )
        return joined

    of_rows, of_finals = [part.of_rows for part in parts], [part.of_finals for part in parts]
    return _joined(parts, of_rows=renumbered(of_rows), of_finals=renumbered(of_finals))


def _joined(parts: Sequence[_Columns], **given: Any) -> _Columns:
    for name, first in vars(parts[0]).items():
        if name not in given and first is not None:
            values = [getattr(part, name) for part in parts]
            if isinstance(first, list):
                given[name] = [np.concatenate(sensor) for sensor in zip(*values, strict=True)]
            else:
                given[name] = np.concatenate(values)
    return replace(parts[0], **given)


def _starts(sizes: Iterable[int]) -> list[int]:
    return list(itertools.accumulate(sizes, initial=0))[:-1]
