"""Curiosity: a reward for transitions whose outcome is hard to foresee."""

from __future__ import annotations

import torch
from mlagents_envs.base_env import BehaviorSpec
from torch import Tensor

from simherd.learning.actions import flat_action_size, flat_actions
from simherd.learning.batch import Transitions
from simherd.learning.layers import DenseStack, joined, xavier_dense
from simherd.learning.rewards.base import LearnedReward
from simherd.settings.behavior import LearnedRewardSettings

_WIDTH = 256
_FORWARD_WEIGHT, _INVERSE_WEIGHT = 2.0, 8.0


class Curiosity(LearnedReward):
    outlasts_episodes = True
    sees_next = True
    has_learned: Tensor

    def __init__(
        self, spec: BehaviorSpec, settings: LearnedRewardSettings, generator: torch.Generator
    ) -> None:
        super().__init__(spec, settings, generator)
        size, actions = self.body.size, spec.action_spec
        self.inverse = DenseStack(2 * size, _WIDTH, 1, generator)
        self.continuous, self.discrete = (
            xavier_dense(_WIDTH, outputs, generator) if outputs else None
            for outputs in (actions.continuous_size, sum(self._branches))
        )
        self.foresight = DenseStack(size + flat_action_size(actions), _WIDTH, 1, generator)
        self.foreseen = xavier_dense(_WIDTH, size, generator)
        self.register_buffer("has_learned", torch.zeros(()))

    def observe(self, batch: Transitions) -> None:
        self.normalizer.update(batch.observations)

    def reward(self, batch: Transitions) -> Tensor:
        now, following = self.encode(batch.observations), self.encode(batch.next_observations)
        reward = self._strength * self._surprise(now, following, batch)
        return reward.clamp(max=1) * self.has_learned

    def loss(self, batch: Transitions, share: float) -> tuple[Tensor, dict[str, Tensor]]:
        self.has_learned.fill_(1)
        now, following = self.encode(batch.observations), self.encode(batch.next_observations)
        forward = self._surprise(now, following, batch).mean()
        # Telling the action from the change keeps the encoding to what the agent can affect.
        hidden = self.inverse(joined([now, following]))
        errors = []
        if self.continuous:
            errors.append((self.continuous(hidden) - batch.continuous).square())
        if self.discrete:
            for index, logits in enumerate(self.discrete(hidden).split(self._branches, 1)):
                errors.append(-logits.log_softmax(1).gather(1, batch.discrete[:, index, None]))
        inverse = joined(errors).sum(1).mean()
        stats = {"Losses/Curiosity Forward Loss": forward, "Losses/Curiosity Inverse Loss": inverse}
        return _FORWARD_WEIGHT * forward + _INVERSE_WEIGHT * inverse, stats

    def _surprise(self, now: Tensor, following: Tensor, batch: Transitions) -> Tensor:
        actions = flat_actions(batch.continuous, batch.discrete, self._branches)
        foreseen = self.foreseen.forward(self.foresight(joined([now, actions])))
        return 0.5 * (following - foreseen).square().sum(1)
