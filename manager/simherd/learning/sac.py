"""Soft actor-critic as ML-Agents has it: two Q networks, a value network, and a target of that."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from mlagents_envs.base_env import ActionSpec
from torch import Tensor, nn

from simherd.learning.actions import SquashedGaussian
from simherd.learning.batch import Transitions
from simherd.learning.cameras import as_floats
from simherd.learning.carryover import CriticMemory
from simherd.learning.large_values import LargeValues
from simherd.learning.learner import Absorbed, Learner
from simherd.learning.networks import Critic
from simherd.learning.replay import ReplayBuffer
from simherd.learning.rollout import Rollout
from simherd.learning.stats import Stats
from simherd.settings import SACHyperparameters
from simherd.specs import Array

_BRANCH_ENTROPY_SHARE = 0.2
"""Of a uniform choice's entropy, which is what a branch aims for."""
_LOG_OF_ZERO = -1e4  # Finite, yet out of reach of any number of updates.
_GRADIENT_STEPS_AT_ONCE, _LONGEST_PAUSE = 16, 512
"""Handing over a rollout costs as much as a gradient step, so several are taken together."""


class Losses(NamedTuple):
    policy: Tensor
    q1: Tensor
    q2: Tensor
    value: Tensor
    entropy: Tensor


class EntropyWeights(nn.Module):
    """As logarithms: one for all continuous actions, and one for each branch."""

    branch_targets: Tensor

    def __init__(self, actions: ActionSpec, initial: float) -> None:
        super().__init__()
        start = math.log(initial) if initial else _LOG_OF_ZERO
        self.continuous = nn.Parameter(torch.full((1,), start))
        self.discrete = nn.Parameter(torch.full((actions.discrete_size,), start))
        targets = _BRANCH_ENTROPY_SHARE * torch.tensor(actions.discrete_branches).log()
        self.register_buffer("branch_targets", targets, persistent=False)


class SAC(Learner):
    """Learns from a replay buffer, one gradient step for every `steps_per_update` steps."""

    squashes_actions = True

    def _prepare(self) -> None:
        hyper, body = self._hyper, self.critic.body
        self.replay = ReplayBuffer(max(hyper.buffer_size, hyper.batch_size), self._sequence_length)
        self._memory = CriticMemory(body.memory) if body and body.memory else None
        self._large = LargeValues(self.actor, self.networks, self.optimizers, self._settings)
        self._steps_seen = self._gradient_steps = self._signal_steps = 0

    def _build_critics(self) -> dict[str, nn.Module]:
        assert isinstance(self._settings.hyperparameters, SACHyperparameters)
        self._hyper, actions = self._settings.hyperparameters, self.actor.spec.action_spec
        outputs = max(1, sum(actions.discrete_branches))
        self.q1, self.q2 = (self._new_critic(actions.continuous_size, outputs) for _ in range(2))
        self.critic = self._new_critic()
        self.target = copy.deepcopy(self.critic).requires_grad_(False)
        self.entropy = EntropyWeights(actions, self._hyper.init_entcoef)
        return {name: getattr(self, name) for name in ("q1", "q2", "critic", "target", "entropy")}

    @property
    def steps_until_update(self) -> int:
        hyper = self._hyper
        due = self._gradient_steps * hyper.steps_per_update + self.steps_between_updates
        waiting = math.ceil(hyper.buffer_init_steps + due) - self._steps_seen
        return max(waiting, hyper.batch_size - len(self.replay))

    @property
    def steps_between_updates(self) -> int:
        each = self._hyper.steps_per_update
        return math.ceil(max(each, min(_GRADIENT_STEPS_AT_ONCE * each, _LONGEST_PAUSE)))

    def load_replay(self, state: Mapping[str, Array]) -> None:
        """Its steps count towards `buffer_init_steps`, but no gradient step is owed for them."""
        spec = self.actor.spec
        shapes = [values.shape[1:] for name, values in state.items() if name.startswith("sensor ")]
        widths = state["continuous"].shape[2], state["discrete"].shape[2]
        if shapes != [sensor.shape for sensor in spec.observation_specs] or widths != (
            spec.action_spec.continuous_size,
            spec.action_spec.discrete_size,
        ):
            raise ValueError("it is for other sensors or actions")
        self.replay.load_state(state)
        self._large.guard_if_large(state.values())
        self._steps_seen = min(len(self.replay), self._hyper.buffer_init_steps)

    @torch.no_grad()
    def add(self, rollout: Rollout) -> Absorbed:
        self._large.note_observations(rollout)
        transitions = Transitions.of(rollout, self._device, self.signals.see_next)
        rows = transitions.observations
        self.actor.normalizer.update(rows)
        self.signals.observe(transitions)
        rewards = self.signals.rewards(transitions)
        self._large.note_rewards(rewards, rollout.lengths)
        critics, _ = self._replay_memory(self.critic, self._memory, rows, rollout)
        memory = None
        if critics is not None and rollout.memory is not None:
            memory = torch.cat([torch.from_numpy(rollout.memory), critics.cpu()], 1).numpy()
        self.replay.add(rollout, transitions, memory)
        self._steps_seen += len(rollout)
        return Absorbed(
            self._by_signal("Value", self._over_rows(self.critic, rows, critics)),
            self._by_signal("Reward", rewards),
        )

    def update(self, step: int, should_stop: Callable[[], bool]) -> Stats:
        """Catches up to one gradient step for every `steps_per_update` steps."""
        hyper, stats = self._hyper, Stats()
        stats.set("Policy/Learning Rate", self._learning_rate(step))
        steps = self._steps_seen - hyper.buffer_init_steps
        while self._gradient_steps + 1 <= steps / hyper.steps_per_update and not should_stop():
            stats.add(self.gradient_step(self._sample(), step))
            self._gradient_steps += 1
            if self._cloning:
                self._cloning.update(step, stats, should_stop)
        signal_steps = steps / hyper.reward_signal_steps_per_update
        while self.signals.optimizers and self._signal_steps + 1 <= signal_steps:
            if should_stop():
                break
            self.signals.learn(self._sample().without_sequences(), stats)
            self._signal_steps += 1
        return stats

    def gradient_step(self, batch: Transitions, step: int) -> dict[str, Tensor]:
        """One Adam serves for ML-Agents' three, as no parameter gets two losses' gradients."""
        losses = self.losses(batch)
        self.optimizer.backward(losses.q1 + losses.q2 + losses.value + losses.entropy)
        losses.policy.backward(inputs=list(self.actor.parameters()))
        self.optimizer.step(self._learning_rate(step))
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

    def losses(self, batch: Transitions) -> Losses:
        """Values are [rows, reward signals] throughout."""
        head, weights, real = self.actor.head, self.entropy, batch.only_real
        inputs = self.actor.normalizer([as_floats(values) for values in batch.observations])
        actors, critics = (None, None) if batch.memory is None else batch.memory.chunk(2, 1)
        # The Q networks never ran along with an agent, so they begin each sequence blank.
        blank = None if critics is None else torch.zeros_like(critics)
        q1, q2 = (self._q(network, inputs, blank, batch.continuous) for network in self._twins)

        # What the policy would do now: its Q values, and the price of its entropy.
        hidden = self.actor.body(inputs, actors)
        policy = entropy = price = torch.zeros((), device=self._device)
        chances = torch.ones(1, 1, 1, 1, device=self._device)
        if isinstance(head.continuous, SquashedGaussian):
            actions, log_prob = head.continuous.sample_with_log_prob(hidden, self._generator)
            own_q1 = self._q(self.q1, inputs, blank, actions)
            with torch.no_grad():
                own_q2 = self._q(self.q2, inputs, blank, actions)
            policy = price = weights.continuous.detach().exp() * log_prob
            entropy = weights.continuous * (log_prob.detach() - actions.shape[1])
        else:
            own_q1, own_q2 = q1.detach(), q2.detach()
        if head.discrete:
            log_chances = head.discrete.log_softmax(head.discrete.logits(hidden), batch.forbidden)
            chances = log_chances.exp().unsqueeze(1)
            certainty = (chances[:, 0] * log_chances).sum(2)
            prices = weights.discrete.detach().exp() * certainty
            policy, price = policy + prices.sum(1), price + prices.mean(1)
            surplus = certainty.detach() + weights.branch_targets
            entropy = entropy + (weights.discrete * surplus).mean(1)
        expected_q1, expected_q2 = ((chances * q).sum(3) for q in (own_q1, own_q2))
        # With both kinds of action, ML-Agents counts the Q value once for each.
        kinds, unit = bool(head.continuous) + bool(head.discrete), self._large.reward_unit
        policy = policy - kinds / unit * expected_q1.sum(2).mean(1)

        with torch.no_grad():
            lower_q = torch.minimum(expected_q1.mean(2), expected_q2.mean(2))
            value_goal = lower_q.sub(price[:, None], alpha=unit)
            future = self.signals.future(batch.terminated) * self._next_values(batch, inputs)
            q_goal = self._large.bounded(self.signals.rewards(batch)) + self.signals.gammas * future

        def error(values: Tensor, goal: Tensor) -> Tensor:
            return 0.5 * self._large.in_reward_units(real(values - goal)).square().mean()

        return Losses(
            real(policy).mean(),
            error(self._of_taken(q1, batch), q_goal),
            error(self._of_taken(q2, batch), q_goal),
            error(self.critic(inputs, critics), value_goal),
            -real(entropy).mean(),
        )

    @torch.no_grad()
    def _move_target(self) -> None:
        for target, source in zip(self.target.parameters(), self.critic.parameters(), strict=True):
            target.lerp_(source, self._hyper.tau)

    @property
    def _twins(self) -> tuple[Critic, Critic]:
        return self.q1, self.q2

    def _sample(self) -> Transitions:
        return self.replay.sample(self._hyper.batch_size, self._generator, self._device)

    def _q(
        self, network: Critic, inputs: list[Tensor], memory: Tensor | None, continuous: Tensor
    ) -> Tensor:
        """[rows, reward signals, branches, widest branch]; the last two are 1 without branches."""
        values = network.forward(inputs, memory, continuous).unflatten(1, (len(network.heads), -1))
        branches = self.actor.head.discrete
        by_branch: Tensor = values[:, :, branches.columns] if branches else values.unsqueeze(2)
        return by_branch

    def _of_taken(self, q: Tensor, batch: Transitions) -> Tensor:
        if self.actor.head.discrete:
            q = q.gather(3, batch.discrete[:, None, :, None].expand(-1, q.shape[1], -1, -1))
        return q.mean((2, 3))

    def _next_values(self, batch: Transitions, inputs: list[Tensor]) -> Tensor:
        memory = None
        if batch.memory is not None and self.critic.body:
            firsts = [values[:: self._sequence_length] for values in inputs]
            _, memory = self.critic.body.step(firsts, batch.memory.chunk(2, 1)[1])
        return self.target.forward(self.actor.normalizer(batch.next_observations), memory)
