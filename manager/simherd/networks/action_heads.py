"""The policy's last layer: a Gaussian for continuous actions, and a softmax for each branch.

In an `action_mask`, True marks an action that is not available, as in ML-Agents' Python API.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from mlagents_envs.base_env import ActionSpec
from torch import Tensor, nn
from torch.nn import functional

from simherd.networks.categoricals import EpsilonGreedy, MultiCategorical
from simherd.networks.gaussians import Gaussian, SquashedGaussian
from simherd.networks.layers import (
    NumPyDense,
    as_array,
    built_in,
    concat,
)
from simherd.networks.sampling import (
    ActionEvaluation,
    ActionNoise,
    LogProbsWithBackward,
    NonFiniteOutputs,
    Samples,
)
from simherd.specs import Array, is_finite

if TYPE_CHECKING:
    from simherd.networks.export import Graph


@built_in
class ActionHead(nn.Module):
    """Turns hidden units into continuous actions, discrete ones, or both."""

    def __init__(
        self,
        inputs: int,
        spec: ActionSpec,
        squashed: bool,
        generator: torch.Generator,
        greedy: bool = False,
    ) -> None:
        super().__init__()
        size, branches = spec.continuous_size, tuple(spec.discrete_branches)
        kind: type[Gaussian | SquashedGaussian] = SquashedGaussian if squashed else Gaussian
        self.continuous = kind(inputs, size, generator) if size else None
        choice = EpsilonGreedy if greedy else MultiCategorical
        self.discrete = choice(inputs, branches, generator) if branches else None
        self.scale = kind.scale

    def forward(self, hidden: Tensor, action_mask: Tensor, noise: ActionNoise) -> Samples[Tensor]:
        return (
            self.continuous.act(hidden, noise) if self.continuous else None,
            self.discrete.act(hidden, action_mask, noise) if self.discrete else None,
        )

    def evaluate_actions(
        self, hidden: Tensor, action_mask: Tensor, continuous: Tensor, discrete: Tensor
    ) -> ActionEvaluation:
        parts = []
        if self.continuous:
            assert isinstance(self.continuous, Gaussian)
            parts.append(self.continuous.evaluate_actions(hidden, continuous))
        if self.discrete:
            parts.append(self.discrete.evaluate_actions(hidden, action_mask, discrete))
        log_probs, entropies = zip(*parts, strict=True)
        return ActionEvaluation(concat(log_probs), torch.stack(entropies).sum(0))

    def to_backprop(self) -> Callable[[Tensor, Tensor, Tensor, Tensor], LogProbsWithBackward]:
        """The function takes the arguments of `evaluate_actions`."""
        gaussian = self.continuous.to_backprop() if isinstance(self.continuous, Gaussian) else None
        categorical = self.discrete.to_backprop() if self.discrete else None

        def forward(
            hidden: Tensor, action_mask: Tensor, continuous: Tensor, discrete: Tensor
        ) -> LogProbsWithBackward:
            parts = [gaussian(hidden, continuous)] if gaussian else []
            parts += [categorical(hidden, action_mask, discrete)] if categorical else []
            if len(parts) == 1:
                return parts[0]
            (of_continuous, continuous_backward), (of_discrete, discrete_backward) = parts

            def backward(grad: Tensor, entropy_weight: float) -> Tensor:
                size = continuous.shape[1]
                to_hidden = continuous_backward(grad[:, :size], entropy_weight)
                return to_hidden.add_(discrete_backward(grad[:, size:], entropy_weight))

            return concat([of_continuous, of_discrete]), backward

        return forward

    def to_numpy(self) -> Callable[[Array, Array, ActionNoise], Samples[Array]]:
        continuous = self.continuous.to_numpy() if self.continuous else None
        discrete = self.discrete.to_numpy() if self.discrete else None
        layers = self.continuous.dense_layers() if self.continuous else []
        split = sum(len(layer.bias) for layer in layers)
        layers += self.discrete.dense_layers() if self.discrete else []
        all_layers = NumPyDense(
            as_array(torch.cat([layer.weight for layer in layers])),
            as_array(torch.cat([layer.bias for layer in layers])),
        )

        def forward(hidden: Array, action_mask: Array, noise: ActionNoise) -> Samples[Array]:
            outputs = all_layers(hidden)
            if not is_finite(outputs):
                raise NonFiniteOutputs
            return (
                continuous(outputs[:, :split], noise) if continuous else None,
                discrete(outputs[:, split:], action_mask, noise) if discrete else None,
            )

        return forward

    def to_onnx(self, graph: Graph, hidden: str) -> None:
        for part in self.children():
            graph.add(part, hidden)


def flat_action_size(spec: ActionSpec) -> int:
    return spec.continuous_size + sum(spec.discrete_branches)


def flat_actions(continuous: Tensor, discrete: Tensor, sizes: Sequence[int]) -> Tensor:
    """Returns actions as a network's input, in which each branch is one-hot."""
    one_hots = [functional.one_hot(discrete[:, index], size) for index, size in enumerate(sizes)]
    return torch.cat([continuous, *one_hots], 1)
