"""Lets an algorithm train on rewards and unnormalized observations that are large all the time.

Adam moves a weight by about the learning rate a step. So it never reaches values of 1e12, it shakes
an input of 1e12 by far too much, and at 1e20 its squares overflow. Here the weights that touch such
numbers get a unit of their own. The networks still take and give real values, so checkpoints and
models need nothing more. Until a value passes `LARGE`, nothing here has any effect.
"""

from __future__ import annotations

import logging
import math
from collections import deque
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from simherd.algorithms.fast.adam import FlatAdam
from simherd.algorithms.input_units import LARGE, InputUnits, power_of_two
from simherd.diagnosis.evidence import KnownFailure
from simherd.networks.actor_critic import Actor, ValueHeads
from simherd.rollouts.rollout import Rollout
from simherd.settings import BehaviorSettings
from simherd.specs import Array

_LARGEST_REWARD = 1e30
"""Returns are sums of many, and float32 ends at 3e38."""
_LARGEST_RAW_ACTION = 1e3
_TRAJECTORIES, _QUANTILE = 256, 0.9
"""A reward's size counts once a tenth of the latest trajectories reach it, so no outlier does."""
_DRIFT = 16
"""The unit follows the rewards' size once the two differ by this factor."""
_log = logging.getLogger(__name__)


class LargeValues:
    """Watches for large rewards and observations, and then rescales and clips Adam's steps."""

    def __init__(
        self,
        actor: Actor,
        networks: nn.ModuleDict,
        optimizers: Mapping[str, FlatAdam],
        settings: BehaviorSettings,
    ) -> None:
        self.seen = False
        """Whether even one large value has been seen."""
        self.reward_unit = 1.0
        """The critics' errors and SAC's entropy are measured in multiples of this."""
        self.follows_rewards = True
        """False if something else calls `set_reward_unit`."""
        self._optimizers = optimizers
        self._inputs = InputUnits(actor, networks, optimizers, settings)
        critics = (each for each in networks.modules() if isinstance(each, ValueHeads))
        self._heads = [parameter for each in critics for parameter in each.heads.parameters()]
        self._largest_rewards: deque[float] = deque(maxlen=_TRAJECTORIES)
        self._has_begun = self._has_warned = False

    def in_reward_units(self, values: Tensor) -> Tensor:
        return values if self.reward_unit == 1 else values / self.reward_unit

    def bounded(self, rewards: Tensor) -> Tensor:
        return rewards.clamp(-_LARGEST_REWARD, _LARGEST_REWARD) if self.seen else rewards

    def guard_if_large(self, arrays: Iterable[Array]) -> None:
        floats = (values for values in arrays if values.dtype.kind == "f" and values.size)
        if not self.seen and any(max(each.max(), -each.min()) > LARGE for each in floats):
            self._guard()

    @torch.no_grad()
    def note_observations(self, rollout: Rollout) -> None:
        """Call it first for every rollout. It may clip the rollout's actions."""
        if not self._has_begun:
            self._begin()
        self.guard_if_large(self._inputs.unnormalized(rollout))
        self._inputs.note(rollout, may_be_large=self.seen)
        if self.seen:
            # A policy that has been given huge inputs answers with huge actions.
            of_mates = [rollout.mates.continuous] if rollout.mates else []
            for actions in (rollout.continuous, *of_mates):
                actions.clip(-_LARGEST_RAW_ACTION, _LARGEST_RAW_ACTION, out=actions)

    @torch.no_grad()
    def note_rewards(self, rewards: Tensor, lengths: Array) -> None:
        """`rewards` is [rows, signals], for trajectories of these lengths."""
        sizes = np.abs(rewards.cpu().numpy())
        largest = np.fmax.reduceat(sizes, lengths.cumsum() - lengths).max(1)
        self._largest_rewards.extend(largest[largest > 0].tolist())
        self.guard_if_large([largest])
        if not (self.seen and self._largest_rewards):
            return
        size = float(np.quantile(self._largest_rewards, _QUANTILE, method="lower"))
        if size > _LARGEST_REWARD:
            if len(self._largest_rewards) == _TRAJECTORIES:
                raise KnownFailure(
                    "nan-action",
                    f"Rewards reach {size:.0e}, and their sums would not fit 32-bit floats.",
                    "Scale the scene's rewards down. They work best between -1 and 1.",
                )
            size = _LARGEST_REWARD
        if self.follows_rewards and not 1 / _DRIFT <= size / self.reward_unit <= _DRIFT:
            self._change_reward_unit(power_of_two(size) if size > LARGE else 1.0)

    def _begin(self) -> None:
        """Weights that were loaded show by their size which units they were trained in."""
        self._has_begun = True
        if self._inputs.begin():
            self._guard()
        if (largest := self._largest_head_weight()) > LARGE:
            self._guard()
            self.set_reward_unit(power_of_two(largest))

    def _change_reward_unit(self, unit: float) -> None:
        if unit == self.reward_unit:
            return
        factor, largest = 1.0, self._largest_head_weight()
        if self.reward_unit == 1 and not self._optimizers["main"].steps:
            factor = unit  # Untrained heads begin at the size that they usually have.
        elif largest > _DRIFT * unit:
            factor = unit / largest  # Small steps would never undo what large ones have done.
        for parameter in self._heads:
            parameter.mul_(factor)
        self.set_reward_unit(unit)
        if unit > 1 and not self._has_warned:
            self._has_warned = True
            _log.warning(
                "Rewards are as large as %.0e, so the critic learns them, and reports its losses, "
                "in units of that size. Rewards work best between -1 and 1.",
                10 ** round(math.log10(unit)),
            )

    def set_reward_unit(self, unit: float) -> None:
        self.reward_unit = unit
        for parameter in self._heads:
            self._optimizers["main"].set_unit(parameter, unit)

    def _largest_head_weight(self) -> float:
        return max((float(parameter.abs().max()) for parameter in self._heads), default=0.0)

    def _guard(self) -> None:
        self.seen = True
        for optimizer in self._optimizers.values():
            optimizer.is_guarded = True
