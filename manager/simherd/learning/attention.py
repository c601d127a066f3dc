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


class EntityAttention(nn.Module):
    def __init__(
        self, own_size: int, entity_sizes: Mapping[int, int], generator: torch.Generator
    ) -> None:
        """`own_size` is that of the agent's other encodings; `entity_sizes` is by sensor."""
        super().__init__()

        def dense(inputs: int) -> Dense:
            return Dense(torch.randn(SIZE, inputs, generator=generator) * math.sqrt(0.125 / SIZE))

        self.own = dense(own_size) if own_size else None
        prefix = SIZE if own_size else 0
        self.embeddings = nn.ModuleDict(
            {str(sensor): dense(prefix + size) for sensor, size in entity_sizes.items()}
        )
        self.query, self.key, self.value, self.out = (dense(SIZE) for _ in range(4))

    def forward(self, own: Tensor | None, sensors: Sequence[Tensor]) -> Tensor:
        real = torch.cat([entities.square().sum(2) >= EMPTY_BELOW for entities in sensors], 1)
        if self.own:
            prefix = functional.silu(self.own(own)).unsqueeze(1)
            sensors = [torch.cat([prefix.expand(-1, e.shape[1], -1), e], 2) for e in sensors]
        pairs = zip(self.embeddings.values(), sensors, strict=True)
        rows = layer_norm(functional.silu(torch.cat([embed(e) for embed, e in pairs], 1)))

        query, key, value = (
            layer(rows).unflatten(2, (HEADS, -1)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        # By the root of the whole size, not of a head's, as in ML-Agents.
        scores = query @ key.transpose(2, 3) / math.sqrt(SIZE)
        weights = scores.masked_fill(~real[:, None, None], PADDING_SCORE).softmax(3)
        rows = layer_norm(rows + self.out((weights @ value).transpose(1, 2).flatten(2)))
        return (rows * real.unsqueeze(2)).sum(1) / (real.sum(1, keepdim=True) + MEAN_EPSILON)
