"""The actor and the critic. Each is a body, followed by action heads or value heads."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import torch
from mlagents_envs.base_env import BehaviorSpec
from torch import Tensor, nn

from simherd.networks.action_heads import ActionHead
from simherd.networks.body import Body
from simherd.networks.layers import Dense, WithBackward, built_in, concat, xavier_dense
from simherd.networks.normalizer import Normalizer
from simherd.networks.sampling import ActionNoise, Samples
from simherd.registries import signal_key
from simherd.settings.behavior import NetworkSettings

if TYPE_CHECKING:
    from simherd.networks.export import Graph


@built_in
class Actor(nn.Module):
    """The policy's network, from raw observations to actions. This is what is exported."""

    def __init__(
        self,
        spec: BehaviorSpec,
        settings: NetworkSettings,
        generator: torch.Generator,
        squashed: bool = False,
        greedy: bool = False,
    ) -> None:
        super().__init__()
        self.spec = spec
        self.normalizer = Normalizer(spec.observation_specs, settings.normalize, is_exported=True)
        self.body = Body(spec, settings, generator)
        self.head = ActionHead(self.body.size, spec.action_spec, squashed, generator, greedy)

    def forward(
        self,
        observations: Sequence[Tensor],
        action_mask: Tensor,
        memory: Tensor | None,
        noise: ActionNoise,
    ) -> tuple[Samples[Tensor], Tensor | None]:
        """Returns one step's actions, and the memory after it."""
        hidden, memory = self.body(self.normalizer(observations), memory)
        return self.head(hidden, action_mask, noise), memory

    def to_onnx(self, graph: Graph) -> None:
        """Unity does no processing of its own, so normalizing and sampling are in the graph too."""
        graph.format_outputs(self.body.memory_size)
        observations = {}
        for index, sensor in enumerate(self.spec.observation_specs):
            name = graph.input(f"obs_{index}", *sensor.shape)
            if 0 not in sensor.shape:
                observations[index] = name
        graph.add(self.head, graph.add(self.body, graph.add(self.normalizer, observations)))


class ValueHeads(nn.Module):
    """One dense layer for each reward signal, which estimates that signal's value."""

    def __init__(
        self, size: int, signals: Iterable[str], generator: torch.Generator, outputs: int = 1
    ) -> None:
        super().__init__()
        self.heads = nn.ModuleDict(
            {signal_key(signal): xavier_dense(size, outputs, generator) for signal in signals}
        )

    def estimate(self, hidden: Tensor) -> Tensor:
        """Returns [rows, reward signals x outputs]."""
        return concat([head.forward(hidden) for head in self.heads.values()])

    def heads_to_backprop(self) -> Callable[[Tensor], WithBackward]:
        """The form of `estimate` with written-out gradients."""
        heads = [head.to_backprop() for head in self.heads.values() if isinstance(head, Dense)]

        def forward(hidden: Tensor) -> WithBackward:
            def backward(grad: Tensor, to_inputs: bool = False) -> Tensor:
                grads = [grad] if len(heads) == 1 else grad.chunk(len(heads), 1)
                for head, own in zip(heads, () if to_inputs else grads, strict=False):
                    head.write_parameter_grads(hidden, own)
                to_hidden = heads[0].to_inputs(grads[0])
                for head, own in zip(heads[1:], grads[1:], strict=True):
                    to_hidden += head.to_inputs(own)
                return to_hidden

            return concat([head.forward(hidden) for head in heads]), backward

        return forward


@built_in
class Critic(ValueHeads):
    """Estimates the value of normalized observations, or their Q values if it also gets actions."""

    def __init__(
        self,
        body: Body | None,
        size: int,
        signals: Iterable[str],
        generator: torch.Generator,
        outputs: int = 1,
    ) -> None:
        """With `shared_critic` it has no body, and `estimate` gets the actor's hidden units."""
        super().__init__(size, signals, generator, outputs)
        self.body = body

    def forward(
        self, inputs: Sequence[Tensor], memory: Tensor | None, extra: Tensor | None = None
    ) -> Tensor:
        assert self.body
        hidden, _ = self.body(inputs, memory, extra)
        return self.estimate(hidden)

    def to_backprop(self) -> Callable[[Sequence[Tensor]], WithBackward]:
        """Any extra inputs go at the end of the list."""
        assert self.body
        body, heads = self.body.to_backprop(), self.heads_to_backprop()

        def forward(inputs: Sequence[Tensor]) -> WithBackward:
            hidden, body_backward = body(inputs)
            values, heads_backward = heads(hidden)

            def backward(grad: Tensor, to_inputs: bool = False) -> Tensor:
                return body_backward(heads_backward(grad, to_inputs), to_inputs)

            return values, backward

        return forward
