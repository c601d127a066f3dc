"""MA-POCA (Cohen et al., 2022): PPO's clipped update, with credit shared out over a group."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import replace

import torch
from mlagents_envs.base_env import BehaviorSpec
from torch import Tensor, nn
from torch.nn import functional

from simherd.algorithms.accumulation import accumulate_gradients
from simherd.algorithms.base import RolloutStats, ShouldStop
from simherd.algorithms.fast.gradients import GroupValueGradients, PolicyGradients
from simherd.algorithms.group_critic import GroupCritic
from simherd.algorithms.on_policy import POLICY_LOSS, VALUE_LOSS, Losses, OnPolicyAlgorithm
from simherd.algorithms.ppo import VALUE_WEIGHT, clipped_policy_loss
from simherd.algorithms.stats import UpdateStats
from simherd.networks import attention
from simherd.networks.layers import concat, is_built_in
from simherd.rollouts.advantages import lambda_returns
from simherd.rollouts.batches import Batch, Demonstrations, forward_chunks, tensor, tensors
from simherd.rollouts.buffer import GroupRolloutBuffer, MateTable
from simherd.rollouts.carryover import CriticMemory
from simherd.rollouts.rollout import Rollout
from simherd.settings.behavior import BehaviorSettings
from simherd.settings.hyperparameters import POCAHyperparameters

_BASELINE_WEIGHT = 0.5
_BASELINE_LOSS = "Losses/Baseline Loss"
_UNITS_IN_A_MICRO_BATCH = 1 << 19
"""With more, the critic's activations take new pages in every step, which costs a fifth."""


class POCA(OnPolicyAlgorithm):
    """Like PPO, but an advantage is the return less a baseline that knows what the others did."""

    settings_model = POCAHyperparameters
    needs_groups = True
    memories_in_a_row = 3
    buffer: GroupRolloutBuffer

    def __init__(
        self,
        spec: BehaviorSpec,
        settings: BehaviorSettings,
        seed: int,
        device: torch.device,
        demos: Mapping[str, Demonstrations] | None = None,
    ) -> None:
        super().__init__(spec, settings, seed, device, demos)
        if lstm := self.critic.body.memory:
            self._value_memory, self._baseline_memory = CriticMemory(lstm), CriticMemory(lstm)

    def build_critics(self) -> dict[str, nn.Module]:
        network, signals = self.settings.network_settings, self.settings.reward_signals
        self.critic = GroupCritic(self.actor.spec, network, signals, self.generator)
        return {"critic": self.critic}

    @classmethod
    def problems_with(cls, spec: BehaviorSpec, settings: BehaviorSettings) -> list[str]:
        if (units := settings.network_settings.widths[0]) % attention.HEADS:
            key = "network_settings.hidden_units"
            return [f"POCA needs {key} to be a multiple of {attention.HEADS}, not {units}."]
        return []

    @property
    def work_per_row(self) -> int:
        return super().work_per_row * int(self.critic.max_group_size)

    # Recording a rollout

    @torch.no_grad()
    def add(self, rollout: Rollout) -> RolloutStats:
        mates = rollout.mates
        assert mates
        transitions = self.observe(rollout)
        shared = replace(transitions, reward=transitions.reward + tensor(mates.reward, self.device))
        rewards = self.large_values.bounded(self.compute_rewards(shared, rollout.lengths))
        values, baselines, final_values, memory = self._estimate(rollout, transitions.observations)
        # An agent that leaves early still has a stake in how the others fare.
        group_has_ended = rollout.terminated & ~mates.go_on
        returns = lambda_returns(
            rewards=rewards,
            values=values,
            final_values=final_values * self.signals.bootstraps(group_has_ended),
            lengths=rollout.lengths,
            gammas=self.signals.gammas,
            lambd=self.lambd,
        )
        self.buffer.add(rollout, returns=returns, baselines=baselines, memory=memory)
        self.note_rollout(rollout, rewards, advantages=returns - values)
        estimates = self.by_signal("Value Estimate", values)
        estimates |= self.by_signal("Baseline Estimate", baselines)
        return RolloutStats(estimates, rewards=self.by_signal("Reward", rewards))

    def _estimate(
        self, rollout: Rollout, observations: list[Tensor]
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Returns each row's value and baseline, the value after each trajectory, and the memory.

        Each row's memory is the actor's, followed by the value's and the baseline's.
        """
        assert rollout.mates
        table = MateTable.of(rollout.mates, self.device)
        of_rows, of_finals = tensors([rollout.mates.of_rows, rollout.mates.of_finals], self.device)
        self.critic.note_group_sizes(of_rows >= 0)
        self.critic.note_group_sizes(of_finals >= 0)
        for_value, for_baseline = self._encode(observations, of_rows, table)
        finals = tensors(rollout.final_observations, self.device)
        for_final_value, _ = self._encode(finals, of_finals, table)

        memory = value_memory = baseline_memory = final_memory = None
        if rollout.memory is not None:
            value_memory, final_memory = self._value_memory.replay(for_value, rollout)
            baseline_memory, _ = self._baseline_memory.replay(for_baseline, rollout)
            memory = concat([tensor(rollout.memory, self.device), value_memory, baseline_memory])
        return (
            self.critic(for_value, of_rows >= 0, value_memory),
            self.critic(for_baseline, of_rows >= 0, baseline_memory),
            self.critic(for_final_value, of_finals >= 0, final_memory),
            memory,
        )

    def _encode(self, observations: list[Tensor], indices: Tensor, table: MateTable) -> Tensor:
        """Runs the critic's body on any number of raw observations."""
        normalize, outputs = self.actor.normalizer, []
        for rows in forward_chunks(observations, copies=1 + indices.shape[1]):
            mates = table.look_up(indices[rows])
            mates = mates._replace(observations=normalize(mates.observations))
            inputs = normalize([values[rows] for values in observations])
            outputs.append(self.critic.body(inputs, mates))
        return torch.cat(outputs, 1)

    # Learning from the buffer

    def update(self, step: int, should_stop: ShouldStop) -> UpdateStats:
        # Nearly all of its time is the critic's, so the actor would leave a core of its own idle.
        scheduled = self.scheduled(step)
        stats = scheduled.as_stats()
        for minibatch in self.minibatches(self.take_buffer(), should_stop):
            stats.add(self.compute_gradients(minibatch, scheduled.epsilon, scheduled.beta))
            self.gradient_step(scheduled.learning_rate)
        self.finish_update(step, stats, should_stop)
        return stats

    def losses(self, batch: Batch, epsilon: float, beta: float) -> Losses:
        memory = None if batch.memory is None else batch.memory.chunk(3, 1)[0]
        hidden, _ = self.actor.body(batch.observations, memory)
        policy_loss, entropy = clipped_policy_loss(self, hidden, batch, epsilon)
        critic = self._critic_losses(batch, epsilon)
        total = policy_loss - beta * entropy + critic.total
        return Losses(total, critic.parts | {POLICY_LOSS: policy_loss})

    def _critic_losses(self, batch: Batch, epsilon: float) -> Losses:
        assert batch.baselines is not None
        memory = None if batch.memory is None else torch.cat(batch.memory.chunk(3, 1)[1:])
        mates = self.buffer.mates_of(batch)
        both = self.critic.body(batch.observations, mates).flatten(0, 1)
        estimates = self.critic(both, mates.present.repeat(2, 1), memory)
        scaled, valid = self.large_values.in_reward_units, batch.only_valid
        values, baselines = scaled(estimates).chunk(2)
        returns, old_baselines = scaled(batch.returns), scaled(batch.baselines)
        value_loss = functional.mse_loss(valid(values), valid(returns))
        limit = self._baseline_limit(epsilon)
        clipped = baselines.clamp(old_baselines - limit, old_baselines + limit)
        errors = torch.maximum((returns - baselines) ** 2, (returns - clipped) ** 2)
        baseline_loss = valid(errors).mean()

        total = VALUE_WEIGHT * value_loss.add(baseline_loss, alpha=_BASELINE_WEIGHT)
        return Losses(total, {VALUE_LOSS: value_loss, _BASELINE_LOSS: baseline_loss})

    def _baseline_limit(self, epsilon: float) -> float:
        """In units of the returns' spread, the clip would hold the baseline back far too much."""
        return math.inf if self.hyperparameters.normalize_values else epsilon

    # A faster way to the gradients of `losses`. A subclass does not get it.

    def backward(self, batch: Batch, epsilon: float, beta: float) -> dict[str, Tensor]:
        if not (of_actor := self._policy_gradients):
            return super().backward(batch, epsilon, beta)
        if not (of_critic := self._value_gradients) or not of_critic.takes(batch):
            total, parts = self._critic_losses(batch, epsilon)
            self.optimizer.backward(total)
            return parts | {POLICY_LOSS: of_actor.backward(batch, epsilon, beta)}

        def of_micro_batch(part: Batch, _: float) -> dict[str, Tensor]:
            value_loss, baseline_loss = of_critic.backward(
                part,
                self.buffer.mates_of(part),
                weights=(VALUE_WEIGHT, VALUE_WEIGHT * _BASELINE_WEIGHT),
                limit=self._baseline_limit(epsilon),
                unit=self.large_values.reward_unit,
            )
            policy_loss = of_actor.backward(part, epsilon, beta)
            return {POLICY_LOSS: policy_loss, VALUE_LOSS: value_loss, _BASELINE_LOSS: baseline_loss}

        most_rows = None
        if self.device.type == "cpu":
            units = self.settings.network_settings.widths[0] * int(self.critic.max_group_size)
            most_rows = max(1, _UNITS_IN_A_MICRO_BATCH // units)
        return accumulate_gradients(self.optimizer.gradient, batch, most_rows, of_micro_batch)

    @functools.cached_property
    def _value_gradients(self) -> GroupValueGradients | None:
        """Only where the actor's are written out too, which rules out memory and images."""
        return GroupValueGradients(self.critic) if is_built_in(self.critic) else None

    @functools.cached_property
    def _policy_gradients(self) -> PolicyGradients | None:
        fits = self._can_write_out_gradients()
        return PolicyGradients(self.actor, self.note_log_ratios) if fits else None

    def _can_write_out_gradients(self) -> bool:
        return type(self) is POCA and PolicyGradients.fit(self.actor)
