"""The policy's last layer: a Gaussian for continuous actions, and a softmax for each branch.

In an `action_mask`, True marks an action that is not available, as in ML-Agents' Python API.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from mlagents_envs.base_env import ActionSpec
from torch import Tensor, nn
from torch.nn import functional

from simherd.networks.action_outputs import (
    MASKED_LOGIT,
    add_continuous_outputs,
    add_discrete_outputs,
)
from simherd.networks.layers import (
    Dense,
    NumPyDense,
    as_array,
    built_in,
    clip,
    concat,
    noise_like,
    normal_dense,
    with_grad,
)
from simherd.specs import Array, is_finite

if TYPE_CHECKING:
    from simherd.networks.export import Graph

ACTION_RANGE = 3.0
"""The simulator gets clip(a, -3, 3) / 3; learning uses the raw sample."""
_PADDING_LOGIT = 10 * MASKED_LOGIT  # Loses even in a branch where every action is masked.
_LEAST_LOG_STD, _MOST_LOG_STD = -20.0, 2.0
_MOST_EPSILON = 0.9999  # So that the best action stays the likeliest.
_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)

_Values = TypeVar("_Values", Tensor, Array)
LogProbsWithBackward = tuple[Tensor, Callable[[Tensor, float], Tensor]]
"""The log-probabilities of given actions, and a function that writes out the head's gradients.

That takes the loss's gradient at the log-probabilities and the weight of its bonus for the mean
entropy, and returns the gradient at the hidden units.
"""
SampleWithBackward = tuple[Tensor, Tensor, Callable[[Tensor, Tensor], Tensor]]
"""Sampled actions, their log-probability, and a function that writes out the head's gradients.

That takes the loss's gradient at the two, and returns the gradient at the hidden units.
"""


class NonFiniteOutputs(ArithmeticError):
    """A policy's outputs are NaN or infinite, so it has no action to take."""


class ActionNoise:
    """The random numbers that acting uses. Without a seed they are zeros, which gives the mode."""

    def __init__(self, seed: int | None) -> None:
        self._random = None if seed is None else np.random.default_rng(seed)

    def normal(self, shape: tuple[int, ...]) -> Array:
        random = self._random
        return random.standard_normal(shape, np.float32) if random else np.zeros(shape, np.float32)

    def gumbel(self, shape: tuple[int, ...]) -> Array:
        """The arg max of logits plus this noise is a sample of their softmax."""
        return self._random.gumbel(size=shape) if self._random else np.zeros(shape)


class Sample(NamedTuple, Generic[_Values]):
    """The continuous or the discrete actions that a policy takes, with one row for each agent."""

    actions: _Values
    """As they are learned from."""
    scaled: _Values
    """As the simulator gets them."""
    log_probs: _Values
    entropy: _Values


class ActionEvaluation(NamedTuple):
    """What a policy makes of actions that were taken earlier."""

    log_probs: Tensor
    """[rows, continuous dimensions + branches]. Not summed, as PPO clips each on its own."""
    entropy: Tensor
    """[rows]: the mean over continuous dimensions, plus the sum over branches."""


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
        mean, log_std = _require_finite(self(hidden))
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
        mean, log_std = _require_finite(self(hidden))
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


@built_in
class MultiCategorical(nn.Module):
    """Discrete actions. All branches come from one layer, and are padded to share one softmax."""

    columns: Tensor
    """[branches, widest branch]: which of the layer's outputs each padded logit is."""
    padding: Tensor
    samples = True
    """Whether its model draws from the softmax."""

    def __init__(self, inputs: int, sizes: tuple[int, ...], generator: torch.Generator) -> None:
        super().__init__()
        self.sizes = sizes
        self.is_padded = min(sizes) < max(sizes)
        self.logits = normal_dense(inputs, sum(sizes), generator, gain=0.1)
        lengths = torch.tensor(sizes)[:, None]
        within = torch.arange(max(sizes))
        starts = lengths.cumsum(0) - lengths
        self.register_buffer("columns", starts + within.minimum(lengths - 1), persistent=False)
        self.register_buffer("padding", within >= lengths, persistent=False)

    def forward(self, hidden: Tensor, action_mask: Tensor | None = None) -> Tensor:
        """Returns every action's log-probability, as [rows, branches, widest branch]."""
        return self._by_branch(self.logits(hidden), action_mask).log_softmax(2)

    def _by_branch(self, logits: Tensor, action_mask: Tensor | None) -> Tensor:
        if action_mask is not None:
            logits = logits.masked_fill(action_mask, MASKED_LOGIT)
        if self.is_padded:
            return logits[:, self.columns].masked_fill(self.padding, _PADDING_LOGIT)
        return logits.view(len(logits), len(self.sizes), -1)

    def evaluate_actions(
        self, hidden: Tensor, action_mask: Tensor | None, actions: Tensor
    ) -> ActionEvaluation:
        log_probs = self(hidden, action_mask)
        taken = log_probs.gather(2, actions.unsqueeze(2)).squeeze(2)
        return ActionEvaluation(taken, -(log_probs.exp() * log_probs).sum((1, 2)))

    def act(self, hidden: Tensor, action_mask: Tensor, noise: ActionNoise) -> Sample[Tensor]:
        (all_log_probs,) = _require_finite([self(hidden, action_mask)])
        gumbel = all_log_probs.new_tensor(noise.gumbel(all_log_probs.shape))
        actions = (all_log_probs + gumbel).argmax(2)
        log_probs, entropy = self.evaluate_actions(hidden, action_mask, actions)
        return Sample(actions, actions, log_probs, entropy)

    def to_backprop(self) -> Callable[[Tensor, Tensor, Tensor], LogProbsWithBackward]:
        layer = self.logits.to_backprop()
        unpadded = (~self.padding).flatten().nonzero()[:, 0]

        def forward(hidden: Tensor, action_mask: Tensor, actions: Tensor) -> LogProbsWithBackward:
            log_probs = self._by_branch(layer.forward(hidden), action_mask).log_softmax(2)
            taken = actions.unsqueeze(2)

            def backward(grad: Tensor, entropy_weight: float) -> Tensor:
                # d log p[taken] / d logit = one-hot - p. d entropy / d logit = -p (log p + entropy)
                probs, grad = log_probs.exp(), grad.unsqueeze(2)
                centred = log_probs.sub_((probs * log_probs).sum(2, keepdim=True))
                to_logits = centred.mul_(entropy_weight / len(probs)).sub_(grad).mul_(probs)
                to_logits = to_logits.scatter_add_(2, taken, grad).flatten(1)
                if self.is_padded:
                    to_logits = to_logits.index_select(1, unpadded)
                return layer.backward(hidden, to_logits.masked_fill_(action_mask, 0.0))

            return log_probs.gather(2, taken).squeeze(2), backward

        return forward

    def dense_layers(self) -> list[Dense]:
        return [self.logits]

    def to_numpy(self) -> Callable[[Array, Array, ActionNoise], Sample[Array]]:
        """The function takes the outputs of `dense_layers`, and the action mask."""
        columns, padding = as_array(self.columns), as_array(self.padding)

        def act(logits: Array, action_mask: Array, noise: ActionNoise) -> Sample[Array]:
            logits = np.where(action_mask, np.float32(MASKED_LOGIT), logits)[:, columns]
            logits[:, padding] = _PADDING_LOGIT
            logits -= logits.max(2, keepdims=True)
            weights = np.exp(logits)
            totals = weights.sum(2, keepdims=True)
            log_probs = logits - np.log(totals)
            actions = (logits + noise.gumbel(logits.shape)).argmax(2)
            taken = log_probs.reshape(actions.size, -1)[np.arange(actions.size), actions.ravel()]
            entropy = -(weights / totals * log_probs).sum((1, 2))
            return Sample(actions, actions, taken.reshape(actions.shape), entropy)

        return act

    def to_onnx(self, graph: Graph, hidden: str) -> None:
        bounds = itertools.pairwise(itertools.accumulate(self.sizes, initial=0))
        logits = [graph.add(self.logits, hidden, outputs=slice(*each)) for each in bounds]
        add_discrete_outputs(graph, logits, self.sizes, self.samples)


class EpsilonGreedy(MultiCategorical):
    """Discrete actions whose `logits` are action values. Its model always takes the best.

    In training, each branch takes a random allowed action with the probability `epsilon`.
    """

    samples = False
    epsilon: Tensor

    def __init__(self, inputs: int, sizes: tuple[int, ...], generator: torch.Generator) -> None:
        super().__init__(inputs, sizes, generator)
        self.register_buffer("epsilon", torch.ones(()))

    def values(self, hidden: Tensor, action_mask: Tensor | None = None) -> Tensor:
        """Returns [rows, branches, widest branch], with -1e8 or less for what is not allowed."""
        return self._by_branch(self.logits(hidden), action_mask)

    def forward(self, hidden: Tensor, action_mask: Tensor | None = None) -> Tensor:
        """Returns the log-probabilities with which it acts."""
        (values,) = _require_finite([self.values(hidden, action_mask)])
        allowed = (values > MASKED_LOGIT).float()
        best = torch.zeros_like(values).scatter_(2, values.argmax(2, keepdim=True), 1.0)
        at_random = allowed / allowed.sum(2, keepdim=True).clamp(min=1)
        return best.lerp(at_random, self.epsilon.clamp(0, _MOST_EPSILON)).log().clamp(MASKED_LOGIT)

    def to_onnx(self, graph: Graph, hidden: str) -> None:
        super().to_onnx(graph, hidden)


Samples = tuple[Sample[_Values] | None, Sample[_Values] | None]
"""The continuous and the discrete actions. A behavior may lack either kind."""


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


def _require_finite(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    if not all(each.isfinite().all() for each in outputs):
        raise NonFiniteOutputs
    return outputs
