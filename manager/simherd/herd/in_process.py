"""A host in the caller's own process, so that a debugger stops in the environment."""

from __future__ import annotations

import os
import pkgutil
from collections import deque
from collections.abc import Callable, Sequence

from simherd.herd.channel import Message, MessageKind
from simherd.herd.event_loop import EventLoop
from simherd.herd.source import HostStatus, LaunchSpec


class InProcessWorker:
    """Stands in for a `WorkerProcess`. The host runs inside `poll`, with no deadline.

    Such a host has `handle(message) -> Failure | None` besides `close`.
    """

    has_exited = False
    is_closing = False

    def __init__(
        self, launch: LaunchSpec, loop: EventLoop, on_message: Callable[[Message], None]
    ) -> None:
        self.pid = os.getpid()
        self.log = launch.log_dir / f"worker-{launch.worker_id}.log"
        self.status = HostStatus()
        self._loop = loop
        self._to_owner = _DirectSender(on_message)
        self._host = pkgutil.resolve_name(launch.plan.host)(self._to_owner)
        self._inbox: deque[Message] = deque()
        self.send(MessageKind.START, launch)

    def send(self, kind: MessageKind, body: object = None, raw: Sequence[bytes] = ()) -> None:
        self._inbox.append(_message(kind, body, raw))
        self._loop.set_timer(self._run_host, 0.0)

    def take_reply(self, timeout_ms: float) -> bytes | None:
        """Returns None, because this worker's replies all come through `poll`."""
        return None

    def ask_to_close(self) -> None:
        self._inbox.clear()

    def close(self) -> None:
        self._to_owner.is_open = False
        self._loop.clear_timer(self._run_host)
        self._inbox.clear()
        self._host.close()

    def _run_host(self) -> None:
        try:
            while self._inbox:
                if failure := self._host.handle(self._inbox.popleft()):
                    self._to_owner.send(MessageKind.FAILED, failure)
        except _WorkerClosed:
            return


class _WorkerClosed(BaseException):
    """Unwinds a host whose worker was closed in answer to one of its own messages."""


class _DirectSender:
    """Hands a host's messages straight to its owner, with no socket in between."""

    def __init__(self, on_message: Callable[[Message], None]) -> None:
        self.is_open = True
        self._on_message = on_message

    def send(self, kind: MessageKind, body: object = None, raw: Sequence[bytes] = ()) -> None:
        self._on_message(_message(kind, body, raw))
        if not self.is_open:
            raise _WorkerClosed


def _message(kind: MessageKind, body: object, raw: Sequence[bytes]) -> Message:
    return Message(kind, body, memoryview(bytearray().join(raw)))
