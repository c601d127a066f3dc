"""A herd as a Stable-Baselines3 `VecEnv`."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import gymnasium
import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env.base_vec_env import (
    VecEnv,
    VecEnvIndices,
    VecEnvObs,
    VecEnvStepReturn,
)

from simherd.adapters.batch import AgentOptions, HybridActions
from simherd.adapters.open_batch import open_batch, require_equal_spaces
from simherd.adapters.supervision import CAUSE_KEY
from simherd.errors import ActionError
from simherd.herd.slot import WorkerInfo
from simherd.python_envs import requests

__all__ = ["HerdVecEnv"]


class HerdVecEnv(VecEnv):
    """Takes the place of `DummyVecEnv` or `SubprocVecEnv`, also as `vec_env_cls`.

    Over Unity or a `BaseEnv`, each agent of one behavior is a sub-environment. A restart truncates
    the episodes that it cost, with the `Cause` in `info["env_exited"]`.

    Args:
        sources: Functions that return environments, or Unity sources.
        start_method: Has no effect, and warns: a worker is always a fresh interpreter.
        behavior: Which agents to steer, if the scene has several behaviors.
        agents: The most agents that one simulator has at once. By default they are counted.
        add_group_reward: Whether an agent's reward includes its group's.
        hybrid_actions: The space of a behavior with both kinds of action: "dict" or "box".
        **options: As for `EnvManager`, such as `envs_per_worker`, `timeout` or `in_process`.
    """

    def __init__(
        self,
        sources: Iterable[Any],
        start_method: str | None = None,
        *,
        behavior: str | None = None,
        agents: int | None = None,
        add_group_reward: bool | None = None,
        hybrid_actions: HybridActions = "box",
        **options: Any,
    ) -> None:
        if start_method not in (None, "spawn"):
            warnings.warn("start_method has no effect: workers are never forked.", stacklevel=2)
        for_agents = AgentOptions(
            behavior=behavior,
            agents=agents,
            add_group_reward=add_group_reward,
            hybrid_actions=hybrid_actions,
            episode_key="episode",
        )
        self._supervisor, self._batch = open_batch(sources, for_agents, options)
        first, *_ = descriptions = self._batch.descriptions
        require_equal_spaces(self._supervisor, descriptions, same_bounds=False)
        super().__init__(len(descriptions), first.observation_space, first.action_space)
        self.metadata = first.metadata
        self._forget_reset_arguments()

    @property
    def workers(self) -> list[WorkerInfo]:
        return self._supervisor.herd.workers

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        """Sets the seeds for the next `reset`."""
        self._next_seeds = super().seed(seed)
        return self._next_seeds

    def set_options(self, options: list[dict[str, Any]] | dict[str, Any] | None = None) -> None:
        """Sets the options for the next `reset`: one dict for all environments, or one for each."""
        if options is None or isinstance(options, dict):
            options = [options or {}] * self.num_envs
        self._next_options = copy.deepcopy(options)

    def reset(self) -> VecEnvObs:
        arguments = {
            index: {"seed": seed} | ({"options": options} if options else {})
            for index, (seed, options) in enumerate(
                zip(self._next_seeds, self._next_options, strict=True)
            )
        }
        observations, infos = self._batch.reset(arguments)
        self.reset_infos = [infos[index] for index in arguments]
        self._forget_reset_arguments()
        return cast(VecEnvObs, observations)

    def step_async(self, actions: Any) -> None:
        if len(actions) != self.num_envs:
            raise ActionError(
                f"There are {self.num_envs} environments, but {len(actions)} actions."
            )
        self._batch.start_step(actions, resetting=(), same_step=True)

    def step_wait(self) -> VecEnvStepReturn:
        result = self._batch.finish_step()
        infos = result.infos
        for index, (observation, info) in result.finals.items():
            self.reset_infos[index] = infos[index]
            self.reset_infos[index].pop(CAUSE_KEY, None)  # The step's own info has it.
            infos[index] = info | {"terminal_observation": observation}
        for info, cut_off in zip(
            infos, (result.truncated & ~result.terminated).tolist(), strict=True
        ):
            info["TimeLimit.truncated"] = cut_off
        dones = result.terminated | result.truncated
        return result.observations, result.rewards.astype(np.float32), dones, infos

    def close(self) -> None:
        self._supervisor.close()

    def get_images(self) -> Sequence[Any]:
        if self.render_mode != "rgb_array":
            warnings.warn(
                f"Images need render_mode rgb_array, not {self.render_mode}.", stacklevel=2
            )
            return [None] * self.num_envs
        return self.env_method("render")

    def has_attr(self, attr_name: str) -> bool:
        return all(self._apply(requests.has_attribute, None, attr_name))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self._apply(requests.get_attribute, indices, attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        """Replacements get the value too."""
        self._apply(requests.set_outermost, indices, attr_name, value)

    def env_method(
        self,
        method_name: str,
        *method_args: Any,
        indices: VecEnvIndices = None,
        **method_kwargs: Any,
    ) -> list[Any]:
        return self._apply(requests.call_method, indices, method_name, method_args, method_kwargs)

    def env_is_wrapped(
        self,
        wrapper_class: type[gymnasium.Wrapper[Any, Any, Any, Any]],
        indices: VecEnvIndices = None,
    ) -> list[bool]:
        if wrapper_class is Monitor and not self._batch.resets_singly:
            # Agents have their totals in `info["episode"]` too, and those leave filler steps out.
            return [True for _ in self._apply(requests.has_attribute, indices, "spec")]
        # By name: sending the class would make every worker import Stable-Baselines3, and torch.
        module, name = wrapper_class.__module__, wrapper_class.__name__
        return self._apply(requests.is_wrapped_by, indices, module, name)

    def _forget_reset_arguments(self) -> None:
        self._next_seeds = [None] * self.num_envs
        self.set_options(None)

    def _apply(
        self, function: Callable[..., Any], indices: VecEnvIndices, *given: Any
    ) -> list[Any]:
        all_envs = range(self.num_envs)
        if isinstance(indices, int):
            indices = [indices]
        chosen = [all_envs[index] for index in (all_envs if indices is None else indices)]
        arguments = dict.fromkeys(chosen, given)
        values = self._batch.apply(function, arguments, function is requests.set_outermost)
        by_index = dict(zip(arguments, values, strict=True))
        return [by_index[index] for index in chosen]
