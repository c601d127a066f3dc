"""The distributions of continuous actions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from simherd.networks.action_outputs import (
    add_continuous_outputs,
)
from simherd.networks.layers import (
    Dense,
    as_array,
    built_in,
    clip,
    noise_like,
    normal_dense,
    with_grad,
)
from simherd.networks.sampling import (
    ActionEvaluation,
    ActionNoise,
    LogProbsWithBackward,
    Sample,
    require_finite,
)
from simherd.specs import Array

if TYPE_CHECKING:
    from simherd.networks.export import Graph

ACTION_RANGE = 3.0
"""The simulator gets clip(a, -3, 3) / 3; learning uses the raw sample."""
_LEAST_LOG_STD, _MOST_LOG_STD = -20.0, 2.0
_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)

SampleWithBackward = tuple[Tensor, Tensor, Callable[[Tensor, Tensor], Tensor]]
"""Sampled actions, their log-probability, and a function that writes out the head's gradients.

That takes the loss's gradient at the two, and returns the gradient at the hidden units.
"""


@built_in
class Gaussian(nn.Module):
    """Continuous actions, with a standard deviation that is the same in every state."""

    scale = ACTION_RANGE
    """The ratio of the actions that are learned from to those that the simulator gets."""

    def __init__(self, inputs: int, size: int, generator: torch.Generator) -> None:
        super().__init__()
        self.mean = normal_dense(inputs, size, generator, gain=0.2)
        self.log_std = nn.Parameter(torch.zeros(size))

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the mean, and the logarithm of the standard deviation."""
        return self.mean(hidden), self.log_std

    def evaluate_actions(self, hidden: Tensor, actions: Tensor) -> ActionEvaluation:
        mean, log_std = self(hidden)
        noise = (actions - mean) / log_std.exp()
        log_norm = log_std + _HALF_LOG_2PI
        entropy = (log_norm.mean(-1) + 0.5).expand(len(noise))
        return ActionEvaluation(-0.5 * noise**2 - log_norm, entropy)

    def rsample(self, hidden: Tensor, generator: torch.Generator) -> Tensor:
        """Returns a sample through which gradients flow."""
        mean, log_std = self(hidden)
        return torch.add(mean, noise_like(mean, generator) * log_std.exp())

    def act(self, hidden: Tensor, noise: ActionNoise) -> Sample[Tensor]:
        mean, log_std = require_finite(self(hidden))
        actions = mean + mean.new_tensor(noise.normal(mean.shape)) * log_std.exp()
        log_probs, entropy = self.evaluate_actions(hidden, actions)
        scaled = actions.clamp(-ACTION_RANGE, ACTION_RANGE) / ACTION_RANGE
        return Sample(actions, scaled, log_probs, entropy)

    def to_backprop(self) -> Callable[[Tensor, Tensor], LogProbsWithBackward]:
        layer, (log_std, log_std_grad) = self.mean.to_backprop(), with_grad(self.log_std)
        constant = log_std.new_tensor(-_HALF_LOG_2PI)

        def forward(hidden: Tensor, actions: Tensor) -> LogProbsWithBackward:
            std = log_std.exp()
            noise = (actions - layer.forward(hidden)).div_(std)

            def backward(grad: Tensor, entropy_weight: float) -> Tensor:
                # d log p / d mean = noise / std, and d log p / d log std = noise^2 - 1.
                scaled = grad * noise
                torch.sum((scaled * noise).sub_(grad), 0, out=log_std_grad)
                log_std_grad.sub_(entropy_weight / std.numel())
                return layer.backward(hidden, scaled.div_(std))

            return torch.addcmul(constant - log_std, noise, noise, value=-0.5), backward

        return forward

    def dense_layers(self) -> list[Dense]:
        return [self.mean]

    def to_numpy(self) -> Callable[[Array, ActionNoise], Sample[Array]]:
        """The function takes the outputs of `dense_layers`, side by side."""
        std, peak = as_array(self.log_std.exp()), -as_array(self.log_std + _HALF_LOG_2PI)
        entropy = 0.5 - peak.mean(keepdims=True)

        def act(mean: Array, noise: ActionNoise) -> Sample[Array]:
            normal = noise.normal(mean.shape)
            actions = mean + normal * std
            scaled = clip(actions, ACTION_RANGE) / ACTION_RANGE
            log_probs = peak - 0.5 * normal * normal
            return Sample(actions, scaled, log_probs, entropy.repeat(len(mean)))

        return act

    def to_onnx(self, graph: Graph, hidden: str) -> None:
        def scaled(actions: str) -> str:
            clipped = graph.op("Clip", actions, min=-ACTION_RANGE, max=ACTION_RANGE)
            return graph.op("Div", clipped, graph.constant(ACTION_RANGE))

        mean, std = graph.add(self.mean, hidden), graph.constant(self.log_std.exp()[None])
        add_continuous_outputs(graph, mean, std, scaled, size=len(self.log_std))


@built_in
class SquashedGaussian(nn.Module):
    """SAC's continuous actions. The deviation depends on the state, and tanh bounds the samples."""

    scale = 1.0

    def __init__(self, inputs: int, size: int, generator: torch.Generator) -> None:
        super().__init__()
        self.mean = normal_dense(inputs, size, generator, gain=0.2)
        self.log_std = normal_dense(inputs, size, generator, gain=0.2)

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the mean, and the logarithm of the standard deviation, both before tanh."""
        log_std = self.log_std(hidden).clamp(_LEAST_LOG_STD, _MOST_LOG_STD)
        return self.mean(hidden), log_std

    def rsample(self, hidden: Tensor, generator: torch.Generator) -> Tensor:
        """Returns a sample through which gradients flow."""
        return self.rsample_with_log_prob(hidden, generator)[0]

    def rsample_with_log_prob(
        self, hidden: Tensor, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """The log-probability is summed over the dimensions."""
        mean, log_std = self(hidden)
        noise = noise_like(log_std, generator)
        raw = mean + noise * log_std.exp()
        # log(1 - tanh(x)^2), in a form that does not overflow.
        log_jacobian = 2 * (math.log(2) - raw - functional.softplus(-2 * raw))
        return raw.tanh(), (-0.5 * noise**2 - _HALF_LOG_2PI - log_std - log_jacobian).sum(1)

    def act(self, hidden: Tensor, noise: ActionNoise) -> Sample[Tensor]:
        """Gives no log-probabilities, as SAC works out its own."""
        mean, log_std = require_finite(self(hidden))
        actions = (mean + mean.new_tensor(noise.normal(mean.shape)) * log_std.exp()).tanh()
        return Sample(actions, actions, mean[:, :0], log_std.mean(1) + (_HALF_LOG_2PI + 0.5))

    def to_backprop(self) -> Callable[[Tensor, torch.Generator], SampleWithBackward]:
        """The form of `rsample_with_log_prob` with written-out gradients."""
        of_mean, of_log_std = self.mean.to_backprop(), self.log_std.to_backprop()

        def forward(hidden: Tensor, generator: torch.Generator) -> SampleWithBackward:
            unbounded = of_log_std.forward(hidden)
            log_std = unbounded.clamp(_LEAST_LOG_STD, _MOST_LOG_STD)
            noise = noise_like(log_std, generator)
            spread = log_std.exp().mul_(noise)
            raw = of_mean.forward(hidden).add_(spread)
            actions = raw.tanh()
            # As in `rsample_with_log_prob`, with the terms of log(1 - tanh(x)^2) drawn together.
            terms = functional.softplus(raw * -2).add_(raw).mul_(2).sub_(log_std)
            terms.addcmul_(noise, noise, value=-0.5).sub_(_HALF_LOG_2PI + 2 * math.log(2))

            def backward(to_actions: Tensor, to_log_prob: Tensor) -> Tensor:
                # d tanh(x) / dx = 1 - tanh(x)^2, and d log p / dx = 2 tanh(x).
                to_raw = torch.addcmul(to_actions, to_actions * actions, actions, value=-1)
                to_raw.addcmul_(actions, to_log_prob, value=2)
                to_log_std = (to_raw * spread).sub_(to_log_prob).mul_(log_std == unbounded)
                return of_mean.backward(hidden, to_raw).add_(
                    of_log_std.backward(hidden, to_log_std)
                )

            return actions, terms.sum(1, keepdim=True), backward

        return forward

    def dense_layers(self) -> list[Dense]:
        return [self.mean, self.log_std]

    def to_numpy(self) -> Callable[[Array, ActionNoise], Sample[Array]]:
        """The function takes the outputs of `dense_layers`, side by side."""
        size = len(self.mean.bias)

        def act(outputs: Array, noise: ActionNoise) -> Sample[Array]:
            mean, log_std = outputs[:, :size], outputs[:, size:].clip(_LEAST_LOG_STD, _MOST_LOG_STD)
            actions = np.tanh(mean + noise.normal(mean.shape) * np.exp(log_std))
            return Sample(actions, actions, mean[:, :0], log_std.mean(1) + (_HALF_LOG_2PI + 0.5))

        return act

    def to_onnx(self, graph: Graph, hidden: str) -> None:
        mean, log_std = graph.add(self.mean, hidden), graph.add(self.log_std, hidden)
        std = graph.op("Exp", graph.op("Clip", log_std, min=_LEAST_LOG_STD, max=_MOST_LOG_STD))
        size = len(self.mean.bias)
        add_continuous_outputs(graph, mean, std, lambda raw: graph.op("Tanh", raw), size)
