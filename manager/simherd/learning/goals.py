"""`goal_conditioning_type: hyper`: a layer whose weights are made from the goal."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from simherd.learning.layers import Dense, DenseStack, layer_norm


class GoalLayer(nn.Module):
    def __init__(self, inputs: int, size: int, goal_size: int, generator: torch.Generator) -> None:
        super().__init__()
        self.shape = (inputs, size)
        self.stack = DenseStack(goal_size, size, 2, generator)
        bound = 1 / math.sqrt(size * inputs)
        self.out = Dense(
            torch.empty(inputs * size, size).uniform_(-bound, bound, generator=generator)
        )
        self.bias = nn.Parameter(torch.zeros(size))

    def forward(self, values: Tensor, goal: Tensor) -> Tensor:
        weights = self.out(layer_norm(self.stack(goal))).view(-1, *self.shape)
        return functional.silu(torch.bmm(values.unsqueeze(1), weights).squeeze(1) + self.bias)
