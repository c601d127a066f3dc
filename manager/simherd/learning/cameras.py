"""The encoders of `vis_encode_type`: from an image to `hidden_units` values."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

from simherd.learning.layers import normal_dense, seeded

SMALLEST_SIDE = {"simple": 20, "nature_cnn": 36, "match3": 5, "fully_connected": 1, "resnet": 15}
FLOATS_PER_PIXEL = {"simple": 3, "nature_cnn": 8, "match3": 358, "fully_connected": 0, "resnet": 80}
"""That an encoder keeps for its backward pass, roughly."""
# Channels, kernel and stride.
_CONVOLUTIONS = {
    "simple": ((16, 8, 4), (32, 4, 2)),
    "nature_cnn": ((32, 8, 4), (64, 4, 2), (64, 3, 1)),
    "match3": ((35, 3, 1), (144, 3, 1)),
    "fully_connected": (),
}
_RESNET_CHANNELS = (16, 32, 32)


class Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        first, second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
        self.layers = nn.Sequential(nn.SiLU(), first, nn.SiLU(), second)

    def forward(self, images: Tensor) -> Tensor:
        change: Tensor = self.layers(images)
        return images + change


class CameraEncoder(nn.Module):
    def __init__(
        self, kind: str, shape: tuple[int, ...], size: int, generator: torch.Generator
    ) -> None:
        super().__init__()
        with seeded(generator):
            self.layers = _resnet(shape[0]) if kind == "resnet" else _plain(kind, shape[0])
        with torch.no_grad():
            flat_size = self.layers(torch.zeros(1, *shape)).numel()
        self.dense = normal_dense(flat_size, size, generator, gain=1.41)
        self.negative_slope = 0.0 if kind == "resnet" else 0.01

    def forward(self, images: Tensor) -> Tensor:
        """Frames stay bytes until here, which keeps buffers a quarter of the size."""
        flat = self.layers(as_floats(images)).flatten(1)
        return functional.leaky_relu(self.dense(flat), self.negative_slope)


def as_floats(values: Tensor) -> Tensor:
    return values.float().div_(255) if values.dtype == torch.uint8 else values


def _plain(kind: str, channels: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for outputs, kernel, stride in _CONVOLUTIONS[kind]:
        layers += [nn.Conv2d(channels, outputs, kernel, stride), nn.LeakyReLU()]
        channels = outputs
    return nn.Sequential(*layers)


def _resnet(channels: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for outputs in _RESNET_CHANNELS:
        layers += [nn.Conv2d(channels, outputs, 3, padding=1), nn.MaxPool2d(3, 2)]
        layers += [Residual(outputs), Residual(outputs)]
        channels = outputs
    return nn.Sequential(*layers, nn.SiLU())
