"""What the vector adapters ask of Gymnasium environments, and how that travels.

Nothing is converted, so that an adapter can return exactly what the environments did. Plain
arrays travel as bytes, since pickling one takes longer than a cheap environment's step.
"""

from __future__ import annotations

import math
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
from simherd.hosts.python.shared_frames import Invitation, open_frames
from simherd.specs import Array

STEP, RESET, APPLY = range(3)
ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_SCALARS = {char: np.dtype(char).type for char in "?bBhHiIlLqQefd"}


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
    return pickle_anything(value, name) if b"__main__" in data else data


class ObservationPacker:
    def __init__(self, space: gymnasium.Space[Any]) -> None:
        self._space = space
        self._is_array = type(space) in ARRAY_SPACES
        self._shape: tuple[int, ...] = space.shape or ()
        self._dtype: Any = space.dtype
        self.size = math.prod(self._shape) * np.dtype(space.dtype).itemsize if self._is_array else 0
        self._places: list[Array] = []
        self._place = 0

    def share(self, invitation: Invitation, index: int) -> None:
        if (
            not self._places
            and (frames := open_frames(invitation, self._shape, self._dtype)) is not None
        ):
            self._places = list(frames[index])

    def pack(self, observation: Any) -> Any:
        """Bytes, a place in shared memory, or for other spaces the observation itself."""
        if not self._is_array:
            return observation
        values = observation
        if type(values) is not np.ndarray or values.dtype is not self._dtype:
            values = np.asarray(observation, self._dtype)
        if values.shape != self._shape:
            values = _fitted(self._space, values, "an observation")
        if not self._places:
            return values.tobytes()
        self._place = place = 1 - self._place
        self._places[place][...] = values
        return place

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
        each = self.unpack(list(packed))
        try:
            return concatenate(self._space, each, empty)
        except (ValueError, TypeError):
            each = [_fitted(self._space, one, "observation") for one in each]
        return concatenate(self._space, each, empty)


def _fitted(space: Any, observation: Any, name: str) -> Any:
    """`DummyVecEnv` forgives another dtype, and axes of length 1 too many or too few."""
    if isinstance(space, spaces.Dict):
        return {key: _fitted(space[key], observation[key], f"{name}[{key!r}]") for key in space}
    if isinstance(space, spaces.Tuple):
        return tuple(_fitted(part, observation[i], f"{name}[{i}]") for i, part in enumerate(space))
    if type(space) not in ARRAY_SPACES:
        return observation
    values = np.asarray(observation, space.dtype)
    if values.squeeze().shape != tuple(length for length in space.shape if length != 1):
        raise Finding(
            "obs-size",
            f"The environment returned {name} of shape {values.shape}, but its "
            f"observation_space declares {space.shape}.",
            "Make observation_space describe what reset() and step() return.",
        )
    return values.reshape(space.shape)


def split_actions(actions: Any, ranges: Sequence[range]) -> list[Any]:
    """One piece for each worker. Every action keeps its type, as with `SyncVectorEnv`."""
    if (
        type(actions) is not np.ndarray
        or actions.dtype.char not in _SCALARS
        or not actions.dtype.isnative
    ):
        return [list(actions[envs.start : envs.stop]) for envs in ranges]
    char, shape = actions.dtype.char, actions.shape[1:]
    if not shape:
        values = actions.tolist()
        return [(char, None, values[envs.start : envs.stop]) for envs in ranges]
    return [
        (char, (len(envs), *shape), actions[envs.start : envs.stop].tobytes()) for envs in ranges
    ]


def unpack_actions(packed: Any) -> Any:
    if type(packed) is not tuple:
        return packed
    char, shape, data = packed
    return np.ndarray(shape, char, bytearray(data)) if shape else map(_SCALARS[char], data)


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
