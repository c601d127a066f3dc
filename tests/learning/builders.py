import numpy as np
import torch
from mlagents_envs.base_env import ActionSpec, BehaviorSpec, ObservationSpec, ObservationType

from simherd.registries import ALGORITHMS
from simherd.rollouts.policy import Actions, Policy
from simherd.rollouts.trajectories import AgentSteps, TrajectoryAssembler, agent_keys
from simherd.settings import BehaviorSettings
from tests.learning.network_cases import BRANCHES, CONTINUOUS

ROWS = 8
ACTIONS = {
    "continuous": ActionSpec(3, ()),
    "one branch": ActionSpec(0, (4,)),
    "equal branches": ActionSpec(0, (3, 3)),
    "hybrid": ActionSpec(2, (2, 5, 1)),
}


def spec_of(actions, sizes=(4, 0, 3)):
    sensors = [ObservationSpec((n,), (1,), ObservationType.DEFAULT, f"size{n}") for n in sizes]
    return BehaviorSpec(sensors, actions)


def new_algorithm(spec, seed=0, demos=None, **settings):
    settings = {"network_settings": {"hidden_units": 16, "normalize": True}} | settings
    settings = BehaviorSettings.model_validate(settings)
    return ALGORITHMS[settings.trainer_type](spec, settings, seed, torch.device("cpu"), demos)


def trained_looking(spec, **settings):
    """Nothing is left at its initial value, where a mistake could multiply by 0 or 1."""
    ppo = new_algorithm(spec, **settings)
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
    action_mask = random.random((rows, sum(branches))) < 0.4
    action_mask[:, np.cumsum([0, *branches], dtype=int)[:-1]] = False
    return observations, action_mask


class Scene:
    """Agents with random observations, played by an algorithm's policy into real rollouts."""

    def __init__(self, algorithm, agents=2, time_horizon=64, group=0):
        self.spec = algorithm.actor.spec
        self.policy = Policy("B", algorithm.actor, 0, deterministic=False)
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
            last = AgentSteps(keys, finals, rewards, 0 * rewards).only(np.isin(keys, ended))
            assembler.end_episodes(last, np.full(len(ended), interrupted))
        if (here := ~np.isin(keys, absent)).any():
            observations, action_mask = random_inputs(self.spec, len(keys), self.steps)
            deciding = AgentSteps(keys, observations, rewards, 0 * rewards).only(here)
            size = self.policy.memory_size
            memory = assembler.recall(deciding.keys, size) if size else None
            chosen = self.policy.choose(deciding.observations, action_mask[here], memory)
            teams = 0 * deciding.keys
            assembler.record(deciding, action_mask[here], chosen, teams, self.groups[here], 0)
        assembler.end_step()

    def episodes(self, length, reward=0.0, interrupted=False):
        """One of every agent."""
        for _ in range(length):
            self.step(reward)
        self.step(reward, self.keys, interrupted, absent=self.keys)
        return self.assembler.take()


class Driver:
    """An entry's observation is a number, and its reward and action are that number too."""

    def __init__(self, time_horizon):
        self.assembler = TrajectoryAssembler(time_horizon)

    def steps(self, worker, entries):
        numbers = np.array(list(entries.values()), np.float32)
        keys = agent_keys(worker, np.array(list(entries), np.int32))
        return AgentSteps(keys, [numbers[:, None]], numbers, numbers / 2)

    def decide(self, worker, entries):
        steps, rows = self.steps(worker, entries), len(entries)
        numbers, zeros = steps.observations[0], np.zeros(rows, np.int32)
        chosen = Actions(numbers, numbers, np.zeros((rows, 0), np.int64), numbers, numbers[:, 0])
        self.assembler.record(steps, np.zeros((rows, 0), bool), chosen, zeros, zeros, 7)

    def end(self, worker, entries, interrupted=False):
        self.assembler.end_episodes(self.steps(worker, entries), np.full(len(entries), interrupted))

    def take(self):
        """Trajectories as (observations, rewards, final observation, terminated), and episodes."""
        ready = self.assembler.ready_steps
        if not ready:
            return [], []
        rollout = self.assembler.take()
        assert len(rollout) == ready
        np.testing.assert_array_equal(rollout.continuous, rollout.observations[0])
        np.testing.assert_array_equal(rollout.group_reward, rollout.reward / 2)
        assert set(rollout.policy_version) == {7}
        cuts = rollout.lengths.cumsum()[:-1]
        trajectories = zip(
            [part.tolist() for part in np.split(rollout.observations[0][:, 0], cuts)],
            [part.tolist() for part in np.split(rollout.reward, cuts)],
            rollout.final_observations[0][:, 0].tolist(),
            rollout.terminated.tolist(),
            strict=True,
        )
        episodes = zip(rollout.episodes.reward, rollout.episodes.length, strict=True)
        return list(trajectories), list(episodes)


def algorithm_for(case, actions=(CONTINUOUS, BRANCHES), trainer_type="ppo"):
    sensors = [
        ObservationSpec(each["shape"], each["properties"], ObservationType(int(each["goal"])), "")
        for each in case["sensors"]
    ]
    return new_algorithm(
        BehaviorSpec(sensors, ActionSpec(*actions)),
        network_settings=case["network"],
        trainer_type=trainer_type,
        hyperparameters={"shared_critic": case["shared_critic"]} if trainer_type == "ppo" else {},
    )


def inputs_for(algorithm, seed=0):
    """Some entity rows are padding, and in the first row all are."""
    observations, action_mask = random_inputs(algorithm.actor.spec, ROWS, seed)
    for values in observations:
        if values.ndim == 3:
            values[0] = values[1::2, 1] = 0
        elif values.ndim == 4:
            values[:] = np.rint(np.abs(values) % 1 * 255) / 255
    return observations, action_mask
