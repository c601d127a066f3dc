"""Lends workers the parts of `multiprocessing` objects that only a child process could inherit.

A worker asks the process that made the object, so a replacement can ask again. It gets a copy of a
pipe or of shared memory. A lock may have no name to be opened by, so that is operated remotely.
"""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import os
import pickle
import secrets
import threading
import weakref
from dataclasses import dataclass
from multiprocessing import connection, context
from multiprocessing.reduction import ForkingPickler
from typing import Any

from simherd.diagnosis.evidence import Finding
from simherd.herd.system.process_limit import start_thread

_BACKLOG = 128
_COPY = "copy"

_lent: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_connections: dict[tuple[str, int, int], Any] = {}
"""By lender, process and thread, since a lock knows its holder by the thread that serves it."""


@dataclass(frozen=True)
class Loan:
    """Says which process has an object, and under which key."""

    address: str
    key: str

    def ask(self, method: str, *arguments: object) -> Any:
        caller = (self.address, os.getpid(), threading.get_ident())
        # Put back only once it is answered, so that an interrupted call leaves no stray reply.
        lender = _connections.pop(caller, None) or connection.Client(self.address, authkey=_key())
        lender.send((self.key, method, arguments))
        result, error = lender.recv()
        _connections[caller] = lender
        if error:
            raise error
        return result


def lend(value: object) -> Loan:
    """The loan lasts for as long as the caller keeps `value`."""
    loan = Loan(_listen(os.getpid()), secrets.token_hex(8))
    _lent[loan.key] = value
    return loan


def has_borrowed() -> bool:
    return bool(_connections)


def borrow_copy(loan: Loan) -> Any:
    """This process's own handle to a pipe or to shared memory."""
    if (pickled := loan.ask(_COPY)) is None:
        raise Finding(
            "factory-unpicklable",
            "The function has captured a Pipe or Queue that your script has since closed, so a "
            "new worker cannot get it.",
            "Keep the worker's end open in your script until the environments are closed.",
        )
    return pickle.loads(pickled)


class BorrowedLock:
    """Stands in for a `multiprocessing` lock or semaphore that stays in another process."""

    def __init__(self, loan: Loan) -> None:
        self._loan = loan

    def acquire(self, block: bool = True, timeout: float | None = None) -> bool:
        return bool(self._loan.ask("acquire", block, timeout))

    def release(self) -> None:
        self._loan.ask("release")

    def __enter__(self) -> bool:
        return self.acquire()

    def __exit__(self, *error: object) -> None:
        self.release()

    def get_value(self) -> int:
        return int(self._loan.ask("_get_value"))

    def locked(self) -> bool:
        return bool(self._loan.ask("_is_zero"))

    # Queue and Condition look inside their locks, by these names.

    @property
    def _semlock(self) -> BorrowedLock:
        return self

    def _is_mine(self) -> bool:
        return bool(self._loan.ask("_is_mine"))

    def _count(self) -> int:
        return int(self._loan.ask("_count"))

    _get_value = get_value
    _is_zero = locked


def _key() -> bytes:
    return bytes(multiprocessing.current_process().authkey)


@functools.cache
def _listen(pid: int) -> str:
    """Once for each `pid`, as a fork of this process does not have the thread."""
    listener = connection.Listener(backlog=_BACKLOG)

    def accept() -> None:
        while True:
            try:
                start_thread(functools.partial(_serve, listener.accept()))
            except (OSError, RuntimeError, Finding):
                threading.Event().wait(0.1)  # Out of descriptors or threads, which may pass.

    start_thread(accept)
    return str(listener.address)


def _serve(borrower: Any) -> None:
    """Answers one thread of a worker. When that dies, the locks that it holds are released."""
    from multiprocessing.synchronize import Lock, RLock

    mutexes: weakref.WeakSet[Any] = weakref.WeakSet()
    with borrower, contextlib.suppress(EOFError, OSError, multiprocessing.AuthenticationError):
        connection.deliver_challenge(borrower, _key())
        connection.answer_challenge(borrower, _key())
        while True:
            key, method, arguments = borrower.recv()
            if isinstance(_lent.get(key), Lock | RLock):
                mutexes.add(_lent[key])
            _answer(borrower, key, method, arguments)
    for mutex in mutexes:
        while mutex._semlock._is_mine():
            mutex.release()


def _answer(borrower: Any, key: str, method: str, arguments: tuple[object, ...]) -> None:
    try:
        value = _lent[key]
        result = _copy(value) if method == _COPY else getattr(value._semlock, method)(*arguments)
    except Exception as error:
        borrower.send((None, error))
        return
    try:
        borrower.send((result, None))
    except OSError:
        if method == "acquire" and result:  # The worker died while it waited.
            value.release()
        raise


def _copy(value: Any) -> bytes | None:
    if getattr(value, "closed", False):
        return None
    if hasattr(value, "name"):  # On Windows, shared memory is opened by name, if by a child.
        context.set_spawning_popen(value)
    try:
        return bytes(ForkingPickler.dumps(value))
    finally:
        context.set_spawning_popen(None)
