"""Generalized advantage estimation over many trajectories at once."""

from __future__ import annotations

import numpy as np

from simherd.specs import Array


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
