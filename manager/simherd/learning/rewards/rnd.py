"""Random network distillation: a reward for observations that have seldom been seen."""

from __future__ import annotations

import torch
from mlagents_envs.base_env import BehaviorSpec
from torch import Tensor

from simherd.learning.batch import Transitions
from simherd.learning.networks import Body
from simherd.learning.rewards.base import LearnedReward
from simherd.settings.behavior import LearnedRewardSettings


class RND(LearnedReward):
    outlasts_episodes = True

    def __init__(
        self, spec: BehaviorSpec, settings: LearnedRewardSettings, generator: torch.Generator
    ) -> None:
        super().__init__(spec, settings, generator)
        self.target = Body(spec, self._network, generator).requires_grad_(False)

    def reward(self, batch: Transitions) -> Tensor:
        return self._strength * self._novelty(batch)

    def loss(self, batch: Transitions, share: float) -> tuple[Tensor, dict[str, Tensor]]:
        loss = self._novelty(batch).mean()
        return loss, {"Losses/RND Loss": loss}

    def _novelty(self, batch: Transitions) -> Tensor:
        inputs = self.normalizer(batch.observations)
        self.normalizer.update(batch.observations)  # On every pass, as in ML-Agents.
        return (self.body.forward(inputs) - self.target.forward(inputs)).square().sum(1)
