"""Calls into a Gymnasium environment, which name the mistake if it does not keep to the API."""

from __future__ import annotations

import traceback
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

from simherd.diagnosis.evidence import KnownFailure
from simherd.python_envs.values import as_numbers, describe

_RESULTS = {
    "reset": "(observation, info)",
    "step": "(observation, reward, terminated, truncated, info)",
}
_SCALARS = frozenset((float, int, bool, np.float64, np.float32, np.int64, np.bool_))
"""The usual types of a reward or a flag, which need no closer look."""


def require_spaces(env: Any) -> None:
    for name in ("observation_space", "action_space"):
        space = getattr(env, name, None)
        if isinstance(space, gymnasium.Space):
            continue
        if any(kind.__module__.startswith("gym.") for kind in type(space).__mro__):
            kind = f"{type(space).__module__}.{type(space).__name__}"
            raise KnownFailure(
                "old-gym-api", f"{_name(env)}.{name} is a {kind}, not a gymnasium.Space."
            )
        what = "a method" if callable(space) else describe(space)
        raise KnownFailure(
            "bad-behavior",
            f"{_name(env)}.{name} is {what}, not a gymnasium.Space.",
            f"Set self.{name} in its constructor, to one of gymnasium.spaces such as Box or Dict.",
        )


def reset(env: Any, arguments: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    try:
        result = env.reset(**arguments)
    except (TypeError, ValueError) as error:
        if (explained := _explain_error(env, "reset", error)) is error:
            raise
        raise explained from error
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if not (is_pair and (result[1] is None or isinstance(result[1], Mapping))):
        raise _wrong_result(env, "reset", result)
    return result[0], _info_of(env, result[1])


def step(env: Any, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
    try:
        result = env.step(action)
    except (TypeError, ValueError) as error:
        if (explained := _explain_error(env, "step", error)) is error:
            raise
        raise explained from error
    try:
        observation, reward, terminated, truncated, info = result
    except (TypeError, ValueError):
        raise _wrong_result(env, "step", result) from None
    if type(reward) not in _SCALARS:
        reward = _single(env, reward, "the reward")
    if type(terminated) not in _SCALARS:
        terminated = _flag(env, terminated, "terminated")
    if type(truncated) not in _SCALARS:
        truncated = _flag(env, truncated, "truncated")
    if type(info) is not dict:
        info = _info_of(env, info)
    return observation, float(reward), bool(terminated), bool(truncated), info


def _info_of(env: Any, info: Any) -> dict[str, Any]:
    if isinstance(info, dict):
        return info
    if info is None or isinstance(info, Mapping):
        return dict(info or {})
    raise KnownFailure(
        "bad-behavior",
        f"{_name(env)}.step() returned {describe(info)} as its info.",
        f"Return a dict there, which may be empty: {_RESULTS['step']}.",
    )


def seed_unless_seeded(env: Any, seed: int) -> None:
    """Seeds `np_random` if it would otherwise be seeded by chance, which no replay could repeat."""
    core = getattr(env, "unwrapped", env)
    # The public `np_random` would create the generator. Without `_np_random`, it always seeds.
    if isinstance(core, gymnasium.Env) and getattr(core, "_np_random", None) is None:
        gymnasium.Env.reset(core, seed=seed)


def seed_own_generators(env: Any, seed: int) -> None:
    """Seeds the generators that `reset(seed=...)` may leave out.

    Those are its spaces', and its own if it forgets to call `super().reset`.
    """
    layers = [env]
    while isinstance(layers[-1], gymnasium.Wrapper):
        layers.append(layers[-1].env)
    seed_unless_seeded(layers[-1], seed)
    names = ("action_space", "observation_space")
    found = (getattr(layer, name, None) for layer in layers for name in names)
    spaces = {id(space): space for space in found if isinstance(space, gymnasium.Space)}
    seeds = np.random.SeedSequence(seed).generate_state(len(spaces)).tolist()
    for space, own_seed in zip(spaces.values(), seeds, strict=True):
        space.seed(own_seed)


def _flag(env: Any, value: Any, what: str) -> Any:
    """Reads a flag, taking an empty value as False: ports from Gym often return `{}` there."""
    if value is None or (isinstance(value, dict | list | tuple | str) and not value):
        return False
    return _single(env, value, what)


def _single(env: Any, value: Any, what: str) -> Any:
    """The number in an array, list or tensor of one."""
    values = as_numbers(value)
    if values is None or values.size != 1:
        raise KnownFailure(
            "bad-behavior",
            f"{_name(env)}.step() returned {describe(value)} as {what}, not a single value.",
            f"Return {_RESULTS['step']} with one number and two booleans. Add up the parts of a "
            "reward, and use a BaseEnv for several agents.",
        )
    return values.item()


def _wrong_result(env: Any, method: str, result: Any) -> KnownFailure:
    """Explains a wrong result. Old Gym returned one value from `reset`, and four from `step`."""
    is_sequence = isinstance(result, tuple | list)
    what = f"{len(result)} values" if is_sequence else f"a bare {type(result).__name__}"
    summary = (
        f"{_name(env)}.{method}() returned {'None' if result is None else what}; it must return "
        f"{_RESULTS[method]}."
    )
    if result is not None and (method == "reset" or (is_sequence and len(result) == 4)):
        return KnownFailure("old-gym-api", summary)
    return KnownFailure(
        "bad-behavior", summary, f"End {method}() with `return {_RESULTS[method]}`."
    )


def _explain_error(env: Any, method: str, error: TypeError | ValueError) -> Exception:
    """Returns a `KnownFailure` if the error shows a broken API, or else the error itself.

    Behind a wrapper, a wrong result shows only as an error in that wrapper.
    """
    *_, (raised_in, _) = traceback.walk_tb(error.__traceback__)
    in_wrapper = isinstance(raised_in.f_locals.get("self"), gymnasium.Wrapper)
    is_unpacking = in_wrapper and raised_in.f_code.co_name == method
    if is_unpacking and "non-iterable NoneType" in str(error):
        return _wrong_result(env, method, None)
    if "reset() got an unexpected keyword argument" in str(error):
        must = f"take `seed` and `options`, and return {_RESULTS['reset']}"
    elif is_unpacking and "values to unpack" in str(error):
        must = f"return {_RESULTS[method]}"
    else:
        return error
    return KnownFailure("old-gym-api", f"{_name(env)}.{method}() must {must}: {error}.")


def _name(env: Any) -> str:
    return type(getattr(env, "unwrapped", env)).__name__


def changing_wrappers(env: Any) -> list[str]:
    """Names the wrappers around an environment that change its observations or its actions."""
    names = []
    while isinstance(env, gymnasium.Wrapper):
        inner, kind = env.env, type(env)
        changes = isinstance(env, gymnasium.ObservationWrapper | gymnasium.ActionWrapper) or (
            (env.observation_space, env.action_space)
            != (inner.observation_space, inner.action_space)
        )
        actions, box = inner.action_space, gymnasium.spaces.Box
        if kind is gymnasium.wrappers.ClipAction and isinstance(actions, box):
            changes = bool((actions.low != -1).any() or (actions.high != 1).any())
        if kind is gymnasium.wrappers.FlattenObservation and isinstance(
            inner.observation_space, box
        ):
            changes = len(inner.observation_space.shape) > 2  # A behavior flattens all but images.
        names += [kind.__name__] * changes
        env = inner
    return names
