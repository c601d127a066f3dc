"""The reward that the scene gives."""

from __future__ import annotations

from torch import Tensor

from simherd.algorithms.rewards.base import RewardSignal
from simherd.rollouts.batches import Transitions


class Extrinsic(RewardSignal):
    """The agent's own reward from the simulator, plus its group's."""

    def reward(self, batch: Transitions) -> Tensor:
        return batch.reward * self.settings.strength
