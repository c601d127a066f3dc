"""Tells which kind of thing a function has built, and names the kinds that cannot be run.

Classes are known by name, so that a worker imports none of their libraries.
"""

from __future__ import annotations

from typing import Any

from simherd.diagnosis.evidence import Finding
from simherd.herd.source import Source


def is_base_env(env: Any) -> bool:
    return hasattr(type(env), "get_steps") and hasattr(type(env), "set_actions")


def is_built_env(given: Any) -> bool:
    return not isinstance(given, type) and hasattr(given, "step") and hasattr(given, "reset")


def require_environment(built: Any, factory_name: str) -> None:
    if is_built_env(built):
        refuse_other_interfaces(built, f"{factory_name} returned")
        return
    what, fix = type(built).__name__, "Return one gymnasium.Env or BaseEnv from it."
    if built is None:
        what, fix = "None", "End the function with `return env`."
    elif isinstance(built, type):
        what, fix = f"the class {built.__name__}", f"Return an instance: {built.__name__}()."
    elif isinstance(built, Source):
        fix = f"Pass the {what} itself as the source, with no function around it."
    elif isinstance(built, str):
        fix = f"If that is an id, return gymnasium.make({built[:80]!r})."
    elif callable(built):
        fix = (
            "If it returns the function that builds an environment, call it yourself: "
            "[make_env(rank) for rank in range(4)]."
        )
    raise Finding(
        "factory-not-callable", f"{factory_name} returned {what}, not an environment.", fix
    )


def refuse_other_interfaces(env: Any, subject: str) -> None:
    """For those that have `reset` and `step` too. `subject` begins the message."""
    classes = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(env).__mro__}
    if ("gymnasium", "Env") in classes or is_base_env(env):
        return
    if zoo := classes & {("pettingzoo", "ParallelEnv"), ("pettingzoo", "AECEnv")}:
        what = f"a PettingZoo {min(zoo)[1]}"
        fix = (
            "simherd offers PettingZoo's interface over Unity, but does not run PettingZoo "
            "environments. Use this one directly, or wrap it: in a gymnasium.Env for one agent, "
            "or in an mlagents_envs BaseEnv for several."
        )
    elif ("stable_baselines3", "VecEnv") in classes or (
        ("gymnasium", "VectorEnv") in classes and env.num_envs > 1
    ):
        what = "a vector environment"
        fix = (
            "Give functions that each return a single environment, as gymnasium.make does. simherd "
            "runs the copies: one for each function, or --num-envs of them."
        )
    elif ("dm_env", "Environment") in classes:
        what = "a dm_env Environment"
        fix = "Wrap it in a gymnasium.Env; the shimmy package has wrappers for the common ones."
    else:
        return
    raise Finding(
        "factory-not-callable",
        f"{subject} {what} ({type(env).__name__}), where a gymnasium.Env or a BaseEnv is needed.",
        fix,
    )
