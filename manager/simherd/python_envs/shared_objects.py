"""Carries `multiprocessing` objects (queues, pipes, locks, shared values) to a worker.

Normally only a child that `multiprocessing` starts can inherit these. So the process that made an
object exports it, and a worker asks that process for it, which a replacement worker can do again.
It gets its own handle to a pipe or to shared memory. A lock may have no name to be opened by, so
it stays where it is and is operated remotely.
"""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import os
import pickle
import platform
import secrets
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing import connection, context, resource_tracker, util
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeAlias

from simherd.diagnosis.evidence import KnownFailure
from simherd.errors import SimherdError
from simherd.herd.system.process_limit import start_thread

Exported: TypeAlias = dict[int, object]
"""The objects that a pickle refers to, by id. Keep them for as long as the pickle is used."""

SHARING_FIX = (
    "A Queue, Pipe, Value, Array or lock reaches a worker only if the function that builds the "
    "environment captures it. To send one later, use a manager's, such as "
    "multiprocessing.Manager().Queue(). Create a Pool or a Process inside the function."
)

_BACKLOG = 128
_COPY = "copy"

_exported: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_connections: dict[tuple[str, int, int], Any] = {}
"""By address, process and thread, since a lock knows its holder by the thread that serves it."""


def authentication_key() -> bytes:
    """Returns the key that a `multiprocessing` manager asks of all who use its proxies."""
    return bytes(multiprocessing.current_process().authkey)


def adopt_authentication_key(key: bytes) -> None:
    multiprocessing.current_process().authkey = key


def leave_shared_memory_alone() -> None:
    """Keeps a worker's resource tracker from deleting the user's `SharedMemory` at its exit."""

    def except_for_memory(tell: Callable[[Any, str], None]) -> Any:
        return lambda name, kind: None if kind == "shared_memory" else tell(name, kind)

    for name in ("register", "unregister"):
        if hasattr(resource_tracker, name):  # They are not documented.
            setattr(resource_tracker, name, except_for_memory(getattr(resource_tracker, name)))


def is_shared_object(value: object) -> bool:
    return type(value).__module__.startswith("multiprocessing.")


def flush_queues() -> None:
    """Waits until the queues' threads have sent everything, as a `multiprocessing` child does."""
    if has_remote_objects():
        _internal(util, "_run_finalizers")()


def reduce_shared(value: Any, exported: Exported | None) -> Any:
    """Reduces a `multiprocessing` object for `reducer_override`, or returns NotImplemented.

    Left to themselves, these objects refuse to be pickled except for a child process.
    """
    if exported is not None:
        reduced = _reduce_to_remote(value, exported)
        if reduced is not NotImplemented:
            return reduced
    if _is_pipe_end(value):
        raise TypeError("its descriptor means nothing in another process")
    if (
        _is_named_lock(value)
        or _is_a(value, "synchronize", "Condition")
        or _is_a(value, "managers", "BaseProxy")
        or _is_a(value, "process", "AuthenticationString")
    ):
        with _as_if_spawning():
            return value.__reduce_ex__(2)
    return NotImplemented


def _reduce_to_remote(value: Any, exported: Exported) -> Any:
    if _is_pipe_end(value) or _is_a(value, "heap", "Arena"):
        exported[id(value)] = value
        return fetch_copy, (export(value),)
    if _is_a(value, "synchronize", "SemLock") and (
        id(value) in exported or not _is_named_lock(value)
    ):
        exported[id(value)] = value
        return RemoteLock, (export(value),)
    if _is_a(value, "queues", "Queue") or _is_a(value, "queues", "SimpleQueue"):
        # Exported even if named, or a crash during a `put` would block the queue for good.
        locks = (_internal(value, "_rlock"), _internal(value, "_wlock"))
        exported.update({id(lock): lock for lock in locks})
    elif _is_shared_ctype(value):
        exported[id(value)] = value  # Its memory would be reused once it is dropped.
        with _as_if_spawning():
            return _internal(sys.modules["multiprocessing.sharedctypes"], "reduce_ctype")(value)
    elif not _is_a(value, "sharedctypes", "SynchronizedBase"):
        return NotImplemented
    with _as_if_spawning():
        return value.__reduce_ex__(2)


@contextlib.contextmanager
def _as_if_spawning() -> Iterator[None]:
    """Makes `multiprocessing` pickle its objects as it does when it starts a child."""
    spawning = _internal(context, "get_spawning_popen")()
    set_spawning = _internal(context, "set_spawning_popen")
    set_spawning(spawning or object())  # On these paths, anything but None will do.
    try:
        yield
    finally:
        set_spawning(spawning)


def _internal(owner: object, name: str) -> Any:
    """Returns a part of `multiprocessing` that has no public form, and that a release may lack."""
    if not hasattr(owner, name):
        raise SimherdError(
            f"simherd shares this with workers through `{name}`, which the multiprocessing of "
            f"Python {platform.python_version()} lacks. Upgrade simherd, or use an earlier Python"
        )
    return getattr(owner, name)


def _is_pipe_end(value: Any) -> bool:
    return _is_a(value, "connection", "Connection") or _is_a(value, "connection", "PipeConnection")


def _is_named_lock(value: Any) -> bool:
    """Whether it is a lock that can be opened by name, as under spawn and forkserver."""
    return _is_a(value, "synchronize", "SemLock") and _internal(value, "_semlock").name is not None


def _is_shared_ctype(value: Any) -> bool:
    is_ctype = type(type(value)).__module__ == "_ctypes"
    return is_ctype and _is_a(getattr(value, "_wrapper", None), "heap", "BufferWrapper")


def _is_a(value: object, module: str, name: str) -> bool:
    """An `isinstance` that imports nothing: a module that is not loaded has no instances."""
    return isinstance(value, getattr(sys.modules.get(f"multiprocessing.{module}"), name, ()))


@dataclass(frozen=True)
class RemoteRef:
    """Refers to an object in another process, and calls its methods there."""

    address: str
    key: str

    def ask(self, method: str, *arguments: object) -> Any:
        caller = (self.address, os.getpid(), threading.get_ident())
        # Put back only once it is answered, so that an interrupted call leaves no stray reply.
        server = _connections.pop(caller, None) or connection.Client(
            self.address, authkey=authentication_key()
        )
        server.send((self.key, method, arguments))
        result, error = server.recv()
        _connections[caller] = server
        if error:
            raise error
        return result


def export(value: object) -> RemoteRef:
    """Makes `value` reachable from other processes, for as long as the caller keeps it."""
    ref = RemoteRef(_listen(os.getpid()), secrets.token_hex(8))
    _exported[ref.key] = value
    return ref


def has_remote_objects() -> bool:
    return bool(_connections)


def fetch_copy(ref: RemoteRef) -> Any:
    """Returns this process's own handle to an exported pipe or to shared memory."""
    if (pickled := ref.ask(_COPY)) is None:
        raise KnownFailure(
            "factory-unpicklable",
            "The function has captured a Pipe or Queue that your script has since closed, so a "
            "new worker cannot get it.",
            "Keep the worker's end open in your script until the environments are closed.",
        )
    return pickle.loads(pickled)


class RemoteLock:
    """Stands in for a `multiprocessing` lock or semaphore that stays in another process."""

    def __init__(self, ref: RemoteRef) -> None:
        self._ref = ref

    def acquire(self, block: bool = True, timeout: float | None = None) -> bool:
        return bool(self._ref.ask("acquire", block, timeout))

    def release(self) -> None:
        self._ref.ask("release")

    def __enter__(self) -> bool:
        return self.acquire()

    def __exit__(self, *error: object) -> None:
        self.release()

    def get_value(self) -> int:
        return int(self._ref.ask("_get_value"))

    def locked(self) -> bool:
        return bool(self._ref.ask("_is_zero"))

    # Queue and Condition look inside their locks, by these names.

    @property
    def _semlock(self) -> RemoteLock:
        return self

    def _is_mine(self) -> bool:
        return bool(self._ref.ask("_is_mine"))

    def _count(self) -> int:
        return int(self._ref.ask("_count"))

    _get_value = get_value
    _is_zero = locked


@functools.cache
def _listen(pid: int) -> str:
    """Starts the server and returns its address. Cached by `pid`, as a fork lacks the thread."""
    listener = connection.Listener(backlog=_BACKLOG)

    def accept() -> None:
        while True:
            try:
                start_thread(functools.partial(_serve, listener.accept()))
            except (OSError, RuntimeError, KnownFailure):
                threading.Event().wait(0.1)  # Out of descriptors or threads, which may pass.

    start_thread(accept)
    return str(listener.address)


def _serve(client: Any) -> None:
    """Answers one thread of a worker. When that dies, the locks that it holds are released."""
    from multiprocessing.synchronize import Lock, RLock

    mutexes: weakref.WeakSet[Any] = weakref.WeakSet()
    with client, contextlib.suppress(EOFError, OSError, multiprocessing.AuthenticationError):
        connection.deliver_challenge(client, authentication_key())
        connection.answer_challenge(client, authentication_key())
        while True:
            key, method, arguments = client.recv()
            if isinstance(_exported.get(key), Lock | RLock):
                mutexes.add(_exported[key])
            _answer(client, key, method, arguments)
    for mutex in mutexes:
        while _call_semaphore(mutex, "_is_mine"):
            mutex.release()


def _answer(client: Any, key: str, method: str, arguments: tuple[object, ...]) -> None:
    try:
        value = _exported[key]
        result = _copy(value) if method == _COPY else _call_semaphore(value, method, *arguments)
    except Exception as error:
        client.send((None, error))
        return
    try:
        client.send((result, None))
    except OSError:
        if method == "acquire" and result:  # The worker died while it waited.
            value.release()
        raise


def _call_semaphore(lock: Any, method: str, *arguments: object) -> Any:
    return _internal(_internal(lock, "_semlock"), method)(*arguments)


def _copy(value: Any) -> bytes | None:
    if getattr(value, "closed", False):
        return None
    # On Windows shared memory is opened by name, which is pickled only for a child.
    with _as_if_spawning() if hasattr(value, "name") else contextlib.nullcontext():
        return bytes(ForkingPickler.dumps(value))
