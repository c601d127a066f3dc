"""Proximal policy optimization, with the meaning that ML-Agents gives its hyperparameters."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property, partial

import torch
from mlagents_envs.base_env import BehaviorSpec
from torch import Tensor, nn
from torch.nn import functional

from simherd.algorithms.base import RolloutStats, ShouldStop
from simherd.algorithms.fast.adam import FlatAdam
from simherd.algorithms.fast.gradients import PolicyGradients, ValueGradients
from simherd.algorithms.fast.parallel import ParallelUpdate
from simherd.algorithms.on_policy import (
    POLICY_LOSS,
    VALUE_LOSS,
    Losses,
    OnPolicyAlgorithm,
    Scheduled,
)
from simherd.algorithms.stats import UpdateStats
from simherd.networks.actor_critic import Critic
from simherd.networks.layers import is_built_in
from simherd.networks.visual_encoders import as_floats
from simherd.rollouts.advantages import lambda_returns
from simherd.rollouts.batches import Batch, Demonstrations, tensors
from simherd.rollouts.carryover import CriticMemory
from simherd.rollouts.rollout import Rollout
from simherd.settings.behavior import BehaviorSettings
from simherd.settings.hyperparameters import PPOHyperparameters

VALUE_WEIGHT = 0.5


class PPO(OnPolicyAlgorithm):
    """Makes an action likelier, up to a clipped ratio, if it beat the critic's estimate."""

    settings_model = PPOHyperparameters
    hyperparameters: PPOHyperparameters

    def __init__(
        self,
        spec: BehaviorSpec,
        settings: BehaviorSettings,
        seed: int,
        device: torch.device,
        demos: Mapping[str, Demonstrations] | None = None,
    ) -> None:
        super().__init__(spec, settings, seed, device, demos)
        body = self.critic.body
        self._critic_memory = CriticMemory(body.memory) if body and body.memory else None
        # A user's layers might share weights, or torch's global generator, between the two.
        are_independent = body and is_built_in(self.actor) and is_built_in(self.critic)
        if type(self) is PPO and are_independent and device.type == "cpu":
            self.parallel = ParallelUpdate()

    def build_critics(self) -> dict[str, nn.Module]:
        if self.hyperparameters.shared_critic:
            size, signals = self.actor.body.size, self.settings.reward_signals
            self.critic = Critic(None, size, signals, self.generator)
        else:
            self.critic = self.new_critic()
        return {"critic": self.critic}

    # Recording a rollout

    @torch.no_grad()
    def add(self, rollout: Rollout) -> RolloutStats:
        transitions = self.observe(rollout)
        rewards = self.large_values.bounded(self.compute_rewards(transitions, rollout.lengths))
        values, final_values, memory = self._estimate_values(rollout, transitions.observations)
        returns = lambda_returns(
            rewards=rewards,
            values=values,
            final_values=final_values * self.signals.bootstraps(rollout.terminated),
            lengths=rollout.lengths,
            gammas=self.signals.gammas,
            lambd=self.lambd,
        )
        self.buffer.add(rollout, returns=returns, baselines=values, memory=memory)
        self.note_rollout(rollout, rewards, advantages=returns - values)
        return RolloutStats(
            estimates=self.by_signal("Value Estimate", values),
            rewards=self.by_signal("Reward", rewards),
        )

    def _estimate_values(
        self, rollout: Rollout, observations: list[Tensor]
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns the value of each row, that after each trajectory, and each row's memory.

        The memory is the actor's, followed by the critic's.
        """
        body = self.critic.body or self.actor.body
        memory = before = after = None
        if rollout.memory is not None and rollout.final_memory is not None:
            actors, after = tensors([rollout.memory, rollout.final_memory], self.device)
            before = actors
            if self._critic_memory:
                lstm_inputs = self.forward_in_chunks(body.before_memory, observations)
                before, after = self._critic_memory.replay(lstm_inputs, rollout)
            memory = torch.cat([actors, before], 1)

        def value(inputs: list[Tensor], memory: Tensor | None) -> Tensor:
            if self.critic.body:
                return self.critic.forward(inputs, memory)
            return self.critic.estimate(body(inputs, memory)[0])

        values = self.forward_in_chunks(value, observations, before)
        finals = tensors(rollout.final_observations, self.device)
        return values, self.forward_in_chunks(value, finals, after), memory

    # Learning from the buffer

    def update(self, step: int, should_stop: ShouldStop) -> UpdateStats:
        scheduled = self.scheduled(step)
        stats = scheduled.as_stats()
        if self.parallel and self.parallel.cores > 1:
            self._learn_in_parallel(self.parallel, scheduled, stats, should_stop)
        else:
            for minibatch in self.minibatches(self.take_buffer(), should_stop):
                stats.add(self.compute_gradients(minibatch, scheduled.epsilon, scheduled.beta))
                self.gradient_step(scheduled.learning_rate)
        self.finish_update(step, stats, should_stop)
        return stats

    def losses(self, batch: Batch, epsilon: float, beta: float) -> Losses:
        inputs, actor_memory, critic_memory = _network_inputs(batch)
        hidden, _ = self.actor.body(inputs, actor_memory)
        policy_loss, entropy = clipped_policy_loss(self, hidden, batch, epsilon)
        if self.critic.body:
            value_loss = self._value_loss(self.critic(inputs, critic_memory), batch)
        else:
            value_loss = self._value_loss(self.critic.estimate(hidden), batch)
        total = policy_loss - beta * entropy + VALUE_WEIGHT * value_loss
        return Losses(total, {POLICY_LOSS: policy_loss, VALUE_LOSS: value_loss})

    def _value_loss(self, values: Tensor, batch: Batch) -> Tensor:
        """It is not clipped. ML-Agents has code for that, but it has no effect there."""
        scaled, valid = self.large_values.in_reward_units, batch.only_valid
        return functional.mse_loss(scaled(valid(values)), scaled(valid(batch.returns)))

    # Two faster ways to the same gradient steps. A subclass gets neither.

    def backward(self, batch: Batch, epsilon: float, beta: float) -> dict[str, Tensor]:
        if not self._written_out_gradients:
            return super().backward(batch, epsilon, beta)
        of_actor = self._actor_backward(self.optimizer, epsilon, beta, batch)
        return of_actor | self._critic_backward(self.optimizer, batch)

    def _can_write_out_gradients(self) -> bool:
        fits = type(self) is PPO and PolicyGradients.fit(self.actor)
        return fits and ValueGradients.fit(self.critic)

    @cached_property
    def _written_out_gradients(self) -> tuple[PolicyGradients, ValueGradients] | None:
        if not self._can_write_out_gradients():
            return None
        return PolicyGradients(self.actor, self.note_log_ratios), ValueGradients(self.critic)

    def _learn_in_parallel(
        self,
        parallel: ParallelUpdate,
        scheduled: Scheduled,
        stats: UpdateStats,
        should_stop: ShouldStop,
    ) -> None:
        """Neither network's loss depends on the other's weights, so neither has to wait."""
        batch = self.take_buffer()
        same_shuffles = torch.Generator().set_state(self.generator.get_state())

        def train(
            optimizer: FlatAdam,
            backward: Callable[[Batch], dict[str, Tensor]],
            generator: torch.Generator | None,
            should_stop: ShouldStop,
        ) -> None:
            for minibatch in self.minibatches(batch, should_stop, generator):
                stats.add(self._accumulate(optimizer, minibatch, backward))
                self._step_with(optimizer, scheduled.learning_rate)

        with self.optimizer.in_halves() as (actors, critics):
            of_actor = partial(self._actor_backward, actors, scheduled.epsilon, scheduled.beta)
            of_critic = partial(self._critic_backward, critics)
            parallel.run(
                partial(train, actors, of_actor, None),
                partial(train, critics, of_critic, same_shuffles),
                should_stop,
            )

    def _actor_backward(
        self, optimizer: FlatAdam, epsilon: float, beta: float, batch: Batch
    ) -> dict[str, Tensor]:
        if written_out := self._written_out_gradients:
            return {POLICY_LOSS: written_out[0].backward(batch, epsilon, beta)}
        inputs, memory, _ = _network_inputs(batch)
        hidden, _ = self.actor.body(inputs, memory)
        policy_loss, entropy = clipped_policy_loss(self, hidden, batch, epsilon)
        optimizer.backward(policy_loss - beta * entropy)
        return {POLICY_LOSS: policy_loss}

    def _critic_backward(self, optimizer: FlatAdam, batch: Batch) -> dict[str, Tensor]:
        if written_out := self._written_out_gradients:
            unit = self.large_values.reward_unit
            return {VALUE_LOSS: written_out[1].backward(batch, VALUE_WEIGHT, unit)}
        inputs, _, memory = _network_inputs(batch)
        value_loss = self._value_loss(self.critic(inputs, memory), batch)
        optimizer.backward(VALUE_WEIGHT * value_loss)
        return {VALUE_LOSS: value_loss}


def clipped_policy_loss(
    algorithm: OnPolicyAlgorithm, hidden: Tensor, batch: Batch, epsilon: float
) -> tuple[Tensor, Tensor]:
    """Returns the loss and the mean entropy. As in ML-Agents, each action is clipped on its own."""
    log_probs, entropy = algorithm.actor.head.evaluate_actions(
        hidden, batch.action_mask, batch.continuous, batch.discrete
    )
    log_ratio = log_probs - batch.log_probs
    algorithm.note_log_ratios(batch.only_valid(log_ratio.detach()))
    ratio = log_ratio.exp()
    clipped = ratio.clamp(1 - epsilon, 1 + epsilon)
    surrogate = torch.minimum(ratio * batch.advantages, clipped * batch.advantages)
    return -batch.only_valid(surrogate).mean(), batch.only_valid(entropy).mean()


def _network_inputs(batch: Batch) -> tuple[list[Tensor], Tensor | None, Tensor | None]:
    """Returns the observations, as floats once for both networks, and the memory of each."""
    actors, critics = (None, None) if batch.memory is None else batch.memory.chunk(2, 1)
    return [as_floats(values) for values in batch.observations], actors, critics
