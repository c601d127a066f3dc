"""`normalize: true`: running statistics of the vector observations."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from mlagents_envs.base_env import ObservationSpec
from torch import Tensor, nn

from simherd.networks.layers import NumPyForm, as_array, built_in, clip
from simherd.networks.outliers import OutlierFilter, outlier_distance, robust_center_and_distance
from simherd.specs import Array

if TYPE_CHECKING:
    from simherd.networks.export import Graph

_CLIP = 5.0
LARGEST_SIGNAL_INPUT = 1e6
"""A reward signal's losses go with the fourth power of its inputs, and must fit in float32."""
_PRIOR_LASTS = 100_000
"""The starting values are dropped if they would still double a variance after so many rows."""
_YOUNG = 10_000
"""In rows. Later, a policy may have come to rely on an input that is almost constant."""
_FLOAT32 = torch.finfo(torch.float32)


@built_in
class RunningMoments(nn.Module):
    """The mean and the deviation of each input of one sensor.

    As in ML-Agents, it starts as if it had seen one zero with a squared deviation of one. Unlike
    there, it leaves out outliers, and drops that start where it would drown an input. The sums are
    float64, since the square of a float32 need not fit in one.
    """

    count: Tensor
    mean: Tensor
    squared_deviations: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.ones((), dtype=torch.int64))
        self.register_buffer("mean", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("squared_deviations", torch.ones(size, dtype=torch.float64))
        self._outliers = OutlierFilter()

    @property
    def deviation(self) -> Tensor:
        """In float32."""
        exact = (self.squared_deviations / self.count).sqrt()
        return exact.float().clamp(_FLOAT32.tiny, _FLOAT32.max)

    def forward(self, values: Tensor) -> Tensor:
        mean, deviation = self.mean.float().to(values.device), self.deviation.to(values.device)
        return ((values - mean) / deviation).clamp(-_CLIP, _CLIP)

    def to_numpy(self) -> NumPyForm:
        mean, deviation = as_array(self.mean.float()), as_array(self.deviation)
        return lambda values: clip((values - mean) / deviation, _CLIP)

    def to_onnx(self, graph: Graph, values: str) -> str:
        values = graph.op("Sub", values, graph.constant(self.mean))
        values = graph.op("Div", values, graph.constant(self.deviation))
        return graph.op("Clip", values, min=-_CLIP, max=_CLIP)

    def update(self, values: Tensor) -> None:
        rows = values.detach().cpu().numpy()
        if not rows.size:
            return
        seen, added = int(self.count), len(rows)
        mean, squares = self.mean.cpu().numpy(), self.squared_deviations.cpu().numpy()
        center, limit = (
            robust_center_and_distance(rows)
            if seen == 1
            else (mean, outlier_distance(squares, seen))
        )
        offsets = rows - center
        shift = offsets.sum(0) / added
        offsets -= shift
        new_mean, new_variance = center + shift, np.einsum("ij,ij->j", offsets, offsets) / added

        has_never_varied = squares == 1
        restarts = np.zeros(len(mean), np.bool_)
        may_have_outliers = np.abs(shift) + np.sqrt(new_variance * added) > limit
        for index in np.flatnonzero(may_have_outliers).tolist():
            kept, restarts[index] = self._outliers.screen(
                index, rows[:, index], center[index], limit[index], seen
            )
            if len(kept):  # They stand in for the whole batch, as all inputs share one count.
                new_mean[index], new_variance[index] = kept.mean(), kept.var()
            else:
                new_mean[index] = mean[index]
                new_variance[index] = 0 if has_never_varied[index] else squares[index] / seen

        gap = new_mean - mean
        if seen < _YOUNG and has_never_varied.any():
            is_drowned = (new_variance > 0) & (_PRIOR_LASTS * new_variance < 1 + gap**2)
            restarts |= has_never_varied & is_drowned & ((seen == 1) | (_PRIOR_LASTS * gap**2 < 1))
        if seen == 1:  # A constant that is far from zero.
            is_far = (new_variance == 0) & (gap**2 > _PRIOR_LASTS)
            mean, gap = np.where(is_far, new_mean, mean), np.where(is_far, 0, gap)

        total = seen + added
        squares = squares + added * (new_variance + gap**2 * seen / total)
        mean = mean + gap * added / total
        if restarts.any():
            mean[restarts], squares[restarts] = new_mean[restarts], new_variance[restarts] * total
        self.count.fill_(total)
        self.mean.copy_(torch.from_numpy(mean))
        self.squared_deviations.copy_(torch.from_numpy(squares))


@built_in
class Normalizer(nn.Module):
    """Scales each vector sensor. Actor and critic see the same observations, so they share one."""

    def __init__(
        self, sensors: Sequence[ObservationSpec], enabled: bool, is_exported: bool = False
    ) -> None:
        """If it is not `enabled`, it still bounds the vectors, unless it `is_exported`."""
        super().__init__()
        self.sensors = nn.ModuleList()
        for sensor in sensors:
            if len(sensor.shape) != 1 or (is_exported and not enabled):
                self.sensors.append(nn.Identity())
            elif enabled:
                self.sensors.append(RunningMoments(sensor.shape[0]))
            else:
                self.sensors.append(nn.Hardtanh(-LARGEST_SIGNAL_INPUT, LARGEST_SIGNAL_INPUT))

    def forward(self, observations: Sequence[Tensor]) -> list[Tensor]:
        return [scale(values) for scale, values in zip(self.sensors, observations, strict=True)]

    def to_numpy(self) -> Callable[[Sequence[Array]], list[Array]]:
        """Only for one that `is_exported`."""
        forms = [
            each.to_numpy() if isinstance(each, RunningMoments) else None for each in self.sensors
        ]
        return lambda observations: [
            form(values) if form else values
            for form, values in zip(forms, observations, strict=True)
        ]

    def to_onnx(self, graph: Graph, observations: Mapping[int, str]) -> dict[int, str]:
        return {index: graph.add(self.sensors[index], name) for index, name in observations.items()}

    def update(self, observations: Sequence[Tensor]) -> None:
        for moments, values in zip(self.sensors, observations, strict=True):
            if isinstance(moments, RunningMoments):
                moments.update(values)


def move_to_device(network: nn.Module, device: torch.device) -> None:
    """Like `Module.to`. Apple's GPUs have no float64, so there the running sums stay on the CPU."""
    staying = [
        (module, name, buffer)
        for module in network.modules()
        if isinstance(module, RunningMoments) and device.type == "mps"
        for name, buffer in module.named_buffers()
    ]
    for module, name, _ in staying:
        module.register_buffer(name, None)
    network.to(device)
    for module, name, buffer in staying:
        module.register_buffer(name, buffer)
