"""Layers, initialised as ML-Agents' are so that its hyperparameters carry over.

All randomness comes from a generator that is passed in: two runs in a process share none.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn
from torch.nn import functional


class Dense(nn.Module):
    """`nn.Linear` without its draw from the global generator."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight)
        self.bias = nn.Parameter(torch.zeros(len(weight)))

    def forward(self, inputs: Tensor) -> Tensor:
        return functional.linear(inputs, self.weight, self.bias)


def normal_dense(inputs: int, outputs: int, generator: torch.Generator, gain: float = 1.0) -> Dense:
    return Dense(torch.randn(outputs, inputs, generator=generator) * gain / math.sqrt(inputs))


def xavier_dense(inputs: int, outputs: int, generator: torch.Generator) -> Dense:
    return Dense(nn.init.xavier_uniform_(torch.empty(outputs, inputs), generator=generator))


class DenseStack(nn.Module):
    """Layers of equal width, each followed by Swish."""

    def __init__(self, inputs: int, width: int, depth: int, generator: torch.Generator) -> None:
        super().__init__()
        # ML-Agents builds one layer even for `num_layers: 0`.
        self.dense = [
            normal_dense(width if index else inputs, width, generator)
            for index in range(max(depth, 1))
        ]
        self.layers = nn.ModuleList(self.dense)

    def forward(self, values: Tensor) -> Tensor:
        for layer in self.dense:
            values = functional.silu(functional.linear(values, layer.weight, layer.bias))
        return values
