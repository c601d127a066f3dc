"""An encoder as a plug-in: a plain torch module that needs nothing from simherd.

From this folder: simherd learn residual_encoder.yaml --env stub:balance
"""

import math

import torch
from torch import nn


class ResidualEncoder(nn.Module):
    """Joins all sensors, and passes them through residual blocks."""

    def __init__(self, observation_specs, hidden_units, blocks=2):
        super().__init__()
        inputs = sum(math.prod(sensor.shape) for sensor in observation_specs)
        self.first = nn.Linear(inputs, hidden_units)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(hidden_units),
                nn.Linear(hidden_units, hidden_units),
                nn.Mish(),
                nn.Linear(hidden_units, hidden_units),
            )
            for _ in range(blocks)
        )

    def forward(self, observations):
        """Takes one tensor for each sensor, and returns [batch, hidden_units]."""
        hidden = self.first(torch.cat([values.flatten(1) for values in observations], 1))
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return hidden
