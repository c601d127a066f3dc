"""Proximal policy optimization, with the meaning that ML-Agents gives its hyperparameters."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from simherd.learning.batch import Batch, Transitions
from simherd.learning.cameras import as_floats
from simherd.learning.carryover import CriticMemory
from simherd.learning.learner import Absorbed
from simherd.learning.networks import Critic
from simherd.learning.on_policy import (
    POLICY_LOSS,
    VALUE_LOSS,
    VALUE_WEIGHT,
    Appraisal,
    Losses,
    OnPolicy,
)
from simherd.learning.pair import Pair
from simherd.learning.ppo_gradients import ActorGradients, CriticGradients
from simherd.learning.rollout import Rollout
from simherd.learning.rows import tensors
from simherd.settings import PPOHyperparameters


class PPO(OnPolicy):
    """PPO: the advantage of an action is its return less the critic's value of the state."""

    def _prepare(self) -> None:
        super()._prepare()
        body = self.critic.body
        self._memory = CriticMemory(body.memory) if body and body.memory else None
        self._dense = None
        if body and body.is_dense:
            actor = ActorGradients(self.actor, self._math)
            self._dense = actor, CriticGradients(self.critic, VALUE_WEIGHT, self._math)
        learns_more = self.signals.optimizers or self._cloning  # Those want all the cores.
        if body and body.cameras and self._device.type == "cpu" and not learns_more:
            self.pair = Pair()

    def _build_critics(self) -> dict[str, nn.Module]:
        settings = self._settings
        assert isinstance(settings.hyperparameters, PPOHyperparameters)
        if settings.hyperparameters.shared_critic:
            size, signals = self.actor.body.size, settings.reward_signals
            self.critic = Critic(None, size, signals, self._generator)
        else:
            self.critic = self._new_critic()
        return {"critic": self.critic}

    def _appraise(self, rollout: Rollout, transitions: Transitions) -> Appraisal:
        rewards = self._rewards(transitions, rollout)
        rows, finals = transitions.observations, tensors(rollout.final_observations, self._device)
        before, after = self._replay_memory(self.critic, self._memory, rows, rollout)
        memory = None
        if rollout.memory is not None and rollout.final_memory is not None:
            memory, final_memory = tensors([rollout.memory, rollout.final_memory], self._device)
            if before is None:
                before, after = memory, final_memory
            memory = torch.cat([memory, before], 1)
        values = self._over_rows(self._values, rows, before)
        final_values = self._over_rows(self._values, finals, after)
        returns = self._returns(rewards, values, final_values, rollout.terminated, rollout.lengths)
        return Appraisal(
            self._batch(rollout, transitions, returns, baselines=values),
            memory,
            Absorbed(self._by_signal("Value Estimate", values), self._by_signal("Reward", rewards)),
        )

    def losses(self, batch: Batch, epsilon: float, beta: float) -> Losses:
        inputs, actors, critics = _inputs_and_memories(batch)
        hidden = self.actor.body(inputs, actors)
        with_entropy, policy = self._policy_loss(hidden, batch, epsilon, beta)
        values = self.critic(inputs, critics) if self.critic.body else self.critic.estimate(hidden)
        value = self._value_loss(values, batch)
        parts = {POLICY_LOSS: policy, VALUE_LOSS: value}
        return Losses(with_entropy + VALUE_WEIGHT * value, parts)

    def _gradients(self, batch: Batch, epsilon: float, beta: float) -> dict[str, Tensor]:
        if self.pair:
            return self._gradients_side_by_side(self.pair, batch, epsilon, beta)
        if not self._dense:
            return super()._gradients(batch, epsilon, beta)
        actor, critic = self._dense
        return {
            POLICY_LOSS: actor.compute(batch, epsilon, beta),
            VALUE_LOSS: critic.compute(batch, self._large.reward_unit),
        }

    def _gradients_side_by_side(
        self, pair: Pair, batch: Batch, epsilon: float, beta: float
    ) -> dict[str, Tensor]:
        inputs, actors, critics = _inputs_and_memories(batch)

        def of_actor() -> Tensor:
            hidden = self.actor.body(inputs, actors)
            with_entropy, policy = self._policy_loss(hidden, batch, epsilon, beta)
            with_entropy.backward()
            return policy

        def of_critic() -> Tensor:
            value = self._value_loss(self.critic(inputs, critics), batch)
            (VALUE_WEIGHT * value).backward()
            return value

        self.optimizer.gradient.zero_()
        return dict(zip((POLICY_LOSS, VALUE_LOSS), pair.run(of_actor, of_critic), strict=True))

    def _value_loss(self, values: Tensor, batch: Batch) -> Tensor:
        """Not clipped: ML-Agents has code for that, but it has no effect there."""
        return self._value_error(batch.only_real(values), batch.only_real(batch.returns))

    def _values(self, inputs: Sequence[Tensor], memory: Tensor | None) -> Tensor:
        return self.critic.estimate((self.critic.body or self.actor.body).forward(inputs, memory))


def _inputs_and_memories(batch: Batch) -> tuple[list[Tensor], Tensor | None, Tensor | None]:
    """Frames become floats once for both networks. The actor's memory comes first."""
    actors, critics = (None, None) if batch.memory is None else batch.memory.chunk(2, 1)
    return [as_floats(values) for values in batch.observations], actors, critics
