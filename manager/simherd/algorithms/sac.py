"""Soft actor-critic as ML-Agents has it: two Q networks, a value network, and a target of that."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from mlagents_envs.base_env import ActionSpec, BehaviorSpec
from torch import Tensor, nn

from simherd.algorithms.base import Algorithm, RolloutStats, ShouldStop
from simherd.algorithms.fast.sac_gradients import SACGradients
from simherd.algorithms.plugin_checks import describe, plugin_failure
from simherd.algorithms.stats import UpdateStats
from simherd.networks.actor_critic import Critic
from simherd.networks.gaussians import SquashedGaussian
from simherd.networks.visual_encoders import as_floats
from simherd.rollouts.batches import Demonstrations, Transitions
from simherd.rollouts.carryover import CriticMemory
from simherd.rollouts.replay import ReplayBuffer
from simherd.rollouts.rollout import Rollout
from simherd.settings.behavior import BehaviorSettings
from simherd.settings.hyperparameters import SACHyperparameters
from simherd.specs import Array

_BRANCH_ENTROPY_SHARE = 0.2
"""A branch aims for this share of the entropy that a uniform choice has."""
_LOG_OF_ZERO = -1e4  # Finite, yet out of reach of any number of updates.
_GRADIENT_STEPS_AT_ONCE, _MOST_STEPS_BETWEEN_UPDATES = 16, 512
"""Handing over a rollout costs as much as a gradient step, so several are taken together."""


class SACLosses(NamedTuple):
    """The five losses of one gradient step."""

    policy: Tensor
    q1: Tensor
    q2: Tensor
    value: Tensor
    entropy: Tensor


class EntropyCoefficients(nn.Module):
    """The learned weights of entropy, as logarithms: one for continuous actions, one a branch."""

    branch_targets: Tensor

    def __init__(self, actions: ActionSpec, initial: float) -> None:
        super().__init__()
        start = math.log(initial) if initial else _LOG_OF_ZERO
        self.continuous = nn.Parameter(torch.full((1,), start))
        self.discrete = nn.Parameter(torch.full((actions.discrete_size,), start))
        targets = _BRANCH_ENTROPY_SHARE * torch.tensor(actions.discrete_branches).log()
        self.register_buffer("branch_targets", targets, persistent=False)


class SAC(Algorithm):
    """Learns from a replay buffer, with one gradient step for every `steps_per_update` steps."""

    settings_model = SACHyperparameters
    is_on_policy = False
    squashes_actions = True
    networks_in_a_step = 4
    hyperparameters: SACHyperparameters
    replay: ReplayBuffer

    def __init__(
        self,
        spec: BehaviorSpec,
        settings: BehaviorSettings,
        seed: int,
        device: torch.device,
        demos: Mapping[str, Demonstrations] | None = None,
    ) -> None:
        super().__init__(spec, settings, seed, device, demos)
        hyper, body = self.hyperparameters, self.critic.body
        self.replay = ReplayBuffer(max(hyper.buffer_size, hyper.batch_size), self.sequence_length)
        self.saves_replay = hyper.save_replay_buffer
        self._critic_memory = CriticMemory(body.memory) if body and body.memory else None
        self._steps_seen = self._gradient_steps = self._signal_steps = 0
        self._actor_parameters = list(self.actor.parameters())
        self._target_and_source = list(
            zip(self.target.parameters(), self.critic.parameters(), strict=True)
        )

    def build_critics(self) -> dict[str, nn.Module]:
        actions = self.actor.spec.action_spec
        outputs = max(1, sum(actions.discrete_branches))
        self.q1 = self.new_critic(extra_inputs=actions.continuous_size, outputs=outputs)
        self.q2 = self.new_critic(extra_inputs=actions.continuous_size, outputs=outputs)
        self.critic = self.new_critic()
        self.target = copy.deepcopy(self.critic).requires_grad_(False)
        self.entropy = EntropyCoefficients(actions, self.hyperparameters.init_entcoef)
        return {name: getattr(self, name) for name in ("q1", "q2", "critic", "target", "entropy")}

    # Recording a rollout

    @torch.no_grad()
    def add(self, rollout: Rollout) -> RolloutStats:
        transitions = self.observe(rollout)
        rewards = self.compute_rewards(transitions, rollout.lengths)
        observations, body = transitions.observations, self.critic.body
        memory = critic_memory = None
        if self._critic_memory and body and rollout.memory is not None:
            lstm_inputs = self.forward_in_chunks(body.before_memory, observations)
            critic_memory, _ = self._critic_memory.replay(lstm_inputs, rollout)
            memory = torch.cat([torch.from_numpy(rollout.memory), critic_memory.cpu()], 1).numpy()
        self.replay.add(rollout, transitions, memory)
        self._steps_seen += len(rollout)
        values = self.forward_in_chunks(self.critic, observations, critic_memory)
        return RolloutStats(self.by_signal("Value", values), self.by_signal("Reward", rewards))

    def load_replay(self, state: Mapping[str, Array]) -> None:
        """Its steps count towards `buffer_init_steps`, but no gradient step is owed for them."""
        super().load_replay(state)
        self._steps_seen = min(len(self.replay), self.hyperparameters.buffer_init_steps)

    # Learning from the buffer

    @property
    def steps_until_update(self) -> int:
        hyper = self.hyperparameters
        due = self._gradient_steps * hyper.steps_per_update + self.steps_between_updates
        waiting = math.ceil(hyper.buffer_init_steps + due) - self._steps_seen
        return max(waiting, hyper.batch_size - len(self.replay))

    @property
    def steps_between_updates(self) -> int:
        each = self.hyperparameters.steps_per_update
        together = min(_GRADIENT_STEPS_AT_ONCE * each, _MOST_STEPS_BETWEEN_UPDATES)
        return math.ceil(max(each, together))

    def update(self, step: int, should_stop: ShouldStop) -> UpdateStats:
        """Takes the gradient steps that are due."""
        hyper = self.hyperparameters
        stats = UpdateStats({"Policy/Learning Rate": self.learning_rate(step)})
        steps = self._steps_seen - hyper.buffer_init_steps
        while self._gradient_steps + 1 <= steps / hyper.steps_per_update and not should_stop():
            stats.add(self.gradient_step(self._sample(), step))
            self._gradient_steps += 1
            if self.cloning:
                self.cloning.update(step, stats, should_stop)
        signal_steps = steps / hyper.reward_signal_steps_per_update if self.signals.learned else 0
        while self._signal_steps + 1 <= signal_steps and not should_stop():
            self.signals.learn(self._sample().without_sequences(), stats)
            self._signal_steps += 1
        return stats

    def gradient_step(self, batch: Transitions, step: int) -> dict[str, Tensor]:
        """One Adam serves for ML-Agents' three, as no parameter gets two losses' gradients."""
        losses = self.backward(batch)
        self.optimizer.step(self.learning_rate(step))
        self._move_target()
        stats = {
            "Losses/Policy Loss": losses.policy,
            "Losses/Value Loss": losses.value,
            "Losses/Q1 Loss": losses.q1,
            "Losses/Q2 Loss": losses.q2,
            "Policy/Continuous Entropy Coeff": self.entropy.continuous.exp().mean(),
        }
        if self.actor.head.discrete:
            stats["Policy/Discrete Entropy Coeff"] = self.entropy.discrete.exp().mean()
        return stats

    def backward(self, batch: Transitions) -> SACLosses:
        """Leaves the gradients of `losses` in `.grad`."""
        if written_out := self._written_out_gradients:
            inputs, unit = self.actor.normalizer(batch.observations), self.large_values.reward_unit
            q_target = self._q_target(batch, inputs)
            return SACLosses._make(
                written_out.backward(inputs, batch.continuous, q_target, unit, self.generator)
            )
        losses: object = self.losses(batch)
        if not isinstance(losses, SACLosses):
            raise plugin_failure(
                f"algorithm {self.settings.trainer_type}",
                f"returned {describe(losses)} from `losses`",
                "Return a simherd.plugins.SACLosses, such as super().losses(batch)._replace(...).",
            )
        self.optimizer.backward(losses.q1 + losses.q2 + losses.value + losses.entropy)
        losses.policy.backward(inputs=self._actor_parameters)
        return losses

    @functools.cached_property
    def _written_out_gradients(self) -> SACGradients | None:
        """A faster way to the same gradients. A subclass does not get it."""
        critics = self.q1, self.q2, self.critic
        if type(self) is SAC and SACGradients.fit(self.actor, critics):
            return SACGradients(self.actor, *critics, self.entropy.continuous)
        return None

    def losses(self, batch: Transitions) -> SACLosses:
        """Values are [rows, reward signals] throughout."""
        head, coefficients, valid = self.actor.head, self.entropy, batch.only_valid
        inputs = self.actor.normalizer([as_floats(values) for values in batch.observations])
        actor_memory = critic_memory = q_memory = None
        if batch.memory is not None:
            actor_memory, critic_memory = batch.memory.chunk(2, 1)
            # The Q networks never ran along with an agent, so they begin each sequence blank.
            q_memory = torch.zeros_like(critic_memory)
        q1 = self._q(self.q1, inputs, q_memory, batch.continuous)
        q2 = self._q(self.q2, inputs, q_memory, batch.continuous)

        # What the policy would do now: its Q values, and the penalty for its lack of entropy.
        hidden, _ = self.actor.body(inputs, actor_memory)
        policy_loss = entropy_loss = penalty = torch.zeros((), device=self.device)
        probs = torch.ones(1, 1, 1, 1, device=self.device)
        if isinstance(head.continuous, SquashedGaussian):
            actions, log_prob = head.continuous.rsample_with_log_prob(hidden, self.generator)
            policy_q1 = self._q(self.q1, inputs, q_memory, actions)
            with torch.no_grad():
                policy_q2 = self._q(self.q2, inputs, q_memory, actions)
            policy_loss = penalty = coefficients.continuous.detach().exp() * log_prob
            entropy_loss = coefficients.continuous * (log_prob.detach() - actions.shape[1])
        else:
            policy_q1, policy_q2 = q1.detach(), q2.detach()
        if head.discrete:
            log_probs = head.discrete(hidden, batch.action_mask)
            probs = log_probs.exp().unsqueeze(1)
            negative_entropy = (probs[:, 0] * log_probs).sum(2)
            penalties = coefficients.discrete.detach().exp() * negative_entropy
            policy_loss, penalty = policy_loss + penalties.sum(1), penalty + penalties.mean(1)
            shortfall = negative_entropy.detach() + coefficients.branch_targets
            entropy_loss = entropy_loss + (coefficients.discrete * shortfall).mean(1)
        expected_q1, expected_q2 = (probs * policy_q1).sum(3), (probs * policy_q2).sum(3)
        # With both kinds of action, ML-Agents counts the Q value once for each.
        kinds, unit = bool(head.continuous) + bool(head.discrete), self.large_values.reward_unit
        policy_loss = policy_loss - kinds / unit * expected_q1.sum(2).mean(1)

        with torch.no_grad():
            lower_q = torch.minimum(expected_q1.mean(2), expected_q2.mean(2))
            value_target = lower_q.sub(penalty[:, None], alpha=unit)
        q_target = self._q_target(batch, inputs)

        def error(values: Tensor, target: Tensor) -> Tensor:
            return 0.5 * self.large_values.in_reward_units(valid(values - target)).square().mean()

        return SACLosses(
            policy=valid(policy_loss).mean(),
            q1=error(self._of_taken_actions(q1, batch), q_target),
            q2=error(self._of_taken_actions(q2, batch), q_target),
            value=error(self.critic(inputs, critic_memory), value_target),
            entropy=-valid(entropy_loss).mean(),
        )

    @torch.no_grad()
    def _q_target(self, batch: Transitions, inputs: list[Tensor]) -> Tensor:
        future = self.signals.bootstraps(batch.terminated) * self._next_values(batch, inputs)
        rewards = self.large_values.bounded(self.signals.rewards(batch))
        return rewards + self.signals.discounts * future

    @torch.no_grad()
    def _move_target(self) -> None:
        for target, source in self._target_and_source:
            target.lerp_(source, self.hyperparameters.tau)
        if self.settings.network_settings.encoder:  # Such as the statistics of a BatchNorm.
            for kept, present in zip(self.target.buffers(), self.critic.buffers(), strict=True):
                kept.copy_(present)

    def _sample(self) -> Transitions:
        return self.replay.sample(self.hyperparameters.batch_size, self.generator, self.device)

    def _q(
        self, network: Critic, inputs: list[Tensor], memory: Tensor | None, continuous: Tensor
    ) -> Tensor:
        """Returns [rows, signals, branches, widest branch]. Without branches the last two are 1."""
        values: Tensor = network(inputs, memory, continuous).unflatten(1, (len(network.heads), -1))
        branches = self.actor.head.discrete
        return values[:, :, branches.columns] if branches else values.unsqueeze(2)

    def _of_taken_actions(self, q: Tensor, batch: Transitions) -> Tensor:
        if not self.actor.head.discrete:
            return q.flatten(1)
        taken = batch.discrete[:, None, :, None].expand(-1, q.shape[1], -1, -1)
        return q.gather(3, taken).mean((2, 3))

    def _next_values(self, batch: Transitions, inputs: list[Tensor]) -> Tensor:
        memory = None
        if batch.memory is not None and self.critic.body:
            firsts = [values[:: self.sequence_length] for values in inputs]
            _, memory = self.critic.body(firsts, batch.memory.chunk(2, 1)[1])
        values: Tensor = self.target(self.actor.normalizer(batch.next_observations), memory)
        return values
