"""`--env gym:ID` and `--env py:MODULE:FUNCTION`. Only the workers import what these name."""

from __future__ import annotations

import functools
import os
import re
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
    # Only here: these load NumPy, which the doctor must do without while it checks settings.
    from simherd.hosts.python.named_envs import call_named, make_registered
    from simherd.hosts.python.sources import TrainingFactory

    kind, _, name = path.partition(":")
    if kind == "gym" and name:
        return TrainingFactory(path, functools.partial(make_registered, name, os.getcwd()))
    if kind == "py" and (named := _MODULE_AND_FUNCTION.fullmatch(name)):
        module = re.sub(r"[/\\]", ".", named["module"]).lstrip(".")
        build = functools.partial(call_named, module, named["function"], os.getcwd())
        return TrainingFactory(path, build)
    raise SettingsError(
        f"--env {path} names no environment. Write gym:CartPole-v1 for a registered one, or "
        "py:my_module:make_env for a function that returns one."
    )
