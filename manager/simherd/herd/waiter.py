"""The one blocking wait, for data, deaths and deadlines alike."""

from __future__ import annotations

import contextlib
import math
import selectors
import socket
import sys
import time
from collections.abc import Callable

from simherd.herd.deadline import LONGEST_COUNTED_GAP_S, LOOK_S, WAKE_GRACE_S

# On Windows, Ctrl-C is only seen between waits.
_LONGEST_WAIT_S = 0.2 if sys.platform == "win32" else 3600.0
_LONGEST_TIMED_WAIT_S = min(LOOK_S, _LONGEST_WAIT_S)
MOST_SOCKETS = 511 if sys.platform == "win32" else sys.maxsize
"""Python's `select` takes 512 on Windows, and one is the waiter's own."""


class Waiter:
    """Calls back when a socket is ready, an alarm is due, or a deadline has run out."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._watched: dict[socket.socket, int] = {}
        self._alarms: dict[Callable[[], None], float] = {}
        self._deadlines: dict[Callable[[], None], float] = {}
        """The alarms that a pause postpones, each with the grace that it has yet to be given."""
        self._looked_at = self._grace_ends = time.monotonic()
        self._soonest = math.inf
        self._bell, self._ringer = socket.socketpair()
        self._ringer.setblocking(False)
        self.woken = False
        self.watch(self._bell, self._on_bell)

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

    def set_alarm(self, on_alarm: Callable[[], None], seconds: float) -> None:
        """Replaces any earlier alarm with the same callback."""
        self._alarms[on_alarm] = due = time.monotonic() + seconds
        if due < self._soonest:
            self._soonest = due

    def set_deadline(self, on_alarm: Callable[[], None], seconds: float) -> None:
        """An alarm for giving up on another process. It treats pauses as a `Deadline` does."""
        due = self._look_at_clock() + seconds
        if due < self._grace_ends:  # This process has only just woken, and the other may not have.
            due = self._grace_ends
        self._alarms[on_alarm] = due
        self._deadlines[on_alarm] = WAKE_GRACE_S
        if due < self._soonest:
            self._soonest = due

    def clear_alarm(self, on_alarm: Callable[[], None]) -> None:
        self._alarms.pop(on_alarm, None)
        self._deadlines.pop(on_alarm, None)

    def clear_alarms(self) -> None:
        self._alarms.clear()
        self._deadlines.clear()

    def wake(self) -> None:
        """Ends the wait and sets `woken`. Safe in a signal handler and from other threads."""
        with contextlib.suppress(OSError):
            self._ringer.send(b"\0")

    def wait(self, timeout: float) -> None:
        """Waits once, and runs the callbacks of whatever is ready or due."""
        # An alarm rings only if it was due before the sockets were looked at. So whatever
        # arrived while the caller was busy elsewhere is never late.
        before = self._look_at_clock()
        longest = _LONGEST_TIMED_WAIT_S if self._deadlines else _LONGEST_WAIT_S
        timeout = max(0.0, min(timeout, self._soonest - before, longest))
        for key, _ in self._selector.select(timeout):
            if key.fileobj in self._watched:  # An earlier callback may have closed it.
                key.data()
        if self._soonest <= before:
            for on_alarm in list(self._alarms):
                if self._alarms.get(on_alarm, math.inf) <= before:
                    self.clear_alarm(on_alarm)
                    on_alarm()
            self._soonest = min(self._alarms.values(), default=math.inf)

    def close(self) -> None:
        self._selector.close()
        self._bell.close()
        self._ringer.close()

    def _look_at_clock(self) -> float:
        now = time.monotonic()
        paused, self._looked_at = now - self._looked_at - LONGEST_COUNTED_GAP_S, now
        if paused > 0:
            self._grace_ends = now + WAKE_GRACE_S
            for on_alarm, grace in self._deadlines.items():
                self._alarms[on_alarm] = max(self._alarms[on_alarm] + paused, now + grace)
                self._deadlines[on_alarm] = 0.0
        return now

    def _on_bell(self) -> None:
        self._bell.recv(4096)
        self.woken = True
