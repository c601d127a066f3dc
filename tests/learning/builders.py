import numpy as np
import torch
from mlagents_envs.base_env import ActionSpec, BehaviorSpec, ObservationSpec, ObservationType

from simherd.learning.ppo import PPO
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


def new_ppo(spec, seed=0, **settings):
    settings = {"network_settings": {"hidden_units": 16, "normalize": True}} | settings
    return PPO(spec, BehaviorSettings.model_validate(settings), seed, torch.device("cpu"))


def trained_looking_ppo(spec):
    """Nothing is left at its initial value, where a mistake could multiply by 0 or 1."""
    ppo = new_ppo(spec)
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
