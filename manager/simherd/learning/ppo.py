"""Proximal policy optimization, with the meaning that ML-Agents gives its hyperparameters."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from mlagents_envs.base_env import BehaviorSpec
from torch import Tensor, nn

from simherd.learning import schedules
from simherd.learning.adam import FlatAdam
from simherd.learning.advantages import estimate_advantages
from simherd.learning.batch import Batch
from simherd.learning.networks import Actor, Body, Critic
from simherd.learning.ppo_gradients import DenseGradients
from simherd.learning.rollout import Rollout
from simherd.learning.schedules import scheduled
from simherd.settings import BehaviorSettings, PPOHyperparameters
from simherd.specs import Array

VALUE_WEIGHT = 0.5
_WORK_PER_PIXEL = 200
_VALUES_AT_ONCE = 1 << 22
"""Of observations. Bounds the memory that turning frames into floats takes."""


class Losses(NamedTuple):
    total: Tensor
    policy: Tensor
    value: Tensor


class PPO:
    def __init__(
        self, spec: BehaviorSpec, settings: BehaviorSettings, seed: int, device: torch.device
    ) -> None:
        assert isinstance(settings.hyperparameters, PPOHyperparameters)
        self._hyper = settings.hyperparameters
        self._signal = settings.reward_signals["extrinsic"]
        self._device = device
        self._generator = generator = torch.Generator().manual_seed(seed)
        network = settings.network_settings
        self.actor = Actor(spec, network, generator)
        body = None if self._hyper.shared_critic else Body(spec, network, generator)
        self.critic = Critic(body, self.actor.body.size, ["extrinsic"], generator)
        self.networks = nn.ModuleDict({"actor": self.actor, "critic": self.critic}).to(device)
        self.optimizer = FlatAdam(dict(self.networks.named_parameters()))
        self._dense_gradients = None
        if body and body.is_dense:
            self._dense_gradients = DenseGradients(self.actor, self.critic, VALUE_WEIGHT)
        self._sequence_length = network.memory.sequence_length if network.memory else 1
        self._buffer: list[Batch] = []
        self._buffered = 0

    @property
    def steps_until_update(self) -> int:
        """An update needs *more* than `buffer_size` rows, padding included, and one minibatch."""
        return max(self._hyper.buffer_size + 1, self._hyper.batch_size) - self._buffered

    @property
    def work_per_minibatch(self) -> int:
        """Roughly, in multiplications."""
        sensors = self.actor.spec.observation_specs
        spread = sum(math.prod(sensor.shape) for sensor in sensors if len(sensor.shape) > 1)
        return self._hyper.batch_size * (len(self.optimizer.weights) + _WORK_PER_PIXEL * spread)

    @torch.no_grad()
    def add(self, rollout: Rollout) -> dict[str, Array]:
        """Works out the rollout's advantages and buffers it. Returns statistics."""
        observations = self._tensors(rollout.observations)
        self.actor.normalizer.update(observations)
        memory, final_memory = (
            None if each is None else torch.from_numpy(each).to(self._device)
            for each in (rollout.memory, rollout.final_memory)
        )
        values = self._values(observations, memory)
        final_values = self._values(self._tensors(rollout.final_observations), final_memory)
        advantages = estimate_advantages(
            (rollout.reward + rollout.group_reward) * self._signal.strength,
            values,
            np.where(rollout.terminated, 0.0, final_values),
            rollout.lengths,
            self._signal.gamma,
            self._hyper.lambd,
        )
        actions = (rollout.forbidden, rollout.continuous, rollout.discrete, rollout.log_probs)
        targets = (advantages[:, None], (advantages + values)[:, None])
        batch = Batch(observations, *self._tensors([*actions, *targets]))
        if memory is not None:
            batch = batch.in_sequences(rollout.lengths, self._sequence_length, memory)
        self._buffer.append(batch)
        self._buffered += len(batch)
        return {"Policy/Extrinsic Value Estimate": values}

    def update(self, progress: float, should_stop: Callable[[], bool]) -> dict[str, float]:
        """Learns from the whole buffer, and empties it. Returns statistics."""
        hyper = self._hyper
        learning_rate = scheduled(
            hyper.learning_rate_schedule,
            hyper.learning_rate,
            schedules.LEARNING_RATE_FLOOR,
            progress,
        )
        epsilon = scheduled(
            hyper.epsilon_schedule, hyper.epsilon, schedules.EPSILON_FLOOR, progress
        )
        beta = scheduled(hyper.beta_schedule, hyper.beta, schedules.BETA_FLOOR, progress)

        batch = self._take_buffer()
        minibatches = (
            minibatch
            for _ in range(hyper.num_epoch)
            for minibatch in batch.shuffled_minibatches(hyper.batch_size, self._generator)
        )
        policy_losses, value_losses = [], []
        for minibatch in minibatches:
            policy_loss, value_loss = self.compute_gradients(minibatch, epsilon, beta)
            self.optimizer.step(learning_rate)
            policy_losses.append(policy_loss)
            value_losses.append(value_loss)
            if should_stop():
                break
        return {
            "Losses/Policy Loss": float(torch.stack(policy_losses).abs().mean()),
            "Losses/Value Loss": float(torch.stack(value_losses).mean()),
            "Policy/Learning Rate": learning_rate,
            "Policy/Epsilon": epsilon,
            "Policy/Beta": beta,
        }

    def compute_gradients(self, batch: Batch, epsilon: float, beta: float) -> tuple[Tensor, Tensor]:
        """Leaves those of `losses` in `.grad`, and returns the policy and the value loss."""
        if self._dense_gradients:
            return self._dense_gradients.compute(batch, epsilon, beta)
        losses = self.losses(batch, epsilon, beta)
        self.optimizer.backward(losses.total)
        return losses.policy.detach(), losses.value.detach()

    def losses(self, batch: Batch, epsilon: float, beta: float) -> Losses:
        """What an update minimizes. The batch's observations are normalized already."""
        real = batch.only_real
        hidden = self.actor.body(batch.observations, self._actors_part(batch.memory))
        values = self._critic_values(batch.observations, batch.memory, hidden)
        judged = self.actor.head.judge(hidden, batch.forbidden, batch.continuous, batch.discrete)
        ratio = (judged.log_probs - batch.log_probs).exp()
        clipped = ratio.clamp(1 - epsilon, 1 + epsilon)
        policy = -real(torch.minimum(ratio * batch.advantages, clipped * batch.advantages)).mean()
        # Not clipped: ML-Agents has code for that, but it has no effect there.
        value = nn.functional.mse_loss(real(values), real(batch.returns))
        entropy = real(judged.entropy).mean()
        return Losses(policy + VALUE_WEIGHT * value - beta * entropy, policy, value)

    @torch.no_grad()
    def is_sound(self) -> bool:
        """Whether all state is finite, and small enough to give finite actions."""
        state = [*self.networks.buffers(), *self.optimizer.vectors]
        sensors = self.actor.spec.observation_specs
        inputs = [torch.ones(1, *sensor.shape, device=self._device) for sensor in sensors]
        memory = torch.zeros(1, 2 * self.actor.body.memory_size, device=self._device)
        hidden, head = self.actor.body(inputs, self._actors_part(memory)), self.actor.head
        outputs = [self._critic_values(inputs, memory, hidden)]
        if head.continuous:
            outputs += [head.continuous.mean(hidden), head.continuous.log_std.abs().exp()]
        if head.discrete:
            outputs.append(head.discrete.logits(hidden))
        return all(bool(tensor.isfinite().all()) for tensor in (*state, *outputs))

    def load(self, weights: Mapping[str, Tensor], optimizer: Mapping[str, Any]) -> None:
        self.networks.load_state_dict(weights)
        if optimizer:
            self.optimizer.load_state(optimizer)

    def _take_buffer(self) -> Batch:
        batch = Batch.join(self._buffer)
        self._buffer, self._buffered = [], 0
        batch.observations = self.actor.normalizer(batch.observations)
        real = batch.only_real(batch.advantages)
        batch.advantages = (batch.advantages - real.mean()) / (real.std(correction=0) + 1e-10)
        return batch

    def _values(self, observations: Sequence[Tensor], memory: Tensor | None) -> Array:
        """Every row has its own memory, so none depends on another."""
        size = max(1, _VALUES_AT_ONCE // sum(values[0].numel() for values in observations))
        parts = []
        for start in range(0, len(observations[0]), size):
            rows = slice(start, start + size)
            inputs = self.actor.normalizer([values[rows] for values in observations])
            parts.append(self._critic_values(inputs, None if memory is None else memory[rows]))
        values: Array = torch.cat(parts)[:, 0].cpu().numpy()
        return values

    def _critic_values(
        self, inputs: Sequence[Tensor], memory: Tensor | None, actors_hidden: Tensor | None = None
    ) -> Tensor:
        if self.critic.body:
            own = None if memory is None else memory[:, self.actor.body.memory_size :]
            return self.critic.forward(self.critic.body(inputs, own))
        if actors_hidden is None:
            actors_hidden = self.actor.body(inputs, self._actors_part(memory))
        return self.critic.forward(actors_hidden)

    def _actors_part(self, memory: Tensor | None) -> Tensor | None:
        return None if memory is None else memory[:, : self.actor.body.memory_size]

    def _tensors(self, arrays: Sequence[Array]) -> list[Tensor]:
        return [torch.from_numpy(values).to(self._device) for values in arrays]
