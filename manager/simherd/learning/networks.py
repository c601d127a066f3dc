"""The parts that every algorithm's networks are made of: a body, and an action or value head."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from mlagents_envs.base_env import BehaviorSpec, ObservationType
from torch import Tensor, nn

from simherd.learning import attention
from simherd.learning.actions import ActionHead
from simherd.learning.cameras import CameraEncoder
from simherd.learning.goals import GoalLayer
from simherd.learning.layers import DenseStack, joined, xavier_dense
from simherd.learning.memory import Memory
from simherd.learning.normalizer import Normalizer
from simherd.settings import NetworkSettings


class Senses(nn.Module):
    """From normalized observations to one vector.

    Vectors and encoded images are joined in the order of their sensors, with the attention over
    any entities last.
    """

    def __init__(
        self, spec: BehaviorSpec, settings: NetworkSettings, generator: torch.Generator
    ) -> None:
        super().__init__()
        width, sensors = settings.hidden_units, dict(enumerate(spec.observation_specs))
        shapes = {index: each.shape for index, each in sensors.items() if 0 not in each.shape}
        self.cameras = nn.ModuleDict(
            {
                str(index): CameraEncoder(settings.vis_encode_type, shape, width, generator)
                for index, shape in shapes.items()
                if len(shape) == 3
            }
        )
        entity_sizes = {index: shape[1] for index, shape in shapes.items() if len(shape) == 2}
        self.fixed_sizes = {
            index: width if len(shape) == 3 else shape[0]
            for index, shape in shapes.items()
            if index not in entity_sizes
        }
        self.entity_sensors = list(entity_sizes)
        self.sensed_size = sum(self.fixed_sizes.values())
        self.attention = None
        if entity_sizes:
            self.attention = attention.EntityAttention(self.sensed_size, entity_sizes, generator)
            self.sensed_size += attention.SIZE

    def sense(self, inputs: Sequence[Tensor]) -> tuple[Tensor, dict[int, Tensor]]:
        """Also gives the part of each sensor with a fixed size."""
        encoded = {
            index: self.cameras[str(index)](inputs[index])
            if inputs[index].ndim == 4
            else inputs[index]
            for index in self.fixed_sizes
        }
        parts = list(encoded.values())
        if self.attention:
            own = joined(parts) if parts else None
            parts.append(self.attention(own, [inputs[index] for index in self.entity_sensors]))
        return joined(parts), encoded


class Body(Senses):
    """The senses, then dense layers of which the last may depend on goals, and then memory."""

    def __init__(
        self,
        spec: BehaviorSpec,
        settings: NetworkSettings,
        generator: torch.Generator,
        extra_inputs: int = 0,
    ) -> None:
        """`extra_inputs`, such as actions, join the senses ahead of the dense layers."""
        super().__init__(spec, settings, generator)
        width, inputs = settings.hidden_units, self.sensed_size + extra_inputs
        self.goal_sensors = [
            index
            for index in self.fixed_sizes
            if spec.observation_specs[index].observation_type is ObservationType.GOAL_SIGNAL
            if settings.goal_conditioning_type == "hyper"
        ]
        # ML-Agents builds one layer even for `num_layers: 0`.
        depth = max(settings.num_layers, 1) - bool(self.goal_sensors)
        self.stack = DenseStack(inputs, width, depth, generator)
        self.goal_layer = None
        if self.goal_sensors:
            goal_size = sum(self.fixed_sizes[index] for index in self.goal_sensors)
            self.goal_layer = GoalLayer(width if depth else inputs, width, goal_size, generator)
        self.memory_size = settings.memory.memory_size if settings.memory else 0
        self.memory = Memory(width, self.memory_size, generator) if self.memory_size else None
        self.size = self.memory.units if self.memory else width
        only_vectors = all(len(sensor.shape) == 1 for sensor in spec.observation_specs)
        self.is_dense = only_vectors and not (self.goal_layer or self.memory or extra_inputs)

    def forward(
        self, inputs: Sequence[Tensor], memory: Tensor | None = None, extra: Tensor | None = None
    ) -> Tensor:
        """With memory, the rows are equally long sequences, and it has the start of each."""
        return self.step(inputs, memory, extra)[0]

    def step(
        self, inputs: Sequence[Tensor], memory: Tensor | None, extra: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Also gives the memory after each sequence."""
        if self.is_dense:
            return self.stack.forward(joined(inputs)), None
        hidden = self.before_memory(inputs, extra)
        if self.memory:
            assert memory is not None
            return self.memory.forward(hidden, memory)
        return hidden, None

    def before_memory(self, inputs: Sequence[Tensor], extra: Tensor | None = None) -> Tensor:
        sensed, parts = self.sense(inputs)
        hidden = self.stack.forward(sensed if extra is None else joined([sensed, extra]))
        if self.goal_layer:
            return self.goal_layer.forward(hidden, joined([parts[i] for i in self.goal_sensors]))
        return hidden


class Actor(nn.Module):
    """Everything that acting and export need."""

    def __init__(
        self,
        spec: BehaviorSpec,
        settings: NetworkSettings,
        generator: torch.Generator,
        squashed: bool = False,
    ) -> None:
        super().__init__()
        self.spec = spec
        self.normalizer = Normalizer(spec.observation_specs, settings.normalize, is_exported=True)
        self.body = Body(spec, settings, generator)
        self.head = ActionHead(self.body.size, spec.action_spec, squashed, generator)


class ValueHeads(nn.Module):
    def __init__(
        self, size: int, signals: Iterable[str], generator: torch.Generator, outputs: int = 1
    ) -> None:
        super().__init__()
        heads = {signal: xavier_dense(size, outputs, generator) for signal in signals}
        self.heads, self.dense_heads = nn.ModuleDict(heads), list(heads.values())

    def estimate(self, hidden: Tensor) -> Tensor:
        """[rows, reward signals x outputs]."""
        return joined([head.forward(hidden) for head in self.dense_heads])


class Critic(ValueHeads):
    def __init__(
        self,
        body: Body | None,
        size: int,
        signals: Iterable[str],
        generator: torch.Generator,
        outputs: int = 1,
    ) -> None:
        """With `shared_critic` it has no body, and its heads read the actor's hidden units."""
        super().__init__(size, signals, generator, outputs)
        self.body = body

    def forward(
        self, inputs: Sequence[Tensor], memory: Tensor | None, extra: Tensor | None = None
    ) -> Tensor:
        assert self.body
        return self.estimate(self.body.forward(inputs, memory, extra))
