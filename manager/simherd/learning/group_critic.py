"""POCA's critic: attention over the members of a group, however many there are."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from mlagents_envs.base_env import BehaviorSpec
from torch import Tensor
from torch.nn import functional

from simherd.learning import attention
from simherd.learning.actions import flat_action_size
from simherd.learning.layers import DenseStack, joined
from simherd.learning.memory import Memory
from simherd.learning.networks import Senses, ValueHeads
from simherd.settings import NetworkSettings


class Mates(NamedTuple):
    present: Tensor
    """[rows, most mates]. The other fields have one entry for each True, in its order."""
    observations: list[Tensor]
    actions: Tensor


class GroupBody(Senses):
    def __init__(
        self, spec: BehaviorSpec, settings: NetworkSettings, generator: torch.Generator
    ) -> None:
        super().__init__(spec, settings, generator)
        width, sensed = settings.hidden_units, self.sensed_size
        self.seeing = attention.embedding(sensed, width, generator)
        actions = flat_action_size(spec.action_spec)
        self.acting = attention.embedding(sensed + actions, width, generator)
        self.members = attention.SelfAttention(width, generator)
        depth, gain = max(settings.num_layers, 1), attention.small_gain(width)
        self.stack = DenseStack(width, width, depth, generator, gain)
        memory = settings.memory
        self.memory = Memory(width, memory.memory_size, generator) if memory else None
        self.size = self.memory.units if self.memory else width

    def forward(self, inputs: Sequence[Tensor], mates: Mates) -> Tensor:
        """[2, rows, units], before memory: for the value, and for the baseline.

        The value sees what all members observe. The baseline also sees what the others did.
        """
        pairs = zip(inputs, mates.observations, strict=True)
        sensed, _ = self.sense([torch.cat(pair) for pair in pairs])
        rows = len(mates.present)
        seen = functional.silu(self.seeing(sensed))
        acted = functional.silu(self.acting(joined([sensed[rows:], mates.actions])))
        # Each member's row in `seen`. An absent one gets any, which attention then masks.
        places = mates.present.flatten().cumsum(0).view_as(mates.present) + (rows - 1)
        own = torch.arange(rows, device=places.device)[:, None]
        for_value, for_baseline = joined([own, places]), joined([own, places + len(acted)])
        present = functional.pad(mates.present, (1, 0), value=True).repeat(2, 1)
        places = torch.cat([for_value, for_baseline])
        mixed = self.members.attend(torch.cat([seen, acted]), present, places)
        return self.stack.forward(mixed).view(2, rows, -1)


class GroupCritic(ValueHeads):
    most_members: Tensor

    def __init__(
        self,
        spec: BehaviorSpec,
        settings: NetworkSettings,
        signals: Iterable[str],
        generator: torch.Generator,
    ) -> None:
        body = GroupBody(spec, settings, generator)
        super().__init__(body.size + 1, signals, generator)
        self.body = body
        self.register_buffer("most_members", torch.ones(()))

    def note_group_sizes(self, present: Tensor) -> None:
        self.most_members.copy_(self.most_members.maximum(1 + present.sum(1).max()))

    def forward(self, hidden: Tensor, present: Tensor, memory: Tensor | None) -> Tensor:
        """From either half of the body's output to [rows, reward signals]."""
        if self.body.memory:
            assert memory is not None
            hidden, _ = self.body.memory(hidden, memory)
        fullness = 2 * (1 + present.sum(1, keepdim=True)) / self.most_members - 1
        return self.estimate(joined([hidden, fullness]))
