"""A scene that a test writes as one function, played in this process."""

import contextlib
import functools
from typing import NamedTuple
from unittest import mock

import numpy as np
from mlagents_envs import base_env

from simherd import EnvManager
from simherd.rollouts.rollout import join
from simherd.settings import RunSettings
from simherd.training.collector import PolicyId, PolicyPlan
from simherd.training.curriculum import ParameterSender
from simherd.training.local_collector import LocalCollector
from simherd.training.simulators import Simulators
from tests.learning.builders import new_algorithm

POLICY = PolicyId("A")


class Step(NamedTuple):
    agent: int
    observation: object
    reward: float = 0.0
    done: bool = False
    group: int = 0
    group_reward: float = 0.0
    team: int = 0


class Scripted(base_env.BaseEnv):
    """Plays `script(t, env)`, which returns the `Step`s of behavior A. A restart begins at 0."""

    def __init__(self, script, earlier):
        self.script, self.generation, self.t, self.actions = script, len(earlier), -1, []
        earlier.append(self)

    def reset(self):
        self.step()

    def step(self):
        self.t += 1
        self.steps = self.script(self.t, self)
        if self.t == 0:
            shape = np.shape(self.steps[0].observation)
            properties = {1: (1,), 2: (4, 1), 3: (1, 2, 2)}[len(shape)]
            sensor = base_env.ObservationSpec(
                shape,
                tuple(map(base_env.DimensionProperty, properties)),
                base_env.ObservationType.DEFAULT,
                "Eye",
            )
            self.spec = base_env.BehaviorSpec([sensor], base_env.ActionSpec(1, ()))

    @property
    def behavior_specs(self):
        return {f"A?team={step.team}": self.spec for step in self.steps}

    def get_steps(self, key):
        halves = []
        for done in (False, True):
            rows = [s for s in self.steps if s.done == done and key == f"A?team={s.team}"]
            halves.append(
                {
                    "obs": [np.array([row.observation for row in rows], np.float32)],
                    "reward": np.array([row.reward for row in rows], np.float32),
                    "agent_id": np.array([row.agent for row in rows], np.int32),
                    "group_id": np.array([row.group for row in rows], np.int32),
                    "group_reward": np.array([row.group_reward for row in rows], np.float32),
                }
            )
        interrupted = np.zeros(len(halves[1]["reward"]), bool)
        return (
            base_env.DecisionSteps(action_mask=None, **halves[0]),
            base_env.TerminalSteps(interrupted=interrupted, **halves[1]),
        )

    def set_actions(self, key, action):
        self.actions.append(action.continuous[:, 0].copy())

    def set_action_for_agent(self, key, agent, action):
        raise NotImplementedError

    def close(self):
        pass


def make():
    """`train` puts its scene here, for `--env` to find."""
    raise NotImplementedError


def train(project, script, *flags, **settings):
    """A whole run, with seed 1."""
    project.configure(name="A", **settings)
    envs = []
    with mock.patch(f"{__name__}.make", functools.partial(Scripted, script, envs)):
        env = ("--env", f"py:{__name__}:make", "--in-process", "--restarts-rate-limit-n", -1)
        return project.train(*env, "--seed", 1, *flags, scene=None)


class Collecting:
    """A collector with a fixed policy, and all that it has handed over."""

    def __init__(self, herd, envs, time_horizon, settings):
        self.herd, self.envs, self.rollouts, self.exits = herd, envs, [], []
        simulators = Simulators(herd, [], ParameterSender(RunSettings(), 0))
        self.collector = LocalCollector(simulators, longest_collect_s=60)
        (new_behavior,) = self.collector.collect({}).new_behaviors
        self.algorithm = new_algorithm(new_behavior.spec, **settings)
        tracks_groups = settings.get("trainer_type") == "poca"
        plan = PolicyPlan(
            actor=self.algorithm.actor,
            version=0,
            seed=0,
            deterministic=False,
            time_horizon=time_horizon,
            tracks_groups=tracks_groups,
            is_on_policy=True,
        )
        self.collector.add_policy(POLICY, plan)

    def until(self, condition):
        """Goes step by step."""
        while not condition():
            with mock.patch.object(self.herd, "poll", self._poll_once):
                result = self.collector.collect({POLICY: 1})
            self.rollouts += result.rollouts.values()
            self.exits += result.exits
        return self

    def until_step(self, t):
        return self.until(lambda: self.envs[-1].t >= t)

    @property
    def all(self):
        return join(self.rollouts)

    def _poll_once(self, timeout):
        events = EnvManager.poll(self.herd, timeout)
        self.collector.wake()
        return events


@contextlib.contextmanager
def collecting(script, time_horizon=8, **settings):
    envs = []
    sources = [lambda: Scripted(script, envs)]
    with EnvManager(sources, in_process=True, restarts_rate_limit_n=-1) as herd:
        yield Collecting(herd, envs, time_horizon, settings)
