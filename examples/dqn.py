"""Double DQN as a plug-in, with a value for each action of each discrete branch.

From this folder: simherd learn dqn.yaml --env stub:corridor
"""

import copy

import torch
from pydantic import Field
from torch.nn import functional

from simherd.plugins import Algorithm, Hyperparameters, ReplayBuffer, RolloutStats, UpdateStats

GRADIENT_STEPS_AT_ONCE = 16


class DQNHyperparameters(Hyperparameters):
    """The keys under `hyperparameters`. simherd checks a config against them."""

    batch_size: int = Field(64, ge=1)
    buffer_size: int = Field(50_000, ge=1)
    buffer_init_steps: int = Field(1000, ge=0)
    steps_per_update: int = Field(4, ge=1)
    tau: float = Field(0.02, gt=0, le=1)
    """How far the target network moves towards the actor in each gradient step."""
    exploration_steps: int = Field(10_000, ge=1)
    final_epsilon: float = Field(0.05, ge=0, le=1)


class DQN(Algorithm):
    """Learns the value of each action from a replay buffer, and takes the best."""

    settings_model = DQNHyperparameters
    is_on_policy = False
    acts_greedily = True

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.replay = ReplayBuffer(self.hyperparameters.buffer_size, keeps_next_masks=True)
        self.steps_not_learned_from = -self.hyperparameters.buffer_init_steps

    @classmethod
    def problems_with(cls, spec, settings):
        problems = []
        if spec.action_spec.continuous_size:
            problems.append("DQN takes only discrete actions. Use sac or ppo.")
        if settings.network_settings.memory:
            problems.append("DQN has no memory. Remove network_settings.memory.")
        if len({signal.gamma for signal in settings.reward_signals.values()}) > 1:
            problems.append("DQN adds up all rewards. Give every reward signal the same gamma.")
        return problems

    def build_critics(self):
        # Whatever is returned here is saved in checkpoints.
        self.target = copy.deepcopy(self.actor).requires_grad_(False)
        return {"target": self.target}

    @property
    def steps_between_updates(self):
        return GRADIENT_STEPS_AT_ONCE * self.hyperparameters.steps_per_update

    @property
    def steps_until_update(self):
        return self.steps_between_updates - self.steps_not_learned_from

    @torch.no_grad()
    def add(self, rollout):
        transitions = self.observe(rollout)
        rewards = self.compute_rewards(transitions, rollout.lengths)
        self.replay.add(rollout, transitions)
        self.steps_not_learned_from += len(rollout)
        return RolloutStats(estimates={}, rewards=self.by_signal("Reward", rewards))

    def update(self, step, should_stop):
        hyper = self.hyperparameters
        epsilon = max(hyper.final_epsilon, 1 - step / hyper.exploration_steps)
        self.actor.head.discrete.epsilon.fill_(epsilon)
        stats = UpdateStats({"Policy/Epsilon": epsilon})
        while self.steps_not_learned_from >= hyper.steps_per_update and not should_stop():
            batch = self.replay.sample(hyper.batch_size, self.generator, self.device)
            loss = self.loss(batch)
            self.optimizer.backward(loss)
            self.optimizer.step(self.learning_rate(step))
            self.move_target()
            self.signals.learn(batch, stats)  # For curiosity and the like.
            if self.cloning:
                self.cloning.update(step, stats, should_stop)
            self.steps_not_learned_from -= hyper.steps_per_update
            stats.add({"Losses/Q Loss": loss})
        return stats

    def loss(self, batch):
        """The value of a step is the sum of its branches' values."""
        values = self.values(self.actor, batch.observations)
        taken = values.gather(2, batch.discrete[:, :, None]).sum((1, 2))
        with torch.no_grad():
            following = batch.next_observations
            best = self.values(self.actor, following, batch.next_action_mask).argmax(2, True)
            future = self.values(self.target, following).gather(2, best).sum((1, 2))
            reward = self.signals.rewards(batch).sum(1)
            wanted = reward + self.signals.gammas[0] * future * ~batch.terminated
        return functional.smooth_l1_loss(taken, wanted)

    def values(self, network, observations, action_mask=None):
        """Returns [steps, branches, actions of the widest branch]."""
        hidden = self.hidden_units(network, observations)
        return network.head.discrete.values(hidden, action_mask)

    @torch.no_grad()
    def move_target(self):
        for kept, present in zip(self.target.parameters(), self.actor.parameters(), strict=True):
            kept.lerp_(present, self.hyperparameters.tau)
        for kept, present in zip(self.target.buffers(), self.actor.buffers(), strict=True):
            kept.copy_(present)
