"""A worker's Gymnasium environments as the agents of one behavior."""

from __future__ import annotations

import math
import random
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from mlagents_envs.base_env import BehaviorSpec

from simherd.diagnosis.evidence import KnownFailure
from simherd.herd.source import SEED_RANGE
from simherd.python_envs import gym_api
from simherd.python_envs.group import ENV_ERRORS, EnvGroup
from simherd.python_envs.gym_actions import MaskReader, effective_action_space
from simherd.python_envs.gym_spaces import Actuator, sensors_of
from simherd.specs import AgentEntries, Array, ImageFormat

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


class _Row(NamedTuple):
    """Holds one agent's data in one step."""

    agent_id: int
    observations: list[Array]
    action_mask: Array | None
    """None in a terminal row."""
    reward: float = 0.0
    interrupted: bool = False


class GymAgents:
    """Steps a worker's Gymnasium environments. An agent's id is its environment's index."""

    def __init__(self, group: EnvGroup, seed: int, images: ImageFormat) -> None:
        self._group = group
        first, count = group.envs[0], len(group.envs)
        self._sensors = [sensors_of(e.observation_space, images, group.warn) for e in group.envs]
        self._actuators = [Actuator(effective_action_space(env), group.warn) for env in group.envs]
        actions = self._actuators[0].spec
        shapes = {tuple(sensor.spec.shape for sensor in sensors) for sensors in self._sensors}
        if len(shapes) > 1 or any(actuator.spec != actions for actuator in self._actuators):
            raise KnownFailure(
                "bad-behavior",
                "Environments that share a worker have spaces of different sizes.",
                "Use envs_per_worker=1 for different environments.",
            )
        self._masks = [MaskReader(env, actions, group.warn) for env in group.envs]
        registered = getattr(getattr(first, "spec", None), "id", None)
        self._name = str(registered or type(getattr(first, "unwrapped", first)).__name__)
        self.specs = {self._name: BehaviorSpec([each.spec for each in self._sensors[0]], actions)}
        self._seeds: list[int | None] = [
            (seed * count + index) % SEED_RANGE for index in range(count)
        ]
        self._later_seeds = random.Random(seed)
        self._deciding: list[_Row] = []

    def reset(self) -> dict[str, AgentEntries]:
        self._deciding = [self._begin(index) for index in range(len(self._seeds))]
        return self._entries([])

    def step(self, actions: Mapping[str, tuple[Array, Array]]) -> dict[str, AgentEntries]:
        ended = []
        for index, chosen in enumerate(zip(*actions[self._name], strict=True)):
            try:
                row = self._step(index, self._actuators[index].action(*chosen))
            except ENV_ERRORS as error:
                self._replace(index, error, "step")
                row = _Row(index, self._deciding[index].observations, None, interrupted=True)
            if row.action_mask is None:
                ended.append(row)
                row = self._begin(index)
            self._deciding[index] = row
        return self._entries(ended)

    def _step(self, index: int, action: Any) -> _Row:
        env = self._group.envs[index]
        observation, reward, terminated, truncated, info = gym_api.step(env, action)
        if not abs(reward) <= _LARGEST_FLOAT32:
            why = ", which is too large for float32" if math.isfinite(reward) else ""
            raise KnownFailure("nan-data", f"The environment returned the reward {reward}{why}.")
        if terminated and observation is None:  # Nothing is learned from that one.
            return _Row(index, self._deciding[index].observations, None, reward)
        observations = [sensor.read(observation) for sensor in self._sensors[index]]
        if terminated or truncated:
            return _Row(index, observations, None, reward, interrupted=not terminated)
        return _Row(index, observations, self._masks[index].action_mask(observation, info), reward)

    def _begin(self, index: int) -> _Row:
        while True:  # The owner ends this worker when the quota is used up.
            env, seed, self._seeds[index] = self._group.envs[index], self._seeds[index], None
            try:
                if seed is not None:
                    gym_api.seed_own_generators(env, seed)
                observation, info = gym_api.reset(env, {"seed": seed})
                observations = [sensor.read(observation) for sensor in self._sensors[index]]
                return _Row(index, observations, self._masks[index].action_mask(observation, info))
            except ENV_ERRORS as error:
                self._replace(index, error, "reset")

    def _replace(self, index: int, error: BaseException, phase: Any) -> None:
        group = self._group
        group.replace(index, error, phase)
        self._masks[index] = MaskReader(group.envs[index], self._actuators[index].spec, group.warn)
        self._seeds[index] = self._later_seeds.randrange(SEED_RANGE)

    def _entries(self, ended: list[_Row]) -> dict[str, AgentEntries]:
        rows = self._deciding + ended
        per_sensor = zip(*(row.observations for row in rows), strict=True)
        entries = AgentEntries(
            deciding=len(self._deciding),
            agent_id=np.array([row.agent_id for row in rows], np.int32),
            reward=np.array([row.reward for row in rows], np.float32),
            group_id=np.zeros(len(rows), np.int32),
            group_reward=np.zeros(len(rows), np.float32),
            observations=[np.array(values) for values in per_sensor],
            interrupted=np.array([row.interrupted for row in ended], np.bool_),
            action_mask=np.array([row.action_mask for row in self._deciding]),
            superseded=[],
        )
        return {self._name: entries}
