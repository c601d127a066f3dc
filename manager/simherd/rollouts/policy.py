"""The copy of an actor that acts, apart from the one that learns."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor

from simherd.diagnosis.evidence import KnownFailure
from simherd.networks.actor_critic import Actor
from simherd.networks.layers import as_array, is_built_in
from simherd.networks.sampling import ActionNoise, NonFiniteOutputs, Sample, Samples
from simherd.networks.work import multiplications_per_step
from simherd.rollouts.batches import tensors
from simherd.specs import Array

_MOST_WORK_ON_CPU = 1 << 21
"""In multiplications for all agents of a step. That takes about as long as a trip to a card."""
_SMALL_ACTOR = 1 << 17
"""In multiplications for one agent. A card saves so small an actor only a few µs an agent."""
_MOST_NUMPY_VALUES = 1 << 14
"""In a layer's output. With more, torch's fewer passes over the values count for more."""


def fewest_agents_for_a_gpu(work: int) -> float:
    """Returns the fewest agents for which a GPU is quicker, given the work for one agent."""
    return math.inf if work < _SMALL_ACTOR else _MOST_WORK_ON_CPU // work + 1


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
    If the actor learns on a card, the number of agents decides where each step is computed.
    """

    def __init__(self, behavior: str, actor: Actor, seed: int, deterministic: bool) -> None:
        self.version = 0
        """How many updates lie behind the weights."""
        self.actor = copy.deepcopy(actor).requires_grad_(False)
        self._gpu_actor, self._gpu_from_agents = self.actor, math.inf
        # The two actors are the same object, unless steps may go to either device.
        if _device_of(actor).type != "cpu":
            self._gpu_from_agents = fewest_agents_for_a_gpu(multiplications_per_step(self.actor))
            if 1 < self._gpu_from_agents < math.inf:
                self._gpu_actor = copy.deepcopy(self.actor)
            if self._gpu_from_agents > 1:
                self.actor.cpu()
        self.memory_size = actor.body.memory_size
        self._behavior = behavior
        self._devices = {each: _device_of(each) for each in (self.actor, self._gpu_actor)}
        self._weights = [each.state_dict() for each in self._devices]
        self._noise = ActionNoise(None if deterministic else seed)
        self._is_built_in = is_built_in(actor)
        self._make_numpy_forms()

    def load(self, weights: Mapping[str, Tensor], version: int) -> None:
        for of_one_copy in self._weights:
            for name, own in of_one_copy.items():
                own.copy_(weights[name])
        self.version = version
        self._make_numpy_forms()

    def choose(
        self, observations: Sequence[Array], action_mask: Array, memory: Array | None = None
    ) -> Actions:
        act = self._act_in_numpy if self._is_built_in else self._act_in_torch
        actor = self._gpu_actor if len(action_mask) >= self._gpu_from_agents else self.actor
        device = self._devices[actor]
        before = None if memory is None else torch.from_numpy(memory).to(device)
        try:
            (continuous, discrete), after = act(actor, observations, action_mask, before)
        except NonFiniteOutputs:
            if encoder := actor.body.custom:
                encoder.check_finite(actor.normalizer(tensors(observations, device)))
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
        self, actor: Actor, observations: Sequence[Array], action_mask: Array, memory: Tensor | None
    ) -> tuple[Samples[Array], Tensor | None]:
        inputs = tensors(observations, self._devices[actor])
        mask = torch.from_numpy(action_mask).to(self._devices[actor])
        samples, memory = actor(inputs, mask, memory, self._noise)
        continuous, discrete = (each and Sample._make(map(as_array, each)) for each in samples)
        return (continuous, discrete), memory

    def _act_in_numpy(
        self, actor: Actor, observations: Sequence[Array], action_mask: Array, memory: Tensor | None
    ) -> tuple[Samples[Array], Tensor | None]:
        # A sentinel may overflow on its way to the clip, and the head reports all else.
        with np.errstate(all="ignore"):
            inputs = self._normalizer(observations)
            if self._body and actor is self.actor and len(action_mask) <= self._most_numpy_rows:
                hidden = self._body(inputs)
            else:
                in_torch, memory = actor.body(tensors(inputs, self._devices[actor]), memory)
                hidden = as_array(in_torch)
            return self._head(hidden, action_mask, self._noise), memory

    def _make_numpy_forms(self) -> None:
        if self._is_built_in:
            body = self.actor.body
            self._normalizer = self.actor.normalizer.to_numpy()
            is_on_cpu = self._devices[self.actor].type == "cpu"
            self._body = body.to_numpy() if body.is_dense and is_on_cpu else None
            self._most_numpy_rows = _MOST_NUMPY_VALUES // body.size
            self._head = self.actor.head.to_numpy()


def _device_of(actor: Actor) -> torch.device:
    return next(actor.parameters()).device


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
