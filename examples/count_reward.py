"""A reward for rarely seen observations, as a plug-in. It follows Tang et al. (2017).

From this folder: simherd learn count_reward.yaml --env stub:maze
"""

import math

import torch
from pydantic import Field

from simherd.plugins import RewardSignal, RewardSignalSettings, as_floats


class CountSettings(RewardSignalSettings):
    """The keys of this signal, beside `gamma` and `strength`."""

    bits: int = Field(16, ge=1, le=24)
    """Observations are told apart by their side of so many random planes."""


class CountReward(RewardSignal):
    """Pays strength / sqrt(visits) for the observation that a step leads to."""

    settings_model = CountSettings
    needs_next_observations = True

    def __init__(self, spec, settings, generator, demos=None):
        super().__init__(spec, settings, generator)
        inputs = sum(math.prod(sensor.shape) for sensor in spec.observation_specs)
        # Buffers are saved in checkpoints, and go to the training device.
        self.register_buffer("planes", torch.randn(inputs, settings.bits, generator=generator))
        self.register_buffer("visits", torch.zeros(2**settings.bits))

    def observe(self, batch):
        """Sees each step once, before its reward is asked for."""
        cells = self.cells(batch)
        self.visits.index_add_(0, cells, torch.ones_like(batch.reward))

    def reward(self, batch):
        return self.settings.strength * self.visits[self.cells(batch)].clamp(min=1).rsqrt()

    def cells(self, batch):
        values = torch.cat([as_floats(each).flatten(1) for each in batch.next_observations], 1)
        sides = values @ self.planes > 0
        return (sides * 2 ** torch.arange(self.settings.bits, device=sides.device)).sum(1)
