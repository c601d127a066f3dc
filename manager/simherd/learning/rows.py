"""Columns of tensors that are joined, cut and shuffled together."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from simherd.learning.memory import cut_into_sequences
from simherd.specs import Array

_BYTES_AT_ONCE = 1 << 20
_VALUES_AT_ONCE = 1 << 19
"""Of observations. More frames would, as floats, leave the cache and need new pages."""


@dataclass
class Rows:
    """Every field is a tensor with one entry a row, a list of those, or None."""

    observations: list[Tensor]
    memory: Tensor | None = field(default=None, kw_only=True)
    """With memory the rows are equally long sequences, and this has the start of each."""
    real: Tensor | None = field(default=None, kw_only=True)
    """Which rows of those sequences are no padding."""

    def __len__(self) -> int:
        return len(self.observations[0])

    def __getitem__(self, rows: Tensor | slice) -> Self:
        """Any `memory` must have one entry a row."""
        return self._like(column[rows] for column in self._columns())

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        columns = zip(*(part._columns() for part in parts), strict=True)
        return parts[0]._like(torch.cat(each) for each in columns)

    def to(self, device: torch.device) -> Self:
        return self._like(column.to(device) for column in self._columns())

    def in_sequences(self, lengths: Array, sequence_length: int, memory: Tensor) -> Self:
        """From trajectories of these lengths, and the memory before each row."""
        rows, real = (
            torch.from_numpy(part).to(memory.device)
            for part in cut_into_sequences(lengths, sequence_length)
        )
        sequences = self[rows.flatten()]
        sequences.memory, sequences.real = memory[rows[:, 0]], real.flatten()
        return sequences

    def only_real(self, values: Tensor) -> Tensor:
        return values if self.real is None else values[self.real]

    @property
    def real_count(self) -> int:
        """How many rows are no padding."""
        return len(self) if self.real is None else int(self.real.sum())

    def pieces(self, most_rows: int) -> Iterator[Self]:
        """Views of nearly equal size, with sequences kept whole."""
        sequences, columns = self._by_sequence()
        count = math.ceil(sequences / max(1, most_rows // (len(self) // sequences)))
        for piece in zip(*(column.tensor_split(count) for column in columns), strict=True):
            yield self._like(column.flatten(0, 1) for column in piece)

    def without_sequences(self) -> Self:
        if self.real is None:
            return self
        plain = self._like(self._columns())
        plain.memory = plain.real = None
        return plain[self.real]

    def shuffled_minibatches(self, size: int, generator: torch.Generator) -> Iterator[Self]:
        """One epoch, with sequences kept whole. What does not fill a minibatch sits it out."""
        sequences, columns = self._by_sequence()
        each = min(max(1, size // (len(self) // sequences)), sequences)
        count = sequences // each
        order = torch.randperm(sequences, generator=generator)[: count * each]
        order = order.to(self.observations[0].device)
        minibatch_bytes = each * sum(column[0].nbytes for column in columns)
        # One gather serves many small minibatches, each of which is then a view.
        for chosen in order.split(each * max(1, _BYTES_AT_ONCE // minibatch_bytes)):
            pieces = [
                column.index_select(0, chosen).flatten(0, 1).chunk(len(chosen) // each)
                for column in columns
            ]
            for minibatch in zip(*pieces, strict=True):
                yield self._like(minibatch)

    def _by_sequence(self) -> tuple[int, list[Tensor]]:
        """How many sequences there are, and each column with one entry for each."""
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


def in_parts(observations: Sequence[Tensor], copies: int = 1) -> Iterator[slice]:
    """Slices that are small enough for one forward pass, if each row is seen `copies` times."""
    size = max(1, _VALUES_AT_ONCE // copies // sum(each[0].numel() for each in observations))
    return (slice(start, start + size) for start in range(0, len(observations[0]), size))


def tensors(arrays: Iterable[Array], device: torch.device) -> list[Tensor]:
    return [torch.from_numpy(values).to(device) for values in arrays]
