"""A Gymnasium action space as the actions of a behavior, and the masks that go with it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from mlagents_envs.base_env import ActionSpec

from simherd.diagnosis.evidence import KnownFailure
from simherd.python_envs.values import Warn, as_numbers, describe
from simherd.specs import Array

_NO_REAL_BOUND = 1e18
"""Bounds such as the largest float32 or int64 are a way to write infinity."""
_MASK_FIX = "Give one value for each action of each branch: 1 if it is allowed, and 0 if not."


def effective_action_space(env: Any) -> Any:
    """Returns the space in which actions have an effect: behind `ClipAction`, the bounded Box."""
    space = env.action_space
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, gymnasium.wrappers.ClipAction) and env.action_space == space:
            if not np.isinf(space.low).all():
                break
            space = env.env.action_space
        elif isinstance(env, gymnasium.ActionWrapper) or env.env.action_space != space:
            break  # It gives the numbers another meaning.
        env = env.env
    return space


class BoxRange:
    """Maps a policy's actions in -1..1 to a Box: to all of it, where it has both bounds."""

    def __init__(self, space: spaces.Box, name: str, warn: Warn) -> None:
        self._space = space
        low, high = space.low.astype(np.float64), space.high.astype(np.float64)
        has_low = space.bounded_below & (low > -_NO_REAL_BOUND)
        has_high = space.bounded_above & (high < _NO_REAL_BOUND)
        bounded = has_low & has_high
        # Without both bounds, -1..1 is used as it is, unless the one bound would cut all of it off.
        start = np.select([low >= 1, high <= -1], [low, high - 2], -1.0)
        self.start = np.where(bounded, low, start)
        self.width = np.where(bounded, high, 0) - np.where(bounded, low, -2)
        if not bounded.all():
            index = int(np.flatnonzero(~bounded)[0])
            first = self.start.flat[index]
            warn(
                f"The environment's {name} is unbounded in {np.sum(~bounded)} of its "
                f"{bounded.size} values. A policy acts in -1..1, which is stretched only between "
                f"two bounds, so value {index} will stay within "
                f"{max(first, low.flat[index]):g}..{min(first + 2, high.flat[index]):g}. Give the "
                "Box a finite low and high."
            )

    def stretch(self, continuous: Iterator[float]) -> Any:
        space = self._space
        values = np.fromiter(continuous, np.float64, self.start.size).reshape(space.shape)
        values = np.clip(self.start + (values + 1) / 2 * self.width, space.low, space.high)
        is_float = self._space.low.dtype.kind == "f"
        return (values if is_float else values.round()).astype(space.dtype)


class MaskReader:
    """Finds the action mask that an environment offers. In all of them, 1 means allowed.

    That is in `info` (Gymnasium), from a method `action_masks` (sb3-contrib), or in a Dict
    observation (PettingZoo, RLlib).
    """

    def __init__(self, env: Any, actions: ActionSpec, warn: Warn) -> None:
        self._space = env.action_space
        self._warn = warn
        self._allow_all = np.zeros(sum(actions.discrete_branches), np.bool_)
        self._starts = [*itertools.accumulate(actions.discrete_branches, initial=0)][:-1]
        self._method = _mask_method(env)

    def action_mask(self, observation: Any, info: Mapping[str, Any]) -> Array:
        if not self._starts:
            return self._allow_all
        if (mask := info.get("action_mask")) is not None:
            return self._read(mask, "info['action_mask']")
        if (mask := info.get("action_masks")) is not None:
            return self._read_or_warn(mask, "info['action_masks']")
        if (mask := self._call_method()) is not None:
            return self._read_or_warn(mask, "action_masks()")
        if isinstance(observation, dict) and "action_mask" in observation:
            return self._read_or_warn(observation["action_mask"], "observation['action_mask']")
        return self._allow_all

    def _call_method(self) -> Any:
        """Calls `action_masks`, which may fail if it is only declared or wants arguments."""
        try:
            return self._method() if self._method else None
        except Exception as error:
            self._warn(
                f"The environment's action_masks() is not used as a mask, since calling it with no "
                f"arguments raised {type(error).__name__}."
            )
            return None

    def _read_or_warn(self, mask: Any, name: str) -> Array:
        """Reads a mask that may be meant for another space, so a misfit only earns a warning."""
        try:
            return self._read(mask, name)
        except KnownFailure:
            self._warn(
                f"The environment's {name} is not used as a mask, since it does not fit its "
                f"{self._allow_all.size} discrete actions. {_MASK_FIX}"
            )
            return self._allow_all

    def _read(self, mask: Any, name: str) -> Array:
        allowed = _flat_mask(mask, self._space)
        if allowed is None or (allowed.dtype.kind in "if" and allowed.min(initial=0) < 0):
            raise KnownFailure(
                "bad-behavior", f"{name} is {describe(mask)}, not 0s and 1s.", _MASK_FIX
            )
        if allowed.size != self._allow_all.size:
            raise KnownFailure(
                "bad-behavior",
                f"{name} has {allowed.size} values for {self._allow_all.size} discrete actions.",
                _MASK_FIX,
            )
        action_mask: Array = allowed == 0
        if np.logical_and.reduceat(action_mask, self._starts).any():
            self._warn(
                f"The environment's {name} forbids every action of a branch, so a forbidden one "
                f"is chosen. {_MASK_FIX}"
            )
        return action_mask


def branches_of(space: Any) -> list[int]:
    """The sizes of the discrete branches in a space, in order."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.spaces.values() if isinstance(space, spaces.Dict) else space.spaces
        return [size for part in parts for size in branches_of(part)]
    if isinstance(space, spaces.Discrete):
        return [int(space.n)]
    if isinstance(space, spaces.MultiDiscrete):
        return [int(size) for size in space.nvec.ravel()]
    return [2] * int(np.prod(space.shape)) if isinstance(space, spaces.MultiBinary) else []


def _mask_method(env: Any) -> Callable[[], Any] | None:
    while isinstance(env, gymnasium.Wrapper) and not hasattr(type(env), "action_masks"):
        if "action_masks" in vars(env):
            break
        env = env.env
    # Not by its value, which a property cannot give before the first reset.
    if "action_masks" not in dir(env):
        return None
    return lambda: found() if callable(found := env.action_masks) else found


def _flat_mask(mask: Any, space: Any) -> Array | None:
    """Flattens a mask that is one array, or is nested as `space.sample(mask=...)` takes it."""
    if mask is None:
        return np.ones(sum(branches_of(space)), np.bool_)
    if isinstance(mask, Mapping) and isinstance(space, spaces.Dict):
        if not mask.keys() <= space.keys():
            return None
        parts = [_flat_mask(mask.get(key), part) for key, part in space.spaces.items()]
    elif isinstance(mask, tuple | list) and not all(map(np.isscalar, mask[:1])):
        is_tuple = isinstance(space, spaces.Tuple) and len(space) == len(mask)
        parts = [_flat_mask(part, space[i] if is_tuple else None) for i, part in enumerate(mask)]
    else:
        values = mask if type(mask) is np.ndarray and not mask.dtype.hasobject else as_numbers(mask)
        return None if values is None else values.ravel()
    found = [part for part in parts if part is not None]
    return np.concatenate(found) if len(found) == len(parts) else None
