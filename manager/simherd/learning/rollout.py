"""What a collector hands to a learner."""

from __future__ import annotations

from dataclasses import dataclass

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
    """One value for each trajectory, like the next two."""
    terminated: Array
    """True only for a real ending. After any other, the future still has a value."""
    final_observations: list[Array]
    """What followed the trajectory's last action."""

    episodes: Episodes
    memory: Array | None = None
    """Before each row: the actor's, followed by the critic's if that has its own."""
    final_memory: Array | None = None
    """After each trajectory."""

    def __len__(self) -> int:
        return len(self.reward)
