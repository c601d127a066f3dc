"""Calls into a Gymnasium environment, which say so if it speaks an older Gym's API."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import gymnasium

from simherd.diagnosis.evidence import Finding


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
        _blame_old_api(env, "reset", error)
        raise
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise Finding(
            "old-gym-api",
            f"{_name(env)}.reset() returned {_shape_of(result)}; it must return "
            "(observation, info).",
        )
    return result


def step(env: Any, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
    try:
        result = env.step(action)
    except ValueError as error:
        _blame_old_api(env, "step", error)
        raise
    if not isinstance(result, tuple | list) or len(result) != 5:
        raise Finding(
            "old-gym-api",
            f"{_name(env)}.step() returned {_shape_of(result)}; it must return "
            "(observation, reward, terminated, truncated, info).",
        )
    observation, reward, terminated, truncated, info = result
    reward = float(reward.item() if hasattr(reward, "item") else reward)
    return observation, reward, bool(terminated), bool(truncated), info


def _blame_old_api(env: Any, method: str, error: Exception) -> None:
    """Behind a wrapper, the old API shows only as the wrapper's error."""
    text, frames = str(error), error.__traceback__
    while frames and frames.tb_next:
        frames = frames.tb_next
    assert frames
    raised_in = frames.tb_frame
    in_wrapper = isinstance(raised_in.f_locals.get("self"), gymnasium.Wrapper)
    if "reset() got an unexpected keyword argument" in text:
        must = "take `seed` and `options`, and return (observation, info)"
    elif in_wrapper and raised_in.f_code.co_name == method and "values to unpack" in text:
        returned = "(observation, reward, terminated, truncated, info)"
        must = f"return {'(observation, info)' if method == 'reset' else returned}"
    else:
        return
    raise Finding("old-gym-api", f"{_name(env)}.{method}() must {must}: {text}.") from error


def _name(env: Any) -> str:
    return type(getattr(env, "unwrapped", env)).__name__


def _shape_of(result: Any) -> str:
    if isinstance(result, tuple):
        return f"{len(result)} values"
    return f"a bare {type(result).__name__}"
