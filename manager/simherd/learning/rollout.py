"""What a collector hands to a learner."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from simherd.specs import Array


@dataclass(frozen=True)
class Episodes:
    """The episodes that ended in a rollout, whole, however many rollouts they spanned."""

    ended_at: Array
    """How many of the rollout's rows lie up to and including the episode's last."""
    reward: Array
    group_reward: Array
    length: Array
    """In transitions."""


@dataclass(frozen=True)
class Groupmates:
    """What the other members of each row's group saw and did.

    The first three are a table with each such decision once. Indices into it are -1 for none.
    """

    observations: list[Array]
    continuous: Array
    discrete: Array
    of_rows: Array
    """[rows, most mates]: their decisions that were in force when the row's was made."""
    of_finals: Array
    """[trajectories, most mates]: their latest observations when the trajectory ended."""
    reward: Array
    """For each row, what its mates earned for themselves meanwhile."""
    go_on: Array
    """For each trajectory, whether some mate's episode outlasts it."""


@dataclass(frozen=True)
class Rollout:
    """Trajectories laid end to end, one row for each transition of one agent.

    A trajectory ends with its episode, at `time_horizon`, or where its simulator failed.
    """

    observations: list[Array]
    forbidden: Array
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

    def __len__(self) -> int:
        return len(self.reward)

    @property
    def last_trajectories(self) -> Array:
        """For each of `episodes`, the trajectory that ends it."""
        return np.searchsorted(self.lengths.cumsum(), self.episodes.ended_at)
