"""A worker's Gymnasium environments as the agents of one behavior."""

from __future__ import annotations

import math
import random
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from mlagents_envs.base_env import BehaviorSpec

from simherd.diagnosis.evidence import Finding
from simherd.herd.source import SEED_RANGE
from simherd.hosts.python import gym_api
from simherd.hosts.python.group import ENV_ERRORS, EnvGroup
from simherd.hosts.python.gym_spaces import Actuator, sensors_of
from simherd.specs import Array, Entries, ImageFormat


class _Row(NamedTuple):
    agent_id: int
    observations: list[Array]
    forbidden: Array
    reward: float = 0.0
    interrupted: bool = False


class GymAgents:
    """An agent's id is its environment's place in the worker."""

    def __init__(self, group: EnvGroup, seed: int, images: ImageFormat) -> None:
        self._group = group
        first, count = group.envs[0], len(group.envs)
        self._sensors = sensors_of(first.observation_space, images)
        self._actuators = [Actuator(env.action_space) for env in group.envs]
        actions = self._actuators[0].spec
        for env, actuator in zip(group.envs, self._actuators, strict=True):
            shapes = [sensor.spec.shape for sensor in sensors_of(env.observation_space, images)]
            if (
                shapes != [sensor.spec.shape for sensor in self._sensors]
                or actuator.spec != actions
            ):
                raise Finding(
                    "bad-behavior",
                    "Environments that share a worker have spaces of different sizes.",
                    "Use envs_per_worker=1 for different environments.",
                )
        registered = getattr(getattr(first, "spec", None), "id", None)
        self._name = str(registered or type(getattr(first, "unwrapped", first)).__name__)
        self.specs = {self._name: BehaviorSpec([sensor.spec for sensor in self._sensors], actions)}
        self._allow_all = np.zeros(sum(actions.discrete_branches), np.bool_)
        self._seeds: list[int | None] = [seed * count + index for index in range(count)]
        self._later_seeds = random.Random(seed)
        self._deciding: list[_Row] = []

    def reset(self) -> dict[str, Entries]:
        self._deciding = [self._begin(index) for index in range(len(self._seeds))]
        return self._entries([])

    def step(self, actions: Mapping[str, tuple[Array, Array]]) -> dict[str, Entries]:
        ended = []
        for index, chosen in enumerate(zip(*actions[self._name], strict=True)):
            try:
                action = self._actuators[index].action(*chosen)
                observation, reward, terminated, truncated, info = gym_api.step(
                    self._group.envs[index], action
                )
                if not math.isfinite(np.float32(reward)):
                    raise Finding("nan-data", f"The environment returned the reward {reward}.")
                row = self._row(index, observation, info, reward, truncated and not terminated)
            except ENV_ERRORS as error:
                self._replace(index, error, "step")
                row, truncated = self._deciding[index]._replace(reward=0.0, interrupted=True), True
            if truncated or terminated:
                ended.append(row)
                row = self._begin(index)
            self._deciding[index] = row
        return self._entries(ended)

    def _begin(self, index: int) -> _Row:
        while True:  # The owner ends this worker when the quota is used up.
            seed, self._seeds[index] = self._seeds[index], None
            try:
                return self._row(index, *gym_api.reset(self._group.envs[index], {"seed": seed}))
            except ENV_ERRORS as error:
                self._replace(index, error, "reset")

    def _replace(self, index: int, error: BaseException, phase: Any) -> None:
        self._group.replace(index, error, phase)
        self._seeds[index] = self._later_seeds.randrange(SEED_RANGE)

    def _row(
        self,
        index: int,
        observation: Any,
        info: Any,
        reward: float = 0.0,
        interrupted: bool = False,
    ) -> _Row:
        forbidden = self._allow_all
        if "action_mask" in info and forbidden.size:  # Gymnasium's convention: 1 = allowed.
            forbidden = np.hstack(info["action_mask"]) == 0
            if forbidden.shape != self._allow_all.shape:
                raise Finding(
                    "bad-behavior",
                    f"info['action_mask'] has {forbidden.size} values for "
                    f"{self._allow_all.size} discrete actions.",
                    "Give one value for each action of each branch.",
                )
        observations = [sensor.read(observation) for sensor in self._sensors]
        return _Row(index, observations, forbidden, reward, interrupted)

    def _entries(self, ended: list[_Row]) -> dict[str, Entries]:
        rows = self._deciding + ended
        per_sensor = zip(*(row.observations for row in rows), strict=True)
        entries = Entries(
            deciding=len(self._deciding),
            agent_id=np.array([row.agent_id for row in rows], np.int32),
            reward=np.array([row.reward for row in rows], np.float32),
            group_id=np.zeros(len(rows), np.int32),
            group_reward=np.zeros(len(rows), np.float32),
            observations=[np.array(values) for values in per_sensor],
            interrupted=np.array([row.interrupted for row in ended], np.bool_),
            forbidden=np.array([row.forbidden for row in self._deciding]),
            superseded=[],
        )
        return {self._name: entries}
