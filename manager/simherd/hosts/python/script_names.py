"""Lets an environment pickle the functions and classes of the user's script, as it could there.

A worker never runs that script. It gets copies of them, which the standard pickler cannot find by
name. That would stop an environment from handing one to a `multiprocessing` pool, say.
"""

from __future__ import annotations

import pickle
import sys
import types
from collections.abc import Callable
from typing import Any

_SCRIPT_MODULES = ("__main__", "__mp_main__")


class _StandIn(types.ModuleType):
    """Takes the place of the script as `__main__`, and holds the copies that have arrived."""


def stand_in_for_script() -> None:
    """In a worker, or in a process that its environment has spawned."""
    if not isinstance(main := sys.modules["__main__"], _StandIn):
        sys.modules["__simherd_main__"] = main  # It is still running.
        sys.modules["__main__"] = _StandIn("__main__")


def is_named_in_script(value: Any) -> bool:
    return (
        isinstance(value, type | types.FunctionType)
        and value.__module__ == "__main__"
        and hasattr(sys.modules["__main__"], value.__qualname__)
    )


def fill_and_name(fill: Callable[[Any, Any], object], value: Any, state: Any) -> None:
    """Completes a copy that is being unpickled."""
    fill(value, state)
    if isinstance(main := sys.modules["__main__"], _StandIn):
        setattr(main, value.__qualname__, value)


def named_or_copied(name: str, pickled: bytes) -> Any:
    """A fork or a manager has the script's own. A spawned process needs a copy."""
    found = getattr(sys.modules["__main__"], name, None)
    if getattr(found, "__module__", None) in _SCRIPT_MODULES:
        return found
    if not hasattr(sys.modules["__main__"], "__file__"):
        stand_in_for_script()
    return pickle.loads(pickled)
