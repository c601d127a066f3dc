"""The worker's end of the socket to its owner."""

from __future__ import annotations

import math
import socket
import time
from collections import deque
from collections.abc import Callable, Sequence

from simherd.herd.channel import Channel, Kind, Message
from simherd.herd.source import HostStatus
from simherd.herd.waiter import Waiter

_HEARTBEAT_S = 0.5


class Dismissed(BaseException):
    """The owner wants this worker to close. Passes through any `except Exception`."""


class OwnerGone(BaseException):
    """Nobody is left to report to."""


class Owner:
    """Waiting for the owner needs no deadline: if it dies, the lifeline ends this process."""

    def __init__(self, sock: socket.socket) -> None:
        self.waiter = Waiter()
        self.inbox: deque[Message] = deque()
        self.dismissed = False
        self.status = HostStatus()
        self._channel = Channel(sock)
        self._last_sent = time.monotonic()
        self.waiter.watch(sock, self._on_ready)

    def send(self, kind: Kind, body: object = None, raw: Sequence[bytes] = ()) -> None:
        self._last_sent = time.monotonic()
        try:
            self._channel.send(kind, body, raw)
        except OSError:
            raise OwnerGone from None
        if self._channel.unsent:
            self.waiter.watch(self._channel.socket, self._on_ready, write=True)

    def report_status(self, status: HostStatus) -> None:
        self.status = status
        self.send(Kind.STATUS, status)

    def notice(self, level: int, text: str) -> None:
        self.send(Kind.NOTICE, (level, text))

    def heartbeat(self) -> None:
        """Call often while the owner awaits a step that is the simulator's to give."""
        if not self._channel.unsent and time.monotonic() - self._last_sent > _HEARTBEAT_S:
            self.send(Kind.ALIVE)

    def wait(self, timeout: float = math.inf) -> None:
        """One wait, for the owner and for whatever else was added to `waiter`."""
        self.waiter.wait(timeout)
        if self.dismissed:
            raise Dismissed

    def wait_for(self, kind: Kind) -> Message:
        """Other messages were meant for a simulator that is gone, and are dropped."""
        while True:
            while self.inbox:
                if (message := self.inbox.popleft()).kind == kind:
                    return message
            self.wait()

    def next_message(self, answer: Callable[[bytes], bytes] | None = None) -> Message:
        """With `answer`, plain requests are served meanwhile, by the shortest way."""
        while not self.inbox:
            if answer:
                try:
                    self._channel.answer_requests(answer)
                except ConnectionError:
                    raise OwnerGone from None
                self._on_ready()
            if not self.inbox:
                self.wait()
        if self.dismissed:
            raise Dismissed
        return self.inbox.popleft()

    def _on_ready(self) -> None:
        channel = self._channel
        try:
            if channel.unsent:
                channel.flush()
                self.waiter.watch(channel.socket, self._on_ready, write=bool(channel.unsent))
            while message := channel.receive():
                self.dismissed |= message.kind == Kind.CLOSE
                self.inbox.append(message)
                if not channel.has_read_ahead:
                    break
        except (EOFError, OSError):
            raise OwnerGone from None
