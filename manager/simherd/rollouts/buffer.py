"""The buffers in which PPO and POCA keep their steps until the next update."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from mlagents_envs.base_env import ActionSpec
from torch import Tensor
from torch.nn import functional

from simherd.networks.action_heads import flat_actions
from simherd.networks.normalizer import Normalizer
from simherd.rollouts.batches import Batch, Rows, Transitions, tensor, tensors
from simherd.rollouts.frames import FrameStore
from simherd.rollouts.rollout import Groupmates, Rollout
from simherd.specs import Array


class RolloutBuffer:
    """Holds steps with their returns and advantages. Its rows refer to camera frames by number."""

    def __init__(
        self,
        *,
        rows: int,
        sequence_length: int,
        device: torch.device,
        frames: FrameStore,
        keeps_transitions: bool,
        with_next_observations: bool,
    ) -> None:
        """It is full at `rows`, padding included. Learned reward signals need the transitions.

        Its rows stay on `device`, which need not be where the networks are.
        """
        self.frames = frames
        self.explained_variance: float | None = None
        """Of the returns that were last taken, by their baselines. None if they were all equal."""
        self.rows = rows
        self._sequence_length = sequence_length
        self._device = device
        self._keeps_transitions = keeps_transitions
        self._with_next = with_next_observations
        self._batches: list[Batch] = []
        self._transitions: list[Transitions] = []
        self._rows_held = 0
        self._rows_per_step = 1.0

    @property
    def steps_until_full(self) -> int:
        return math.ceil((self.rows - self._rows_held) / self._rows_per_step)

    @property
    def steps_when_full(self) -> int:
        return math.ceil(self.rows / self._rows_per_step)

    def add(
        self, rollout: Rollout, *, returns: Tensor, baselines: Tensor, memory: Tensor | None
    ) -> None:
        """An advantage is a return less its baseline. `memory` is the networks' before each row."""
        rollout = replace(rollout, observations=self.frames.keep(rollout.observations))
        batch = self._batch_of(rollout, returns.to(self._device), baselines.to(self._device))
        if memory is not None:
            memory = memory.to(self._device)
            batch = batch.in_sequences(rollout.lengths, self._sequence_length, memory)
        self._batches.append(batch)
        self._rows_held += len(batch)
        self._rows_per_step = len(batch) / len(rollout)
        if self._keeps_transitions:
            if self._with_next:
                every = np.arange(len(rollout.lengths))
                finals = self.frames.share(rollout.final_observations, every)
                rollout = replace(rollout, final_observations=finals)
            self._transitions.append(Transitions.of(rollout, self._device, self._with_next))

    def take(
        self, normalizer: Normalizer, may_overflow: bool = False, tails: Array | None = None
    ) -> Batch:
        """Empties it into one batch, with observations normalized and advantages standardized.

        `tails` are first added to the returns, and have a row for each step that is no padding.
        """
        batch = Batch.join(self._batches)
        self._batches, self._rows_held = [], 0
        batch.observations = normalizer(batch.observations)
        if tails is not None:
            steps = slice(None) if batch.valid is None else batch.valid
            batch.returns[steps] += tensor(tails, self._device)
            batch.advantages[steps] += tensor(tails.mean(1, keepdims=True), self._device)
        self.explained_variance = _explained_variance(batch)
        if may_overflow:
            finite = batch.advantages.nan_to_num(0.0, 0.0, 0.0)
            batch.advantages = finite / finite.abs().max().clamp(min=1.0)
        valid = batch.only_valid(batch.advantages)
        batch.advantages = (batch.advantages - valid.mean()) / (valid.std(correction=0) + 1e-10)
        return batch

    def take_transitions(self) -> Transitions | None:
        parts, self._transitions = self._transitions, []
        return Transitions.join(parts) if parts else None

    def end_update(self) -> None:
        """Frees what the rows that were taken refer to."""
        self.frames.clear()

    def _batch_of(self, rollout: Rollout, returns: Tensor, baselines: Tensor) -> Batch:
        return Batch(
            observations=tensors(rollout.observations, self._device),
            action_mask=tensor(rollout.action_mask, self._device),
            continuous=tensor(rollout.continuous, self._device),
            discrete=tensor(rollout.discrete, self._device),
            log_probs=tensor(rollout.log_probs, self._device),
            advantages=(returns - baselines).mean(1, keepdim=True),
            returns=returns,
        )


def _explained_variance(batch: Batch) -> float | None:
    errors, returns = (batch.only_valid(each).mean(1) for each in (batch.advantages, batch.returns))
    share = float(1 - errors.var(correction=0) / returns.var(correction=0))
    return share if math.isfinite(share) else None


class Mates(NamedTuple):
    """The other members of each row's group."""

    present: Tensor
    """[rows, most mates]. The other fields have one entry for each True, in its order."""
    observations: list[Tensor]
    continuous: Tensor
    discrete: Tensor

    def flat_actions(self, spec: ActionSpec) -> Tensor:
        return flat_actions(self.continuous, self.discrete, spec.discrete_branches)


@dataclass
class MateTable(Rows):
    """Groupmates' decisions, each held once, to which rows refer by index."""

    continuous: Tensor
    discrete: Tensor

    @classmethod
    def of(cls, mates: Groupmates, device: torch.device) -> MateTable:
        return cls(
            observations=tensors(mates.observations, device),
            continuous=tensor(mates.continuous, device),
            discrete=tensor(mates.discrete, device),
        )

    def look_up(self, indices: Tensor) -> Mates:
        present = indices >= 0
        found = self[indices[present]]
        return Mates(present, found.observations, found.continuous, found.discrete)


class GroupRolloutBuffer(RolloutBuffer):
    """Also holds what each row's groupmates saw and did, and the row's baseline."""

    _tables: Sequence[MateTable] = ()
    _taken: MateTable | None = None

    def take(
        self, normalizer: Normalizer, may_overflow: bool = False, tails: Array | None = None
    ) -> Batch:
        width = max(batch.mates.shape[1] for batch in self._batches if batch.mates is not None)
        for batch in self._batches:
            assert batch.mates is not None
            batch.mates = functional.pad(batch.mates, (0, width - batch.mates.shape[1]), value=-1)
        self._taken, self._tables = MateTable.join(self._tables), ()
        self._taken.observations = normalizer(self._taken.observations)
        return super().take(normalizer, may_overflow, tails)

    def mates_of(self, batch: Batch) -> Mates:
        """For rows of the batch that was last taken, on their device and normalized."""
        assert self._taken is not None
        assert batch.mates is not None
        mates, device = self._taken.look_up(batch.mates.to(self._device)), batch.mates.device
        observations = self.frames.look_up([values.to(device) for values in mates.observations])
        return Mates(
            present=mates.present.to(device),
            observations=observations,
            continuous=mates.continuous.to(device),
            discrete=mates.discrete.to(device),
        )

    def end_update(self) -> None:
        super().end_update()
        self._taken = None

    def _batch_of(self, rollout: Rollout, returns: Tensor, baselines: Tensor) -> Batch:
        mates = rollout.mates
        assert mates
        present = mates.of_rows >= 0
        used = np.unique(mates.of_rows[present])
        indices = sum(map(len, self._tables)) + np.searchsorted(used, mates.of_rows)
        table = MateTable(
            observations=tensors(self.frames.share(mates.observations, used), self._device),
            continuous=tensor(mates.continuous[used], self._device),
            discrete=tensor(mates.discrete[used], self._device),
        )
        self._tables = [*self._tables, table]
        batch = super()._batch_of(rollout, returns, baselines)
        batch.mates = tensor(np.where(present, indices, -1), self._device)
        batch.baselines = baselines
        return batch
