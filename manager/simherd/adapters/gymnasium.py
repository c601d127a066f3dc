"""A herd as a Gymnasium `VectorEnv`."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import gymnasium
import numpy as np
from gymnasium import Space
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_differing_spaces, batch_space, iterate

from simherd.adapters.batch import AgentOptions, HybridActions
from simherd.adapters.open_batch import open_batch, require_equal_spaces
from simherd.errors import ActionError, SimherdError, UsageError
from simherd.herd.slot import WorkerInfo
from simherd.python_envs import requests
from simherd.specs import Array

__all__ = ["HerdVectorEnv"]


class HerdVectorEnv(VectorEnv[Any, Any, Any]):
    """Takes the place of `SyncVectorEnv` or `AsyncVectorEnv`.

    Over Unity or a `BaseEnv`, each agent of one behavior is a sub-environment. A restart truncates
    the episodes that it cost, with the `Cause` in `info["env_exited"]`.

    Args:
        sources: Functions that return environments, or Unity sources.
        copy: Accepted for compatibility; what is returned is always a copy.
        shared_memory: Accepted for compatibility; large observations are shared where possible.
        daemon: Accepted for compatibility; workers may have children, and end with this process.
        context: Has no effect, and warns: a worker is always a fresh interpreter.
        behavior: Which agents to steer, if the scene has several behaviors.
        agents: The most agents that one simulator has at once. By default they are counted.
        add_group_reward: Whether an agent's reward includes its group's.
        hybrid_actions: The space of a behavior with both kinds of action: "dict" or "box".
        **options: As for `EnvManager`, such as `envs_per_worker`, `timeout` or `in_process`.
    """

    def __init__(
        self,
        sources: Iterable[Any],
        copy: bool = True,
        observation_mode: Literal["same", "different"] | tuple[Space[Any], Space[Any]] = "same",
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        *,
        shared_memory: bool = True,
        daemon: bool = True,
        context: str | None = None,
        behavior: str | None = None,
        agents: int | None = None,
        add_group_reward: bool | None = None,
        hybrid_actions: HybridActions = "dict",
        **options: Any,
    ) -> None:
        # Gymnasium's own vector environments batch infos with this, and it has no public form.
        if not hasattr(VectorEnv, "_add_info"):
            raise SimherdError(
                f"HerdVectorEnv needs VectorEnv._add_info, which Gymnasium {gymnasium.__version__} "
                "lacks. Upgrade simherd, or install an earlier Gymnasium."
            )
        if context not in (None, "spawn"):
            warnings.warn("context has no effect: workers are never forked.", stacklevel=2)
        self.autoreset_mode = AutoresetMode(autoreset_mode)
        if not isinstance(observation_mode, tuple) and observation_mode not in (
            "same",
            "different",
        ):
            raise UsageError(
                f'observation_mode is "same" or "different", not {observation_mode!r}.'
            )
        for_agents = AgentOptions(
            behavior=behavior,
            agents=agents,
            add_group_reward=add_group_reward,
            hybrid_actions=hybrid_actions,
            episode_key="agent_episode",  # RecordEpisodeStatistics refuses to replace "episode".
        )
        self._supervisor, self._batch = open_batch(sources, for_agents, options)
        descriptions = self._batch.descriptions
        require_equal_spaces(self._supervisor, descriptions, observation_mode == "same")
        if self.autoreset_mode is AutoresetMode.DISABLED and not self._batch.resets_singly:
            self.close()
            raise UsageError("Agents begin their next episode by themselves; autoreset stays on.")

        first = descriptions[0]
        self.num_envs = len(descriptions)
        self.metadata = first.metadata | {"autoreset_mode": self.autoreset_mode}
        self.render_mode = first.render_mode
        self.single_action_space = first.action_space
        self.action_space = batch_space(first.action_space, self.num_envs)
        self.single_observation_space = first.observation_space
        if isinstance(observation_mode, tuple):
            self.observation_space, self.single_observation_space = observation_mode
        elif observation_mode == "same":
            self.observation_space = batch_space(first.observation_space, self.num_envs)
        else:
            each = [description.observation_space for description in descriptions]
            self.observation_space = batch_differing_spaces(each)
        self._takes_array = isinstance(first.action_space, requests.ARRAY_SPACES)
        self._ended: set[int] = set()
        self._is_pending = False

    @property
    def workers(self) -> list[WorkerInfo]:
        return self._supervisor.herd.workers

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.get_attr("np_random_seed")

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        return self.get_attr("np_random")

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[Any, dict[str, Any]]:
        if isinstance(seed, int | np.integer):
            seed = range(seed, seed + self.num_envs)
        seeds = self._one_each([None] * self.num_envs if seed is None else seed, "seeds")
        chosen: Iterable[int] = range(self.num_envs)
        if options is not None and "reset_mask" in options:
            options = dict(options)
            mask = np.asarray(options.pop("reset_mask"))
            if mask.shape != (self.num_envs,) or mask.dtype != np.bool_ or not mask.any():
                raise UsageError(
                    f"reset_mask must be {self.num_envs} booleans, with at least one True."
                )
            chosen = np.flatnonzero(mask).tolist()
        arguments = {index: {"seed": seeds[index], "options": options} for index in chosen}
        self._is_pending = False
        observations, each = self._batch.reset(arguments)
        self._ended -= arguments.keys()
        infos: dict[str, Any] = {}
        for index in arguments:
            infos = self._add_info(infos, each[index], index)
        return observations, infos

    def step(self, actions: Any) -> tuple[Any, Array, Array, Array, dict[str, Any]]:
        self.step_async(actions)
        return self.step_wait()

    def step_async(self, actions: Any) -> None:
        """Sends the actions, and returns while the simulators work."""
        if self._is_pending:
            raise AlreadyPendingCallError("Call step_wait() before the next step.", "step")
        if not (self._takes_array and type(actions) is np.ndarray and actions.ndim):
            actions = list(iterate(self.action_space, actions))
        if len(actions) != self.num_envs:
            raise ActionError(
                f"There are {self.num_envs} environments, but {len(actions)} actions."
            )
        if self._ended and self.autoreset_mode is AutoresetMode.DISABLED:
            raise UsageError(
                f"The episodes of environments {sorted(self._ended)} have ended, and autoreset is "
                "disabled. Call reset() with options={'reset_mask': ...} first."
            )
        same_step = self.autoreset_mode is AutoresetMode.SAME_STEP
        self._batch.start_step(actions, self._ended, same_step)
        self._is_pending = True

    def step_wait(
        self, timeout: float | None = None
    ) -> tuple[Any, Array, Array, Array, dict[str, Any]]:
        if not self._is_pending:
            raise NoAsyncCallError("Call step_async() before step_wait().", "step")
        if timeout is not None:
            warnings.warn(
                "step_wait's timeout has no effect. Give `timeout` to HerdVectorEnv, which then "
                "replaces a simulator that takes longer.",
                stacklevel=2,
            )
        self._is_pending = False
        result = self._batch.finish_step()
        if self.autoreset_mode is not AutoresetMode.SAME_STEP:
            self._ended = set((result.terminated | result.truncated).nonzero()[0].tolist())
        infos: dict[str, Any] = {}
        for index, info in enumerate(result.infos):
            if index in result.finals:
                final = dict(zip(("final_obs", "final_info"), result.finals[index], strict=True))
                infos = self._add_info(infos, final, index)
            if info:
                infos = self._add_info(infos, info, index)
        return result.observations, result.rewards, result.terminated, result.truncated, infos

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Calls a method of each environment, or gets an attribute that is not callable."""
        arguments = dict.fromkeys(range(self.num_envs), (name, args, kwargs))
        return tuple(self._batch.apply(requests.call_or_get, arguments, is_setter=False))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """A list or tuple has one value for each environment. Replacements get them too."""
        each = values if isinstance(values, list | tuple) else [values] * self.num_envs
        arguments = {i: (name, value) for i, value in enumerate(self._one_each(each, "values"))}
        self._batch.apply(requests.set_innermost, arguments, is_setter=True)

    def close_extras(self, **kwargs: Any) -> None:
        if hasattr(self, "_supervisor"):  # The constructor may have raised.
            self._supervisor.close()

    def _one_each(self, given: Sequence[Any], what: str) -> Sequence[Any]:
        if len(given) != self.num_envs:
            raise UsageError(f"There are {self.num_envs} environments, but {len(given)} {what}.")
        return given
