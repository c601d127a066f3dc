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
_FEW_ROWS = 8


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
        rows, query, key, value = parts
        mix = _mix_heads_together if real.shape[1] <= _FEW_ROWS else _mix_head_by_head
        # By the root of the whole size, not of a head's, as in ML-Agents.
        mixed = mix(query, key, value, real, 1 / math.sqrt(rows.shape[2]))
        rows = layer_norm(rows + self.out(mixed))
        return (rows * real.unsqueeze(2)).sum(1) / (real.sum(1, keepdim=True) + MEAN_EPSILON)


def _mix_head_by_head(
    query: Tensor, key: Tensor, value: Tensor, real: Tensor, scale: float
) -> Tensor:
    query, key, value = (t.unflatten(2, (HEADS, -1)).transpose(1, 2) for t in (query, key, value))
    scores = (query @ key.transpose(2, 3) * scale).masked_fill(~real[:, None, None], PADDING_SCORE)
    return (scores.softmax(3) @ value).transpose(1, 2).flatten(2)


def _mix_heads_together(
    query: Tensor, key: Tensor, value: Tensor, real: Tensor, scale: float
) -> Tensor:
    """The same, with each head of each row as a row, hidden from the other heads.

    That is more arithmetic, but needs no copies, and torch is very slow on tiny matrices.
    """
    (batch, rows), shape = real.shape, query.shape
    query, key, value = (t.reshape(batch, rows * HEADS, -1) for t in (query, key, value))
    other_heads = query.new_full((HEADS, HEADS), 2 * PADDING_SCORE).fill_diagonal_(0)
    padding = (~real * PADDING_SCORE).repeat_interleave(HEADS, 1).unsqueeze(1)
    hidden = other_heads.repeat(rows, rows) + padding
    scores = torch.baddbmm(hidden, query, key.transpose(1, 2), alpha=scale)
    return (scores.softmax(2) @ value).view(shape)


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
