"""Small environments for the tests. Workers import this module by its name."""

import ctypes
import os
import sys
import threading
import time

import gymnasium
import numpy as np
from gymnasium import spaces
from mlagents_envs import base_env


class Counter(gymnasium.Env):
    """Observes [step, seed]. Action 1 makes it do what `trouble` says; episodes last 5 steps."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = spaces.Discrete(2)
    label = "default"

    def __init__(self, trouble=None):
        self.trouble = trouble
        self.state = np.zeros(2, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.trouble == "reset":
            raise KeyError("no start position")
        self.state[:] = 0, self.state[1] if seed is None else seed % 2**24
        return self.state, {"pid": os.getpid()}

    def step(self, action):
        self.state[0] += 1
        if action == 1:
            self.make_trouble()
        return self.state, 1.0, self.state[0] == 5, False, {"pid": os.getpid()}

    def make_trouble(self):
        if self.trouble == "raise":
            raise Fussy(threading.Lock(), "the wheel came off")
        if self.trouble == "segfault":
            ctypes.string_at(0)
        if self.trouble == "hang":
            time.sleep(600)  # stuck here
        if self.trouble in ("exit", "_exit"):
            (sys.exit if self.trouble == "exit" else os._exit)(3)
        if self.trouble == "nan":
            self.state[1] = np.nan


class Fussy(Exception):
    """Pickle can neither send nor rebuild it."""

    def __init__(self, lock, why):
        super().__init__(why)
        self.lock = lock


class Sampled(gymnasium.Env):
    """Observes samples of any space, ends at random, and tells its last action in `info`."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012
    render_mode = "rgb_array"

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space
        self.gain = 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1 << 30)))
        return self.observation_space.sample(), {"options": repr(options), "nested": {"n": 1}}

    def step(self, action):
        chance = self.np_random.random()
        info = {"action": repr(action)} | ({"rare": np.arange(2)} if chance > 0.5 else {})
        reward = np.float32(chance * self.gain)
        return self.observation_space.sample(), reward, chance < 0.15, 0.1 < chance < 0.25, info

    def render(self):
        return np.full((4, 6, 3), self.gain, np.uint8)

    def scaled(self, value, offset=0):
        return self.gain * value + offset


class Pair(base_env.BaseEnv):
    """Two agents that observe their last action. Agent 7's episode ends every third step."""

    behavior_specs = {  # noqa: RUF012
        "Pair": base_env.BehaviorSpec(
            [base_env.ObservationSpec((1,), (1,), base_env.ObservationType.DEFAULT, "last")],
            base_env.ActionSpec(1, ()),
        )
    }

    def reset(self):
        self.last, self.count = np.zeros((2, 1), np.float32), 0

    def step(self):
        self.count += 1

    def set_actions(self, behavior_name, action):
        self.last = action.continuous

    def set_action_for_agent(self, behavior_name, agent_id, action):
        raise NotImplementedError

    def get_steps(self, behavior_name):
        ids, none, ones = np.array([3, 7]), np.zeros(2), np.ones(2)
        ended = slice(1, 2 if self.count % 3 == 0 and self.count else 1)
        return (
            base_env.DecisionSteps([self.last], ones, ids, None, none, none),
            base_env.TerminalSteps(
                [self.last[ended] + 10],
                5 * ones[ended],
                none[ended],
                ids[ended],
                *[none[ended]] * 2,
            ),
        )

    def close(self):
        pass


class Scripted(gymnasium.Env):
    """Returns what it was told to, and keeps the actions that it gets in `got`."""

    def __init__(self, space=None, actions=None, observation=None, got=None, **result):
        self.observation_space = spaces.Box(-9, 9, (1,)) if space is None else space
        self.action_space = spaces.Discrete(2) if actions is None else actions
        self.observation = np.zeros(1, np.float32) if observation is None else observation
        self.result = {"reward": 0.0, "terminated": False, "truncated": False, "info": {}} | result
        self.got = [] if got is None else got

    def reset(self, *, seed=None, options=None):
        return self.observation, self.result["info"]

    def step(self, action):
        self.got.append(action)
        return self.observation, *self.result.values()


class Teams(base_env.BaseEnv):
    """Two teams that each number their agents 0 and 1, in group 1, and observe [team, id].

    An episode lasts three steps, and each pays 1 to team 0 and 10 to team 1. `changes` replaces
    fields of the decisions.
    """

    spec = base_env.BehaviorSpec(
        [base_env.ObservationSpec((2,), (1,), base_env.ObservationType.DEFAULT, "who")],
        base_env.ActionSpec(0, (2, 3)),
    )
    behavior_specs = {"A?team=0": spec, "A?team=1": spec}  # noqa: RUF012

    def __init__(self, **changes):
        self.changes = changes

    def reset(self):
        self.count = 0

    def step(self):
        self.count += 1

    def ids(self, team):
        return np.arange(2)

    def get_steps(self, behavior_name):
        team = int(behavior_name[-1])
        ids = self.ids(team)
        pay, groups = np.full(len(ids), 10.0**team), np.ones(len(ids), np.int32)
        fields = {
            "obs": [np.stack([np.full(len(ids), team), ids], axis=1)],
            "reward": pay,
            "agent_id": ids,
            "group_id": groups,
            "group_reward": 2 * pay,
        }
        terminals = base_env.TerminalSteps.empty(self.spec)
        if self.count and self.count % 3 == 0:
            terminals = base_env.TerminalSteps(interrupted=np.zeros(len(ids), bool), **fields)
        return base_env.DecisionSteps(**{"action_mask": None} | fields | self.changes), terminals

    def set_actions(self, *arguments):
        pass

    set_action_for_agent = close = set_actions
