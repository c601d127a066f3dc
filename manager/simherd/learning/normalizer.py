"""`normalize: true`: running statistics of the vector observations."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from mlagents_envs.base_env import ObservationSpec
from torch import Tensor, nn

CLIP = 5.0


class RunningMoments(nn.Module):
    """Starts as if it had seen one zero with a squared deviation of one, so it needs no epsilon."""

    count: Tensor
    mean: Tensor
    squared_deviations: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.ones((), dtype=torch.int64))
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("squared_deviations", torch.ones(size))

    @property
    def deviation(self) -> Tensor:
        return (self.squared_deviations / self.count).sqrt()

    def forward(self, values: Tensor) -> Tensor:
        return ((values - self.mean) / self.deviation).clamp(-CLIP, CLIP)

    def update(self, values: Tensor) -> None:
        from_old_mean = values - self.mean
        self.count += len(values)
        self.mean += from_old_mean.sum(0) / self.count
        self.squared_deviations += (from_old_mean * (values - self.mean)).sum(0)


class Normalizer(nn.Module):
    """Actor and critic see the same observations, so they share one."""

    def __init__(self, sensors: Sequence[ObservationSpec], enabled: bool) -> None:
        super().__init__()
        self.sensors = nn.ModuleList(
            RunningMoments(sensor.shape[0]) if enabled and len(sensor.shape) == 1 else nn.Identity()
            for sensor in sensors
        )

    def forward(self, observations: Sequence[Tensor]) -> list[Tensor]:
        return [scale(values) for scale, values in zip(self.sensors, observations, strict=True)]

    def update(self, observations: Sequence[Tensor]) -> None:
        for moments, values in zip(self.sensors, observations, strict=True):
            if isinstance(moments, RunningMoments):
                moments.update(values)
