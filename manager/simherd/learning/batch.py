"""The rows that an on-policy update learns from."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from simherd.learning.memory import cut_into_sequences
from simherd.specs import Array


@dataclass(slots=True)
class Batch:
    observations: list[Tensor]
    forbidden: Tensor
    continuous: Tensor
    discrete: Tensor
    log_probs: Tensor
    """Under the policy that acted."""
    advantages: Tensor
    """[rows, 1]."""
    returns: Tensor
    """[rows, reward signals]."""
    memory: Tensor | None = None
    """With memory the rows are equally long sequences, and this has the start of each."""
    real: Tensor | None = None
    """Which rows of those sequences are no padding."""

    def __len__(self) -> int:
        return len(self.advantages)

    @classmethod
    def join(cls, batches: Sequence[Batch]) -> Batch:
        columns = zip(*(batch._columns() for batch in batches), strict=True)
        return batches[0]._like([torch.cat(parts) for parts in columns])

    def in_sequences(self, lengths: Array, sequence_length: int, memory: Tensor) -> Batch:
        """From trajectories of these lengths, and the memory before each row."""
        rows, real = (
            torch.from_numpy(part).to(memory.device)
            for part in cut_into_sequences(lengths, sequence_length)
        )
        batch = self._like([column[rows.flatten()] for column in self._columns()])
        batch.memory, batch.real = memory[rows[:, 0]], real.flatten()
        return batch

    def only_real(self, rows: Tensor) -> Tensor:
        return rows if self.real is None else rows[self.real]

    def shuffled_minibatches(self, size: int, generator: torch.Generator) -> Iterator[Batch]:
        """One epoch, with sequences kept whole. What does not fill a minibatch sits it out."""
        sequences = len(self) if self.memory is None else len(self.memory)
        each = size // (len(self) // sequences)
        count = sequences // each
        order = torch.randperm(sequences, generator=generator)[: count * each]
        order = order.to(self.advantages.device)
        # One gather an epoch; a minibatch is then a view.
        pieces = [
            column.unflatten(0, (sequences, len(column) // sequences))[order]
            .flatten(0, 1)
            .chunk(count)
            for column in self._columns()
        ]
        for index in range(count):
            yield self._like([column[index] for column in pieces])

    def _columns(self) -> list[Tensor]:
        plain = (getattr(self, name) for name in _PLAIN)
        return [*self.observations, *(column for column in plain if column is not None)]

    def _like(self, columns: list[Tensor]) -> Batch:
        sensors = len(self.observations)
        return Batch(columns[:sensors], *columns[sensors:])


_PLAIN = [field.name for field in fields(Batch)][1:]
