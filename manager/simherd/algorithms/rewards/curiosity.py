"""The intrinsic curiosity module of Pathak et al. (2017)."""

from __future__ import annotations

import torch
from mlagents_envs.base_env import BehaviorSpec
from torch import Tensor

from simherd.algorithms.rewards.base import LearnedReward
from simherd.networks.action_heads import flat_action_size, flat_actions
from simherd.networks.layers import DenseStack, concat, xavier_dense
from simherd.rollouts.batches import Transitions
from simherd.settings.behavior import CuriositySettings

_WIDTH = 256
_FORWARD_WEIGHT, _INVERSE_WEIGHT = 2.0, 8.0


class Curiosity(LearnedReward):
    """Rewards transitions whose next observation a forward model fails to predict."""

    settings_model = CuriositySettings
    ignores_termination = True
    needs_next_observations = True
    has_learned: Tensor

    def __init__(
        self,
        spec: BehaviorSpec,
        settings: CuriositySettings,
        generator: torch.Generator,
        demos: Transitions | None = None,
    ) -> None:
        super().__init__(spec, settings, generator)
        size, actions = self.body.size, spec.action_spec
        self._branches = actions.discrete_branches
        self.inverse_model = DenseStack(2 * size, [_WIDTH], generator)
        self.continuous_head, self.discrete_head = (
            xavier_dense(_WIDTH, outputs, generator) if outputs else None
            for outputs in (actions.continuous_size, sum(self._branches))
        )
        self.forward_model = DenseStack(size + flat_action_size(actions), [_WIDTH], generator)
        self.forward_head = xavier_dense(_WIDTH, size, generator)
        self.register_buffer("has_learned", torch.zeros(()))

    def observe(self, batch: Transitions) -> None:
        self.normalizer.update(batch.observations)

    def reward(self, batch: Transitions) -> Tensor:
        state, next_state = self.encode(batch.observations), self.encode(batch.next_observations)
        reward = self.settings.strength * self._prediction_error(state, next_state, batch)
        return reward.clamp(max=1) * self.has_learned

    def loss(self, batch: Transitions, share: float) -> tuple[Tensor, dict[str, Tensor]]:
        self.has_learned.fill_(1)
        state, next_state = self.encode(batch.observations), self.encode(batch.next_observations)
        forward = self._prediction_error(state, next_state, batch).mean()
        # Telling the action from the change keeps the encoding to what the agent can affect.
        hidden = self.inverse_model(concat([state, next_state]))
        errors = []
        if self.continuous_head:
            errors.append((self.continuous_head(hidden) - batch.continuous).square())
        if self.discrete_head:
            for index, logits in enumerate(self.discrete_head(hidden).split(self._branches, 1)):
                errors.append(-logits.log_softmax(1).gather(1, batch.discrete[:, index, None]))
        inverse = concat(errors).sum(1).mean()
        stats = {"Losses/Curiosity Forward Loss": forward, "Losses/Curiosity Inverse Loss": inverse}
        return _FORWARD_WEIGHT * forward + _INVERSE_WEIGHT * inverse, stats

    def _prediction_error(self, state: Tensor, next_state: Tensor, batch: Transitions) -> Tensor:
        actions = flat_actions(batch.continuous, batch.discrete, self._branches)
        predicted: Tensor = self.forward_head(self.forward_model(concat([state, actions])))
        return 0.5 * (next_state - predicted).square().sum(1)
