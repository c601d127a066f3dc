"""The encoders of `vis_encode_type`, which turn an image into `hidden_units` values."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from simherd.networks.layers import built_in, normal_dense, seeded

if TYPE_CHECKING:
    from simherd.networks.export import Graph


class VisualEncoder(nn.Module, ABC):
    """The image layers that a subclass builds, followed by one dense layer."""

    smallest_side: ClassVar[int]
    """In pixels. The layers would shrink a smaller image to nothing."""
    floats_per_pixel: ClassVar[int]
    """Roughly what it keeps for its backward pass. The memory check before a run uses this."""
    negative_slope: ClassVar[float] = 0.01
    """Of the leaky ReLU after the dense layer."""
    prefers_channels_last: ClassVar[bool] = False
    """Whether the CPU always runs its layers faster on images that are stored pixel by pixel."""

    def __init__(self, shape: tuple[int, ...], size: int, generator: torch.Generator) -> None:
        """`shape` is that of one image: channels, height and width."""
        super().__init__()
        with seeded(generator):
            self.layers = nn.Sequential(*self.build_layers(shape[0]))
        with torch.no_grad():
            flat_size = self.layers(torch.zeros(1, *shape)).numel()
        self.dense = normal_dense(flat_size, size, generator, gain=1.41)

    @abstractmethod
    def build_layers(self, channels: int) -> list[nn.Module]: ...

    def forward(self, images: Tensor) -> Tensor:
        images = as_floats(images)
        # The first convolution has a quick form of its own for up to 3 channels.
        has_many = images.shape[1] > 3 and len(self.layers) > 0 and torch.is_grad_enabled()
        if images.device.type == "cpu" and (has_many or self.prefers_channels_last):
            images = images.contiguous(memory_format=torch.channels_last)
        flat = self.layers(images).flatten(1)
        return functional.leaky_relu(self.dense(flat), self.negative_slope)

    def to_onnx(self, graph: Graph, images: str) -> str:
        flat = graph.reshape(graph.add(self.layers, images), self.dense.weight.shape[1])
        values = graph.add(self.dense, flat)
        if self.negative_slope:
            return graph.op("LeakyRelu", values, alpha=self.negative_slope)
        return graph.op("Relu", values)


@built_in
class SimpleEncoder(VisualEncoder):
    """Two convolutions."""

    smallest_side, floats_per_pixel = 20, 3

    def build_layers(self, channels: int) -> list[nn.Module]:
        return [
            nn.Conv2d(channels, 16, kernel_size=8, stride=4),
            nn.LeakyReLU(),
            nn.Conv2d(16, 32, kernel_size=4, stride=2),
            nn.LeakyReLU(),
        ]


@built_in
class NatureEncoder(VisualEncoder):
    """The three convolutions of Mnih et al. (2015)."""

    smallest_side, floats_per_pixel = 36, 8

    def build_layers(self, channels: int) -> list[nn.Module]:
        return [
            nn.Conv2d(channels, 32, kernel_size=8, stride=4),
            nn.LeakyReLU(),
            nn.Conv2d(32, 64, kernel_size=4, stride=2),
            nn.LeakyReLU(),
            nn.Conv2d(64, 64, kernel_size=3),
            nn.LeakyReLU(),
        ]


@built_in
class Match3Encoder(VisualEncoder):
    """Two small convolutions without a stride, for the grid of a board game."""

    smallest_side, floats_per_pixel = 5, 358

    def build_layers(self, channels: int) -> list[nn.Module]:
        return [
            nn.Conv2d(channels, 35, kernel_size=3),
            nn.LeakyReLU(),
            nn.Conv2d(35, 144, kernel_size=3),
            nn.LeakyReLU(),
        ]


@built_in
class FullyConnectedEncoder(VisualEncoder):
    """Gives the pixels straight to the dense layer."""

    smallest_side, floats_per_pixel = 1, 0

    def build_layers(self, channels: int) -> list[nn.Module]:
        return []


@built_in
class ResNetEncoder(VisualEncoder):
    """The residual network of IMPALA (Espeholt et al., 2018)."""

    smallest_side, floats_per_pixel = 15, 80
    negative_slope, prefers_channels_last = 0.0, True

    def build_layers(self, channels: int) -> list[nn.Module]:
        layers: list[nn.Module] = []
        for outputs in (16, 32, 32):
            layers += [nn.Conv2d(channels, outputs, 3, padding=1), nn.MaxPool2d(3, 2)]
            layers += [ResidualBlock(outputs), ResidualBlock(outputs)]
            channels = outputs
        return [*layers, nn.SiLU()]


@built_in
class ResidualBlock(nn.Module):
    """Two convolutions whose result is added to their input."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        first, second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
        self.layers = nn.Sequential(nn.SiLU(), first, nn.SiLU(), second)

    def forward(self, images: Tensor) -> Tensor:
        change: Tensor = self.layers(images)
        return images + change

    def to_onnx(self, graph: Graph, images: str) -> str:
        return graph.op("Add", images, graph.add(self.layers, images))


def as_floats(values: Tensor) -> Tensor:
    """Frames stay bytes until they are used, which keeps buffers a quarter of the size."""
    return values.float().div_(255) if values.dtype == torch.uint8 else values
