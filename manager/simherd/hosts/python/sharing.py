"""Carries the objects of `multiprocessing` to a worker, as a spawned process would get them."""

from __future__ import annotations

import multiprocessing
import sys
from collections.abc import Callable
from multiprocessing import context, process, resource_tracker
from typing import Any

SHARING_FIX = (
    "A worker is not forked, so it inherits no such object. To share state with it, use a "
    "manager's: multiprocessing.Manager().Queue(), .Value(), .Lock() or .dict()."
)


def authentication_key() -> bytes:
    """What a manager asks of every process that uses its proxies."""
    return bytes(multiprocessing.current_process().authkey)


def adopt_authentication_key(key: bytes) -> None:
    multiprocessing.current_process().authkey = key


def leave_shared_memory_alone() -> None:
    """A worker's resource tracker would delete the user's `SharedMemory` when the worker dies."""

    def except_for_memory(tell: Callable[[Any, str], None]) -> Any:
        return lambda name, kind: None if kind == "shared_memory" else tell(name, kind)

    resource_tracker.register = except_for_memory(resource_tracker.register)
    resource_tracker.unregister = except_for_memory(resource_tracker.unregister)


def is_shared_object(value: object) -> bool:
    return type(value).__module__.startswith("multiprocessing.")


def reduce_shared(value: Any) -> Any:
    """For a pickler's `reducer_override`. These refuse to travel, unless to a child process."""
    if _is_a(value, "connection", "_ConnectionBase"):
        raise TypeError("its descriptor means nothing in another process")
    # Only the spawn and forkserver contexts give a semaphore a name to be opened by.
    is_named_lock = _is_a(value, "synchronize", "SemLock") and value._semlock.name is not None
    if not (
        is_named_lock
        or _is_a(value, "synchronize", "Condition")
        or _is_a(value, "managers", "BaseProxy")
        or isinstance(value, process.AuthenticationString)  # type: ignore[attr-defined]
    ):
        return NotImplemented
    spawning = context.get_spawning_popen()
    context.set_spawning_popen(spawning or value)  # On these paths, anything but None will do.
    try:
        return value.__reduce_ex__(2)
    finally:
        context.set_spawning_popen(spawning)


def _is_a(value: object, module: str, name: str) -> bool:
    """Imports nothing: if the module is not loaded, nothing is of its classes."""
    return isinstance(value, getattr(sys.modules.get(f"multiprocessing.{module}"), name, ()))
