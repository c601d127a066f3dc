"""The gRPC server that Unity dials. It has no thread, and runs in the worker's event loop."""

from __future__ import annotations

import contextlib
import functools
import socket
import time
from collections import deque
from typing import NamedTuple

from simherd.diagnosis.evidence import KnownFailure
from simherd.herd.event_loop import EventLoop
from simherd.unity import ports
from simherd.unity.communicator import GOODBYE
from simherd.unity.http2 import ProtocolError, UnaryCalls

LARGEST_MESSAGE = 1 << 30
METHOD = "/communicator_objects.UnityToExternalProto/Exchange"
_READ_SIZE = 1 << 18
_CLOSE_WAIT_S = 1.0
_PORT_ATTEMPTS = 8
_MOST_OTHER_CLIENTS = 16
"""The limit on connections other than the player's. Beyond it, the oldest is closed."""
_MOST_HELD_FOR_OTHERS = 1 << 20
"""A handshake takes a few hundred bytes."""
_MOST_WAITING_CALLS = 16
"""Unity makes one call at a time."""


class GrpcCall(NamedTuple):
    """One request from a client. Unity's main thread is frozen until it is answered."""

    request: bytes
    connection: GrpcConnection
    stream: int

    def answer(self, reply: bytes) -> None:
        self.connection.answer(self.stream, reply)


class GrpcConnection:
    """One client's connection. It gets little memory until it has been accepted as the player."""

    def __init__(self, sock: socket.socket, loop: EventLoop, server: GrpcServer) -> None:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.is_closed = False
        self.has_called = False
        self._socket = sock
        self._loop = loop
        self._server = server
        self._calls = server.calls
        self._wire = UnaryCalls(METHOD, LARGEST_MESSAGE)
        self._most_held_for_player = self._wire.most_held
        self._buffer = memoryview(bytearray(_READ_SIZE))
        self._unanswered: set[int] = set()
        self._is_blocked = False
        loop.watch(sock, self._on_ready)

    @property
    def is_awaiting_answer(self) -> bool:
        return bool(self._unanswered)

    def answer(self, stream: int, reply: bytes) -> None:
        if stream in self._unanswered and not self.is_closed:
            self._unanswered.remove(stream)
            if reply is not GOODBYE:
                self._server.player = self
            elif self._server.player is self:
                self._server.player = None
            self._wire.reply(stream, reply)
            self._flush()

    def say_goodbye(self) -> None:
        """Answers every open call with GOODBYE. The client hangs up once all of it has arrived."""
        for stream in list(self._unanswered):
            self.answer(stream, GOODBYE)
        self._wire.go_away()
        self._flush()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self.is_closed = True
        self._loop.forget(self._socket)
        self._socket.close()

    def _on_ready(self) -> None:
        is_player = self._server.player is self
        self._wire.most_held = self._most_held_for_player if is_player else _MOST_HELD_FOR_OTHERS
        try:
            size = self._socket.recv_into(self._buffer)
            complete = self._wire.receive(self._buffer[:size])
            # Calls that are cancelled at once, or whose client hangs up, wait in the queue too.
            waiting = len(self._unanswered if is_player else self._calls)
            if complete and waiting + len(complete) > _MOST_WAITING_CALLS:
                raise ProtocolError("too many calls at once")
        except BlockingIOError:
            pass
        except (OSError, ProtocolError):
            self.close()
        else:
            for stream, request in complete:
                self.has_called = True
                self._unanswered.add(stream)
                self._calls.append(GrpcCall(request, self, stream))
            if not size:
                self.close()
        self._flush()

    def _flush(self) -> None:
        outgoing = self._wire.outgoing
        if not outgoing or self.is_closed:
            return
        try:
            del outgoing[: self._socket.send(outgoing)]
        except BlockingIOError:
            pass
        except OSError:  # Its last call may still be unread; reading finds the end.
            outgoing.clear()
        if self._is_blocked != bool(outgoing):
            self._is_blocked = bool(outgoing)
            self._loop.watch(self._socket, self._on_ready, write=self._is_blocked)


class GrpcServer:
    """Listens on one port, and queues the calls of all clients in `calls`."""

    def __init__(
        self, loop: EventLoop, port: int, host: str | None = None, may_move: bool = False
    ) -> None:
        """Listens on `port`, or with `may_move` on a free one if that is taken."""
        self.calls: deque[GrpcCall] = deque()
        """It grows while the event loop waits."""
        self.player: GrpcConnection | None = None
        """The connection whose call was last answered with more than a goodbye."""
        self._loop = loop
        self._connections: list[GrpcConnection] = []

        addresses = ports.listening_addresses(host)
        self.port = port
        self._listeners = ports.listen(addresses, port)
        for _ in range(_PORT_ATTEMPTS):
            if may_move and not self._listeners:
                self.port = ports.any_free_port(addresses[0])
                self._listeners = ports.listen(addresses, self.port)
        if not self._listeners:
            raise KnownFailure(
                "port-in-use", f"Port {port} is held by {ports.describe_holder(port)}."
            )
        for listener in self._listeners:
            listener.setblocking(False)
            loop.watch(listener, functools.partial(self._accept, listener))

    def close(self) -> None:
        for listener in self._listeners:
            self._loop.forget(listener)
            listener.close()
        for connection in self._connections:
            connection.say_goodbye()
        # Closing on unread data resets a connection, which can take the last reply with it.
        deadline = time.monotonic() + _CLOSE_WAIT_S
        while (left := deadline - time.monotonic()) > 0 and any(
            each.has_called and not each.is_closed for each in self._connections
        ):
            self._loop.wait(left)
        for connection in self._connections:
            connection.close()

    def _accept(self, listener: socket.socket) -> None:
        self._connections = [each for each in self._connections if not each.is_closed]
        others = [each for each in self._connections if each is not self.player]
        if len(others) >= _MOST_OTHER_CLIENTS:
            min(others, key=lambda each: each.is_awaiting_answer).close()
        with contextlib.suppress(OSError):  # It has hung up already.
            connection = GrpcConnection(listener.accept()[0], self._loop, self)
            self._connections.append(connection)
            if self.player and self.player.is_closed:  # gRPC dials again, and goes on with a step.
                self.player = connection
