"""MA-POCA (Cohen et al., 2022): PPO's clipped update, with credit shared out over a group."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import torch
from mlagents_envs.base_env import BehaviorSpec
from torch import Tensor, nn
from torch.nn import functional

from simherd.algorithms.base import RolloutStats, ShouldStop
from simherd.algorithms.fast.gradients import PolicyGradients
from simherd.algorithms.on_policy import POLICY_LOSS, VALUE_LOSS, Losses, OnPolicyAlgorithm
from simherd.algorithms.ppo import VALUE_WEIGHT, clipped_policy_loss
from simherd.algorithms.stats import UpdateStats
from simherd.networks import attention
from simherd.networks.action_heads import flat_action_size
from simherd.networks.actor_critic import ValueHeads
from simherd.networks.body import ObservationEncoder
from simherd.networks.layers import Dense, Memory, concat, stack_for
from simherd.rollouts.advantages import lambda_returns
from simherd.rollouts.batches import Batch, Demonstrations, forward_chunks, tensor, tensors
from simherd.rollouts.buffer import GroupRolloutBuffer, Mates, MateTable
from simherd.rollouts.carryover import CriticMemory
from simherd.rollouts.rollout import Rollout
from simherd.settings.behavior import BehaviorSettings, NetworkSettings
from simherd.settings.hyperparameters import POCAHyperparameters

_BASELINE_WEIGHT = 0.5


class GroupBody(ObservationEncoder):
    """The body of POCA's critic: attention over the members of a group, however many there are."""

    def __init__(
        self, spec: BehaviorSpec, settings: NetworkSettings, generator: torch.Generator
    ) -> None:
        super().__init__(spec, settings, generator)
        self._action_spec = spec.action_spec
        width, size = settings.widths[0], self.encoded_size
        self.observation_embedding = attention.embedding(size, width, generator)
        size += flat_action_size(spec.action_spec)
        self.observation_action_embedding = attention.embedding(size, width, generator)
        self.member_attention = attention.SelfAttention(width, generator)
        self.stack = stack_for(
            settings, width, settings.widths, generator, attention.small_gain(width)
        )
        width, memory = self.stack.size, settings.memory
        self.memory = Memory(width, memory.memory_size, generator) if memory else None
        self.size = self.memory.units if self.memory else width

    def forward(self, inputs: Sequence[Tensor], mates: Mates) -> Tensor:
        """Returns [2, rows, units] before memory: one half for the value, one for the baseline.

        The value sees what all members observe. The baseline also sees what the others did.
        """
        rows = len(mates.present)
        pairs = zip(inputs, mates.observations, strict=True)
        encoded, _ = self.encode([torch.cat(pair) for pair in pairs])
        observed = functional.silu(self.observation_embedding(encoded))
        with_actions = concat([encoded[rows:], mates.flat_actions(self._action_spec)])
        acted = functional.silu(self.observation_action_embedding(with_actions))
        # Each member's row in `observed`. An absent one gets any row, which attention then masks.
        others = mates.present.flatten().cumsum(0).view_as(mates.present) + (rows - 1)
        own = torch.arange(rows, device=others.device)[:, None]
        indices = torch.cat([concat([own, others]), concat([own, others + len(acted)])])
        present = functional.pad(mates.present, (1, 0), value=True).repeat(2, 1)
        mixed = self.member_attention.attend(torch.cat([observed, acted]), present, indices)
        hidden: Tensor = self.stack(mixed)
        return hidden.view(2, rows, -1)

    def input_layers(self) -> list[tuple[Dense, Iterable[int]]]:
        return [
            (self.observation_embedding, self.fixed_sizes),
            (self.observation_action_embedding, self.fixed_sizes),
            *super().input_layers(),
        ]


class GroupCritic(ValueHeads):
    """Estimates a group's value, or an agent's baseline, from that half of its body's output."""

    max_group_size: Tensor

    def __init__(
        self,
        spec: BehaviorSpec,
        settings: NetworkSettings,
        signals: Iterable[str],
        generator: torch.Generator,
    ) -> None:
        body = GroupBody(spec, settings, generator)
        super().__init__(body.size + 1, signals, generator)
        self.body = body
        self.register_buffer("max_group_size", torch.ones(()))

    def note_group_sizes(self, present: Tensor) -> None:
        self.max_group_size.copy_(self.max_group_size.maximum(1 + present.sum(1).max()))

    def forward(self, hidden: Tensor, present: Tensor, memory: Tensor | None) -> Tensor:
        """Returns [rows, reward signals]."""
        if self.body.memory:
            hidden, _ = self.body.memory(hidden, memory)
        group_size = 2 * (1 + present.sum(1, keepdim=True)) / self.max_group_size - 1
        return self.estimate(concat([hidden, group_size]))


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
        # Most of its time is the critic's matrix products. Half a minibatch on each core is no
        # faster than torch's own threads.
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
        # In units of the returns' spread, the clip would hold the baseline back far too much.
        limit = math.inf if self.hyperparameters.normalize_values else epsilon
        clipped = baselines.clamp(old_baselines - limit, old_baselines + limit)
        errors = torch.maximum((returns - baselines) ** 2, (returns - clipped) ** 2)
        baseline_loss = valid(errors).mean()

        total = VALUE_WEIGHT * value_loss.add(baseline_loss, alpha=_BASELINE_WEIGHT)
        return Losses(total, {VALUE_LOSS: value_loss, "Losses/Baseline Loss": baseline_loss})

    # A faster way to the actor's gradients. A subclass does not get it.

    def backward(self, batch: Batch, epsilon: float, beta: float) -> dict[str, Tensor]:
        if not self._policy_gradients:
            return super().backward(batch, epsilon, beta)
        critic = self._critic_losses(batch, epsilon)
        self.optimizer.backward(critic.total)
        policy_loss = self._policy_gradients.backward(batch, epsilon, beta)
        return critic.parts | {POLICY_LOSS: policy_loss}

    @functools.cached_property
    def _policy_gradients(self) -> PolicyGradients | None:
        fits = type(self) is POCA and PolicyGradients.fit(self.actor)
        return PolicyGradients(self.actor, self.note_log_ratios) if fits else None
