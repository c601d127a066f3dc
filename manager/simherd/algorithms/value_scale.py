"""`normalize_values`: the critic learns in units of the returns' spread, whatever that is."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from simherd.algorithms.large_values import LargeValues
from simherd.networks.actor_critic import ValueHeads
from simherd.networks.layers import Dense

_LEAST_SHARE_OF_MEAN = 0.05
_SMOOTHING, _MOST_CUT, _MOST_RAISE = 0.3, 0.25, 2.0


class ValueScale:
    """Sets the unit of the value loss and of the value heads' steps, before each update.

    This has the effect of PopArt (van Hasselt et al., 2016). The critic still gives real values, so
    checkpoints need nothing more, and the setting can change on a resume.
    """

    def __init__(self, networks: nn.Module, large_values: LargeValues) -> None:
        self._large_values = large_values
        self._critics = [each for each in networks.modules() if isinstance(each, ValueHeads)]
        self._unit: float | None = None
        large_values.follows_rewards = False
        with torch.no_grad():  # Random first values would lead the policy astray.
            for critic in self._critics:
                for parameter in critic.heads.parameters():
                    parameter.zero_()

    @torch.no_grad()
    def adapt(self, returns: Tensor) -> None:
        """`returns` is [rows, reward signals]."""
        exact = returns.cpu().double().nan_to_num(0.0, 0.0, 0.0)
        means = exact.mean(0)
        for critic in self._critics if self._unit is None else ():
            for head, mean in zip(critic.heads.values(), means.tolist(), strict=True):
                if isinstance(head, Dense) and not head.weight.any():
                    head.bias.fill_(mean)
        spreads = exact.std(0, correction=0).maximum(_LEAST_SHARE_OF_MEAN * means.abs())
        if spread := float(spreads.max()):
            unit = self._unit or spread
            self._unit = unit * min(max((spread / unit) ** _SMOOTHING, _MOST_CUT), _MOST_RAISE)
            self._large_values.set_reward_unit(self._unit)
