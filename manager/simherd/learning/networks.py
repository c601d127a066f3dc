"""The actor and the critic: two networks of one size, each a body and a head."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from mlagents_envs.base_env import BehaviorSpec
from torch import Tensor, nn

from simherd.learning.actions import ActionHead
from simherd.learning.layers import DenseStack, xavier_dense
from simherd.learning.normalizer import Normalizer
from simherd.settings import NetworkSettings


class Body(nn.Module):
    """From normalized observations to hidden units."""

    def __init__(
        self, spec: BehaviorSpec, settings: NetworkSettings, generator: torch.Generator
    ) -> None:
        super().__init__()
        inputs = sum(sensor.shape[0] for sensor in spec.observation_specs)
        self.stack = DenseStack(inputs, settings.hidden_units, settings.num_layers, generator)
        self.size = settings.hidden_units

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        return self.stack.forward(inputs[0] if len(inputs) == 1 else torch.cat(list(inputs), 1))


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
        self,
        spec: BehaviorSpec,
        settings: NetworkSettings,
        signals: Sequence[str],
        generator: torch.Generator,
    ) -> None:
        super().__init__()
        self.body = Body(spec, settings, generator)
        self.heads = nn.ModuleDict(
            {signal: xavier_dense(self.body.size, 1, generator) for signal in signals}
        )

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        """[rows, reward signals]."""
        hidden = self.body(inputs)
        values: list[Tensor] = [head(hidden) for head in self.heads.values()]
        return values[0] if len(values) == 1 else torch.cat(values, 1)
