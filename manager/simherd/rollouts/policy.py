"""The copy of an actor that acts, apart from the one that learns."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor

from simherd.diagnosis.evidence import KnownFailure
from simherd.networks.action_heads import ActionNoise, NonFiniteOutputs, Sample, Samples
from simherd.networks.actor_critic import Actor
from simherd.networks.layers import as_array, is_built_in
from simherd.rollouts.batches import tensors
from simherd.specs import Array

_MOST_WORK_ON_CPU = 1 << 20
_MOST_NUMPY_VALUES = 1 << 14
"""In a layer's output. With more, torch's fewer passes over the values count for more."""


def acts_on_cpu(actor: Actor) -> bool:
    """Whether a step for a few agents is over sooner than a round trip to a GPU would be."""
    return actor.work_per_row <= _MOST_WORK_ON_CPU


@dataclass(slots=True)
class Actions:
    """What a policy chose, with one row for each deciding agent."""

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

    def only(self, rows: Array) -> Actions:
        columns = {field.name: getattr(self, field.name) for field in fields(self)}
        return Actions(**{name: each[rows] for name, each in columns.items() if each is not None})


class Policy:
    """Chooses the actions of one behavior's agents, with its own copy of the actor.

    It runs on a handful of rows, where each torch call costs more than its arithmetic. So an actor
    that is built in throughout acts through its NumPy forms, and any other through its `forward`.
    """

    def __init__(self, behavior: str, actor: Actor, seed: int, deterministic: bool) -> None:
        self.version = 0
        """How many updates lie behind the weights."""
        self.actor = copy.deepcopy(actor).requires_grad_(False)
        if acts_on_cpu(actor):
            self.actor.cpu()
        self.memory_size = actor.body.memory_size
        self._behavior = behavior
        self._weights = self.actor.state_dict()
        self._device = next(self.actor.parameters()).device
        self._noise = ActionNoise(None if deterministic else seed)
        self._is_built_in = is_built_in(actor)
        self._make_numpy_forms()

    def load(self, weights: Mapping[str, Tensor], version: int) -> None:
        for name, own in self._weights.items():
            own.copy_(weights[name])
        self.version = version
        self._make_numpy_forms()

    def choose(
        self, observations: Sequence[Array], action_mask: Array, memory: Array | None = None
    ) -> Actions:
        act = self._act_in_numpy if self._is_built_in else self._act_in_torch
        before = None if memory is None else torch.from_numpy(memory).to(self._device)
        try:
            (continuous, discrete), after = act(observations, action_mask, before)
        except NonFiniteOutputs:
            if encoder := self.actor.body.custom:
                encoder.check_finite(self.actor.normalizer(tensors(observations, self._device)))
            largest = max(float(np.abs(values).max(initial=0)) for values in observations)
            raise KnownFailure(
                "nan-action",
                f"The policy of behavior {self._behavior} chose a NaN or infinite action from "
                f"finite observations (the largest is {largest:g}). Nothing was sent.",
            ) from None
        actions = _joined(continuous, discrete, rows=len(action_mask))
        actions.memory, actions.next_memory = memory, None if after is None else as_array(after)
        return actions

    def _act_in_torch(
        self, observations: Sequence[Array], action_mask: Array, memory: Tensor | None
    ) -> tuple[Samples[Array], Tensor | None]:
        inputs = tensors(observations, self._device)
        mask = torch.from_numpy(action_mask).to(self._device)
        samples, memory = self.actor(inputs, mask, memory, self._noise)
        continuous, discrete = (each and Sample._make(map(as_array, each)) for each in samples)
        return (continuous, discrete), memory

    def _act_in_numpy(
        self, observations: Sequence[Array], action_mask: Array, memory: Tensor | None
    ) -> tuple[Samples[Array], Tensor | None]:
        # A sentinel may overflow on its way to the clip, and the head reports all else.
        with np.errstate(all="ignore"):
            inputs = self._normalizer(observations)
            if self._body and len(action_mask) <= self._most_numpy_rows:
                hidden = self._body(inputs)
            else:
                in_torch, memory = self.actor.body(tensors(inputs, self._device), memory)
                hidden = as_array(in_torch)
            return self._head(hidden, action_mask, self._noise), memory

    def _make_numpy_forms(self) -> None:
        if self._is_built_in:
            body = self.actor.body
            self._normalizer = self.actor.normalizer.to_numpy()
            self._body = body.to_numpy() if body.is_dense and self._device.type == "cpu" else None
            self._most_numpy_rows = _MOST_NUMPY_VALUES // body.size
            self._head = self.actor.head.to_numpy()


def _joined(continuous: Sample[Array] | None, discrete: Sample[Array] | None, rows: int) -> Actions:
    if continuous and discrete:
        return Actions(
            continuous=continuous.actions,
            scaled=continuous.scaled,
            discrete=discrete.actions,
            log_probs=np.concatenate([continuous.log_probs, discrete.log_probs], 1),
            entropy=continuous.entropy + discrete.entropy,
        )
    if continuous:
        raw, scaled, log_probs, entropy = continuous
        return Actions(raw, scaled, np.zeros((rows, 0), np.int64), log_probs, entropy)
    assert discrete
    none = np.zeros((rows, 0), np.float32)
    return Actions(none, none, discrete.actions, discrete.log_probs, discrete.entropy)
