"""The policy's last layer: a Gaussian for continuous actions, and a softmax for each branch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from mlagents_envs.base_env import ActionSpec
from torch import Tensor, nn
from torch.nn import functional

from simherd.learning.layers import noise_like, normal_dense

ACTION_RANGE = 3.0
"""The simulator gets clip(a, -3, 3) / 3; learning uses the raw sample."""
FORBIDDEN_LOGIT = -1e8
PADDING_LOGIT = 10 * FORBIDDEN_LOGIT  # Loses even in a branch where all is forbidden.
LOG_STD_RANGE = (-20.0, 2.0)
HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


class Judged(NamedTuple):
    log_probs: Tensor
    """[rows, continuous dimensions + branches]: not summed, as PPO clips each on its own."""
    entropy: Tensor
    """[rows]: the mean over continuous dimensions plus the sum over branches."""


class Gaussian(nn.Module):
    def __init__(self, inputs: int, size: int, generator: torch.Generator) -> None:
        super().__init__()
        self.mean = normal_dense(inputs, size, generator, gain=0.2)
        self.log_std = nn.Parameter(torch.zeros(size))

    def judge(self, hidden: Tensor, actions: Tensor) -> Judged:
        noise = (actions - self.mean(hidden)) / self.log_std.exp()
        log_norm = self.log_std + HALF_LOG_2PI
        return Judged(-0.5 * noise**2 - log_norm, (log_norm.mean() + 0.5).expand(len(noise)))

    def sample(self, hidden: Tensor, generator: torch.Generator) -> Tensor:
        mean: Tensor = self.mean(hidden)
        return mean + noise_like(mean, generator) * self.log_std.exp()


class SquashedGaussian(nn.Module):
    """SAC's: its spread depends on the state, and tanh keeps its samples within -1 and 1."""

    def __init__(self, inputs: int, size: int, generator: torch.Generator) -> None:
        super().__init__()
        self.mean = normal_dense(inputs, size, generator, gain=0.2)
        self.log_std = normal_dense(inputs, size, generator, gain=0.2)

    def sample(self, hidden: Tensor, generator: torch.Generator) -> Tensor:
        return self.sample_with_log_prob(hidden, generator)[0]

    def sample_with_log_prob(
        self, hidden: Tensor, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """The log-probability is summed over the dimensions."""
        log_std = self.log_std(hidden).clamp(*LOG_STD_RANGE)
        noise = noise_like(log_std, generator)
        raw = self.mean(hidden) + noise * log_std.exp()
        # log(1 - tanh(x)^2), in a form that does not overflow.
        log_slope = 2 * (math.log(2) - raw - functional.softplus(-2 * raw))
        return raw.tanh(), (-0.5 * noise**2 - HALF_LOG_2PI - log_std - log_slope).sum(1)


class Branches(nn.Module):
    """All branches come from one layer, and are padded to one width to share one softmax."""

    columns: Tensor
    """[branches, widest branch]: where each padded logit comes from."""
    padding: Tensor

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

    def log_softmax(self, logits: Tensor, forbidden: Tensor | None = None) -> Tensor:
        """[rows, branches, widest branch]."""
        if forbidden is not None:
            logits = logits.masked_fill(forbidden, FORBIDDEN_LOGIT)
        if self.is_padded:
            return logits[:, self.columns].masked_fill(self.padding, PADDING_LOGIT).log_softmax(2)
        return logits.view(len(logits), len(self.sizes), -1).log_softmax(2)

    def judge(self, hidden: Tensor, forbidden: Tensor | None, actions: Tensor) -> Judged:
        log_probs = self.log_softmax(self.logits(hidden), forbidden)
        taken = log_probs.gather(2, actions.unsqueeze(2)).squeeze(2)
        return Judged(taken, -(log_probs.exp() * log_probs).sum((1, 2)))


class ActionHead(nn.Module):
    def __init__(
        self, inputs: int, spec: ActionSpec, squashed: bool, generator: torch.Generator
    ) -> None:
        super().__init__()
        size, branches = spec.continuous_size, tuple(spec.discrete_branches)
        kind: type[Gaussian | SquashedGaussian] = SquashedGaussian if squashed else Gaussian
        self.continuous = kind(inputs, size, generator) if size else None
        self.scale = 1.0 if squashed else ACTION_RANGE
        """Of the continuous actions that are learned from, to those that the simulator gets."""
        self.discrete = Branches(inputs, branches, generator) if branches else None

    def judge(
        self, hidden: Tensor, forbidden: Tensor, continuous: Tensor, discrete: Tensor
    ) -> Judged:
        parts = []
        if self.continuous:
            assert isinstance(self.continuous, Gaussian)
            parts.append(self.continuous.judge(hidden, continuous))
        if self.discrete:
            parts.append(self.discrete.judge(hidden, forbidden, discrete))
        log_probs, entropies = zip(*parts, strict=True)
        return Judged(torch.cat(log_probs, 1), torch.stack(entropies).sum(0))


def flat_action_size(spec: ActionSpec) -> int:
    return spec.continuous_size + sum(spec.discrete_branches)


def flat_actions(continuous: Tensor, discrete: Tensor, sizes: Sequence[int]) -> Tensor:
    """Actions as a network's input: each branch becomes one-hot."""
    one_hots = [functional.one_hot(discrete[:, index], size) for index, size in enumerate(sizes)]
    return torch.cat([continuous, *one_hots], 1)
