"""Calls into a Gymnasium environment, which say so if it speaks an older Gym's API."""

from __future__ import annotations

import traceback
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

from simherd.diagnosis.evidence import Finding

_STEP_RESULT = "(observation, reward, terminated, truncated, info)"


def require_spaces(env: Any) -> None:
    for name in ("observation_space", "action_space"):
        space = getattr(env, name, None)
        if not isinstance(space, gymnasium.Space):
            kind = f"{type(space).__module__}.{type(space).__name__}".removeprefix("builtins.")
            fix = f"Set {name} in its constructor." if space is None else None
            raise Finding(
                "old-gym-api", f"{_name(env)}.{name} is a {kind}, not a gymnasium.Space.", fix
            )


def reset(env: Any, arguments: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    try:
        result = env.reset(**arguments)
    except (TypeError, ValueError) as error:
        if (blamed := _blame(env, "reset", error)) is error:
            raise
        raise blamed from error
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise Finding(
            "old-gym-api",
            f"{_name(env)}.reset() returned {_shape_of(result)}; it must return "
            "(observation, info).",
        )
    return result


def step(env: Any, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
    result = None
    try:
        result = env.step(action)
        observation, reward, terminated, truncated, info = result
    except (TypeError, ValueError) as error:
        if (blamed := blame_for_step(env, result, error)) is error:
            raise
        raise blamed from error
    return observation, np.asarray(reward, float).item(), bool(terminated), bool(truncated), info


def blame_for_step(env: Any, result: Any, error: BaseException) -> BaseException:
    """For an error from `step`, or from taking its `result` apart."""
    if result is not None and not (isinstance(result, tuple | list) and len(result) == 5):
        return Finding(
            "old-gym-api",
            f"{_name(env)}.step() returned {_shape_of(result)}; it must return {_STEP_RESULT}.",
        )
    return _blame(env, "step", error)


def _blame(env: Any, method: str, error: BaseException) -> BaseException:
    """Behind a wrapper, the old API shows only as the wrapper's error."""
    if not isinstance(error, TypeError | ValueError):
        return error
    *_, (raised_in, _) = traceback.walk_tb(error.__traceback__)
    in_wrapper = isinstance(raised_in.f_locals.get("self"), gymnasium.Wrapper)
    if "reset() got an unexpected keyword argument" in str(error):
        must = "take `seed` and `options`, and return (observation, info)"
    elif in_wrapper and raised_in.f_code.co_name == method and "values to unpack" in str(error):
        must = f"return {'(observation, info)' if method == 'reset' else _STEP_RESULT}"
    else:
        return error
    return Finding("old-gym-api", f"{_name(env)}.{method}() must {must}: {error}.")


def _name(env: Any) -> str:
    return type(getattr(env, "unwrapped", env)).__name__


def _shape_of(result: Any) -> str:
    if isinstance(result, tuple):
        return f"{len(result)} values"
    return f"a bare {type(result).__name__}"
