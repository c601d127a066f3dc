import numpy as np
import torch
from mlagents_envs.base_env import ActionSpec, BehaviorSpec, ObservationSpec, ObservationType

from simherd.learning.algorithms import LEARNERS
from simherd.learning.policy import Policy
from simherd.learning.trajectories import Arrivals, TrajectoryAssembler
from simherd.settings import BehaviorSettings

ACTIONS = {
    "continuous": ActionSpec(3, ()),
    "one branch": ActionSpec(0, (4,)),
    "equal branches": ActionSpec(0, (3, 3)),
    "hybrid": ActionSpec(2, (2, 5, 1)),
}


def spec_of(actions, sizes=(4, 0, 3)):
    sensors = [ObservationSpec((n,), (1,), ObservationType.DEFAULT, f"size{n}") for n in sizes]
    return BehaviorSpec(sensors, actions)


def new_learner(spec, seed=0, demos=None, **settings):
    settings = {"network_settings": {"hidden_units": 16, "normalize": True}} | settings
    settings = BehaviorSettings.model_validate(settings)
    return LEARNERS[settings.trainer_type](spec, settings, seed, torch.device("cpu"), demos)


def trained_looking(spec, **settings):
    """Nothing is left at its initial value, where a mistake could multiply by 0 or 1."""
    ppo = new_learner(spec, **settings)
    generator = torch.Generator().manual_seed(1)
    ppo.optimizer.weights += 0.2 * torch.randn(len(ppo.optimizer.weights), generator=generator)
    observations, _ = random_inputs(spec, 50, seed=2)
    ppo.actor.normalizer.update([torch.from_numpy(0.3 * values + 1) for values in observations])
    return ppo


def random_inputs(spec, rows, seed=0):
    """Observations, and masks that leave each branch its first action."""
    random = np.random.default_rng(seed)
    observations = [
        random.normal(0, 2, (rows, *sensor.shape)).astype(np.float32)
        for sensor in spec.observation_specs
    ]
    branches = spec.action_spec.discrete_branches
    forbidden = random.random((rows, sum(branches))) < 0.4
    forbidden[:, np.cumsum([0, *branches], dtype=int)[:-1]] = False
    return observations, forbidden


class Scene:
    """Agents with random observations, played by a learner's policy into real rollouts."""

    def __init__(self, learner, agents=2, time_horizon=64, group=0):
        self.spec = learner.actor.spec
        self.policy = Policy("B", learner.actor, 0, deterministic=False)
        self.assembler = TrajectoryAssembler(time_horizon, tracks_groups=True)
        self.keys, self.groups = np.arange(agents), np.full(agents, group, np.int32)
        self.steps = 0

    def step(self, reward=0.0, ended=(), interrupted=False, absent=()):
        """Those that have `ended` begin anew in the same step, unless they are `absent`."""
        self.steps += 1
        keys, assembler = self.keys, self.assembler
        rewards = np.full(len(keys), reward, np.float32)
        if len(ended):
            finals, _ = random_inputs(self.spec, len(keys), 1000 + self.steps)
            last = Arrivals(keys, finals, rewards, 0 * rewards).only(np.isin(keys, ended))
            assembler.end_episodes(last, np.full(len(ended), interrupted))
        if (here := ~np.isin(keys, absent)).any():
            observations, forbidden = random_inputs(self.spec, len(keys), self.steps)
            deciding = Arrivals(keys, observations, rewards, 0 * rewards).only(here)
            size = self.policy.memory_size
            memory = assembler.recall(deciding.keys, size) if size else None
            choices = self.policy.choose(deciding.observations, forbidden[here], memory)
            teams = 0 * deciding.keys
            assembler.record(deciding, forbidden[here], choices, teams, self.groups[here], 0)
        assembler.end_step()

    def episodes(self, length, reward=0.0, interrupted=False):
        """One of every agent."""
        for _ in range(length):
            self.step(reward)
        self.step(reward, self.keys, interrupted, absent=self.keys)
        return self.assembler.take()
