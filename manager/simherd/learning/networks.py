"""The actor and the critic: each a body and a head, or with `shared_critic`, one body for both."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from mlagents_envs.base_env import BehaviorSpec, ObservationType
from torch import Tensor, nn

from simherd.learning import attention
from simherd.learning.actions import ActionHead
from simherd.learning.cameras import CameraEncoder
from simherd.learning.goals import GoalLayer
from simherd.learning.layers import DenseStack, xavier_dense
from simherd.learning.memory import Memory
from simherd.learning.normalizer import Normalizer
from simherd.settings import NetworkSettings


class Body(nn.Module):
    """From normalized observations to hidden units.

    Vectors and encoded images are joined in the order of their sensors, with the attention over
    any entities last. Dense layers follow, of which the last may depend on goals, and then memory.
    """

    def __init__(
        self, spec: BehaviorSpec, settings: NetworkSettings, generator: torch.Generator
    ) -> None:
        super().__init__()
        width, sensors = settings.hidden_units, dict(enumerate(spec.observation_specs))
        self.cameras = nn.ModuleDict(
            {
                str(index): CameraEncoder(settings.vis_encode_type, sensor.shape, width, generator)
                for index, sensor in sensors.items()
                if len(sensor.shape) == 3
            }
        )
        entity_sizes = {i: each.shape[1] for i, each in sensors.items() if len(each.shape) == 2}
        sizes = {
            index: width if len(sensor.shape) == 3 else sensor.shape[0]
            for index, sensor in sensors.items()
            if index not in entity_sizes
        }
        self.fixed_sensors, self.entity_sensors = list(sizes), list(entity_sizes)
        self.goal_sensors = [
            index
            for index, size in sizes.items()
            if sensors[index].observation_type is ObservationType.GOAL_SIGNAL
            if size and settings.goal_conditioning_type == "hyper"
        ]
        inputs = sum(sizes.values())
        self.attention = None
        if entity_sizes:
            self.attention = attention.EntityAttention(inputs, entity_sizes, generator)
            inputs += attention.SIZE

        # ML-Agents builds one layer even for `num_layers: 0`.
        depth = max(settings.num_layers, 1) - bool(self.goal_sensors)
        self.stack = DenseStack(inputs, width, depth, generator)
        self.goal_layer = None
        if self.goal_sensors:
            goal_size = sum(sizes[index] for index in self.goal_sensors)
            self.goal_layer = GoalLayer(width if depth else inputs, width, goal_size, generator)
        self.memory_size = settings.memory.memory_size if settings.memory else 0
        self.memory = Memory(width, self.memory_size, generator) if self.memory_size else None
        self.size = self.memory.units if self.memory else width
        self.is_dense = not (self.cameras or self.attention or self.goal_layer or self.memory)

    def forward(self, inputs: Sequence[Tensor], memory: Tensor | None = None) -> Tensor:
        """With memory, the rows are equally long sequences, and it has the start of each."""
        return self.step(inputs, memory)[0]

    def step(self, inputs: Sequence[Tensor], memory: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Also gives the memory after each sequence."""
        if self.is_dense:
            return self.stack.forward(_joined(inputs)), None
        encoded = {
            index: self.cameras[str(index)](inputs[index])
            if inputs[index].ndim == 4
            else inputs[index]
            for index in self.fixed_sensors
        }
        parts = list(encoded.values())
        if self.attention:
            own = _joined(parts) if parts else None
            parts.append(self.attention(own, [inputs[index] for index in self.entity_sensors]))
        hidden = self.stack(_joined(parts))
        if self.goal_layer:
            hidden = self.goal_layer(hidden, _joined([encoded[i] for i in self.goal_sensors]))
        if self.memory:
            assert memory is not None
            return self.memory.forward(hidden, memory)
        return hidden, None


class Actor(nn.Module):
    """Everything that acting and export need."""

    def __init__(
        self, spec: BehaviorSpec, settings: NetworkSettings, generator: torch.Generator
    ) -> None:
        super().__init__()
        self.spec = spec
        self.normalizer = Normalizer(spec.observation_specs, settings.normalize)
        self.body = Body(spec, settings, generator)
        self.head = ActionHead(self.body.size, spec.action_spec, generator)


class Critic(nn.Module):
    def __init__(
        self, body: Body | None, size: int, signals: Sequence[str], generator: torch.Generator
    ) -> None:
        """Without a body of its own, it reads the actor's hidden units."""
        super().__init__()
        self.body = body
        self.heads = nn.ModuleDict({signal: xavier_dense(size, 1, generator) for signal in signals})

    def forward(self, hidden: Tensor) -> Tensor:
        """[rows, reward signals]."""
        return _joined([head(hidden) for head in self.heads.values()])


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), 1)
