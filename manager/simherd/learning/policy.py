"""The copy of an actor that acts, apart from the one that learns.

It runs once for every few simulator steps, on a handful of rows, where each torch call costs more
than its arithmetic. So torch does only the layers, and NumPy does the scaling and the sampling.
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
    PADDING_LOGIT,
    Branches,
    Gaussian,
)
from simherd.learning.networks import Actor, Body
from simherd.learning.normalizer import CLIP, RunningMoments
from simherd.specs import Array


@dataclass(slots=True)
class Choices:
    """One row for each deciding agent."""

    continuous: Array
    """Raw samples."""
    discrete: Array
    log_probs: Array
    entropy: Array
    memory: Array | None = None
    """As it was before this decision."""
    next_memory: Array | None = None

    @property
    def scaled(self) -> Array:
        """The continuous actions as the simulator gets them."""
        return _clip(self.continuous, ACTION_RANGE) / ACTION_RANGE

    def only(self, rows: Array) -> Choices:
        columns = (getattr(self, field.name) for field in fields(self))
        return Choices(*(column if column is None else column[rows] for column in columns))


class Policy:
    def __init__(
        self,
        behavior: str,
        actor: Actor,
        seed: int,
        deterministic: bool,
        critic_body: Body | None = None,
    ) -> None:
        """A critic with memory of its own runs along, so that each agent's is its own."""
        self.version = 0
        """How many updates lie behind the weights."""
        self._behavior = behavior
        self._actor = copy.deepcopy(actor).requires_grad_(False)
        self._critic_body = None
        self.memory_size = actor.body.memory_size
        if critic_body and critic_body.memory:
            self._critic_body = copy.deepcopy(critic_body).requires_grad_(False)
            self.memory_size += critic_body.memory_size
        self._device = next(actor.parameters()).device
        self._random = None if deterministic else np.random.default_rng(seed)
        self._prepare()

    def load(self, weights: Mapping[str, Tensor], version: int) -> None:
        """`weights` are those of all the learner's networks."""
        for prefix, network in (("actor.", self._actor), ("critic.body.", self._critic_body)):
            if network:
                network.load_state_dict(
                    {key: weights[prefix + key] for key in network.state_dict()}
                )
        self.version = version
        self._prepare()

    def choose(
        self, observations: Sequence[Array], forbidden: Array, memory: Array | None = None
    ) -> Choices:
        inputs = [
            torch.from_numpy(_clip((values - moments[0]) / moments[1], CLIP) if moments else values)
            for values, moments in zip(observations, self._moments, strict=True)
        ]
        if self._device.type != "cpu":
            inputs = [values.to(self._device) for values in inputs]
        hidden, next_memory = self._think(inputs, memory)
        outputs = _numpy(functional.linear(hidden, self._head_weight, self._head_bias))
        if not np.isfinite(outputs).all():
            largest = max(float(np.abs(values).max(initial=0)) for values in observations)
            raise Finding(
                "nan-action",
                f"The policy of behavior {self._behavior} chose a NaN or infinite action from "
                f"finite observations (the largest is {largest:g}). Nothing was sent.",
            )

        choices = self._sample(outputs, forbidden)
        choices.memory, choices.next_memory = memory, next_memory
        return choices

    def _think(self, inputs: list[Tensor], memory: Array | None) -> tuple[Tensor, Array | None]:
        if memory is None:
            return self._body.step(inputs, None)[0], None
        before = torch.from_numpy(memory).to(self._device).split(self._body.memory_size, 1)
        bodies = filter(None, (self._body, self._critic_body))
        results = [body.step(inputs, own) for body, own in zip(bodies, before, strict=True)]
        after = [state for _, state in results if state is not None]
        return results[0][0], _numpy(torch.cat(after, 1))

    def _sample(self, outputs: Array, forbidden: Array) -> Choices:
        rows, size = len(outputs), self._actor.spec.action_spec.continuous_size
        if not self._branches:
            assert self._gaussian
            continuous, log_probs, entropy = self._gaussian.sample(outputs, self._random)
            return Choices(continuous, np.zeros((rows, 0), np.int64), log_probs, entropy)
        discrete, log_probs, entropy = self._branches.sample(
            outputs[:, size:], forbidden, self._random
        )
        if not self._gaussian:
            return Choices(outputs[:, :0], discrete, log_probs, entropy)
        continuous, first_log_probs, more = self._gaussian.sample(outputs[:, :size], self._random)
        log_probs = np.concatenate([first_log_probs, log_probs], 1)
        return Choices(continuous, discrete, log_probs, entropy + more)

    def _prepare(self) -> None:
        """Works out once what depends only on the weights."""
        actor, head = self._actor, self._actor.head
        self._body = actor.body
        self._moments = [
            (_numpy(moments.mean), _numpy(moments.deviation))
            if isinstance(moments, RunningMoments)
            else None
            for moments in actor.normalizer.sensors
        ]
        layers = [head.continuous.mean] if head.continuous else []
        layers += [head.discrete.logits] if head.discrete else []
        self._head_weight = torch.cat([layer.weight for layer in layers])
        self._head_bias = torch.cat([layer.bias for layer in layers])
        self._gaussian = _GaussianSampler(head.continuous) if head.continuous else None
        self._branches = _BranchSampler(head.discrete) if head.discrete else None


class _GaussianSampler:
    def __init__(self, gaussian: Gaussian) -> None:
        self._std = _numpy(gaussian.log_std.exp())
        self._peak = -_numpy(gaussian.log_std + HALF_LOG_2PI)
        self._entropy = 0.5 - self._peak.mean()

    def sample(self, mean: Array, random: np.random.Generator | None) -> tuple[Array, Array, Array]:
        """Actions, log-probabilities and entropy. Without `random`, the likeliest actions."""
        noise = random.standard_normal(mean.shape, np.float32) if random else np.zeros_like(mean)
        entropy = np.full(len(mean), self._entropy)
        return mean + noise * self._std, self._peak - 0.5 * noise * noise, entropy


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


def _clip(values: Array, limit: float) -> Array:
    clipped: Array = np.minimum(np.maximum(values, -limit), limit)  # np.clip is slower.
    return clipped


def _numpy(tensor: Tensor) -> Array:
    return tensor.cpu().numpy()
