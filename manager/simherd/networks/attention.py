"""Observations of variable length: self-attention over the entities, and then their mean."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional

from simherd.networks.layers import (
    Dense,
    built_in,
    layer_norm,
    layer_norm_to_onnx,
    layer_norm_with_backward,
)

if TYPE_CHECKING:
    from simherd.networks.export import Graph

SIZE = 128
HEADS = 4
_EMPTY_BELOW = 0.01
"""Unity sends no count, so a row whose sum of squares is below this is padding."""
_PADDING_SCORE = -1e6
_MEAN_EPSILON = 1e-7
FEW_ENTITIES = 8
"""Up to this many, all heads are mixed in one product."""
_WithBackward = tuple[Tensor, Callable[[Tensor], Tensor]]


def embedding(inputs: int, size: int, generator: torch.Generator) -> Dense:
    return Dense(torch.randn(size, inputs, generator=generator) * small_gain(size))


def small_gain(size: int) -> float:
    return math.sqrt(0.125 / size)


@built_in
class SelfAttention(nn.Module):
    """Multi-head self-attention with a residual connection, averaged over the entities."""

    def __init__(self, size: int, generator: torch.Generator) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (
            embedding(size, size, generator) for _ in range(4)
        )

    def attend(self, embedded: Tensor, valid: Tensor, indices: Tensor | None = None) -> Tensor:
        """Turns [batch, entities, size] into [batch, size]. `valid` is False for padding.

        With `indices`, `embedded` is flat and has each entity once, and they say where that is.
        """
        rows = layer_norm(embedded)
        parts = [rows, self.query(rows), self.key(rows), self.value(rows)]
        if indices is not None:
            flat = indices.flatten()
            parts = [part.index_select(0, flat).view(*valid.shape, -1) for part in parts]
        rows, query, key, value = parts
        mix = _mix_heads_together if valid.shape[1] <= FEW_ENTITIES else _mix_head_by_head
        # By the root of the whole size, not of a head's, as in ML-Agents.
        mixed = mix(query, key, value, valid, 1 / math.sqrt(rows.shape[2]))
        rows = layer_norm(rows + self.out(mixed))
        return (rows * valid.unsqueeze(2)).sum(1) / (valid.sum(1, keepdim=True) + _MEAN_EPSILON)

    def to_backprop(self) -> Callable[[Tensor, Tensor, Tensor], _WithBackward]:
        """The form of `attend` with `indices` and written-out gradients, for `FEW_ENTITIES`."""
        layers = [layer.to_backprop() for layer in (self.query, self.key, self.value)]
        out = self.out.to_backprop()

        def forward(embedded: Tensor, valid: Tensor, indices: Tensor) -> _WithBackward:
            rows, first_norm_backward = layer_norm_with_backward(embedded)
            flat, valid, size = indices.t().flatten(), valid.t().contiguous(), rows.shape[1]
            parts = [layer.forward(rows).index_select(0, flat) for layer in layers]
            mixed, mix_backward = _mix_with_backward(parts, valid, 1 / math.sqrt(size))
            summed = out.forward(mixed).add_(rows.index_select(0, flat))
            normed, norm_backward = layer_norm_with_backward(summed)
            shares = (valid / (valid.sum(0) + _MEAN_EPSILON)).unsqueeze(2)

            def by_row(grad: Tensor) -> Tensor:
                return torch.zeros_like(rows).index_add_(0, flat, grad)

            def backward(grad: Tensor) -> Tensor:
                to_summed = norm_backward((grad * shares).view(-1, size))
                to_rows = by_row(to_summed)
                to_parts = mix_backward(out.backward(mixed, to_summed))
                for layer, to_part in zip(layers, to_parts, strict=True):
                    to_rows += layer.backward(rows, by_row(to_part))
                return first_norm_backward(to_rows)

            return normed.view(*valid.shape, size).mul_(shares).sum(0), backward

        return forward


@built_in
class EntityAttention(SelfAttention):
    """Encodes the entities of all Buffer Sensors, each with the agent's other observations."""

    def __init__(
        self, own_size: int, entity_sizes: Mapping[int, int], generator: torch.Generator
    ) -> None:
        """`own_size` is that of the agent's other encodings, and `entity_sizes` is by sensor."""
        super().__init__(SIZE, generator)
        self.own = embedding(own_size, SIZE, generator) if own_size else None
        prefix = SIZE if own_size else 0
        self.embeddings = nn.ModuleDict(
            {str(i): embedding(prefix + size, SIZE, generator) for i, size in entity_sizes.items()}
        )

    def forward(self, own: Tensor | None, sensors: Sequence[Tensor]) -> Tensor:
        valid = torch.cat([entities.square().sum(2) >= _EMPTY_BELOW for entities in sensors], 1)
        if self.own:
            prefix = functional.silu(self.own(own)).unsqueeze(1)
            sensors = [torch.cat([prefix.expand(-1, e.shape[1], -1), e], 2) for e in sensors]
        pairs = zip(self.embeddings.values(), sensors, strict=True)
        return self.attend(functional.silu(torch.cat([embed(e) for embed, e in pairs], 1)), valid)

    def to_onnx(self, graph: Graph, own: str | None, sensors: Sequence[tuple[str, int]]) -> str:
        """`sensors` has each one's values and its number of entities."""
        if own and self.own:
            own = graph.reshape(graph.swish(graph.add(self.own, own)), 1, SIZE)
        empties, embedded = [], []
        for (entities, count), embed in zip(sensors, self.embeddings.values(), strict=True):
            squares = graph.op("Pow", entities, graph.constant(2.0))
            total = graph.op("ReduceSum", squares, axes=[2], keepdims=0)
            empties.append(graph.as_float(graph.op("Less", total, graph.constant(_EMPTY_BELOW))))
            if own:  # Copies side by side, since Unity's engines cannot expand.
                entities = graph.concat([graph.concat([own] * count), entities], axis=2)
            embedded.append(graph.swish(graph.add(embed, entities, on_entities=True)))
        return self._attend_in_onnx(graph, embedded, empties, sum(count for _, count in sensors))

    def _attend_in_onnx(
        self, graph: Graph, embedded: list[str], empties: list[str], count: int
    ) -> str:
        empty = graph.concat(empties)
        valid = graph.one_minus(empty)
        rows = layer_norm_to_onnx(graph, graph.concat(embedded))

        def by_head(layer: Dense) -> str:
            values = graph.add(layer, rows, on_entities=True)
            values = graph.reshape(values, count, HEADS, SIZE // HEADS)
            return graph.op("Transpose", values, perm=[0, 2, 1, 3])

        # Arithmetic keeps the two transposes from being merged into one that Barracuda gets wrong.
        key = graph.op("Sub", by_head(self.key), graph.constant(1.0))
        key = graph.op("Transpose", graph.op("Add", key, graph.constant(1.0)), perm=[0, 1, 3, 2])
        scores = graph.op("MatMul", by_head(self.query), key)
        scores = graph.op("Mul", graph.reshape(valid, 1, 1, count), scores)
        scores = graph.op("Div", scores, graph.constant(math.sqrt(SIZE)))
        floor = graph.op("Mul", graph.reshape(empty, 1, 1, count), graph.constant(_PADDING_SCORE))
        weights = graph.op("Softmax", graph.op("Add", scores, floor), axis=3)
        mixed = graph.op("MatMul", weights, by_head(self.value))
        mixed = graph.reshape(graph.op("Transpose", mixed, perm=[0, 2, 1, 3]), count, SIZE)
        mixed = graph.op("Add", graph.add(self.out, mixed, on_entities=True), rows)

        kept = graph.op("Mul", layer_norm_to_onnx(graph, mixed), graph.reshape(valid, count, 1))
        present = graph.op("ReduceSum", valid, axes=[1], keepdims=1)
        present = graph.op("Add", present, graph.constant(_MEAN_EPSILON))
        return graph.op("Div", graph.op("ReduceSum", kept, axes=[1], keepdims=0), present)


def _mix_head_by_head(
    query: Tensor, key: Tensor, value: Tensor, valid: Tensor, scale: float
) -> Tensor:
    query, key, value = (t.unflatten(2, (HEADS, -1)).transpose(1, 2) for t in (query, key, value))
    scores = query @ key.transpose(2, 3) * scale
    scores = scores.masked_fill(~valid[:, None, None], _PADDING_SCORE)
    return (scores.softmax(3) @ value).transpose(1, 2).flatten(2)


def _mix_heads_together(
    query: Tensor, key: Tensor, value: Tensor, valid: Tensor, scale: float
) -> Tensor:
    """Computes the same in one product, in which each head is masked from the other heads.

    That is more arithmetic, but torch is very slow on tiny matrices: it saves a fifth of POCA's
    gradient step. torch's fused attention was no faster.
    """
    (batch, entities), shape = valid.shape, query.shape
    query, key, value = (t.reshape(batch, entities * HEADS, -1) for t in (query, key, value))
    other_heads = query.new_full((HEADS, HEADS), 2 * _PADDING_SCORE).fill_diagonal_(0)
    padding = (~valid * _PADDING_SCORE).repeat_interleave(HEADS, 1).unsqueeze(1)
    mask = other_heads.repeat(entities, entities) + padding
    scores = torch.baddbmm(mask, query, key.transpose(1, 2), alpha=scale)
    return (scores.softmax(2) @ value).view(shape)


def _mix_with_backward(
    parts: Sequence[Tensor], valid: Tensor, scale: float
) -> tuple[Tensor, Callable[[Tensor], list[Tensor]]]:
    """Mixes query, key and value of [entities x batch, size]. `valid` is [entities, batch].

    It goes entity by entity, since torch is slow on tiny matrices and on a short softmax.
    """
    shape = parts[0].shape
    query, key, value = (part.view(*valid.shape, HEADS, -1) for part in parts)

    def dots(keys: Tensor, queries: Tensor) -> Tensor:
        """Returns [keys, queries, batch, heads, 1]."""
        return torch.stack([(queries * each).sum(3, keepdim=True) for each in keys])

    def weighted_sum(weights: Tensor, terms: Tensor) -> Tensor:
        total = weights[0] * terms[0]
        for index in range(1, len(terms)):
            total.addcmul_(weights[index], terms[index])
        return total.view(shape)

    is_padding = ~valid[:, None, :, None, None]
    weights = dots(key, query).mul_(scale).masked_fill_(is_padding, _PADDING_SCORE).softmax(0)

    def backward(grad: Tensor) -> list[Tensor]:
        grad = grad.view_as(value)
        weighted = dots(value, grad).mul_(weights)
        to_scores = weighted.addcmul_(weights, weighted.sum(0), value=-1).mul_(scale)
        return [
            weighted_sum(to_scores, key),
            weighted_sum(to_scores.transpose(0, 1), query),
            weighted_sum(weights.transpose(0, 1), grad),
        ]

    return weighted_sum(weights, value), backward
