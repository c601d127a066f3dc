"""`UnityToGymWrapper`, with the interface of Gym 0.21 that it has in mlagents-envs 1.1.0."""

from __future__ import annotations

import importlib
import importlib.util
import itertools
import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from mlagents_envs.base_env import ActionTuple, BaseEnv, DecisionSteps, TerminalSteps

__all__ = ["ActionFlattener", "GymStepResult", "UnityGymException", "UnityToGymWrapper"]

_HAS_GYM = importlib.util.find_spec("gym") is not None
gym: Any = importlib.import_module("gym" if _HAS_GYM else "gymnasium")
"""The library of the spaces and errors. A script that imports Gym itself needs Gym's."""
# As a gymnasium.Env, libraries would take it to have the newer interface.
_Base: Any = gym.Env if _HAS_GYM else object
GymStepResult = tuple[Any, float, bool, dict[str, Any]]
_log = logging.getLogger(__name__)


class UnityGymException(gym.error.Error):  # type: ignore[misc]
    """The scene or the call does not fit the wrapper."""


class ActionFlattener:
    """Numbers the combinations of several discrete branches, to make one branch of them."""

    def __init__(self, branched_action_space: Sequence[int]) -> None:
        combinations = itertools.product(*map(range, branched_action_space))
        self.action_lookup = dict(enumerate(map(list, combinations)))
        self.action_space = gym.spaces.Discrete(math.prod(branched_action_space))

    def lookup_action(self, action: Any) -> list[int]:
        return self.action_lookup[np.asarray(action).item()]


class UnityToGymWrapper(_Base):  # type: ignore[misc]
    """A scene with one agent. `reset` returns an observation, and `step` returns four values.

    Subclasses replace the spaces, `_check_agents`, `_single_step` and `_preprocess_single`, so
    those keep the names that they have in 1.1.0.
    """

    reward_range = (-math.inf, math.inf)
    metadata = {"render.modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(
        self,
        unity_env: BaseEnv,
        uint8_visual: bool = False,
        flatten_branched: bool = False,
        allow_multiple_obs: bool = False,
        action_space_seed: int | None = None,
    ) -> None:
        self._env = unity_env
        self.uint8_visual = uint8_visual
        self.visual_obs = None
        self.game_over = False
        self._allow_multiple_obs = allow_multiple_obs
        self._flattener: ActionFlattener | None = None
        if not unity_env.behavior_specs:
            unity_env.step()
        if len(specs := unity_env.behavior_specs) != 1:
            raise UnityGymException(
                f"This wrapper takes a scene with one behavior, and this one has {list(specs)}. "
                "Use UnityParallelEnv, or simherd's HerdVecEnv with behavior=..."
            )
        ((self.name, self.group_spec),) = specs.items()
        self._observation_space = self._new_observation_space()
        unity_env.reset()
        self._steps()
        self._action_space = self._new_action_space(flatten_branched)
        if action_space_seed is not None:
            self._action_space.seed(action_space_seed)

    @property
    def observation_space(self) -> Any:
        return self._observation_space

    @observation_space.setter
    def observation_space(self, space: Any) -> None:
        self._observation_space = space

    @property
    def action_space(self) -> Any:
        return self._action_space

    @action_space.setter
    def action_space(self, space: Any) -> None:
        self._action_space = space

    @property
    def unwrapped(self) -> UnityToGymWrapper:
        return self

    def reset(self) -> Any:
        self._env.reset()
        self.game_over = False
        return self._single_step(self._steps()[0])[0]

    def step(self, action: Any) -> GymStepResult:
        if self.game_over:
            raise UnityGymException("The episode is done. Call reset() before the next step().")
        if self._flattener:
            action = self._flattener.lookup_action(action)
        row = np.array(action).reshape(1, self.action_size)
        is_continuous = self.group_spec.action_spec.is_continuous()
        actions = ActionTuple(continuous=row) if is_continuous else ActionTuple(discrete=row)
        self._env.set_actions(self.name, actions)
        self._env.step()
        decisions, terminals = self._steps()
        self.game_over = len(terminals) > 0
        return self._single_step(terminals if self.game_over else decisions)

    def render(self, mode: str = "rgb_array") -> Any:
        """Returns the latest image of the first camera, if there is one."""
        return self.visual_obs

    def seed(self, seed: object = None) -> None:
        _log.warning("seed() has no effect. Give UnityEnvironment the seed.")

    def close(self) -> None:
        self._env.close()

    def __enter__(self) -> UnityToGymWrapper:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _steps(self) -> tuple[DecisionSteps, TerminalSteps]:
        """Goes on past the messages that have nothing of the agent."""
        while not (agents := max(map(len, steps := self._env.get_steps(self.name)))):
            self._env.step()
        self._check_agents(agents)
        return steps

    @staticmethod
    def _check_agents(agents: int) -> None:
        if agents > 1:
            raise UnityGymException(
                f"This wrapper takes a scene with one agent, and this one has {agents}. Use "
                "simherd's HerdVecEnv or HerdVectorEnv, in which each agent is an environment."
            )

    def _new_observation_space(self) -> Any:
        shapes = [sensor.shape for sensor in self.group_spec.observation_specs]
        high, dtype = (255, np.uint8) if self.uint8_visual else (1, np.float32)
        parts = [gym.spaces.Box(0, high, shape, dtype) for shape in shapes if len(shape) == 3]
        if self.uint8_visual and not parts:
            _log.warning("uint8_visual has no effect, as the agent has no camera.")
        if size := sum(shape[0] for shape in shapes if len(shape) == 1):
            parts.append(gym.spaces.Box(-np.inf, np.inf, (size,), np.float32))
        if not parts:
            raise UnityGymException("The agent has no camera and no vector observations.")
        if any(len(shape) not in (1, 3) for shape in shapes):
            _log.warning("The agent's Buffer Sensor is left out. simherd's HerdVecEnv has it.")
        if len(parts) > 1 and not self._allow_multiple_obs:
            _log.warning(
                "Only the first camera is observed. For all, pass allow_multiple_obs=True."
            )
        return gym.spaces.Tuple(parts) if self._allow_multiple_obs else parts[0]

    def _new_action_space(self, flatten_branched: bool) -> Any:
        actions = self.group_spec.action_spec
        self.action_size = actions.continuous_size + actions.discrete_size
        if actions.is_continuous():
            if flatten_branched:
                _log.warning("flatten_branched has no effect on continuous actions.")
            return gym.spaces.Box(-1, 1, (self.action_size,), np.float32)
        if not actions.is_discrete():
            raise UnityGymException(
                "This wrapper takes either continuous or discrete actions. For both at once, use "
                "simherd's HerdVecEnv or HerdVectorEnv."
            )
        if actions.discrete_size == 1:
            return gym.spaces.Discrete(actions.discrete_branches[0])
        if not flatten_branched:
            return gym.spaces.MultiDiscrete(actions.discrete_branches)
        self._flattener = ActionFlattener(actions.discrete_branches)
        return self._flattener.action_space

    def _single_step(self, steps: DecisionSteps | TerminalSteps) -> GymStepResult:
        parts = [self._preprocess_single(values[0]) for values in steps.obs if values.ndim == 4]
        if parts:
            self.visual_obs = parts[0]
        if vectors := [values[0] for values in steps.obs if values.ndim == 2 and values.size]:
            parts.append(np.concatenate(vectors))
        observation = parts if self._allow_multiple_obs else parts[0]
        return observation, steps.reward[0], isinstance(steps, TerminalSteps), {"step": steps}

    def _preprocess_single(self, image: Any) -> Any:
        """Rounds down as 1.1.0 does, which shows in gray and in uncompressed images."""
        return (image * 255).astype(np.uint8) if self.uint8_visual else image
