"""What a learned reward signal provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import torch
from mlagents_envs.base_env import BehaviorSpec
from torch import Tensor, nn

from simherd.learning.batch import Transitions
from simherd.learning.networks import Body
from simherd.learning.normalizer import Normalizer
from simherd.settings.behavior import LearnedRewardSettings


class LearnedReward(nn.Module, ABC):
    outlasts_episodes: ClassVar[bool] = False
    """Whether the future has a value even after a real ending, so that dying forfeits none."""
    sees_next: ClassVar[bool] = False

    def __init__(
        self,
        spec: BehaviorSpec,
        settings: LearnedRewardSettings,
        generator: torch.Generator,
        extra_inputs: int = 0,
    ) -> None:
        super().__init__()
        self._network = settings.network_settings.model_copy(update={"memory": None})
        self._branches = spec.action_spec.discrete_branches
        self._strength = settings.strength
        self.normalizer = Normalizer(spec.observation_specs, self._network.normalize)
        self.body = Body(spec, self._network, generator, extra_inputs)

    def encode(self, observations: Sequence[Tensor], extra: Tensor | None = None) -> Tensor:
        return self.body.forward(self.normalizer(observations), None, extra)

    def observe(self, batch: Transitions) -> None:
        """Sees every transition once, as it arrives."""

    @abstractmethod
    def reward(self, batch: Transitions) -> Tensor:
        """[rows], times `strength`."""

    @abstractmethod
    def loss(self, batch: Transitions, share: float) -> tuple[Tensor, dict[str, Tensor]]:
        """What one gradient step minimizes, and statistics by tag: all means over rows.

        A large minibatch comes in pieces, and `share` is this one's part of it.
        """
