"""The names from which a user's algorithm or reward signal is built. Importing this loads torch."""

from simherd.algorithms.base import Algorithm, RolloutStats, ShouldStop
from simherd.algorithms.on_policy import Losses
from simherd.algorithms.poca import POCA
from simherd.algorithms.ppo import PPO
from simherd.algorithms.rewards.base import LearnedReward, RewardSignal
from simherd.algorithms.sac import SAC, SACLosses
from simherd.algorithms.stats import UpdateStats
from simherd.networks.visual_encoders import as_floats
from simherd.rollouts.batches import Batch, Transitions
from simherd.rollouts.replay import ReplayBuffer
from simherd.rollouts.rollout import Rollout
from simherd.settings.behavior import BehaviorSettings, LearnedRewardSettings, RewardSignalSettings
from simherd.settings.hyperparameters import (
    Hyperparameters,
    POCAHyperparameters,
    PPOHyperparameters,
    SACHyperparameters,
)

__all__ = [
    "POCA",
    "PPO",
    "SAC",
    "Algorithm",
    "Batch",
    "BehaviorSettings",
    "Hyperparameters",
    "LearnedReward",
    "LearnedRewardSettings",
    "Losses",
    "POCAHyperparameters",
    "PPOHyperparameters",
    "ReplayBuffer",
    "RewardSignal",
    "RewardSignalSettings",
    "Rollout",
    "RolloutStats",
    "SACHyperparameters",
    "SACLosses",
    "ShouldStop",
    "Transitions",
    "UpdateStats",
    "as_floats",
]
