"""`UnityAECEnv` and `UnityParallelEnv`, with the interface of PettingZoo 1.15 that 1.1.0 has."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping
from typing import Any

import numpy as np
from mlagents_envs.base_env import ActionTuple, BaseEnv, DecisionSteps, TerminalSteps

from simherd.compat.gym_wrapper import gym

if not importlib.util.find_spec("pettingzoo"):
    raise ImportError("ML-Agents' PettingZoo wrappers need PettingZoo: pip install pettingzoo")

from pettingzoo import AECEnv, ParallelEnv

__all__ = ["UnityAECEnv", "UnityParallelEnv", "UnityPettingzooBaseEnv"]

_ID_MARK = "?agent_id="


class UnityPettingzooBaseEnv:
    """What both wrappers share. Their agents are those of Unity's latest message.

    An agent that ends an episode and decides again in one message is listed twice, and is not done.
    Its info then has the key `interrupted`.
    """

    def __init__(
        self, env: BaseEnv, seed: int | None = None, metadata: dict[str, Any] | None = None
    ) -> None:
        self._env: Any = env
        self._seed = seed
        self.metadata = metadata or {}
        self._action_spaces: dict[str, Any] = {}
        self._observation_spaces: dict[str, Any] = {}
        self._possible_agents: set[str] = set()
        self._forget_step()
        if not self._open_env.behavior_specs:
            env.step()
            self._read_step()

    def _forget_step(self) -> None:
        self._agents: list[str] = []
        self._live_agents: list[str] = []
        self._agent_index = 0
        self._rows: dict[str, int] = {}
        self._actions: dict[str, ActionTuple] = {}
        self._observations: dict[str, Any] = {}
        self._dones: dict[str, bool] = {}
        self._rewards: dict[str, float] = {}
        self._cumulative_rewards: dict[str, float] = {}
        self._infos: dict[str, dict[str, Any]] = {}

    @property
    def agents(self) -> list[str]:
        return sorted(self._live_agents)

    @property
    def possible_agents(self) -> list[str]:
        return sorted(self._possible_agents)

    @property
    def dones(self) -> dict[str, bool]:
        return dict(self._dones)

    @property
    def rewards(self) -> dict[str, float]:
        return dict(self._rewards)

    @property
    def infos(self) -> dict[str, dict[str, Any]]:
        return dict(self._infos)

    @property
    def side_channel(self) -> dict[str, Any]:
        """The environment's side channels, by the names of their classes."""
        channels = self._open_env._side_channel_manager._side_channels_dict.values()
        return {type(channel).__name__: channel for channel in channels}

    @property
    def observation_spaces(self) -> dict[str, Any]:
        return {agent: self.observation_space(agent) for agent in self._possible_agents}

    @property
    def action_spaces(self) -> dict[str, Any]:
        return {agent: self.action_space(agent) for agent in self._possible_agents}

    def observation_space(self, agent: str) -> Any:
        if (behavior := _behavior_of(agent)) not in self._observation_spaces:
            sensors = self._open_env.behavior_specs[behavior].observation_specs
            parts = [gym.spaces.Box(-np.inf, np.inf, each.shape, np.float32) for each in sensors]
            self._observation_spaces[behavior] = _joined(parts)
        return self._observation_spaces[behavior]

    def action_space(self, agent: str) -> Any:
        if (behavior := _behavior_of(agent)) not in self._action_spaces:
            size, branches = self._open_env.behavior_specs[behavior].action_spec
            parts = [gym.spaces.Box(-1, 1, (size,), np.float32)] if size else []
            if len(branches) == 1 and not size:
                parts.append(gym.spaces.Discrete(branches[0]))
            elif branches:
                parts.append(gym.spaces.MultiDiscrete(branches))
            if not parts:
                raise gym.error.Error(f"Behavior {behavior} has no actions.")
            for part in parts if self._seed is not None else ():
                part.seed(self._seed)
            self._action_spaces[behavior] = _joined(parts)
        return self._action_spaces[behavior]

    def reset(self) -> Any:
        self._open_env.reset()
        self._possible_agents.clear()
        self._read_step()
        self._dones = dict.fromkeys(self._agents, False)
        self._rewards = dict.fromkeys(self._agents, 0)
        self._cumulative_rewards = dict(self._rewards)

    def seed(self, seed: int | None = None) -> None:
        """Seeds the action spaces that have not been asked for yet. Unity's seed stays."""
        self._seed = seed

    def render(self, mode: str = "human") -> None:
        """A Unity player draws its own window."""

    def state(self) -> None:
        """Unity shows no global state."""

    def close(self) -> None:
        if self._env is not None:
            self._env.close()
            self._env = None

    @property
    def _open_env(self) -> Any:
        if self._env is None:
            raise gym.error.Error("This environment is closed.")
        return self._env

    def _require_agents(self) -> None:
        if self._open_env and not self._live_agents:
            raise gym.error.Error("There is no agent to act. Call reset() first.")

    def _read_step(self) -> None:
        self._forget_step()
        while True:
            for behavior, spec in self._env.behavior_specs.items():
                decisions, terminals = self._env.get_steps(behavior)
                self._actions[behavior] = spec.action_spec.empty_action(len(decisions))
                self._add_agents(behavior, decisions, terminals)
            if self._agents:
                break
            self._env.step()
        self._live_agents = list(self._agents)
        self._possible_agents.update(self._agents)
        self._cumulative_rewards = dict(self._rewards)

    def _add_agents(
        self, behavior: str, decisions: DecisionSteps, terminals: TerminalSteps
    ) -> None:
        deciding, ended = (
            [f"{behavior}{_ID_MARK}{agent_id}" for agent_id in steps.agent_id]
            for steps in (decisions, terminals)
        )
        self._agents += deciding + ended
        self._rows |= {agent: row for row, agent in enumerate(deciding)}
        for agents, steps in ((ended, terminals), (deciding, decisions)):
            for row, agent in enumerate(agents):
                self._observations[agent] = _observation(steps, row)
                self._rewards[agent], self._dones[agent] = steps.reward[row], steps is terminals
        for agents, steps in ((deciding, decisions), (ended, terminals)):
            for row, agent in enumerate(agents):
                self._infos[agent] = {
                    "behavior_name": behavior,
                    "group_id": int(steps.group_id[row]),
                    "group_reward": steps.group_reward[row],
                }
        for agent, interrupted in zip(ended, terminals.interrupted, strict=True):
            self._infos[agent]["interrupted"] = interrupted

    def _take_action(self, agent: str, action: Any) -> None:
        if agent not in self._dones:
            raise gym.error.Error(f"There is no agent {agent!r} in this step, only {self.agents}.")
        if self._dones[agent]:
            if agent in self._live_agents:
                self._live_agents.remove(agent)
                for each in (self._dones, self._rewards, self._cumulative_rewards, self._infos):
                    del each[agent]
            return
        space = self.action_space(agent)
        is_hybrid = isinstance(space, gym.spaces.Tuple)
        misfit = gym.error.Error(f"The action {action!r} of {agent} is not in {space}.")
        try:
            pairs = zip(space.spaces, action, strict=True) if is_hybrid else [(space, action)]
            parts = [(part, np.array(own, part.dtype).reshape(part.shape)) for part, own in pairs]
        except (TypeError, ValueError):
            raise misfit from None
        actions = self._actions[_behavior_of(agent)]
        for part, values in parts:
            if not part.contains(values):
                raise misfit
            table = actions.continuous if isinstance(part, gym.spaces.Box) else actions.discrete
            table[self._rows[agent]] = values

    def _step(self) -> None:
        for behavior, actions in self._actions.items():
            self._open_env.set_actions(behavior, actions)
        self._open_env.step()
        self._read_step()


class UnityAECEnv(UnityPettingzooBaseEnv, AECEnv):  # type: ignore[misc]
    """The agents act one after another. `last` and `observe` return four values."""

    @property
    def agent_selection(self) -> str:
        return self._agents[self._agent_index if self._live_agents else 0]

    def observe(self, agent_id: str) -> tuple[Any, float, bool, dict[str, Any]]:
        return (
            self._observations[agent_id],
            self._cumulative_rewards[agent_id],
            self._dones[agent_id],
            self._infos[agent_id],
        )

    def last(self, observe: bool = True) -> tuple[Any, float, bool, dict[str, Any]]:
        observation, reward, done, info = self.observe(self.agent_selection)
        return observation if observe else None, reward, done, info

    def step(self, action: Any) -> None:
        self._require_agents()
        self._take_action(self.agent_selection, action)
        self._agent_index += 1
        self._rewards = dict.fromkeys(self._rewards, 0)
        if self._agent_index == len(self._agents) and self._live_agents:
            self._step()


class UnityParallelEnv(UnityPettingzooBaseEnv, ParallelEnv):  # type: ignore[misc]
    """All agents act at once. `reset` returns the observations, and `step` returns four values."""

    def reset(self) -> dict[str, Any]:
        super().reset()
        return self._observations

    def step(self, actions: Mapping[str, Any]) -> tuple[dict[str, Any], ...]:
        if actions and not self._agents:
            self._require_agents()
        for agent, action in actions.items():
            self._take_action(agent, action)
        self._step()
        self._live_agents = [agent for agent in self._agents if not self._dones[agent]]
        return self._observations, self.rewards, self.dones, self.infos


def _behavior_of(agent: str) -> str:
    return agent.rpartition(_ID_MARK)[0] or agent


def _joined(spaces: list[Any]) -> Any:
    return spaces[0] if len(spaces) == 1 else gym.spaces.Tuple(spaces)


def _observation(steps: DecisionSteps | TerminalSteps, row: int) -> Any:
    sensors = [values[row] for values in steps.obs]
    if isinstance(steps, DecisionSteps) and steps.action_mask is not None:
        return {"observation": sensors, "action_mask": [mask[row] for mask in steps.action_mask]}
    return sensors[0] if len(sensors) == 1 else sensors
