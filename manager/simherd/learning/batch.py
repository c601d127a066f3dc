"""The rows that an on-policy update learns from."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields

import torch
from torch import Tensor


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

    def __len__(self) -> int:
        return len(self.advantages)

    @classmethod
    def join(cls, batches: Sequence[Batch]) -> Batch:
        columns = zip(*(batch._columns() for batch in batches), strict=True)
        return cls._from_columns([torch.cat(parts) for parts in columns])

    def shuffled_minibatches(self, size: int, generator: torch.Generator) -> Iterator[Batch]:
        """One epoch. Rows that do not fill a minibatch sit it out."""
        count = len(self) // size
        order = torch.randperm(len(self), generator=generator)[: count * size]
        order = order.to(self.advantages.device)
        # One gather an epoch; a minibatch is then a view.
        pieces = [column[order].split(size) for column in self._columns()]
        for index in range(count):
            yield self._from_columns([column[index] for column in pieces])

    def _columns(self) -> list[Tensor]:
        return [*(getattr(self, name) for name in _PLAIN), *self.observations]

    @classmethod
    def _from_columns(cls, columns: list[Tensor]) -> Batch:
        return cls(columns[len(_PLAIN) :], *columns[: len(_PLAIN)])


_PLAIN = [field.name for field in fields(Batch)][1:]
