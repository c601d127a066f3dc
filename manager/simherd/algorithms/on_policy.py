"""The bookkeeping that PPO and POCA share: their buffer, schedules and minibatches."""

from __future__ import annotations

import functools
import logging
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple, TypeVar

import torch
from mlagents_envs.base_env import BehaviorSpec
from torch import Tensor

from simherd.algorithms.accumulation import accumulate_gradients, micro_batch_rows
from simherd.algorithms.base import Algorithm, ShouldStop
from simherd.algorithms.buffer_growth import BufferGrowth
from simherd.algorithms.fast.adam import FlatAdam
from simherd.algorithms.fast.bfloat16 import use_bfloat16
from simherd.algorithms.footprint import keeps_buffer_on_host
from simherd.algorithms.plugin_checks import checked_loss
from simherd.algorithms.policy_change import ActorRate, PolicyChange
from simherd.algorithms.recovery import Recovery
from simherd.algorithms.reward_density import RewardDensity
from simherd.algorithms.schedules import BETA_FLOOR, EPSILON_FLOOR, scheduled
from simherd.algorithms.stats import UpdateStats
from simherd.algorithms.value_scale import ValueScale
from simherd.networks.layers import as_array
from simherd.rollouts.advantages import TrajectoryJoiner
from simherd.rollouts.batches import Batch, Demonstrations, Rows
from simherd.rollouts.buffer import GroupRolloutBuffer, RolloutBuffer
from simherd.rollouts.frames import FrameStore
from simherd.rollouts.rollout import Rollout
from simherd.settings.behavior import BehaviorSettings
from simherd.settings.hyperparameters import OnPolicyHyperparameters

POLICY_LOSS, VALUE_LOSS = "Losses/Policy Loss", "Losses/Value Loss"
_FEWEST_MINIBATCHES = 4
"""In an epoch over a growing buffer, which may be smaller than `batch_size`."""
_LARGEST_WEIGHT = 2.0
_Rows = TypeVar("_Rows", bound=Rows)
_log = logging.getLogger(__name__)


class Losses(NamedTuple):
    """What a gradient step minimizes, and the terms of it that are reported, by tag."""

    total: Tensor
    parts: dict[str, Tensor]


class Scheduled(NamedTuple):
    """The hyperparameters that follow a schedule, at one step."""

    learning_rate: float
    epsilon: float
    beta: float

    def as_stats(self) -> UpdateStats:
        tags = ("Policy/Learning Rate", "Policy/Epsilon", "Policy/Beta")
        return UpdateStats(dict(zip(tags, self, strict=True)))


class OnPolicyAlgorithm(Algorithm):
    """Fills a buffer with steps, learns from it for some epochs, and then throws it away."""

    is_on_policy = True
    hyperparameters: OnPolicyHyperparameters

    def __init__(
        self,
        spec: BehaviorSpec,
        settings: BehaviorSettings,
        seed: int,
        device: torch.device,
        demos: Mapping[str, Demonstrations] | None = None,
    ) -> None:
        super().__init__(spec, settings, seed, device, demos)
        hyper = self.hyperparameters
        self.lambd = hyper.lambd
        """It changes only between buffers, since a buffer's trajectories are joined with it."""
        self._density = RewardDensity()
        self._log_ratios: list[Tensor] | None = None
        """Those of the running update's last epoch."""
        self._actor_rate = ActorRate(hyper.target_kl)
        self._has_warned_of_target_kl = False
        self._joiner = TrajectoryJoiner() if hyper.join_trajectories else None
        self._growth = self._value_scale = self._recovery = None
        if hyper.initial_buffer_size:
            self._growth = BufferGrowth(
                initial=hyper.initial_buffer_size,
                largest=hyper.buffer_size,
                time_horizon=settings.time_horizon,
            )
            self.resume_at(0)
        if hyper.normalize_values:
            self._value_scale = ValueScale(self.networks, self.large_values)
        if hyper.recover and not settings.self_play:
            own = [network for name, network in self.networks.items() if name != "signals"]
            self._recovery = Recovery(own, settings.max_steps)
        if hyper.bfloat16:
            use_bfloat16(self.networks, device, self._can_write_out_gradients())

    def _can_write_out_gradients(self) -> bool:
        return False

    @abstractmethod
    def losses(self, batch: Batch, epsilon: float, beta: float) -> Losses:
        """The batch's observations are normalized already."""

    @functools.cached_property
    def _buffer_device(self) -> torch.device:
        on_host = keeps_buffer_on_host(self.actor.spec, self.hyperparameters.buffer_size)
        return torch.device("cpu") if on_host else self.device

    def _on_device(self, rows: _Rows) -> _Rows:
        return (
            rows
            if self._buffer_device is self.device or self.device.type == "cpu"
            else rows.to(self.device)
        )

    @functools.cached_property
    def buffer(self) -> RolloutBuffer:
        hyper, with_next = self.hyperparameters, self.signals.need_next_observations
        return (GroupRolloutBuffer if self.needs_groups else RolloutBuffer)(
            # As in ML-Agents, an update needs *more* than `buffer_size` rows.
            rows=max(hyper.buffer_size + 1, hyper.batch_size),
            sequence_length=self.sequence_length,
            device=self._buffer_device,
            frames=FrameStore(finds_duplicates=self.needs_groups or with_next),
            keeps_transitions=bool(self.signals.learned),
            with_next_observations=with_next,
        )

    @property
    def steps_until_update(self) -> int:
        return self.buffer.steps_until_full

    @property
    def steps_between_updates(self) -> int:
        return self.buffer.steps_when_full

    def resume_at(self, step: int) -> None:
        if self._growth:
            self._growth.start_buffer(step)
            self.buffer.rows = self._growth.rows

    def note_rollout(self, rollout: Rollout, rewards: Tensor, advantages: Tensor) -> None:
        """Call it after each `buffer.add`. Both tensors are [rows, reward signals]."""
        if self._joiner:
            self._joiner.note(rollout, advantages)
        if self._growth:
            self._growth.note(rollout)
            self.buffer.rows = self._growth.rows
        if self.hyperparameters.sparse_lambd is not None:
            self._density.note(as_array(rewards.sum(1)))
        if self._recovery:
            self._recovery.note(rollout)

    def scheduled(self, step: int) -> Scheduled:
        hyper, progress, recovery = self.hyperparameters, self.progress(step), self._recovery
        beta = scheduled(hyper.beta_schedule, hyper.beta, BETA_FLOOR, progress)
        return Scheduled(
            learning_rate=self.learning_rate(step) * (recovery.rate_share if recovery else 1),
            epsilon=scheduled(hyper.epsilon_schedule, hyper.epsilon, EPSILON_FLOOR, progress),
            beta=recovery.beta(beta) if recovery else beta,
        )

    def take_buffer(self) -> Batch:
        tails = self._joiner.take_tails(self.signals.gammas, self.lambd) if self._joiner else None
        batch = self.buffer.take(self.actor.normalizer, self.large_values.seen, tails)
        if self._value_scale:
            self._value_scale.adapt(batch.only_valid(batch.returns))
        if self.hyperparameters.target_kl:
            self._start_from_present_policy(batch)
        return batch

    def minibatches(
        self, rows: _Rows, should_stop: ShouldStop, generator: torch.Generator | None = None
    ) -> Iterator[_Rows]:
        """Yields those of all `num_epoch` epochs. `generator` is for a pass beside the actor's."""
        hyper = self.hyperparameters
        size = hyper.batch_size
        if self._growth:
            size = max(1, len(rows) // max(_FEWEST_MINIBATCHES, math.ceil(len(rows) / size)))
        for _ in range(hyper.num_epoch):
            if isinstance(rows, Batch) and not generator:
                self._log_ratios = []
            for minibatch in rows.shuffled_minibatches(size, generator or self.generator):
                yield self._on_device(minibatch)
                if should_stop():
                    return

    def note_log_ratios(self, log_ratios: Tensor) -> None:
        """Takes those of a minibatch's valid rows, to measure how far the policy has moved."""
        if self._log_ratios is not None:
            self._log_ratios.append(log_ratios.detach())

    def gradient_step(self, learning_rate: float) -> None:
        self._step_with(self.optimizer, learning_rate)

    def _step_with(self, optimizer: FlatAdam, learning_rate: float) -> None:
        max_grad_norm = self.hyperparameters.max_grad_norm
        optimizer.step(learning_rate, max_grad_norm, actor_share=self._actor_rate.share)

    def compute_gradients(self, batch: Batch, epsilon: float, beta: float) -> dict[str, Tensor]:
        """Leaves the gradients of `losses` in `.grad`, and returns its parts for the statistics."""
        return self._accumulate(self.optimizer, batch, lambda b: self.backward(b, epsilon, beta))

    def _accumulate(
        self, optimizer: FlatAdam, batch: Batch, backward: Callable[[Batch], dict[str, Tensor]]
    ) -> dict[str, Tensor]:
        def of_micro_batch(part: Batch, _: float) -> dict[str, Tensor]:
            observations = self.buffer.frames.look_up(part.observations)
            return backward(replace(part, observations=observations))

        if any(values.ndim != 2 for values in batch.observations):  # There may be images.
            most_rows = self._micro_batch_rows(
                1 if batch.mates is None else 1 + batch.mates.size(1)
            )
            parts = accumulate_gradients(optimizer.gradient, batch, most_rows, of_micro_batch)
        else:
            parts = backward(batch)
        if POLICY_LOSS in parts:  # A plug-in chooses its own tags.
            parts[POLICY_LOSS] = abs(parts[POLICY_LOSS])  # As ML-Agents reports it.
        return parts

    def backward(self, batch: Batch, epsilon: float, beta: float) -> dict[str, Tensor]:
        plugin = f"algorithm {self.settings.trainer_type}"
        total, parts = checked_loss(self.losses(batch, epsilon, beta), plugin, "losses")
        self.optimizer.backward(total)
        return parts

    def finish_update(self, step: int, stats: UpdateStats, should_stop: ShouldStop) -> None:
        """Trains the reward signals on the same steps, and then the actor on demonstrations."""
        self._measure_update(step, stats)
        if transitions := self.buffer.take_transitions():
            most_rows = self._micro_batch_rows(2)  # With the next observation, or an expert's.
            for minibatch in self.minibatches(transitions, should_stop):
                self.signals.learn(minibatch, stats, self.buffer.frames, most_rows)
        self.buffer.end_update()
        if self.cloning:
            self.cloning.update(step, stats, should_stop)
        hyper = self.hyperparameters
        sparse = hyper.sparse_lambd if self._density.is_sparse else None
        self.lambd = hyper.lambd if sparse is None else sparse
        if self._recovery:
            stats.notice = self._recovery.after_update(step)
            self.lambd = self._recovery.lambd(self.lambd)
        self.resume_at(step)

    def _measure_update(self, step: int, stats: UpdateStats) -> None:
        log_ratios, self._log_ratios = self._log_ratios, None
        if self.buffer.explained_variance is not None:
            stats.constants["Policy/Explained Variance"] = self.buffer.explained_variance
        if self._growth:
            stats.constants["Policy/Buffer Size"] = self.buffer.rows
        if self.hyperparameters.target_kl:
            rate = self.scheduled(step).learning_rate * self._actor_rate.share
            stats.constants["Policy/Actor Learning Rate"] = rate
        if log_ratios:
            change = PolicyChange.of(torch.cat(log_ratios), self.scheduled(step).epsilon)
            stats.constants["Policy/Approximate KL"] = change.approximate_kl
            stats.constants["Policy/Clip Fraction"] = change.clip_fraction
            self._actor_rate.adapt(change.approximate_kl)
        elif self.hyperparameters.target_kl and not self._has_warned_of_target_kl:
            self._has_warned_of_target_kl = True
            _log.warning(
                "hyperparameters.target_kl has no effect: the loss of %s does not say how far the "
                "policy moves. Pass its new log-probabilities minus batch.log_probs to "
                "self.note_log_ratios.",
                self.settings.trainer_type,
            )

    @torch.no_grad()
    def _start_from_present_policy(self, batch: Batch) -> None:
        """Makes the clip and the KL count from the policy as it is, not from those that acted.

        Some steps are older than the last update, or than the normalizer. Their advantages get
        importance weights instead, as in decoupled PPO (Hilton et al., 2022).
        """
        parts, body = [], self.actor.body
        size = self._micro_batch_rows(1) or self.hyperparameters.batch_size
        for part in map(self._on_device, batch.split(size)):
            memory = None if part.memory is None else part.memory[:, : body.memory_size]
            hidden, _ = body(self.buffer.frames.look_up(part.observations), memory)
            evaluate = self.actor.head.evaluate_actions
            parts.append(evaluate(hidden, part.action_mask, part.continuous, part.discrete)[0])
        present = torch.cat(parts).to(self._buffer_device)
        weights = (present - batch.log_probs).exp().nan_to_num().clamp(max=_LARGEST_WEIGHT)
        batch.log_probs, batch.advantages = present, batch.advantages * weights

    def _micro_batch_rows(self, observations_per_row: int) -> int | None:
        buffer_size = self.hyperparameters.buffer_size
        return micro_batch_rows(self.actor.spec, self.device, buffer_size, observations_per_row)
