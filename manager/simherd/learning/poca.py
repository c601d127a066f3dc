"""POCA: PPO's update, with credit shared out over a group by a counterfactual baseline."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from simherd.learning.actions import flat_actions
from simherd.learning.batch import Batch, Transitions
from simherd.learning.carryover import CriticMemory
from simherd.learning.group_critic import GroupCritic, Mates
from simherd.learning.learner import Absorbed
from simherd.learning.on_policy import (
    POLICY_LOSS,
    VALUE_LOSS,
    VALUE_WEIGHT,
    Appraisal,
    Losses,
    OnPolicy,
)
from simherd.learning.ppo_gradients import ActorGradients
from simherd.learning.rollout import Groupmates, Rollout
from simherd.learning.rows import Rows, in_parts, tensors
from simherd.learning.stats import Stats
from simherd.specs import Array

_BASELINE_WEIGHT = 0.5


@dataclass
class _MateTable(Rows):
    actions: Tensor

    def look_up(self, indices: Tensor) -> Mates:
        present = indices >= 0
        found = self[indices[present]]
        return Mates(present, found.observations, found.actions)


class POCA(OnPolicy):
    """POCA: an advantage is the return less a baseline that knows what the teammates did."""

    sees_groups = True

    def _prepare(self) -> None:
        super()._prepare()
        layer = self.critic.body.memory
        self._memories = [CriticMemory(layer), CriticMemory(layer)] if layer else []
        self._dense_actor = (
            ActorGradients(self.actor, self._math) if self.actor.body.is_dense else None
        )
        self._tables: list[_MateTable] = []
        self._table: _MateTable | None = None
        """During an update, the buffer's: all of `_tables`, normalized."""

    def _build_critics(self) -> dict[str, nn.Module]:
        network, signals = self._settings.network_settings, self._settings.reward_signals
        self.critic = GroupCritic(self.actor.spec, network, signals, self._generator)
        return {"critic": self.critic}

    @property
    def work_per_row(self) -> int:
        return super().work_per_row * int(self.critic.most_members)

    def _appraise(self, rollout: Rollout, transitions: Transitions) -> Appraisal:
        device, mates, critic = self._device, rollout.mates, self.critic
        assert mates
        continuous, discrete, of_rows, of_finals, mates_reward = tensors(
            [mates.continuous, mates.discrete, mates.of_rows, mates.of_finals, mates.reward], device
        )
        transitions.reward = transitions.reward + mates_reward
        rewards = self._rewards(transitions, rollout)
        actions = flat_actions(continuous, discrete, self.actor.spec.action_spec.discrete_branches)
        table = _MateTable(tensors(mates.observations, device), actions)
        present, finally_present = of_rows >= 0, of_finals >= 0
        critic.note_group_sizes(present)
        critic.note_group_sizes(finally_present)

        hidden = self._think(transitions.observations, of_rows, table)
        final_hidden, _ = self._think(tensors(rollout.final_observations, device), of_finals, table)
        before: Sequence[Tensor | None] = (None, None)
        memory = after = None
        if rollout.memory is not None:
            (own, after), (baselines_own, _) = (
                each.replay(half, rollout)
                for each, half in zip(self._memories, hidden, strict=True)
            )
            before = (own, baselines_own)
            memory = torch.cat([*tensors([rollout.memory], device), own, baselines_own], 1)
        values, baselines = (critic(hidden[half], present, before[half]) for half in (0, 1))
        final_values = critic(final_hidden, finally_present, after)

        # One who leaves early still has a stake in how the others fare.
        is_over = rollout.terminated & ~mates.go_on
        returns = self._returns(rewards, values, final_values, is_over, rollout.lengths)
        batch = self._batch(rollout, transitions, returns, baselines)
        batch.mates = torch.from_numpy(self._store_mates(mates, actions)).to(device)
        batch.baselines = baselines
        estimates = self._by_signal("Value Estimate", values)
        estimates |= self._by_signal("Baseline Estimate", baselines)
        return Appraisal(batch, memory, Absorbed(estimates, self._by_signal("Reward", rewards)))

    def _store_mates(self, mates: Groupmates, actions: Tensor) -> Array:
        """Keeps the decisions that rows refer to. Returns `of_rows` for the buffer's table."""
        present = mates.of_rows >= 0
        used = np.unique(mates.of_rows[present])
        start = sum(map(len, self._tables))
        observations = self._frames.share(mates.observations, rows=used)
        self._tables.append(
            _MateTable(tensors(observations, self._device), actions[torch.from_numpy(used)])
        )
        return np.where(present, start + np.searchsorted(used, mates.of_rows), -1)

    def losses(self, batch: Batch, epsilon: float, beta: float) -> Losses:
        memory = None if batch.memory is None else batch.memory.chunk(3, 1)[0]
        hidden = self.actor.body(batch.observations, memory)
        with_entropy, policy = self._policy_loss(hidden, batch, epsilon, beta)
        critic = self._critic_losses(batch, epsilon)
        return Losses(with_entropy + critic.total, critic.parts | {POLICY_LOSS: policy})

    def _gradients(self, batch: Batch, epsilon: float, beta: float) -> dict[str, Tensor]:
        if not self._dense_actor:
            return super()._gradients(batch, epsilon, beta)
        critic = self._critic_losses(batch, epsilon)
        self.optimizer.backward(critic.total)
        return critic.parts | {POLICY_LOSS: self._dense_actor.compute(batch, epsilon, beta)}

    def _critic_losses(self, batch: Batch, epsilon: float) -> Losses:
        assert self._table is not None
        assert batch.mates is not None
        assert batch.baselines is not None
        real, old, mates = batch.only_real, batch.baselines, self._table.look_up(batch.mates)
        mates = mates._replace(observations=self._frames.look_up(mates.observations))
        memory = None if batch.memory is None else torch.cat(batch.memory.chunk(3, 1)[1:])
        both = self.critic.body(batch.observations, mates).flatten(0, 1)
        values, baselines = self.critic(both, mates.present.repeat(2, 1), memory).chunk(2)
        value = self._value_error(real(values), real(batch.returns))
        returns, baselines, old = map(self._large.in_reward_units, (batch.returns, baselines, old))
        clipped = baselines.clamp(old - epsilon, old + epsilon)
        errors = torch.maximum((returns - baselines) ** 2, (returns - clipped) ** 2)
        baseline = real(errors).mean()
        total = VALUE_WEIGHT * value.add(baseline, alpha=_BASELINE_WEIGHT)
        return Losses(total, {VALUE_LOSS: value, "Losses/Baseline Loss": baseline})

    def update(self, step: int, should_stop: Callable[[], bool]) -> Stats:
        try:
            return super().update(step, should_stop)
        finally:
            self._table = None

    def _take_buffer(self) -> Batch:
        width = max(batch.mates.shape[1] for batch in self._buffer if batch.mates is not None)
        for batch in self._buffer:
            assert batch.mates is not None
            batch.mates = functional.pad(batch.mates, (0, width - batch.mates.shape[1]), value=-1)
        self._piece_rows = self._rows_in_a_piece(copies=1 + width)
        self._table, self._tables = _MateTable.join(self._tables), []
        self._table.observations = self.actor.normalizer(self._table.observations)
        return super()._take_buffer()

    def _think(self, observations: list[Tensor], indices: Tensor, table: _MateTable) -> Tensor:
        """The critic's body, on any number of raw observations."""
        normalized, parts = self.actor.normalizer, []
        for rows in in_parts(observations, copies=1 + indices.shape[1]):
            mates = table.look_up(indices[rows])
            mates = mates._replace(observations=normalized(mates.observations))
            parts.append(self.critic.body(normalized([each[rows] for each in observations]), mates))
        return torch.cat(parts, 1)
