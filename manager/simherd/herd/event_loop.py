"""The event loop in which a process waits for data, exits and deadlines together."""

from __future__ import annotations

import contextlib
import math
import selectors
import socket
import sys
import time
from collections.abc import Callable

from simherd.herd.deadline import LONGEST_COUNTED_GAP_S, LOOK_S, WAKE_GRACE_S
from simherd.herd.eager_wait import EagerWait

# On Windows, Ctrl-C is only seen between waits.
_LONGEST_WAIT_S = 0.2 if sys.platform == "win32" else 3600.0
_LONGEST_TIMED_WAIT_S = min(LOOK_S, _LONGEST_WAIT_S)
MOST_SOCKETS = 511 if sys.platform == "win32" else sys.maxsize
"""Python's `select` takes 512 on Windows, and the loop itself uses one."""


class EventLoop:
    """Calls back when a socket is ready, a timer is due, or a deadline has run out."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._select = EagerWait(self._selector.select).wait
        self._watched: dict[socket.socket, int] = {}
        self._timers: dict[Callable[[], None], float] = {}
        self._deadlines: dict[Callable[[], None], float] = {}
        """The timers that a pause postpones, each with the grace period that it has left."""
        self._looked_at = self._grace_ends = time.monotonic()
        self._soonest = math.inf
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_writer.setblocking(False)
        self.woken = False
        self.watch(self._wake_reader, self._on_wake)

    def watch(self, sock: socket.socket, on_ready: Callable[[], None], write: bool = False) -> None:
        """Calls `on_ready` whenever the socket is readable, or with `write`, writable."""
        events = selectors.EVENT_READ | (selectors.EVENT_WRITE if write else 0)
        if sock not in self._watched:
            self._selector.register(sock, events, on_ready)
        elif self._watched[sock] != events:
            self._selector.modify(sock, events, on_ready)
        self._watched[sock] = events

    def forget(self, sock: socket.socket | None) -> None:
        if sock is not None and sock in self._watched:
            del self._watched[sock]
            self._selector.unregister(sock)

    def set_timer(self, callback: Callable[[], None], seconds: float) -> None:
        """Calls `callback` after `seconds`. Replaces any earlier timer with the same callback."""
        self._timers[callback] = due = time.monotonic() + seconds
        if due < self._soonest:
            self._soonest = due

    def set_deadline(self, callback: Callable[[], None], seconds: float) -> None:
        """Sets a timer for giving up on another process. It treats pauses as `Deadline` does."""
        due = self._look_at_clock() + seconds
        if due < self._grace_ends:  # This process has only just woken, and the other may not have.
            due = self._grace_ends
        self._timers[callback] = due
        self._deadlines[callback] = WAKE_GRACE_S
        if due < self._soonest:
            self._soonest = due

    def clear_timer(self, callback: Callable[[], None]) -> None:
        self._timers.pop(callback, None)
        self._deadlines.pop(callback, None)

    def clear_timers(self) -> None:
        self._timers.clear()
        self._deadlines.clear()

    def wake(self) -> None:
        """Ends the wait and sets `woken`. Safe in a signal handler and from other threads."""
        with contextlib.suppress(OSError):
            self._wake_writer.send(b"\0")

    def wait(self, timeout: float) -> None:
        """Waits once, and runs the callbacks of whatever is ready or due."""
        # A timer fires only if it was due before the sockets were looked at. So whatever
        # arrived while the caller was busy elsewhere is never late.
        before = self._look_at_clock()
        longest = _LONGEST_TIMED_WAIT_S if self._deadlines else _LONGEST_WAIT_S
        timeout = max(0.0, min(timeout, self._soonest - before, longest))
        for key, _ in self._select(timeout):
            if key.fileobj in self._watched:  # An earlier callback may have closed it.
                key.data()
        if self._soonest <= before:
            for callback in list(self._timers):
                if self._timers.get(callback, math.inf) <= before:
                    self.clear_timer(callback)
                    callback()
            self._soonest = min(self._timers.values(), default=math.inf)

    def close(self) -> None:
        self._selector.close()
        self._wake_reader.close()
        self._wake_writer.close()

    def _look_at_clock(self) -> float:
        now = time.monotonic()
        paused, self._looked_at = now - self._looked_at - LONGEST_COUNTED_GAP_S, now
        if paused > 0:
            self._grace_ends = now + WAKE_GRACE_S
            for callback, grace in self._deadlines.items():
                self._timers[callback] = max(self._timers[callback] + paused, now + grace)
                self._deadlines[callback] = 0.0
        return now

    def _on_wake(self) -> None:
        self._wake_reader.recv(4096)
        self.woken = True
