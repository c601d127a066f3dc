"""Experience as tensors, in columns that are joined, cut and shuffled together."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from simherd.rollouts.rollout import Rollout
from simherd.specs import Array

_BYTES_AT_ONCE = 1 << 20
_VALUES_AT_ONCE = 1 << 19
"""Of observations. More frames would, as floats, leave the cache and need new pages."""


@dataclass
class Rows:
    """A table in which every field is a tensor with one entry a row, a list of those, or None."""

    observations: list[Tensor]
    memory: Tensor | None = field(default=None, kw_only=True)
    """With memory the rows are equally long sequences, and this has the start of each."""
    valid: Tensor | None = field(default=None, kw_only=True)
    """Which rows of those sequences are not padding."""

    def __len__(self) -> int:
        return self.observations[0].shape[0]

    def __getitem__(self, rows: Tensor | slice) -> Self:
        """Any `memory` must have one entry a row."""
        return self._like(column[rows] for column in self._columns())

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        columns = zip(*(part._columns() for part in parts), strict=True)
        return parts[0]._like(torch.cat(each) for each in columns)

    def to(self, device: torch.device) -> Self:
        return self._like(column.to(device) for column in self._columns())

    def clone(self) -> Self:
        return self._like(column.clone() for column in self._columns())

    def in_sequences(self, lengths: Array, sequence_length: int, memory: Tensor) -> Self:
        """Cuts trajectories of these lengths into sequences. `memory` is that before each row."""
        rows, valid = tensors(cut_into_sequences(lengths, sequence_length), memory.device)
        sequences = self[rows.flatten()]
        sequences.memory, sequences.valid = memory[rows[:, 0]], valid.flatten()
        return sequences

    def without_sequences(self) -> Self:
        if self.valid is None:
            return self
        return replace(self, memory=None, valid=None)[self.valid]

    def only_valid(self, values: Tensor) -> Tensor:
        return values if self.valid is None else values[self.valid]

    @property
    def valid_count(self) -> int:
        return len(self) if self.valid is None else int(self.valid.sum())

    def split(self, most_rows: int) -> Iterator[Self]:
        """Yields views of nearly equal size, with sequences kept whole."""
        sequences, columns = self._by_sequence()
        count = math.ceil(sequences / max(1, most_rows // (len(self) // sequences)))
        for part in zip(*(column.tensor_split(count) for column in columns), strict=True):
            yield self._like(column.flatten(0, 1) for column in part)

    def shuffled_minibatches(self, size: int, generator: torch.Generator) -> Iterator[Self]:
        """Yields one epoch, with sequences kept whole. What does not fill a minibatch is unused."""
        sequences, columns = self._by_sequence()
        each = min(max(1, size // (len(self) // sequences)), sequences)
        count = sequences // each
        order = torch.randperm(sequences, generator=generator)[: count * each]
        order = order.to(self.observations[0].device)
        minibatch_bytes = each * sum(column[0].nbytes for column in columns)
        # One gather serves many small minibatches, each of which is then a view.
        for chosen in order.split(each * max(1, _BYTES_AT_ONCE // minibatch_bytes)):
            gathered = [
                column.index_select(0, chosen).flatten(0, 1).chunk(len(chosen) // each)
                for column in columns
            ]
            for minibatch in zip(*gathered, strict=True):
                yield self._like(minibatch)

    def _by_sequence(self) -> tuple[int, list[Tensor]]:
        """Returns how many sequences there are, and each column with one entry for each."""
        count = len(self) if self.memory is None else len(self.memory)
        return count, [each.unflatten(0, (count, len(each) // count)) for each in self._columns()]

    def _columns(self) -> Iterator[Tensor]:
        for value in vars(self).values():
            if isinstance(value, list):
                yield from value
            elif value is not None:
                yield value

    def _like(self, columns: Iterable[Tensor]) -> Self:
        remaining = iter(columns)
        values: dict[str, Any] = {}
        for name, value in vars(self).items():
            if isinstance(value, list):
                values[name] = [next(remaining) for _ in value]
            elif value is not None:
                values[name] = next(remaining)
        return type(self)(**values)


@dataclass
class Batch(Rows):
    """The steps that PPO and POCA learn from, with their returns and advantages."""

    action_mask: Tensor
    continuous: Tensor
    discrete: Tensor
    log_probs: Tensor
    """Under the policy that acted."""
    advantages: Tensor
    """[rows, 1], or with importance weights, one for each of `log_probs`."""
    returns: Tensor
    """[rows, reward signals]."""
    mates: Tensor | None = None
    """For POCA: [rows, most groupmates], as indices into a `MateTable`, or -1 for none."""
    baselines: Tensor | None = None
    """For POCA: [rows, reward signals], as estimated before the update."""


@dataclass
class Transitions(Rows):
    """The steps that SAC, reward signals and cloning learn from, with raw observations."""

    next_observations: list[Tensor]
    """Empty where nothing needs them."""
    action_mask: Tensor
    continuous: Tensor
    discrete: Tensor
    reward: Tensor
    """From the simulator: the agent's own reward plus its group's."""
    ended: Tensor
    """Whether the episode ends here, at a time limit or for real."""
    terminated: Tensor
    next_action_mask: Tensor | None = None
    """Only from a `ReplayBuffer` that keeps those."""

    @classmethod
    def of(cls, rollout: Rollout, device: torch.device, with_next: bool) -> Transitions:
        last_rows = rollout.lengths.cumsum() - 1
        ended, terminated = np.zeros((2, len(rollout)), np.bool_)
        ended[rollout.episodes.ended_at - 1], terminated[last_rows] = True, rollout.terminated
        next_observations = [np.roll(values, -1, 0) for values in rollout.observations if with_next]
        for values, final in zip(next_observations, rollout.final_observations, strict=False):
            values[last_rows] = final
        return cls(
            observations=tensors(rollout.observations, device),
            next_observations=tensors(next_observations, device),
            action_mask=tensor(rollout.action_mask, device),
            continuous=tensor(rollout.continuous, device),
            discrete=tensor(rollout.discrete, device),
            reward=tensor(rollout.reward + rollout.group_reward, device),
            ended=tensor(ended, device),
            terminated=tensor(terminated, device),
        )


@dataclass(frozen=True)
class Demonstrations:
    """An expert's transitions, with continuous actions at the simulator's scale."""

    transitions: Transitions
    lengths: Array
    """Of its unbroken stretches, which lie end to end."""

    def scaled(self, factor: float) -> Demonstrations:
        """Returns them with their continuous actions multiplied by `factor`."""
        transitions = replace(self.transitions, continuous=self.transitions.continuous * factor)
        return Demonstrations(transitions, self.lengths)


def cut_into_sequences(lengths: Array, sequence_length: int) -> tuple[Array, Array]:
    """For trajectories that lie end to end, returns [sequences, length] rows, and which are valid.

    Padding repeats a trajectory's last row. It comes last, so it changes nothing that counts.
    """
    ends = lengths.cumsum()
    counts = -(-lengths // sequence_length)
    trajectory = np.repeat(np.arange(len(lengths)), counts)
    within = np.arange(counts.sum()) - (counts.cumsum() - counts)[trajectory]
    starts = (ends - lengths)[trajectory] + within * sequence_length
    rows = starts[:, None] + np.arange(sequence_length)
    last = ends[trajectory, None] - 1
    return np.minimum(rows, last), rows <= last


def forward_chunks(observations: Sequence[Tensor], copies: int = 1) -> Iterator[slice]:
    """Yields slices that are small enough for one forward pass, if each row has `copies`."""
    size = max(1, _VALUES_AT_ONCE // copies // sum(each[0].numel() for each in observations))
    return (slice(start, start + size) for start in range(0, len(observations[0]), size))


def tensor(values: Array, device: torch.device) -> Tensor:
    return torch.from_numpy(values).to(device)


def tensors(arrays: Iterable[Array], device: torch.device) -> list[Tensor]:
    return [tensor(values, device) for values in arrays]
