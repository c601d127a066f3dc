"""The buffer, the update loop and the clipped policy loss that PPO and POCA share."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from simherd.learning import schedules
from simherd.learning.advantages import estimate_advantages
from simherd.learning.arithmetic import arithmetic_for
from simherd.learning.batch import Batch, Transitions
from simherd.learning.learner import Absorbed, Learner
from simherd.learning.rollout import Rollout
from simherd.learning.rows import Rows
from simherd.learning.schedules import scheduled
from simherd.learning.stats import Stats
from simherd.settings.hyperparameters import OnPolicyHyperparameters
from simherd.specs import Array

POLICY_LOSS, VALUE_LOSS = "Losses/Policy Loss", "Losses/Value Loss"
VALUE_WEIGHT = 0.5
_R = TypeVar("_R", bound=Rows)


class Losses(NamedTuple):
    total: Tensor
    parts: dict[str, Tensor]
    """By tag."""


class Appraisal(NamedTuple):
    batch: Batch
    memory: Tensor | None
    """Before each row: the actor's, followed by any critic's."""
    absorbed: Absorbed


class OnPolicy(Learner):
    def _prepare(self) -> None:
        assert isinstance(self._settings.hyperparameters, OnPolicyHyperparameters)
        self._hyper = self._settings.hyperparameters
        self._buffer: list[Batch] = []
        self._for_signals: list[Transitions] = []
        self._buffered = 0
        # An update needs *more* than `buffer_size` rows, padding included, and one minibatch.
        self._rows_for_update = max(self._hyper.buffer_size + 1, self._hyper.batch_size)
        self._rows_per_step = 1.0
        width = self._settings.network_settings.hidden_units
        self._math = arithmetic_for(self._hyper.batch_size, width, self._device)

    @property
    def steps_until_update(self) -> int:
        return math.ceil((self._rows_for_update - self._buffered) / self._rows_per_step)

    @property
    def steps_between_updates(self) -> int:
        return math.ceil(self._rows_for_update / self._rows_per_step)

    @torch.no_grad()
    def add(self, rollout: Rollout) -> Absorbed:
        transitions = Transitions.of(rollout, self._device, self.signals.see_next)
        self.actor.normalizer.update(transitions.observations)
        self.signals.observe(transitions)
        batch, memory, absorbed = self._appraise(rollout, transitions)
        if memory is not None:
            batch = batch.in_sequences(rollout.lengths, self._sequence_length, memory)
        self._buffer.append(batch)
        self._buffered += len(batch)
        self._rows_per_step = len(batch) / len(rollout)
        if self.signals.optimizers:
            self._for_signals.append(transitions)
        return absorbed

    def update(self, step: int, should_stop: Callable[[], bool]) -> Stats:
        """Learns from the whole buffer, and empties it."""
        hyper, progress, stats = self._hyper, self._progress(step), Stats()
        learning_rate = self._learning_rate(step)
        epsilon = scheduled(
            hyper.epsilon_schedule, hyper.epsilon, schedules.EPSILON_FLOOR, progress
        )
        beta = scheduled(hyper.beta_schedule, hyper.beta, schedules.BETA_FLOOR, progress)
        stats.set("Policy/Learning Rate", learning_rate)
        stats.set("Policy/Epsilon", epsilon)
        stats.set("Policy/Beta", beta)

        for minibatch in self._epochs(self._take_buffer(), should_stop):
            stats.add(self.compute_gradients(minibatch, epsilon, beta))
            self.optimizer.step(learning_rate)
        if self._for_signals:
            transitions, self._for_signals = Transitions.join(self._for_signals), []
            for sample in self._epochs(transitions, should_stop):
                self.signals.learn(sample, stats)
        if self._cloning:
            self._cloning.update(step, stats, should_stop)
        return stats

    def compute_gradients(self, batch: Batch, epsilon: float, beta: float) -> dict[str, Tensor]:
        """Leaves those of `losses` in `.grad`, and returns its parts."""
        losses = self.losses(batch, epsilon, beta)
        self.optimizer.backward(losses.total)
        return losses.parts

    @abstractmethod
    def losses(self, batch: Batch, epsilon: float, beta: float) -> Losses:
        """What an update minimizes. The batch's observations are normalized already."""

    @abstractmethod
    def _appraise(self, rollout: Rollout, transitions: Transitions) -> Appraisal:
        """Works out returns and advantages."""

    def _policy_loss(
        self, hidden: Tensor, batch: Batch, epsilon: float, beta: float
    ) -> tuple[Tensor, Tensor]:
        """With and without the bonus for entropy. Each action's ratio is clipped on its own."""
        judged = self.actor.head.judge(hidden, batch.forbidden, batch.continuous, batch.discrete)
        ratio = (judged.log_probs - batch.log_probs).exp()
        clipped = ratio.clamp(1 - epsilon, 1 + epsilon)
        gain = torch.minimum(ratio * batch.advantages, clipped * batch.advantages)
        loss = -batch.only_real(gain).mean()
        return loss - beta * batch.only_real(judged.entropy).mean(), loss

    def _returns(
        self, rewards: Tensor, values: Tensor, final_values: Tensor, over: Array, lengths: Array
    ) -> Tensor:
        """Lambda returns, a column for each signal. After trajectories that are `over` is none."""
        final_values = final_values * self.signals.future(torch.from_numpy(over).to(self._device))
        columns = (each.cpu().numpy().T for each in (rewards, values, final_values))
        advantages = [
            estimate_advantages(reward, value, final, lengths, signal.gamma, self._hyper.lambd)
            for reward, value, final, signal in zip(
                *columns, self._settings.reward_signals.values(), strict=True
            )
        ]
        return values + torch.from_numpy(np.stack(advantages, 1)).to(self._device)

    def _batch(
        self, rollout: Rollout, rows: Transitions, returns: Tensor, baselines: Tensor
    ) -> Batch:
        return Batch(
            *(rows.observations, rows.forbidden, rows.continuous, rows.discrete),
            torch.from_numpy(rollout.log_probs).to(self._device),
            (returns - baselines).mean(1, keepdim=True),
            returns,
        )

    def _take_buffer(self) -> Batch:
        batch = Batch.join(self._buffer)
        self._buffer, self._buffered = [], 0
        batch.observations = self.actor.normalizer(batch.observations)
        real = batch.only_real(batch.advantages)
        batch.advantages = (batch.advantages - real.mean()) / (real.std(correction=0) + 1e-10)
        return batch

    def _epochs(self, rows: _R, should_stop: Callable[[], bool]) -> Iterator[_R]:
        for _ in range(self._hyper.num_epoch):
            for minibatch in rows.shuffled_minibatches(self._hyper.batch_size, self._generator):
                yield minibatch
                if should_stop():
                    return
