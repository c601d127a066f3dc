"""A behavior's sensors and actions as Gymnasium spaces."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from mlagents_envs.base_env import ActionTuple, BehaviorSpec, DecisionSteps

from simherd.adapters.batch import HybridActions
from simherd.errors import ActionError, UsageError
from simherd.specs import BEHAVIOR_NOTE, Array, describe_actions, tie_breakers


class AgentSpaces:
    """Describes a behavior as Gymnasium spaces, and converts observations and actions.

    One sensor is a Box, and several are a Dict of `obs_0`, `obs_1`, as in the .onnx. Actions are a
    Box, a Discrete, a MultiDiscrete, or if there are both kinds, a Dict of `continuous` and
    `discrete`. As a `"box"`, they are the continuous actions, and a score for each choice.
    """

    def __init__(
        self,
        name: str,
        spec: BehaviorSpec,
        sample: Sequence[Array],
        package: str | None = None,
        hybrid_actions: HybridActions = "dict",
    ) -> None:
        """`sample` is any step's observations, which tell whether images are bytes."""
        self.package = package
        self._actions = actions = spec.action_spec
        boxes = [_box(values.shape[1:], values.dtype) for values in sample]
        if not boxes or 0 in actions.discrete_branches or actions == type(actions)(0, ()):
            raise UsageError(
                f"Behavior {name} has {len(boxes)} sensors and {describe_actions(actions)}, which "
                "no Gymnasium space describes. Correct its Behavior Parameters in Unity."
            )
        self._keys = [f"obs_{index}" for index in range(len(boxes))]
        self.observation_space: Space[Any] = boxes[0]
        if len(boxes) > 1:
            self.observation_space = spaces.Dict(list(zip(self._keys, boxes, strict=True)))

        branches = actions.discrete_branches
        # Unity's Inspector starts with one branch of size 1, which is often left in place.
        self.has_choices = bool(branches) and (max(branches) > 1 or not actions.continuous_size)
        parts: dict[str, Space[Any]] = {}
        if actions.continuous_size:
            parts["continuous"] = spaces.Box(-1.0, 1.0, (actions.continuous_size,), np.float32)
        if self.has_choices:
            one = len(branches) == 1
            parts["discrete"] = (
                spaces.Discrete(branches[0]) if one else spaces.MultiDiscrete(list(branches))
            )
        self._parts = list(parts)
        self.action_space = spaces.Dict(parts) if len(parts) > 1 else parts[self._parts[0]]
        self._has_scores = len(parts) > 1 and hybrid_actions == "box"
        if self._has_scores:
            size = actions.continuous_size + sum(branches)
            self.action_space = spaces.Box(-1.0, 1.0, (size,), np.float32)
        self._bounds = list(itertools.pairwise(itertools.accumulate(branches, initial=0)))
        self.only_first_allowed = np.zeros(sum(branches), np.int8)
        self.only_first_allowed[[start for start, _ in self._bounds]] = 1
        note = {
            "name": name,
            "sensors": [(each.name, each.shape) for each in spec.observation_specs],
            "continuous": actions.continuous_size,
            "branches": branches,
            "package": package,
        }
        setattr(self.action_space, BEHAVIOR_NOTE, note)

    def observation(self, sensors: Sequence[Array], rows: int | slice = slice(None)) -> Any:
        """Returns a copy of one agent's observation, or of a batch of them."""
        copies = [values[rows].copy() for values in sensors]
        return copies[0] if len(copies) == 1 else dict(zip(self._keys, copies, strict=True))

    def allowed(self, decisions: DecisionSteps) -> Array:
        """Returns the action masks as [agents, sum of branch sizes], in which 1 allows."""
        width = sum(self._actions.discrete_branches)
        masks = decisions.action_mask or [np.zeros((len(decisions), width), np.bool_)]
        return (~np.concatenate(masks, axis=1)).astype(np.int8)

    def sampling_mask(self, allowed: Array) -> Any:
        """One agent's mask, in the form that `action_space.sample(mask=...)` takes."""
        bounds = itertools.accumulate(self._actions.discrete_branches[:-1])
        branches = tuple(np.split(allowed.copy(), list(bounds)))
        mask = branches[0] if len(branches) == 1 else branches
        return {"continuous": None, "discrete": mask} if len(self._parts) > 1 else mask

    def neutral(self, allowed: Array) -> ActionTuple:
        """Returns actions for agents that nobody steers: zeros, and the first allowed choices."""
        actions = self._actions.empty_action(len(allowed))
        for branch, (start, end) in enumerate(self._bounds):
            actions.discrete[:, branch] = allowed[:, start:end].argmax(1)
        return actions

    def actions(self, each: Sequence[Any], allowed: Array | None = None) -> ActionTuple:
        """Converts one action of `action_space` for each agent into an `ActionTuple`."""
        if self._has_scores and not isinstance(each[0], Mapping):
            return self._best_scored(each, allowed)
        actions = self._actions.empty_action(len(each))
        for part in self._parts:
            target = getattr(actions, part)
            try:
                given = [action[part] for action in each] if len(self._parts) > 1 else each
                target[:] = values = np.asarray(given).reshape(target.shape)
            except (ValueError, TypeError, KeyError, IndexError) as error:
                raise ActionError(f"The actions do not fit {self.action_space}: {error}.") from None
            if part == "discrete" and (changed := target != values).any():
                raise ActionError(
                    f"{values[changed][0]} is no choice of {self.action_space}. Discrete actions "
                    "are whole numbers."
                )
        return actions

    def _best_scored(self, each: Sequence[Any], allowed: Array | None) -> ActionTuple:
        actions, size = self._actions.empty_action(len(each)), self._actions.continuous_size
        try:
            values = np.asarray(each, np.float32).reshape(len(each), size + self._bounds[-1][1])
        except (ValueError, TypeError) as error:
            raise ActionError(f"The actions do not fit {self.action_space}: {error}.") from None
        actions.continuous[:] = values[:, :size]
        scores = values[:, size:].clip(-1, 1) - tie_breakers(self._actions.discrete_branches)
        scores = scores if allowed is None else np.where(allowed, scores, -np.inf)
        for branch, (start, end) in enumerate(self._bounds):
            actions.discrete[:, branch] = scores[:, start:end].argmax(1)
        return actions


def _box(shape: tuple[int, ...], dtype: np.dtype[Any]) -> spaces.Box:
    if dtype == np.uint8:
        return spaces.Box(0, 255, shape, np.uint8)
    # Not 0..1 even for images: grid sensors send what they like.
    return spaces.Box(-np.inf, np.inf, shape, np.float32)
