"""The copy of an actor that acts, apart from the one that learns.

It runs once for every few simulator steps, on a handful of rows, where each torch call costs more
than its arithmetic. So torch does only the layers, and NumPy does the scaling and the sampling;
for a small dense network, NumPy does it all.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from simherd.diagnosis.evidence import Finding
from simherd.learning.actions import (
    ACTION_RANGE,
    FORBIDDEN_LOGIT,
    HALF_LOG_2PI,
    LOG_STD_RANGE,
    PADDING_LOGIT,
    Branches,
    Gaussian,
    SquashedGaussian,
)
from simherd.learning.networks import Actor
from simherd.learning.normalizer import CLIP, RunningMoments
from simherd.learning.rows import tensors
from simherd.learning.small_forward import SmallForward
from simherd.specs import Array


@dataclass(slots=True)
class Choices:
    """One row for each deciding agent."""

    continuous: Array
    """As they are learned from."""
    scaled: Array
    """The same, as the simulator gets them."""
    discrete: Array
    log_probs: Array
    entropy: Array
    memory: Array | None = None
    """As it was before this decision."""
    next_memory: Array | None = None

    def only(self, rows: Array) -> Choices:
        columns = {field.name: getattr(self, field.name) for field in fields(self)}
        return Choices(**{name: each[rows] for name, each in columns.items() if each is not None})


class Policy:
    def __init__(self, behavior: str, actor: Actor, seed: int, deterministic: bool) -> None:
        self.version = 0
        """How many updates lie behind the weights."""
        self._behavior = behavior
        self._actor = copy.deepcopy(actor).requires_grad_(False)
        self._weights = self._actor.state_dict()
        self.memory_size = actor.body.memory_size
        self._device = next(actor.parameters()).device
        self._random = None if deterministic else np.random.default_rng(seed)
        self._prepare()

    def load(self, weights: Mapping[str, Tensor], version: int) -> None:
        for name, own in self._weights.items():
            own.copy_(weights[name])
        self.version = version
        self._prepare()

    def choose(
        self, observations: Sequence[Array], forbidden: Array, memory: Array | None = None
    ) -> Choices:
        after = outputs = None
        # A sentinel may overflow on its way to the clip. Of all else, the check below says more.
        with np.errstate(all="ignore"):
            inputs = [
                _clip((values - moments[0]) / moments[1], CLIP) if moments else values
                for values, moments in zip(observations, self._moments, strict=True)
            ]
            if self._small and self._small.suits(len(forbidden)):
                outputs = self._small(inputs[0] if len(inputs) == 1 else np.concatenate(inputs, 1))
        if outputs is None:
            before = None if memory is None else torch.from_numpy(memory).to(self._device)
            hidden, after = self._body.step(tensors(inputs, self._device), before)
            outputs = _numpy(functional.linear(hidden, self._head_weight, self._head_bias))
        if not np.isfinite(outputs).all():
            largest = max(float(np.abs(values).max(initial=0)) for values in observations)
            raise Finding(
                "nan-action",
                f"The policy of behavior {self._behavior} chose a NaN or infinite action from "
                f"finite observations (the largest is {largest:g}). Nothing was sent.",
            )

        choices = self._sample(outputs, forbidden)
        choices.memory, choices.next_memory = memory, None if after is None else _numpy(after)
        return choices

    def _sample(self, outputs: Array, forbidden: Array) -> Choices:
        size, random = self._gaussian_outputs, self._random
        if self._gaussian:
            choices = self._gaussian.sample(outputs[:, :size], random)
        else:
            none = outputs[:, :0]
            choices = Choices(none, none, none, none, np.zeros(len(none), np.float32))
        if self._branches:
            choices.discrete, log_probs, entropy = self._branches.sample(
                outputs[:, size:], forbidden, random
            )
            choices.log_probs = np.concatenate([choices.log_probs, log_probs], 1)
            choices.entropy += entropy
        return choices

    def _prepare(self) -> None:
        """Works out once what depends only on the weights."""
        actor, head = self._actor, self._actor.head
        self._body = actor.body
        self._moments = [
            (_numpy(moments.mean.float()), _numpy(moments.deviation))
            if isinstance(moments, RunningMoments)
            else None
            for moments in actor.normalizer.sensors
        ]
        layers = [head.continuous.mean] if head.continuous else []
        if isinstance(head.continuous, SquashedGaussian):
            layers.append(head.continuous.log_std)
        self._gaussian_outputs = sum(len(layer.bias) for layer in layers)
        layers += [head.discrete.logits] if head.discrete else []
        self._head_weight = torch.cat([layer.weight for layer in layers])
        self._head_bias = torch.cat([layer.bias for layer in layers])
        self._small = None
        if self._body.is_dense and self._device.type == "cpu":
            stack = [(layer.weight, layer.bias) for layer in self._body.stack.dense]
            self._small = SmallForward([*stack, (self._head_weight, self._head_bias)])
        self._gaussian: _GaussianSampler | _SquashedSampler | None = None
        if isinstance(head.continuous, Gaussian):
            self._gaussian = _GaussianSampler(head.continuous)
        elif head.continuous:
            self._gaussian = _SquashedSampler()
        self._branches = _BranchSampler(head.discrete) if head.discrete else None


class _GaussianSampler:
    def __init__(self, gaussian: Gaussian) -> None:
        self._std = _numpy(gaussian.log_std.exp())
        self._peak = -_numpy(gaussian.log_std + HALF_LOG_2PI)
        self._entropy = 0.5 - self._peak.mean()

    def sample(self, mean: Array, random: np.random.Generator | None) -> Choices:
        """Without `random`, the likeliest actions."""
        noise = _noise(mean, random)
        raw = mean + noise * self._std
        return Choices(
            raw,
            _clip(raw, ACTION_RANGE) / ACTION_RANGE,
            np.zeros((len(mean), 0), np.int64),
            self._peak - 0.5 * noise * noise,
            np.full(len(mean), self._entropy),
        )


class _SquashedSampler:
    """Gives no log-probabilities, as SAC works out its own."""

    def sample(self, outputs: Array, random: np.random.Generator | None) -> Choices:
        size = outputs.shape[1] // 2
        mean, log_std = outputs[:, :size], outputs[:, size:].clip(*LOG_STD_RANGE)
        actions = np.tanh(mean + _noise(mean, random) * np.exp(log_std))
        entropy = log_std.mean(1) + (HALF_LOG_2PI + 0.5)
        return Choices(actions, actions, np.zeros((len(mean), 0), np.int64), mean[:, :0], entropy)


class _BranchSampler:
    def __init__(self, branches: Branches) -> None:
        self._columns = _numpy(branches.columns)
        self._padding = _numpy(branches.padding)

    def sample(
        self, logits: Array, forbidden: Array, random: np.random.Generator | None
    ) -> tuple[Array, Array, Array]:
        logits = np.where(forbidden, np.float32(FORBIDDEN_LOGIT), logits)[:, self._columns]
        logits[:, self._padding] = PADDING_LOGIT
        logits -= logits.max(2, keepdims=True)
        weights = np.exp(logits)
        totals = weights.sum(2, keepdims=True)
        log_probs = logits - np.log(totals)
        # The arg max under Gumbel noise is a sample.
        actions = (logits + random.gumbel(size=logits.shape) if random else logits).argmax(2)
        entries = math.prod(actions.shape)
        taken = log_probs.reshape(entries, -1)[np.arange(entries), actions.ravel()]
        return actions, taken.reshape(actions.shape), -(weights / totals * log_probs).sum((1, 2))


def _noise(mean: Array, random: np.random.Generator | None) -> Array:
    return random.standard_normal(mean.shape, np.float32) if random else np.zeros_like(mean)


def _clip(values: Array, limit: float) -> Array:
    clipped: Array = np.minimum(np.maximum(values, -limit), limit)  # np.clip is slower.
    return clipped


def _numpy(tensor: Tensor) -> Array:
    return tensor.cpu().numpy()
