"""What the vector adapters ask of Gymnasium environments, and how that travels.

Nothing is converted, so that an adapter can return exactly what the environments did. Plain
arrays travel as bytes, since pickling one takes longer than a cheap environment's step.
"""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from simherd.diagnosis.evidence import Finding
from simherd.hosts.python.pickling import pickle_anything

STEP, RESET, APPLY = range(3)
ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


@dataclass(frozen=True)
class Description:
    """A worker's first reply has one for each of its environments."""

    observation_space: gymnasium.Space[Any]
    action_space: gymnasium.Space[Any]
    metadata: dict[str, Any]
    render_mode: str | None


def dumps(value: object, name: str) -> bytes:
    """The standard pickler is much the fastest, but would send a script's classes by name."""
    try:
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except Exception:
        return pickle_anything(value, name)
    return pickle_anything(value, name) if b"__main__" in data[:4096] else data


class ObservationPacker:
    def __init__(self, space: gymnasium.Space[Any]) -> None:
        self._space = space
        self._is_array = type(space) in ARRAY_SPACES
        self._shape: tuple[int, ...] = space.shape or ()
        self._dtype: Any = space.dtype

    def pack(self, observation: Any) -> Any:
        if not self._is_array:
            return observation
        values = np.asarray(observation, self._dtype)
        if values.shape != self._shape:
            raise Finding(
                "obs-size",
                f"The environment returned an observation of shape {values.shape}, but its "
                f"observation_space declares {self._shape}.",
                "Make observation_space describe what reset() and step() return.",
            )
        return values.tobytes()

    def unpack(self, packed: Any) -> Any:
        if not self._is_array:
            return pickle.loads(dumps(packed, "observation"))  # A copy.
        return np.frombuffer(bytearray(packed), self._dtype).reshape(self._shape)[()]

    def batch(self, packed: Sequence[Any]) -> Any:
        """New arrays, which are the caller's own."""
        if self._is_array:
            values = np.frombuffer(bytearray().join(packed), self._dtype)
            return values.reshape(len(packed), *self._shape)
        empty: Any = create_empty_array(self._space, len(packed), np.zeros)
        return concatenate(self._space, self.unpack(list(packed)), empty)


def pack_actions(actions: Any) -> Any:
    if type(actions) is np.ndarray and not actions.dtype.hasobject:
        return actions.dtype.str, actions.shape, actions.tobytes()
    return list(actions)


def unpack_actions(packed: Any) -> Any:
    if type(packed) is tuple:
        dtype, shape, data = packed
        return np.ndarray(shape, dtype, bytearray(data))
    return packed


# What `APPLY` runs. They live here so that a worker imports no adapter, and so no torch.


def get_attribute(env: Any, name: str) -> Any:
    return env.get_wrapper_attr(name) if hasattr(env, "get_wrapper_attr") else getattr(env, name)


def has_attribute(env: Any, name: str) -> bool:
    try:
        get_attribute(env, name)
    except AttributeError:
        return False
    return True


def call_method(env: Any, name: str, args: Any, kwargs: Any) -> Any:
    return get_attribute(env, name)(*args, **kwargs)


def call_or_get(env: Any, name: str, args: Any, kwargs: Any) -> Any:
    found = get_attribute(env, name)
    return found(*args, **kwargs) if callable(found) else found


def set_innermost(env: Any, name: str, value: Any) -> None:
    """On the wrapper that has it, as Gymnasium does."""
    if hasattr(env, "set_wrapper_attr"):
        env.set_wrapper_attr(name, value)
    else:
        setattr(env, name, value)


def set_outermost(env: Any, name: str, value: Any) -> None:
    """As Stable-Baselines3 does."""
    setattr(env, name, value)


def is_wrapped_by(env: Any, module: str, name: str) -> bool:
    while isinstance(env, gymnasium.Wrapper):
        if any((kind.__module__, kind.__name__) == (module, name) for kind in type(env).__mro__):
            return True
        env = env.env
    return False
