"""What the vector adapters ask of Gymnasium environments, and how that travels.

Nothing is converted, so that an adapter can return exactly what the environments did.
"""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from simherd.python_envs.pickling import pickle_anything

STEP, RESET, APPLY = range(3)
ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_SCALARS = {char: np.dtype(char).type for char in "?bBhHiIlLqQefd"}


@dataclass(frozen=True)
class EnvDescription:
    """Describes one environment. A worker's first reply has one for each of its environments."""

    observation_space: gymnasium.Space[Any]
    action_space: gymnasium.Space[Any]
    metadata: dict[str, Any]
    render_mode: str | None
    changing_wrappers: Sequence[str] = ()


def dumps(value: object, name: str) -> bytes:
    """Pickles with the standard pickler, which is much the fastest, wherever that is safe.

    It would send a script's classes by name, and a manager's proxy without its key.
    """
    try:
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except Exception:
        return pickle_anything(value, name)
    needs_care = b"__main__" in data or b"multiprocessing." in data
    return pickle_anything(value, name) if needs_care else data


def split_actions(actions: Any, ranges: Sequence[range]) -> list[Any]:
    """Packs a piece for each worker. Every action keeps its type, as with `SyncVectorEnv`."""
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
    """Sets an attribute on the wrapper that has it, as Gymnasium does."""
    if hasattr(env, "set_wrapper_attr"):
        env.set_wrapper_attr(name, value)
    else:
        setattr(env, name, value)


def set_outermost(env: Any, name: str, value: Any) -> None:
    """Sets an attribute on the outermost wrapper, as Stable-Baselines3 does."""
    setattr(env, name, value)


def is_wrapped_by(env: Any, module: str, name: str) -> bool:
    while isinstance(env, gymnasium.Wrapper):
        if any((kind.__module__, kind.__name__) == (module, name) for kind in type(env).__mro__):
            return True
        env = env.env
    return False
