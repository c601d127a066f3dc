"""POCA's critic, which attends to all members of a group."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import torch
from mlagents_envs.base_env import BehaviorSpec
from torch import Tensor
from torch.nn import functional

from simherd.networks import attention
from simherd.networks.action_heads import flat_action_size
from simherd.networks.actor_critic import ValueHeads
from simherd.networks.body import ObservationEncoder
from simherd.networks.layers import (
    Dense,
    WithBackward,
    built_in,
    concat,
    stack_for,
    swish_with_slope,
)
from simherd.networks.memory import Memory
from simherd.rollouts.buffer import Mates
from simherd.settings.behavior import NetworkSettings


@built_in
class GroupBody(ObservationEncoder):
    """The body of POCA's critic: attention over the members of a group, however many there are."""

    def __init__(
        self, spec: BehaviorSpec, settings: NetworkSettings, generator: torch.Generator
    ) -> None:
        super().__init__(spec, settings, generator)
        self._action_spec = spec.action_spec
        width, size = settings.widths[0], self.encoded_size
        self.observation_embedding = attention.embedding(size, width, generator)
        size += flat_action_size(spec.action_spec)
        self.observation_action_embedding = attention.embedding(size, width, generator)
        self.member_attention = attention.SelfAttention(width, generator)
        self.stack = stack_for(
            settings, width, settings.widths, generator, attention.small_gain(width)
        )
        width, memory = self.stack.size, settings.memory
        self.memory = Memory(width, memory.memory_size, generator) if memory else None
        self.size = self.memory.units if self.memory else width

    def forward(self, inputs: Sequence[Tensor], mates: Mates) -> Tensor:
        """Returns [2, rows, units] before memory: one half for the value, one for the baseline.

        The value sees what all members observe. The baseline also sees what the others did.
        """
        encoded, with_actions = self._encode_members(inputs, mates)
        observed = self.observation_embedding(encoded)
        acted = self.observation_action_embedding(with_actions)
        embedded = functional.silu(torch.cat([observed, acted]))
        hidden: Tensor = self.stack(self.member_attention.attend(embedded, *_member_rows(mates)))
        return hidden.view(2, len(mates.present), -1)

    def to_backprop(self) -> Callable[[Sequence[Tensor], Mates], WithBackward]:
        """Only for vector observations. The two halves of its output lie end to end."""
        observe = self.observation_embedding.to_backprop()
        act = self.observation_action_embedding.to_backprop()
        attend, stack = self.member_attention.to_backprop(), self.stack.to_backprop(is_first=False)

        def forward(inputs: Sequence[Tensor], mates: Mates) -> WithBackward:
            encoded, with_actions = self._encode_members(inputs, mates)
            both = torch.cat([observe.forward(encoded), act.forward(with_actions)])
            embedded, slope = swish_with_slope(both)
            mixed, attention_backward = attend(embedded, *_member_rows(mates))
            hidden, stack_backward = stack(mixed)

            def backward(grad: Tensor, to_inputs: bool = False) -> Tensor:
                grad = attention_backward(stack_backward(grad)).mul_(slope)
                observe.write_parameter_grads(encoded, grad[: len(encoded)])
                act.write_parameter_grads(with_actions, grad[len(encoded) :])
                return grad

            return hidden, backward

        return forward

    def _encode_members(self, inputs: Sequence[Tensor], mates: Mates) -> tuple[Tensor, Tensor]:
        """Returns what the rows and then their mates observe, and the mates' with their actions."""
        pairs = zip(inputs, mates.observations, strict=True)
        encoded, _ = self.encode([torch.cat(pair) for pair in pairs])
        of_mates = encoded[len(mates.present) :]
        return encoded, concat([of_mates, mates.flat_actions(self._action_spec)])

    def input_layers(self) -> list[tuple[Dense, Iterable[int]]]:
        return [
            (self.observation_embedding, self.fixed_sizes),
            (self.observation_action_embedding, self.fixed_sizes),
            *super().input_layers(),
        ]


@built_in
class GroupCritic(ValueHeads):
    """Estimates a group's value, or an agent's baseline, from that half of its body's output."""

    max_group_size: Tensor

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
        self.register_buffer("max_group_size", torch.ones(()))

    def note_group_sizes(self, present: Tensor) -> None:
        self.max_group_size.copy_(self.max_group_size.maximum(1 + present.sum(1).max()))

    def forward(self, hidden: Tensor, present: Tensor, memory: Tensor | None) -> Tensor:
        """Returns [rows, reward signals]."""
        if self.body.memory:
            hidden, _ = self.body.memory(hidden, memory)
        return self.estimate(self._with_group_size(hidden, present))

    def to_backprop(self) -> Callable[[Sequence[Tensor], Mates], WithBackward]:
        """The function gives the values, followed by the baselines. There must be no memory."""
        body, heads = self.body.to_backprop(), self.heads_to_backprop()

        def forward(inputs: Sequence[Tensor], mates: Mates) -> WithBackward:
            hidden, body_backward = body(inputs, mates)
            both, heads_backward = heads(self._with_group_size(hidden, mates.present.repeat(2, 1)))

            def backward(grad: Tensor, to_inputs: bool = False) -> Tensor:
                return body_backward(heads_backward(grad)[:, :-1].contiguous())

            return both, backward

        return forward

    def _with_group_size(self, hidden: Tensor, present: Tensor) -> Tensor:
        return concat([hidden, 2 * (1 + present.sum(1, keepdim=True)) / self.max_group_size - 1])


def _member_rows(mates: Mates) -> tuple[Tensor, Tensor]:
    """Returns who is present in each group, and each one's embedded row: [2 x rows, members].

    An absent member gets any row, which attention then masks.
    """
    rows, present = len(mates.present), mates.present
    others = present.flatten().cumsum(0).view_as(present) + (rows - 1)
    own = torch.arange(rows, device=others.device)[:, None]
    indices = torch.cat([concat([own, others]), concat([own, others + len(mates.continuous)])])
    return functional.pad(present, (1, 0), value=True).repeat(2, 1), indices
