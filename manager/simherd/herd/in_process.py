"""A host in the caller's own process, so that a debugger stops in the environment."""

from __future__ import annotations

import os
import pkgutil
from collections import deque
from collections.abc import Callable, Sequence

from simherd.herd.channel import Kind, Message
from simherd.herd.source import HostStatus, Launch
from simherd.herd.waiter import Waiter


class InProcessWorker:
    """Stands in for a `WorkerProcess`. The host runs inside `poll`, with no deadline.

    Such a host has `handle(message) -> Failure | None` besides `close`.
    """

    has_exited = False
    is_closing = False

    def __init__(
        self, launch: Launch, waiter: Waiter, on_message: Callable[[Message], None]
    ) -> None:
        self.pid = os.getpid()
        self.log = launch.log_dir / f"worker-{launch.worker_id}.log"
        self.status = HostStatus()
        self._waiter = waiter
        self._to_owner = _Direct(on_message)
        self._host = pkgutil.resolve_name(launch.plan.host)(self._to_owner)
        self._inbox: deque[Message] = deque()
        self.send(Kind.START, launch)

    def send(self, kind: Kind, body: object = None, raw: Sequence[bytes] = ()) -> None:
        self._inbox.append(_message(kind, body, raw))
        self._waiter.set_alarm(self._run_host, 0.0)

    def take_reply(self, timeout_ms: float) -> bytes | None:
        """Its replies all come through `poll`."""
        return None

    def ask_to_close(self) -> None:
        self._inbox.clear()

    def close(self) -> None:
        self._to_owner.is_open = False
        self._waiter.clear_alarm(self._run_host)
        self._inbox.clear()
        self._host.close()

    def _run_host(self) -> None:
        try:
            while self._inbox:
                if failure := self._host.handle(self._inbox.popleft()):
                    self._to_owner.send(Kind.FAILED, failure)
        except _Closed:
            return


class _Closed(BaseException):
    """Unwinds a host whose worker was dismissed in answer to one of its own messages."""


class _Direct:
    def __init__(self, on_message: Callable[[Message], None]) -> None:
        self.is_open = True
        self._on_message = on_message

    def send(self, kind: Kind, body: object = None, raw: Sequence[bytes] = ()) -> None:
        self._on_message(_message(kind, body, raw))
        if not self.is_open:
            raise _Closed


def _message(kind: Kind, body: object, raw: Sequence[bytes]) -> Message:
    return Message(kind, body, memoryview(bytearray().join(raw)))
