"""An algorithm, a reward signal and an encoder, written as a contributor would add them."""

import torch
from torch import nn

from simherd.algorithms.base import Algorithm, RolloutStats
from simherd.algorithms.rewards.base import RewardSignal
from simherd.algorithms.stats import UpdateStats
from simherd.networks.visual_encoders import VisualEncoder
from simherd.rollouts.batches import Transitions
from simherd.settings.behavior import RewardSignalSettings
from simherd.settings.hyperparameters import Hyperparameters


class BanditHyperparameters(Hyperparameters):
    batch_size: int = 64
    buffer_size: int = 64
    baseline: float = 0.0


class Bandit(Algorithm):
    """Makes an action likelier by the reward that follows it at once. It has no critic."""

    settings_model = BanditHyperparameters
    is_on_policy = True
    held = ()

    def build_critics(self):
        return {}

    @property
    def steps_between_updates(self):
        return self.hyperparameters.buffer_size

    @property
    def steps_until_update(self):
        return self.steps_between_updates - sum(map(len, self.held))

    @torch.no_grad()
    def add(self, rollout):
        transitions = self.observe(rollout)
        rewards = self.compute_rewards(transitions, rollout.lengths)
        transitions.reward = rewards.sum(1)
        self.held = [*self.held, transitions]
        return RolloutStats({}, self.by_signal("Reward", rewards))

    def update(self, step, should_stop):
        batch, self.held = Transitions.join(self.held), ()
        hidden, _ = self.actor.body(self.actor.normalizer(batch.observations))
        log_probs, _ = self.actor.head.evaluate_actions(
            hidden, batch.action_mask, batch.continuous, batch.discrete
        )
        baseline = self.hyperparameters.baseline
        self.optimizer.backward(-(log_probs.sum(1) * (batch.reward - baseline)).mean())
        self.optimizer.step(self.learning_rate(step))
        return UpdateStats({"Policy/Baseline": baseline})


class AliveSettings(RewardSignalSettings):
    bonus: float = 1.0


class Alive(RewardSignal):
    """Pays the same for every step, and counts the steps."""

    settings_model = AliveSettings

    def __init__(self, spec, settings, generator, demos=None):
        super().__init__(spec, settings, generator)
        self.register_buffer("steps", torch.zeros(()))

    def observe(self, batch):
        self.steps += len(batch)

    def reward(self, batch):
        return torch.full_like(batch.reward, self.settings.strength * self.settings.bonus)


class PoolingEncoder(VisualEncoder):
    smallest_side, floats_per_pixel = 4, 1

    def build_layers(self, channels):
        return [nn.MaxPool2d(4), nn.Conv2d(channels, 2, kernel_size=1), nn.ReLU()]
