"""The policy's last layer: a Gaussian for continuous actions, and a softmax for each branch."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from mlagents_envs.base_env import ActionSpec
from torch import Tensor, nn

from simherd.learning.layers import normal_dense

ACTION_RANGE = 3.0
"""The simulator gets clip(a, -3, 3) / 3; learning uses the raw sample."""
FORBIDDEN_LOGIT = -1e8
HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
_PADDING_LOGIT = 10 * FORBIDDEN_LOGIT  # Loses even in a branch where all is forbidden.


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

    def choose(self, hidden: Tensor, generator: torch.Generator | None) -> tuple[Tensor, Judged]:
        mean = self.mean(hidden)
        noise = torch.zeros_like(mean)
        if generator:
            noise.normal_(generator=generator)
        return torch.addcmul(mean, noise, self.log_std.exp()), self._judged(noise)

    def judge(self, hidden: Tensor, actions: Tensor) -> Judged:
        return self._judged((actions - self.mean(hidden)) / self.log_std.exp())

    def _judged(self, noise: Tensor) -> Judged:
        log_norm = self.log_std + HALF_LOG_2PI
        log_probs = torch.addcmul(-log_norm, noise, noise, value=-0.5)
        return Judged(log_probs, (log_norm.mean() + 0.5).expand(len(noise)))


class Branches(nn.Module):
    """All branches come from one layer, and are padded to one width to share one softmax."""

    columns: Tensor
    padding: Tensor

    def __init__(self, inputs: int, sizes: tuple[int, ...], generator: torch.Generator) -> None:
        super().__init__()
        self.sizes = sizes
        self.logits = normal_dense(inputs, sum(sizes), generator, gain=0.1)
        lengths = torch.tensor(sizes)[:, None]
        within = torch.arange(max(sizes))
        starts = lengths.cumsum(0) - lengths
        self.register_buffer("columns", starts + within.minimum(lengths - 1), persistent=False)
        self.register_buffer("padding", within >= lengths, persistent=False)

    def log_softmax(self, logits: Tensor, forbidden: Tensor) -> Tensor:
        """[rows, branches, widest branch]."""
        logits = logits.masked_fill(forbidden, FORBIDDEN_LOGIT)
        if min(self.sizes) == max(self.sizes):
            return logits.view(len(logits), *self.columns.shape).log_softmax(2)
        return logits[:, self.columns].masked_fill(self.padding, _PADDING_LOGIT).log_softmax(2)

    def choose(
        self, hidden: Tensor, forbidden: Tensor, generator: torch.Generator | None
    ) -> tuple[Tensor, Judged]:
        scores = log_probs = self.log_softmax(self.logits(hidden), forbidden)
        if generator:  # The arg max under Gumbel noise is a sample.
            noise = torch.empty_like(log_probs).exponential_(generator=generator)
            scores = log_probs - noise.clamp_min(1e-30).log()
        actions = scores.argmax(2)
        return actions, self._judged(log_probs, actions)

    def judge(self, hidden: Tensor, forbidden: Tensor, actions: Tensor) -> Judged:
        return self._judged(self.log_softmax(self.logits(hidden), forbidden), actions)

    @staticmethod
    def _judged(log_probs: Tensor, actions: Tensor) -> Judged:
        taken = log_probs.gather(2, actions.unsqueeze(2)).squeeze(2)
        return Judged(taken, -(log_probs.exp() * log_probs).sum((1, 2)))


class ActionHead(nn.Module):
    def __init__(self, inputs: int, spec: ActionSpec, generator: torch.Generator) -> None:
        super().__init__()
        size, branches = spec.continuous_size, tuple(spec.discrete_branches)
        self.continuous = Gaussian(inputs, size, generator) if size else None
        self.discrete = Branches(inputs, branches, generator) if branches else None

    def choose(
        self, hidden: Tensor, forbidden: Tensor, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensor, Judged]:
        """Continuous and discrete actions: samples, or without a generator the likeliest."""
        continuous = discrete = hidden[:, :0]
        parts = []
        if self.continuous:
            continuous, judged = self.continuous.choose(hidden, generator)
            parts.append(judged)
        if self.discrete:
            discrete, judged = self.discrete.choose(hidden, forbidden, generator)
            parts.append(judged)
        return continuous, discrete, _joined(parts)

    def judge(
        self, hidden: Tensor, forbidden: Tensor, continuous: Tensor, discrete: Tensor
    ) -> Judged:
        parts = []
        if self.continuous:
            parts.append(self.continuous.judge(hidden, continuous))
        if self.discrete:
            parts.append(self.discrete.judge(hidden, forbidden, discrete))
        return _joined(parts)


def _joined(parts: list[Judged]) -> Judged:
    if len(parts) == 1:
        return parts[0]
    first, second = parts
    return Judged(torch.cat([first.log_probs, second.log_probs], 1), first.entropy + second.entropy)
