"""Builds, in a worker, the environment that `--env gym:ID` or `py:MODULE:FUNCTION` names."""

from __future__ import annotations

import importlib
import operator
import pickle
import sys
from collections.abc import Sequence
from typing import Any

from simherd.diagnosis.evidence import KnownFailure
from simherd.python_envs.group import register
from simherd.python_envs.sources import is_built_env, refuse_other_interfaces, require_no_arguments


def make_registered(env_id: str, folder: str) -> Any:
    import gymnasium

    _search_first(folder)  # Gymnasium reads `module:ID` as "import that module first".
    return gymnasium.make(env_id)


def call_named(module_name: str, function_name: str, folder: str) -> Any:
    _search_first(folder)
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # The module is there, but imports one that is not.
        raise KnownFailure(
            "factory-not-callable",
            f"There is no module {module_name} in {folder} or among the installed packages.",
            "Check its name in --env, and start simherd in the folder that holds it.",
        ) from None
    fix = (
        f"Write a function of no arguments that returns the environment, and name that: --env "
        f"py:{module_name}:make_env."
    )
    try:
        function = operator.attrgetter(function_name)(module)
    except AttributeError:
        where = getattr(module, "__file__", None) or module_name
        raise KnownFailure(
            "factory-not-callable", f"{where} defines no {function_name}.", fix
        ) from None
    if is_built_env(function):
        refuse_other_interfaces(function, f"{function_name} is")
    if is_built_env(function) or not callable(function):
        summary = f"{function_name} is an object of type {type(function).__name__}, not a function."
        raise KnownFailure("factory-not-callable", summary, fix)
    require_no_arguments(function, fix)
    return function()


def call_pickled(factory: bytes, registrations: Sequence[bytes], folder: str) -> Any:
    """Builds an environment with the function that a recording has stored."""
    _search_first(folder)
    register(registrations)
    return pickle.loads(factory)()


def _search_first(folder: str) -> None:
    if folder not in sys.path:
        sys.path.insert(0, folder)
