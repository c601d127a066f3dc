"""`load_policy`, which gives a trained model to a script that steps an environment itself."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from mlagents_envs.base_env import ActionTuple, DecisionSteps, TerminalSteps

from simherd import defaults
from simherd.checkpoints.model_sources import model_file, models_of_run
from simherd.errors import SettingsError, UsageError
from simherd.specs import Array, split_behavior_key
from simherd.unity_models.model import Model

_PACKAGE_THAT_SCRAMBLES = "2.0.1"


def load_policy(
    run_or_onnx: Any,
    *,
    behavior: str | None = None,
    step: int | None = None,
    best: bool = False,
    deterministic: bool = False,
) -> LoadedPolicy:
    """Returns the policy of a run, or of an .onnx from simherd or ML-Agents.

    Args:
        run_or_onnx: A model's file, a run's folder or id, or the result of `train`.
        behavior: Which of the run's behaviors, if it has several.
        step: Takes the run's latest checkpoint at or before this step.
        best: Takes the run's best checkpoint.
        deterministic: Whether it takes its most likely actions, and not a random draw.

    Raises:
        SettingsError: If there is no such model, or it is none that Unity would run.
    """
    from simherd.checkpoints.results import find_run

    name = getattr(run_or_onnx, "path", run_or_onnx)
    if not isinstance(name, str | os.PathLike):
        raise SettingsError(f"load_policy takes a run or an .onnx, not a {type(name).__name__}.")
    if best and step is not None:
        raise SettingsError("best and step each choose a checkpoint. Remove one.")
    if Path(name).suffix.lower() != ".onnx":
        behavior = behavior and split_behavior_key(behavior)[0]
        models = models_of_run(
            find_run(os.fspath(name), defaults.RESULTS_DIR), step, best, behavior
        )
    elif best or step is not None:
        raise SettingsError(f"best and step choose from a run, but {name} is one model.")
    else:
        models = model_file(Path(name).expanduser(), behavior)
    if len(models.by_behavior) != 1:
        raise SettingsError(
            f"{name} has the behaviors {list(models.by_behavior)}. Choose one with behavior=..."
        )
    ((content, label),) = models.by_behavior.values()
    return LoadedPolicy(Model(content, label, deterministic))


class LoadedPolicy:
    """Acts as the model does in Unity, and keeps each agent's memory until `reset`."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._package = _PACKAGE_THAT_SCRAMBLES if model.expects_scrambled_entities else None
        self._memories: dict[Hashable, Array] = {}
        self.observation_shapes = model.observation_shapes
        self.action_spec = model.action_spec
        self.memory_size = model.memory_size

    def act(
        self,
        observations: Any,
        action_mask: Any = None,
        agent_ids: Iterable[Hashable] | None = None,
    ) -> ActionTuple:
        """Returns one row of actions for each agent.

        Args:
            observations: `DecisionSteps`, which bring their masks and ids. Or an array for each
                sensor: as a list, as a dict of `obs_0` and so on, or alone. Each has a row for
                each agent, or is that of one agent.
            action_mask: All branches joined, with 1 for allowed, as the adapters give it. Or the
                list that `DecisionSteps.action_mask` is, in which True forbids.
            agent_ids: Whose memory each row uses. By default it is the row's number.
        """
        if isinstance(observations, DecisionSteps):
            action_mask = observations.action_mask if action_mask is None else action_mask
            agent_ids = observations.agent_id if agent_ids is None else agent_ids
            observations = observations.obs
        sensors = self._sensors(observations)
        if not (rows := len(sensors[0])):
            return self.action_spec.empty_action(0)
        ids = _listed(range(rows) if agent_ids is None else agent_ids)
        if len(ids) != rows:
            raise UsageError(
                f"There are {len(ids)} agent_ids for the observations of {rows} agents."
            )
        blank = np.zeros(self.memory_size, np.float32)
        memory = np.stack([self._memories.get(agent, blank) for agent in ids])
        masks, unused = self._forbidden(action_mask, rows), np.zeros(rows)
        decisions = DecisionSteps(sensors, unused, unused, masks, unused, unused)
        actions, memory = self._model.act(decisions, memory, self._package)
        if self.memory_size:
            self._memories.update(zip(ids, memory, strict=True))
        return actions

    __call__ = act

    def act_in(self, env: Any, observation: Any, info: Mapping[str, Any] | None = None) -> Any:
        """Returns the action for a `gymnasium.Env`, in its own space, as training would take it."""
        from simherd.python_envs.gym_actions import MaskReader, effective_action_space
        from simherd.python_envs.gym_spaces import Actuator, sensors_of

        def ignore(warning: str) -> None:
            """Training has given these."""

        actuator = Actuator(effective_action_space(env), ignore)
        if actuator.spec != self.action_spec:
            raise UsageError(f"The model has {self.action_spec}, the environment {actuator.spec}.")
        sensors = sensors_of(env.observation_space, "float32", ignore)
        forbidden = MaskReader(env, actuator.spec, ignore).action_mask(observation, info or {})
        actions = self.act([sensor.read(observation) for sensor in sensors], ~forbidden)
        return actuator.action(actions.continuous[0], actions.discrete[0])

    def reset(self, agent_ids: TerminalSteps | Iterable[Hashable] | Hashable = None) -> None:
        """Forgets the memory of the agents whose episodes have ended, or of all.

        Booleans are a vector environment's `dones`, or PettingZoo's if they are a dict's values.
        """
        ids = _listed(self._memories if agent_ids is None else agent_ids)
        if isinstance(agent_ids, Mapping) and _are_flags(agent_ids.values()):
            ids = [agent for agent, is_done in agent_ids.items() if is_done]
        elif _are_flags(ids):
            ids = [row for row, is_done in enumerate(ids) if is_done]
        for agent in ids:
            self._memories.pop(agent, None)

    def _sensors(self, given: Any) -> list[Array]:
        shapes = self.observation_shapes
        if isinstance(given, Mapping):
            given = [given.get(f"obs_{index}", ()) for index in range(len(given))]
        elif not (isinstance(given, list | tuple) and len(given) and np.ndim(given[0])) or (
            len(shapes) == 1 and len(given) > 1 and np.size(given[1])
        ):
            given = [given]
        arrays = [np.asarray(values) for values in given]
        found = [list(values.shape) for values in arrays]
        for index, shape in shapes.items():
            if index < len(arrays) and arrays[index].shape == shape:
                arrays[index] = arrays[index][None]
        used = {index: values for index, values in enumerate(arrays) if 0 not in values.shape[1:]}
        has_shapes = {
            index: values.shape[1:]
            for index, values in used.items()
            if values.size or values.ndim > 1
        }
        wanted = {index: shape for index, shape in shapes.items() if 0 not in shape}
        if has_shapes != wanted or len({len(used[index]) for index in wanted}) != 1:
            has_images = any(len(shape) == 3 for shape in wanted.values())
            hint = " Images have their channels first." if has_images else ""
            raise UsageError(
                f"{self._model.label} takes observations of {[*map(list, shapes.values())]} for "
                f"each agent, and was given {found}.{hint} For the observation of a Gymnasium "
                "environment, use act_in(env, observation)."
            )
        rows = len(used[min(wanted)])
        return [
            _as_input(values) if index in wanted else np.zeros((rows, 0), np.float32)
            for index, values in enumerate(arrays)
        ]

    def _forbidden(self, mask: Any, rows: int) -> list[Array] | None:
        branches = self.action_spec.discrete_branches
        if mask is None or not len(mask):
            return [np.zeros((rows, sum(branches)), np.bool_)] if branches else None
        is_by_branch = isinstance(mask, list) and np.ndim(mask[0]) == 2
        forbidden = np.concatenate(mask, 1) != 0 if is_by_branch else np.atleast_2d(mask) == 0
        if forbidden.shape != (rows, sum(branches)):
            raise UsageError(
                f"action_mask must have the shape {[rows, sum(branches)]}, for {rows} agents and "
                f"the branches {list(branches)}, not {list(forbidden.shape)}."
            )
        return [forbidden]


def _listed(ids: Any) -> list[Any]:
    """Takes one id or many. A tensor's items would not equal themselves as keys, so it unpacks."""
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    return list(ids) if isinstance(ids, Iterable) and not isinstance(ids, str) else [ids]


def _are_flags(values: Iterable[Any]) -> bool:
    return all(isinstance(value, bool | np.bool_) for value in values)


def _as_input(values: Array) -> Array:
    """Images that are bytes stay so, since the model's runner scales those."""
    is_image = values.ndim == 4 and values.dtype == np.uint8
    return values if is_image else values.astype(np.float32, copy=False)
