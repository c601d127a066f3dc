"""The classes that every reward signal derives from."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import torch
from mlagents_envs.base_env import BehaviorSpec
from torch import Tensor, nn

from simherd.networks.body import Body
from simherd.networks.normalizer import Normalizer
from simherd.rollouts.batches import Transitions
from simherd.settings.behavior import LearnedRewardSettings, RewardSignalSettings


class RewardSignal(nn.Module, ABC):
    """Gives each transition a reward, for which the critic gets a value head of its own.

    Its parameters and buffers are saved in checkpoints.
    """

    settings_model: ClassVar[type[RewardSignalSettings]] = RewardSignalSettings
    ignores_termination: ClassVar[bool] = False
    """Whether the future has a value even after a real ending, so that dying forfeits none."""
    needs_next_observations: ClassVar[bool] = False

    def __init__(
        self,
        spec: BehaviorSpec,
        settings: RewardSignalSettings,
        generator: torch.Generator,
        demos: Transitions | None = None,
    ) -> None:
        """It is given `demos` if its settings have a `demo_path`."""
        super().__init__()
        self.spec = spec
        self.settings = settings

    def observe(self, batch: Transitions) -> None:
        """Sees every transition once, as it arrives."""

    @abstractmethod
    def reward(self, batch: Transitions) -> Tensor:
        """Returns one reward for each row, already multiplied by `strength`."""


class LearnedReward(RewardSignal):
    """A reward signal with a network, which its own optimizer trains at every update."""

    settings_model: ClassVar[type[LearnedRewardSettings]] = LearnedRewardSettings
    settings: LearnedRewardSettings

    def __init__(
        self,
        spec: BehaviorSpec,
        settings: LearnedRewardSettings,
        generator: torch.Generator,
        demos: Transitions | None = None,
        *,
        extra_inputs: int = 0,
    ) -> None:
        """`extra_inputs` is the number of values that `encode` gets beside the observations."""
        super().__init__(spec, settings, generator, demos)
        self.network_settings = settings.network_settings.model_copy(update={"memory": None})
        self.normalizer = Normalizer(spec.observation_specs, self.network_settings.normalize)
        self.body = Body(spec, self.network_settings, generator, extra_inputs)

    def encode(self, observations: Sequence[Tensor], extra: Tensor | None = None) -> Tensor:
        hidden: Tensor = self.body(self.normalizer(observations), None, extra)[0]
        return hidden

    @abstractmethod
    def loss(self, batch: Transitions, share: float) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns what one gradient step minimizes, and statistics by tag. All are means over rows.

        A large minibatch comes in several parts, and `share` is this one's fraction of it.
        """
