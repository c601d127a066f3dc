"""The copy of an actor that acts, apart from the one that learns."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from simherd.diagnosis.evidence import Finding
from simherd.learning.actions import ACTION_RANGE
from simherd.learning.networks import Actor
from simherd.specs import Array


@dataclass(slots=True)
class Choices:
    """One row for each deciding agent."""

    continuous: Array
    """Raw samples."""
    discrete: Array
    log_probs: Array
    entropy: Array

    @property
    def scaled(self) -> Array:
        """The continuous actions as the simulator gets them."""
        scaled: Array = np.minimum(np.maximum(self.continuous, -ACTION_RANGE), ACTION_RANGE)
        return scaled / ACTION_RANGE

    def only(self, rows: Array) -> Choices:
        return Choices(
            self.continuous[rows], self.discrete[rows], self.log_probs[rows], self.entropy[rows]
        )


class Policy:
    def __init__(self, behavior: str, actor: Actor, seed: int, deterministic: bool) -> None:
        self.spec = actor.spec
        self.version = 0
        """How many updates lie behind the weights."""
        self._behavior = behavior
        self._actor = copy.deepcopy(actor).requires_grad_(False)
        self._device = next(actor.parameters()).device
        self._generator = None
        if not deterministic:
            self._generator = torch.Generator(self._device).manual_seed(seed)

    def load(self, weights: Mapping[str, Tensor], version: int) -> None:
        self._actor.load_state_dict(weights)
        self.version = version

    @torch.inference_mode()
    def choose(self, observations: Sequence[Array], forbidden: Array) -> Choices:
        actor, device = self._actor, self._device
        inputs = actor.normalizer([torch.from_numpy(values).to(device) for values in observations])
        continuous, discrete, judged = actor.head.choose(
            actor.body(inputs), torch.from_numpy(forbidden).to(device), self._generator
        )
        choices = Choices(*(part.cpu().numpy() for part in (continuous, discrete, *judged)))
        if not (np.isfinite(choices.continuous).all() and np.isfinite(choices.log_probs).all()):
            largest = max(float(np.abs(values).max(initial=0)) for values in observations)
            raise Finding(
                "nan-action",
                f"The policy of behavior {self._behavior} chose a NaN or infinite action from "
                f"finite observations (the largest is {largest:g}). Nothing was sent.",
            )
        return choices
