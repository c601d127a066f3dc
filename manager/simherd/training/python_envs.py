"""`--env gym:ID` and `--env py:MODULE:FUNCTION`. Only the workers import what these name."""

from __future__ import annotations

import functools
import os
import pkgutil
import re
import sys
from collections.abc import Callable
from typing import Any

from simherd.errors import SettingsError

_MODULE_AND_FUNCTION = re.compile(r"(?P<module>[\w./\\]+?)(\.py)?:(?P<function>[\w.]+)")


def is_python_env(path: str | None) -> bool:
    return path is not None and path.startswith(("gym:", "py:")) and not os.path.exists(path)


def factory_for(path: str | None) -> Callable[[], Any] | None:
    """None for a Unity build or the Editor."""
    if path is None or not is_python_env(path):
        return None
    kind, _, name = path.partition(":")
    if kind == "gym" and name:
        return functools.partial(_make_registered, name, os.getcwd())
    if kind == "py" and (named := _MODULE_AND_FUNCTION.fullmatch(name)):
        module = re.sub(r"[/\\]", ".", named["module"]).lstrip(".")
        return functools.partial(_call_named, f"{module}:{named['function']}", os.getcwd())
    raise SettingsError(
        f"--env {path} names no environment. Write gym:CartPole-v1 for a registered one, or "
        "py:my_module:make_env for a function that returns one."
    )


def _make_registered(env_id: str, folder: str) -> Any:
    import gymnasium

    _search_first(folder)  # Gymnasium reads `module:ID` as "import that module first".
    return gymnasium.make(env_id)


def _call_named(name: str, folder: str) -> Any:
    _search_first(folder)
    return pkgutil.resolve_name(name)()


def _search_first(folder: str) -> None:
    if folder not in sys.path:
        sys.path.insert(0, folder)
