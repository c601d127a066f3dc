"""The part of a network that turns observations into hidden units."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from mlagents_envs.base_env import BehaviorSpec, ObservationType
from torch import Tensor, nn

from simherd.networks import attention
from simherd.networks.custom_encoder import CustomEncoder
from simherd.networks.layers import (
    Dense,
    HyperLayer,
    WithBackward,
    built_in,
    concat,
    is_plain_swish,
    stack_for,
)
from simherd.networks.memory import Memory
from simherd.registries import VISUAL_ENCODERS
from simherd.settings.behavior import NetworkSettings
from simherd.specs import Array

if TYPE_CHECKING:
    from simherd.networks.export import Graph


class ObservationEncoder(nn.Module):
    """Joins the normalized observations of all sensors into one vector.

    Vectors and encoded images come in the order of their sensors, and the attention over any
    entities comes last. A user's `encoder` takes the place of all that.
    """

    def __init__(
        self, spec: BehaviorSpec, settings: NetworkSettings, generator: torch.Generator
    ) -> None:
        super().__init__()
        width, sensors = settings.widths[0], dict(enumerate(spec.observation_specs))
        shapes = {index: each.shape for index, each in sensors.items() if 0 not in each.shape}
        self.custom = None
        if settings.encoder:
            self.custom = CustomEncoder(spec.observation_specs, settings, generator)
            shapes = {index: shape for index, shape in shapes.items() if len(shape) == 1}
        self.cameras = nn.ModuleDict(
            {
                str(index): VISUAL_ENCODERS[settings.vis_encode_type](shape, width, generator)
                for index, shape in shapes.items()
                if len(shape) == 3
            }
        )
        self.entity_shapes = {index: shape for index, shape in shapes.items() if len(shape) == 2}
        self.fixed_sizes = {
            index: width if len(shape) == 3 else shape[0]
            for index, shape in shapes.items()
            if index not in self.entity_shapes
        }
        """The size of each vector and of each encoded image, by sensor."""
        self.encoded_size = width if self.custom else sum(self.fixed_sizes.values())
        self.attention = None
        if self.entity_shapes:
            sizes = {index: size for index, (_, size) in self.entity_shapes.items()}
            self.attention = attention.EntityAttention(self.encoded_size, sizes, generator)
            self.encoded_size += attention.SIZE

    def encode(self, inputs: Sequence[Tensor]) -> tuple[Tensor, dict[int, Tensor]]:
        """Returns the whole vector, and the part of each sensor with a fixed size."""
        by_sensor = {
            index: self.cameras[str(index)](inputs[index])
            if inputs[index].ndim == 4
            else inputs[index]
            for index in self.fixed_sizes
        }
        if self.custom:
            return self.custom(inputs), by_sensor
        parts = list(by_sensor.values())
        if self.attention:
            own = concat(parts) if parts else None
            parts.append(self.attention(own, [inputs[index] for index in self.entity_shapes]))
        return concat(parts), by_sensor

    def encode_to_onnx(self, graph: Graph, inputs: Mapping[int, str]) -> tuple[str, dict[int, str]]:
        by_sensor = {
            index: graph.add(self.cameras[str(index)], inputs[index])
            if str(index) in self.cameras
            else inputs[index]
            for index in self.fixed_sizes
        }
        if self.custom:
            return graph.add(self.custom, inputs), by_sensor
        parts = list(by_sensor.values())
        if self.attention:
            own = graph.concat(parts) if parts else None
            entities = [(inputs[index], count) for index, (count, _) in self.entity_shapes.items()]
            parts.append(graph.add(self.attention, own, entities))
        return graph.concat(parts), by_sensor

    def input_layers(self) -> list[tuple[Dense, Iterable[int]]]:
        """Returns each layer whose first inputs are sensors of a fixed size, with those sensors."""
        own = self.attention and self.attention.own
        return [(own, self.fixed_sizes)] if isinstance(own, Dense) else []


@built_in
class Body(ObservationEncoder):
    """The encoded observations, then dense layers, and then memory if there is any.

    If some sensors are goals, the last dense layer takes its weights from them.
    """

    def __init__(
        self,
        spec: BehaviorSpec,
        settings: NetworkSettings,
        generator: torch.Generator,
        extra_inputs: int = 0,
    ) -> None:
        """`extra_inputs`, such as actions, join the observations ahead of the dense layers."""
        super().__init__(spec, settings, generator)
        widths, inputs = settings.widths, self.encoded_size + extra_inputs
        self.goal_sensors = [i for i in _goal_sensors(spec, settings) if i in self.fixed_sizes]
        if self.goal_sensors or (self.custom and not settings.num_layers and not extra_inputs):
            widths = widths[:-1]
        self.stack = stack_for(settings, inputs, widths, generator)
        self.goal_layer = None
        if self.goal_sensors:
            goal_size = sum(self.fixed_sizes[index] for index in self.goal_sensors)
            self.goal_layer = HyperLayer(self.stack.size, goal_size, settings, generator)
        width = settings.widths[-1]
        self.memory_size = settings.memory.memory_size if settings.memory else 0
        self.memory = Memory(width, self.memory_size, generator) if self.memory_size else None
        self.size = self.memory.units if self.memory else width
        self.is_dense = is_dense(spec, settings)
        """Whether it is a plain stack. Only then has it a NumPy form and written-out gradients."""

    def forward(
        self, inputs: Sequence[Tensor], memory: Tensor | None = None, extra: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the hidden units, and the memory after each sequence.

        With memory the rows are equally long sequences, and `memory` has the start of each.
        """
        hidden = self.before_memory(inputs, extra)
        return self.memory(hidden, memory) if self.memory else (hidden, None)

    def before_memory(self, inputs: Sequence[Tensor], extra: Tensor | None = None) -> Tensor:
        encoded, by_sensor = self.encode(inputs)
        hidden: Tensor = self.stack(encoded if extra is None else concat([encoded, extra]))
        if self.goal_layer:
            hidden = self.goal_layer(hidden, concat([by_sensor[i] for i in self.goal_sensors]))
        return hidden

    def to_backprop(self) -> Callable[[Sequence[Tensor]], WithBackward]:
        assert self.is_dense
        stack = self.stack.to_backprop()
        return lambda inputs: stack(concat(inputs))

    def to_numpy(self) -> Callable[[Sequence[Array]], Array]:
        assert self.is_dense
        stack = self.stack.to_numpy()
        return lambda inputs: stack(inputs[0] if len(inputs) == 1 else np.concatenate(inputs, 1))

    def to_onnx(self, graph: Graph, inputs: Mapping[int, str]) -> str:
        encoded, by_sensor = self.encode_to_onnx(graph, inputs)
        hidden = graph.add(self.stack, encoded)
        if self.goal_layer:
            goal = graph.concat([by_sensor[index] for index in self.goal_sensors])
            hidden = graph.add(self.goal_layer, hidden, goal)
        return graph.add(self.memory, hidden) if self.memory else hidden

    def input_layers(self) -> list[tuple[Dense, Iterable[int]]]:
        if not self.stack.dense:  # The first layer's weights are themselves made from a goal.
            return []
        layers: list[tuple[Dense, Iterable[int]]] = [(self.stack.dense[0], self.fixed_sizes)]
        if self.goal_layer:
            layers.append((self.goal_layer.stack.dense[0], self.goal_sensors))
        return layers + super().input_layers()


def is_dense(spec: BehaviorSpec, settings: NetworkSettings) -> bool:
    """Whether these make a `Body` that is only a stack of dense layers with Swish."""
    only_vectors = all(len(sensor.shape) == 1 for sensor in spec.observation_specs)
    has_more = settings.encoder or settings.memory or _goal_sensors(spec, settings)
    return only_vectors and is_plain_swish(settings) and not has_more


def _goal_sensors(spec: BehaviorSpec, settings: NetworkSettings) -> list[int]:
    return [
        index
        for index, sensor in enumerate(spec.observation_specs)
        if sensor.observation_type is ObservationType.GOAL_SIGNAL and 0 not in sensor.shape
        if settings.goal_conditioning_type == "hyper"
    ]
