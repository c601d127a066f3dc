"""The buffer, the update loop and the clipped policy loss that PPO and POCA share."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import ClassVar, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from simherd.learning import schedules
from simherd.learning.advantages import estimate_advantages
from simherd.learning.arithmetic import arithmetic_for
from simherd.learning.batch import Batch, Transitions
from simherd.learning.frames import FrameStore
from simherd.learning.large_values import LargeValues
from simherd.learning.learner import Absorbed, Learner
from simherd.learning.pieces import accumulate, rows_in_a_piece
from simherd.learning.rollout import Rollout
from simherd.learning.rows import Rows, tensors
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
    """Collects a buffer of steps, learns from it for some epochs, and throws it away."""

    sees_groups: ClassVar[bool] = False

    def _prepare(self) -> None:
        assert isinstance(self._settings.hyperparameters, OnPolicyHyperparameters)
        self._hyper = self._settings.hyperparameters
        self._buffer: list[Batch] = []
        self._for_signals: list[Transitions] = []
        self._frames = FrameStore(finds_duplicates=self.sees_groups or self.signals.see_next)
        self.signals.frames = self._frames
        self._large = LargeValues(self.actor, self.networks, self.optimizers, self._settings)
        self._piece_rows = self._rows_in_a_piece(copies=1)
        self.signals.piece_rows = self._rows_in_a_piece(copies=2)  # The next, or an expert's.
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
        self._large.note_observations(rollout)
        stored = self._store(rollout)
        transitions = replace(stored, observations=tensors(rollout.observations, self._device))
        self.actor.normalizer.update(transitions.observations)
        self.signals.observe(transitions)
        batch, memory, absorbed = self._appraise(rollout, transitions)
        batch.observations = stored.observations
        if memory is not None:
            batch = batch.in_sequences(rollout.lengths, self._sequence_length, memory)
        self._buffer.append(batch)
        self._buffered += len(batch)
        self._rows_per_step = len(batch) / len(rollout)
        if self.signals.optimizers:
            self._for_signals.append(stored)
        return absorbed

    def _rows_in_a_piece(self, copies: int) -> int | None:
        return rows_in_a_piece(self.actor.spec, self._device, self._hyper.buffer_size, copies)

    def _store(self, rollout: Rollout) -> Transitions:
        """Its transitions, with the frames' numbers in place of the frames."""
        numbered = replace(rollout, observations=self._frames.keep(rollout.observations))
        if self.signals.see_next:
            finals = self._frames.share(rollout.final_observations, np.arange(len(rollout.lengths)))
            numbered = replace(numbered, final_observations=finals)
        return Transitions.of(numbered, self._device, self.signals.see_next)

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
        self._frames.clear()
        if self._cloning:
            self._cloning.update(step, stats, should_stop)
        return stats

    def compute_gradients(self, batch: Batch, epsilon: float, beta: float) -> dict[str, Tensor]:
        """Leaves those of `losses` in `.grad`, and returns its parts as they are reported."""

        def of_piece(piece: Batch, _: float) -> dict[str, Tensor]:
            piece = replace(piece, observations=self._frames.look_up(piece.observations))
            return self._gradients(piece, epsilon, beta)

        if self.actor.body.is_dense:
            parts = self._gradients(batch, epsilon, beta)
        else:
            parts = accumulate(self.optimizer.gradient, batch, self._piece_rows, of_piece)
        parts[POLICY_LOSS] = parts[POLICY_LOSS].abs()  # As ML-Agents reports it.
        return parts

    def _gradients(self, batch: Batch, epsilon: float, beta: float) -> dict[str, Tensor]:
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

    def _value_error(self, values: Tensor, returns: Tensor) -> Tensor:
        scaled = self._large.in_reward_units
        return functional.mse_loss(scaled(values), scaled(returns))

    def _rewards(self, transitions: Transitions, rollout: Rollout) -> Tensor:
        """Call it before any value is estimated, as it may change the critic's unit."""
        rewards = self.signals.rewards(transitions)
        self._large.note_rewards(rewards, rollout.lengths)
        return self._large.bounded(rewards)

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
            observations=rows.observations,
            forbidden=rows.forbidden,
            continuous=rows.continuous,
            discrete=rows.discrete,
            log_probs=torch.from_numpy(rollout.log_probs).to(self._device),
            advantages=(returns - baselines).mean(1, keepdim=True),
            returns=returns,
        )

    def _take_buffer(self) -> Batch:
        batch = Batch.join(self._buffer)
        self._buffer, self._buffered = [], 0
        batch.observations = self.actor.normalizer(batch.observations)
        if self._large.seen:  # Their squares could overflow.
            finite = batch.advantages.nan_to_num(0.0, 0.0, 0.0)
            batch.advantages = finite / finite.abs().max().clamp(min=1.0)
        real = batch.only_real(batch.advantages)
        batch.advantages = (batch.advantages - real.mean()) / (real.std(correction=0) + 1e-10)
        return batch

    def _epochs(self, rows: _R, should_stop: Callable[[], bool]) -> Iterator[_R]:
        for _ in range(self._hyper.num_epoch):
            for minibatch in rows.shuffled_minibatches(self._hyper.batch_size, self._generator):
                yield minibatch
                if should_stop():
                    return
