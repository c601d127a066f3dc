"""Variable-length observations: self-attention over the entities, then their mean."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from simherd.learning.layers import Dense, layer_norm

SIZE = 128
HEADS = 4
EMPTY_BELOW = 0.01
"""Unity sends no count: a row whose sum of squares is below this is padding."""
PADDING_SCORE = -1e6
MEAN_EPSILON = 1e-7


def embedding(inputs: int, size: int, generator: torch.Generator) -> Dense:
    return Dense(torch.randn(size, inputs, generator=generator) * small_gain(size))


def small_gain(size: int) -> float:
    return math.sqrt(0.125 / size)


class SelfAttention(nn.Module):
    def __init__(self, size: int, generator: torch.Generator) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (
            embedding(size, size, generator) for _ in range(4)
        )

    def attend(self, embedded: Tensor, real: Tensor, places: Tensor | None = None) -> Tensor:
        """From [batch, rows, size], and which rows are no padding, to [batch, size].

        With `places`, those say where each row is in a flat `embedded`, which has it only once.
        """
        rows = layer_norm(embedded)
        parts = [rows, self.query(rows), self.key(rows), self.value(rows)]
        if places is not None:
            parts = [part.index_select(0, places.flatten()).view(*real.shape, -1) for part in parts]
        rows = parts[0]
        query, key, value = (part.unflatten(2, (HEADS, -1)).transpose(1, 2) for part in parts[1:])
        # By the root of the whole size, not of a head's, as in ML-Agents.
        scores = query @ key.transpose(2, 3) / math.sqrt(rows.shape[2])
        weights = scores.masked_fill(~real[:, None, None], PADDING_SCORE).softmax(3)
        rows = layer_norm(rows + self.out((weights @ value).transpose(1, 2).flatten(2)))
        return (rows * real.unsqueeze(2)).sum(1) / (real.sum(1, keepdim=True) + MEAN_EPSILON)


class EntityAttention(SelfAttention):
    def __init__(
        self, own_size: int, entity_sizes: Mapping[int, int], generator: torch.Generator
    ) -> None:
        """`own_size` is that of the agent's other encodings; `entity_sizes` is by sensor."""
        super().__init__(SIZE, generator)
        self.own = embedding(own_size, SIZE, generator) if own_size else None
        prefix = SIZE if own_size else 0
        self.embeddings = nn.ModuleDict(
            {str(i): embedding(prefix + size, SIZE, generator) for i, size in entity_sizes.items()}
        )

    def forward(self, own: Tensor | None, sensors: Sequence[Tensor]) -> Tensor:
        real = torch.cat([entities.square().sum(2) >= EMPTY_BELOW for entities in sensors], 1)
        if self.own:
            prefix = functional.silu(self.own(own)).unsqueeze(1)
            sensors = [torch.cat([prefix.expand(-1, e.shape[1], -1), e], 2) for e in sensors]
        pairs = zip(self.embeddings.values(), sensors, strict=True)
        return self.attend(functional.silu(torch.cat([embed(e) for embed, e in pairs], 1)), real)
