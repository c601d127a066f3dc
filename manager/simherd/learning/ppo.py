"""Proximal policy optimization, with the meaning that ML-Agents gives its hyperparameters."""

from __future__ import annotations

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
from simherd.learning.networks import Actor, Critic
from simherd.learning.ppo_gradients import DenseGradients
from simherd.learning.rollout import Rollout
from simherd.learning.schedules import scheduled
from simherd.settings import BehaviorSettings, PPOHyperparameters
from simherd.specs import Array

VALUE_WEIGHT = 0.5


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
        self.actor = Actor(spec, settings.network_settings, generator)
        self.critic = Critic(spec, settings.network_settings, ["extrinsic"], generator)
        self.networks = nn.ModuleDict({"actor": self.actor, "critic": self.critic}).to(device)
        self.optimizer = FlatAdam(dict(self.networks.named_parameters()))
        self._dense_gradients = DenseGradients(self.actor, self.critic, VALUE_WEIGHT)
        self._buffer: list[Batch] = []
        self._buffered = 0

    @property
    def steps_until_update(self) -> int:
        """An update needs *more* than `buffer_size` steps, and one full minibatch."""
        return max(self._hyper.buffer_size + 1, self._hyper.batch_size) - self._buffered

    @property
    def work_per_minibatch(self) -> int:
        """Roughly, in multiplications."""
        return self._hyper.batch_size * len(self.optimizer.weights)

    @torch.no_grad()
    def add(self, rollout: Rollout) -> dict[str, Array]:
        """Works out the rollout's advantages and buffers it. Returns statistics."""
        observations = self._tensors(rollout.observations)
        self.actor.normalizer.update(observations)
        values = self._values(observations)
        final_values = self._values(self._tensors(rollout.final_observations))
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
        self._buffer.append(Batch(observations, *self._tensors([*actions, *targets])))
        self._buffered += len(rollout)
        return {"Policy/Extrinsic Value Estimate": values}

    @torch.inference_mode()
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
        return self._dense_gradients.compute(batch, epsilon, beta)

    def losses(self, batch: Batch, epsilon: float, beta: float) -> Losses:
        """What an update minimizes. The batch's observations are normalized already."""
        hidden = self.actor.body(batch.observations)
        judged = self.actor.head.judge(hidden, batch.forbidden, batch.continuous, batch.discrete)
        ratio = (judged.log_probs - batch.log_probs).exp()
        clipped = ratio.clamp(1 - epsilon, 1 + epsilon)
        policy = -torch.minimum(ratio * batch.advantages, clipped * batch.advantages).mean()
        # Not clipped: ML-Agents has code for that, but it has no effect there.
        value = nn.functional.mse_loss(self.critic(batch.observations), batch.returns)
        return Losses(policy + VALUE_WEIGHT * value - beta * judged.entropy.mean(), policy, value)

    @torch.no_grad()
    def is_sound(self) -> bool:
        """Whether all state is finite, and small enough to give finite actions."""
        state = [*self.networks.buffers(), *self.optimizer.vectors]
        sensors = self.actor.spec.observation_specs
        inputs = [torch.ones(1, *sensor.shape, device=self._device) for sensor in sensors]
        hidden, head = self.actor.body(inputs), self.actor.head
        outputs = [self.critic(inputs)]
        if head.continuous:
            outputs += [head.continuous.mean(hidden), head.continuous.log_std.abs().exp()]
        if head.discrete:
            outputs.append(head.discrete.logits(hidden))
        return all(bool(tensor.isfinite().all()) for tensor in (*state, *outputs))

    def load(self, weights: Mapping[str, Tensor], optimizer: Mapping[str, Any]) -> None:
        self.networks.load_state_dict(weights)
        self.optimizer.load_state(optimizer)

    def _take_buffer(self) -> Batch:
        batch = Batch.join(self._buffer)
        self._buffer, self._buffered = [], 0
        batch.observations = self.actor.normalizer(batch.observations)
        spread = batch.advantages.std(correction=0) + 1e-10
        batch.advantages = (batch.advantages - batch.advantages.mean()) / spread
        return batch

    def _values(self, observations: Sequence[Tensor]) -> Array:
        values: Array = self.critic(self.actor.normalizer(observations))[:, 0].cpu().numpy()
        return values

    def _tensors(self, arrays: Sequence[Array]) -> list[Tensor]:
        return [torch.from_numpy(values).to(self._device) for values in arrays]
