"""Generalized advantage estimation over many trajectories at once."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from simherd.rollouts.carryover import trajectory_links
from simherd.rollouts.rollout import Rollout
from simherd.specs import Array


def lambda_returns(
    *,
    rewards: Tensor,
    values: Tensor,
    final_values: Tensor,
    lengths: Array,
    gammas: Sequence[float],
    lambd: float,
) -> Tensor:
    """Returns each value plus its advantage. The tensors have a column for each reward signal."""
    columns = (each.cpu().numpy().T for each in (rewards, values, final_values))
    advantages = [
        estimate_advantages(reward, value, final, lengths, gamma, lambd)
        for reward, value, final, gamma in zip(*columns, gammas, strict=True)
    ]
    return values + torch.from_numpy(np.stack(advantages, 1)).to(values.device)


def estimate_advantages(
    rewards: Array, values: Array, final_values: Array, lengths: Array, gamma: float, lambd: float
) -> Array:
    """Trajectories lie end to end. `final_values` is 0 for those that really ended."""
    last_rows = lengths.cumsum() - 1
    next_values = np.roll(values, -1).astype(np.float64)
    next_values[last_rows] = final_values
    advantages = rewards + gamma * next_values - values

    # A[t] = delta[t] + decay[t] * A[t + 1]. Each pass doubles how far ahead every row has
    # summed, so a trajectory of 1,000 steps takes 10 passes in place of 1,000.
    decay = np.full(len(rewards), gamma * lambd)
    decay[last_rows] = 0.0
    reach = 1
    while reach < lengths.max():
        advantages[:-reach] += decay[:-reach] * advantages[reach:]
        decay[:-reach] *= decay[reach:]
        reach *= 2
    result: Array = advantages.astype(np.float32)
    return result


class TrajectoryJoiner:
    """`join_trajectories`: carries advantages back across the cuts that `time_horizon` has made.

    A cut drops only the tail of a sum. That tail is the first advantage of the agent's next
    trajectory, decayed by the distance to it.
    """

    def __init__(self) -> None:
        self._links: list[tuple[int, bool, bool]] = []
        self._lengths: list[Array] = []
        self._first_advantages: list[Array] = []

    def note(self, rollout: Rollout, advantages: Tensor) -> None:
        """`advantages` is [rows, reward signals]."""
        self._links += trajectory_links(rollout)
        self._lengths.append(rollout.lengths)
        starts = rollout.lengths.cumsum() - rollout.lengths
        self._first_advantages.append(advantages.cpu().numpy()[starts])

    def take_tails(self, gammas: Sequence[float], lambd: float) -> Array:
        """Returns what to add to the returns of all rows that were noted, and forgets those."""
        lengths, firsts = np.concatenate(self._lengths), np.concatenate(self._first_advantages)
        decays = lambd * np.array(gammas)
        tails = np.zeros(firsts.shape)
        following: dict[int, Array] = {}
        for index, (agent, begins, continues) in reversed(list(enumerate(self._links))):
            if (tail := following.pop(agent, None)) is not None and continues:
                tails[index] = tail
            if not begins:
                following[agent] = firsts[index] + decays ** lengths[index] * tails[index]
        self._links, self._lengths, self._first_advantages = [], [], []
        distances = np.repeat(lengths.cumsum(), lengths) - np.arange(lengths.sum())
        result: Array = np.repeat(tails, lengths, 0) * decays ** distances[:, None]
        return result.astype(np.float32)
