"""How far an update moves the policy, and `target_kl`, which slows the actor if that is too far."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

_LARGEST_LOG_RATIO = 2.0
"""Without a limit, one rare action could outweigh all the others in the estimate."""
_MOST_CUT, _MOST_RAISE, _LOWEST_SHARE = 0.5, 1.5, 0.02


class PolicyChange(NamedTuple):
    """The difference between the policy that an update starts from and the one that it makes."""

    approximate_kl: float
    """Summed over the continuous actions and the branches."""
    clip_fraction: float

    @classmethod
    def of(cls, log_ratios: Tensor, epsilon: float) -> PolicyChange:
        """`log_ratios` is [rows, actions]. The estimator is Schulman's r - 1 - log r."""
        bounded = log_ratios.nan_to_num().clamp(-_LARGEST_LOG_RATIO, _LARGEST_LOG_RATIO)
        excess = bounded.expm1()
        kl, clipped = (excess - bounded).sum(1).mean(), (excess.abs() > epsilon).float().mean()
        return cls(*torch.stack([kl, clipped]).tolist())


class ActorRate:
    """The share of the learning rate that the actor gets.

    It never exceeds 1. A policy that has nothing left to learn would be pushed about at random.
    """

    def __init__(self, target_kl: float | None) -> None:
        self.share = 1.0
        self._target_kl = target_kl

    def adapt(self, kl: float) -> None:
        if self._target_kl:  # The KL divergence goes with the square of a step.
            factor = math.sqrt(self._target_kl / kl) if kl > 0 else _MOST_RAISE
            share = self.share * min(max(factor, _MOST_CUT), _MOST_RAISE)
            self.share = min(max(share, _LOWEST_SHARE), 1.0)
