"""Layers, initialised as ML-Agents' are so that its hyperparameters carry over.

All randomness comes from a generator that is passed in: two runs in a process share none.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

LAYER_NORM_EPSILON = 1e-5


@contextlib.contextmanager
def seeded(generator: torch.Generator) -> Iterator[None]:
    """For torch's own layers, which draw their first weights from the global generator."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(torch.randint(1 << 62, (), generator=generator)))
        yield


def noise_like(values: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randn(values.shape, generator=generator).to(values.device)


def layer_norm(values: Tensor) -> Tensor:
    return functional.layer_norm(values, values.shape[-1:], eps=LAYER_NORM_EPSILON)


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


def xavier_dense(inputs: int, outputs: int, generator: torch.Generator, gain: float = 1.0) -> Dense:
    return Dense(nn.init.xavier_uniform_(torch.empty(outputs, inputs), gain, generator))


class DenseStack(nn.Module):
    """Layers of equal width, each followed by Swish."""

    def __init__(
        self, inputs: int, width: int, depth: int, generator: torch.Generator, gain: float = 1.0
    ) -> None:
        super().__init__()
        self.dense = [
            normal_dense(width if index else inputs, width, generator, gain)
            for index in range(depth)
        ]
        self.layers = nn.ModuleList(self.dense)

    def forward(self, values: Tensor) -> Tensor:
        for layer in self.dense:
            values = functional.silu(functional.linear(values, layer.weight, layer.bias))
        return values


def joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), 1)
