"""The two kinds of rows that updates learn from."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from simherd.learning.rollout import Rollout
from simherd.learning.rows import Rows, tensors
from simherd.specs import Array


@dataclass
class Batch(Rows):
    """For PPO and POCA."""

    forbidden: Tensor
    continuous: Tensor
    discrete: Tensor
    log_probs: Tensor
    """Under the policy that acted."""
    advantages: Tensor
    """[rows, 1]."""
    returns: Tensor
    """[rows, reward signals]."""
    mates: Tensor | None = None
    """POCA: [rows, most groupmates], as indices into its table of them; -1 for none."""
    baselines: Tensor | None = None
    """POCA: [rows, reward signals], as estimated before the update."""


@dataclass
class Transitions(Rows):
    """For SAC, the reward signals and cloning. Observations are not normalized."""

    next_observations: list[Tensor]
    """Empty where nothing needs them."""
    forbidden: Tensor
    continuous: Tensor
    discrete: Tensor
    reward: Tensor
    """The simulator's: own and group reward."""
    ended: Tensor
    """Whether the episode ends here, at a time limit or for real."""
    terminated: Tensor

    @classmethod
    def of(cls, rollout: Rollout, device: torch.device, with_next: bool) -> Transitions:
        last_rows = rollout.lengths.cumsum() - 1
        ended, terminated = np.zeros((2, len(rollout)), np.bool_)
        ended[rollout.episodes.ended_at - 1], terminated[last_rows] = True, rollout.terminated
        following = [np.roll(values, -1, 0) for values in rollout.observations if with_next]
        for values, final in zip(following, rollout.final_observations, strict=False):
            values[last_rows] = final
        actions = (rollout.forbidden, rollout.continuous, rollout.discrete)
        outcome = (rollout.reward + rollout.group_reward, ended, terminated)
        return cls(
            tensors(rollout.observations, device),
            tensors(following, device),
            *tensors([*actions, *outcome], device),
        )


@dataclass(frozen=True)
class Demonstrations:
    """An expert's transitions, with continuous actions at the simulator's scale."""

    transitions: Transitions
    lengths: Array
    """Of its unbroken stretches, which lie end to end."""
