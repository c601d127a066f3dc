"""`--env gym:ID` and `--env py:MODULE:FUNCTION`. Only the workers import what these name."""

from __future__ import annotations

import functools
import importlib
import operator
import os
import re
import sys
from collections.abc import Callable
from typing import Any

from simherd.diagnosis.evidence import Finding
from simherd.errors import SettingsError
from simherd.hosts.python.env_kinds import is_built_env, refuse_other_interfaces
from simherd.hosts.python.sources import TrainingFactory, require_no_arguments

_MODULE_AND_FUNCTION = re.compile(r"(?P<module>[\w./\\]+?)(\.py)?:(?P<function>[\w.]+)")


def is_python_env(path: str | None) -> bool:
    return path is not None and path.startswith(("gym:", "py:")) and not os.path.exists(path)


def factory_for(path: str | None) -> Callable[[], Any] | None:
    """None for a Unity build or the Editor."""
    if path is None or not is_python_env(path):
        return None
    kind, _, name = path.partition(":")
    if kind == "gym" and name:
        return TrainingFactory(path, functools.partial(_make_registered, name, os.getcwd()))
    if kind == "py" and (named := _MODULE_AND_FUNCTION.fullmatch(name)):
        module = re.sub(r"[/\\]", ".", named["module"]).lstrip(".")
        build = functools.partial(_call_named, module, named["function"], os.getcwd())
        return TrainingFactory(path, build)
    raise SettingsError(
        f"--env {path} names no environment. Write gym:CartPole-v1 for a registered one, or "
        "py:my_module:make_env for a function that returns one."
    )


def _make_registered(env_id: str, folder: str) -> Any:
    import gymnasium

    _search_first(folder)  # Gymnasium reads `module:ID` as "import that module first".
    return gymnasium.make(env_id)


def _call_named(module_name: str, function_name: str, folder: str) -> Any:
    _search_first(folder)
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # The module is there, but imports one that is not.
        raise Finding(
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
        raise Finding("factory-not-callable", f"{where} defines no {function_name}.", fix) from None
    if is_built_env(function):
        refuse_other_interfaces(function, f"{function_name} is")
    if is_built_env(function) or not callable(function):
        summary = f"{function_name} is an object of type {type(function).__name__}, not a function."
        raise Finding("factory-not-callable", summary, fix)
    require_no_arguments(function, fix)
    return function()


def _search_first(folder: str) -> None:
    if folder not in sys.path:
        sys.path.insert(0, folder)
