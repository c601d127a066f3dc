"""The worker's end of the socket to its owner."""

from __future__ import annotations

import math
import socket
import time
from collections import deque
from collections.abc import Callable, Sequence

from simherd.herd.channel import Channel, Message, MessageKind
from simherd.herd.event_loop import EventLoop
from simherd.herd.source import HostStatus

_HEARTBEAT_S = 0.5


class CloseRequested(BaseException):
    """The owner wants this worker to close. Passes through any `except Exception`."""


class OwnerGone(BaseException):
    """The owner's socket has closed, so the worker has nobody to report to."""


class OwnerConnection:
    """A worker's connection to its owner, which is the process that holds the `EnvManager`.

    Waiting for the owner needs no deadline: if it dies, its lifeline pipe closes and ends the
    worker.
    """

    def __init__(self, sock: socket.socket) -> None:
        self.loop = EventLoop()
        self.inbox: deque[Message] = deque()
        self.close_requested = False
        self.status = HostStatus()
        self._channel = Channel(sock)
        self._last_sent = time.monotonic()
        self.loop.watch(sock, self._on_ready)

    def send(self, kind: MessageKind, body: object = None, raw: Sequence[bytes] = ()) -> None:
        self._last_sent = time.monotonic()
        try:
            self._channel.send(kind, body, raw)
        except OSError:
            raise OwnerGone from None
        if self._channel.unsent:
            self.loop.watch(self._channel.socket, self._on_ready, write=True)

    def report_status(self, status: HostStatus) -> None:
        self.status = status
        self.send(MessageKind.STATUS, status)

    def notice(self, level: int, text: str) -> None:
        self.send(MessageKind.NOTICE, (level, text))

    def heartbeat(self) -> None:
        """Tells the owner that this worker is alive. Call it often while awaiting a step."""
        if not self._channel.unsent and time.monotonic() - self._last_sent > _HEARTBEAT_S:
            self.send(MessageKind.ALIVE)

    def wait(self, timeout: float = math.inf) -> None:
        """Waits once, for the owner and for whatever else was added to `loop`."""
        self.loop.wait(timeout)
        if self.close_requested:
            raise CloseRequested

    def wait_for(self, kind: MessageKind) -> Message:
        """Returns the next message of this kind, and drops those meant for a dead simulator."""
        while True:
            while self.inbox:
                if (message := self.inbox.popleft()).kind == kind:
                    return message
            self.wait()

    def next_message(self, answer: Callable[[bytes], bytes] | None = None) -> Message:
        """Returns the next message. With `answer`, it serves requests meanwhile on a fast path."""
        while not self.inbox:
            if answer:
                try:
                    self._channel.answer_requests(answer)
                except ConnectionError:
                    raise OwnerGone from None
                self._on_ready()
            if not self.inbox:
                self.wait()
        if self.close_requested:
            raise CloseRequested
        return self.inbox.popleft()

    def _on_ready(self) -> None:
        channel = self._channel
        try:
            if channel.unsent:
                channel.flush()
                self.loop.watch(channel.socket, self._on_ready, write=bool(channel.unsent))
            while message := channel.receive():
                self.close_requested |= message.kind == MessageKind.CLOSE
                self.inbox.append(message)
                if not channel.has_read_ahead:
                    break
        except (EOFError, OSError):
            raise OwnerGone from None
