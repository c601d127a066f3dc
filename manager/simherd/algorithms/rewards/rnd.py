"""Random network distillation, after Burda et al. (2018)."""

from __future__ import annotations

import torch
from mlagents_envs.base_env import BehaviorSpec
from torch import Tensor

from simherd.algorithms.rewards.base import LearnedReward
from simherd.networks.body import Body
from simherd.rollouts.batches import Transitions
from simherd.settings.behavior import RNDSettings


class RND(LearnedReward):
    """Rewards rare observations: those on which a network fails to copy a fixed, random one."""

    settings_model = RNDSettings
    ignores_termination = True

    def __init__(
        self,
        spec: BehaviorSpec,
        settings: RNDSettings,
        generator: torch.Generator,
        demos: Transitions | None = None,
    ) -> None:
        super().__init__(spec, settings, generator)
        self.target = Body(spec, self.network_settings, generator).requires_grad_(False)

    def reward(self, batch: Transitions) -> Tensor:
        return self.settings.strength * self._prediction_error(batch)

    def loss(self, batch: Transitions, share: float) -> tuple[Tensor, dict[str, Tensor]]:
        loss = self._prediction_error(batch).mean()
        return loss, {"Losses/RND Loss": loss}

    def _prediction_error(self, batch: Transitions) -> Tensor:
        inputs = self.normalizer(batch.observations)
        self.normalizer.update(batch.observations)  # On every pass, as in ML-Agents.
        error: Tensor = self.body(inputs)[0] - self.target(inputs)[0]
        return error.square().sum(1)
