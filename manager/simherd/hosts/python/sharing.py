"""Carries the objects of `multiprocessing` to a worker, as a spawned process would get them."""

from __future__ import annotations

import contextlib
import multiprocessing
import sys
from collections.abc import Callable, Iterator
from multiprocessing import context, process, resource_tracker, util
from typing import Any, TypeAlias

from simherd.hosts.python import lending

Lent: TypeAlias = dict[int, object]
"""What a pickle borrows from this process, by id. Keep it for as long as the pickle is used."""

SHARING_FIX = (
    "A Queue, Pipe, Value, Array or lock reaches a worker only if the function that builds the "
    "environment captures it. To send one later, use a manager's, such as "
    "multiprocessing.Manager().Queue(). Create a Pool or a Process inside the function."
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


def flush_queues() -> None:
    """A queue sends from a thread. A child of `multiprocessing` waits for it like this."""
    if lending.has_borrowed():
        util._run_finalizers()  # type: ignore[attr-defined]


def reduce_shared(value: Any, lent: Lent | None) -> Any:
    """For a pickler's `reducer_override`. These refuse to travel, unless to a child process."""
    if lent is not None and (reduced := _reduce_to_loan(value, lent)) is not NotImplemented:
        return reduced
    if _is_a(value, "connection", "_ConnectionBase"):
        raise TypeError("its descriptor means nothing in another process")
    if (
        _is_named_lock(value)
        or _is_a(value, "synchronize", "Condition")
        or _is_a(value, "managers", "BaseProxy")
        or isinstance(value, process.AuthenticationString)  # type: ignore[attr-defined]
    ):
        with _as_if_spawning():
            return value.__reduce_ex__(2)
    return NotImplemented


def _reduce_to_loan(value: Any, lent: Lent) -> Any:
    if _is_a(value, "connection", "_ConnectionBase") or _is_a(value, "heap", "Arena"):
        lent[id(value)] = value
        return lending.borrow_copy, (lending.lend(value),)
    if _is_a(value, "synchronize", "SemLock") and (id(value) in lent or not _is_named_lock(value)):
        lent[id(value)] = value
        return lending.BorrowedLock, (lending.lend(value),)
    if _is_a(value, "queues", "Queue") or _is_a(value, "queues", "SimpleQueue"):
        # Lent even if they have names, or a crash during a `put` would block the queue for good.
        lent.update({id(lock): lock for lock in (value._rlock, value._wlock)})
    elif _is_shared_ctype(value):
        lent[id(value)] = value  # Its memory would be reused once it is dropped.
        with _as_if_spawning():
            return sys.modules["multiprocessing.sharedctypes"].reduce_ctype(value)
    elif not _is_a(value, "sharedctypes", "SynchronizedBase"):
        return NotImplemented
    with _as_if_spawning():
        return value.__reduce_ex__(2)


@contextlib.contextmanager
def _as_if_spawning() -> Iterator[None]:
    spawning = context.get_spawning_popen()
    stand_in: Any = object()  # On these paths, anything but None will do.
    context.set_spawning_popen(spawning or stand_in)
    try:
        yield
    finally:
        context.set_spawning_popen(spawning)


def _is_named_lock(value: Any) -> bool:
    """Only the spawn and forkserver contexts give a semaphore a name to be opened by."""
    return _is_a(value, "synchronize", "SemLock") and value._semlock.name is not None


def _is_shared_ctype(value: Any) -> bool:
    is_ctype = type(type(value)).__module__ == "_ctypes"
    return is_ctype and _is_a(getattr(value, "_wrapper", None), "heap", "BufferWrapper")


def _is_a(value: object, module: str, name: str) -> bool:
    """Imports nothing: if the module is not loaded, nothing is of its classes."""
    return isinstance(value, getattr(sys.modules.get(f"multiprocessing.{module}"), name, ()))
