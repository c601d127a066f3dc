"""How a new worker and its owner come to share a socket."""

from __future__ import annotations

import contextlib
import hmac
import os
import secrets
import selectors
import socket
import sys

from simherd.herd.system.process_limit import start_thread

ADDRESS_VARIABLE = "SIMHERD_OWNER"
"""The address is not on the command line, where other users could read the token."""
_MOST_CLIENTS = 16
"""The limit on connections that have yet to send the token.

They have no time limit, since a worker may be suspended.
"""
_DIAL_WAIT_S = 30.0


class InheritedSocket:
    """Connects a worker by letting it inherit one end of a socket pair."""

    def __init__(self) -> None:
        self._ours, self._theirs = socket.socketpair()
        self.inherited: tuple[int, ...] = (self._theirs.fileno(),)
        self.address = str(self._theirs.fileno())
        self.arrived: socket.socket | None = None
        """Always None, as there is nothing to wait for."""

    def take(self) -> socket.socket:
        self._theirs.close()
        return self._ours

    def abandon(self) -> None:
        self.take().close()


class DialBack:
    """Connects a worker on Windows, where sockets are not inherited.

    The worker dials a port on loopback, and proves who it is with a one-time token.
    """

    def __init__(self) -> None:
        listener = socket.create_server(("127.0.0.1", 0))
        token = secrets.token_hex(16)
        self.inherited: tuple[int, ...] = ()
        self.address = f"{listener.getsockname()[1]}:{token}"
        self._wake_reader, wake_writer = socket.socketpair()
        self.arrived: socket.socket | None = self._wake_reader
        """Readable once `take` has a socket to give."""
        self._worker: socket.socket | None = None
        try:
            start_thread(lambda: self._accept(listener, token.encode(), wake_writer))
        except BaseException:
            for sock in (listener, wake_writer, self._wake_reader):
                sock.close()
            raise

    def take(self) -> socket.socket:
        assert self._worker
        self._wake_reader.close()
        return self._worker

    def abandon(self) -> None:
        self._wake_reader.close()
        if self._worker:
            self._worker.close()

    def _accept(self, listener: socket.socket, token: bytes, wake_writer: socket.socket) -> None:
        clients: dict[socket.socket, bytes] = {}
        with listener, wake_writer, contextlib.suppress(OSError):
            while not self._worker and wake_writer not in (
                ready := _readable(listener, wake_writer, *clients)
            ):
                if ready == [listener]:
                    clients[listener.accept()[0]] = b""
                    if len(clients) > _MOST_CLIENTS:
                        oldest = next(iter(clients))
                        del clients[oldest]
                        oldest.close()
                for client in filter(clients.__contains__, ready):
                    more = _receive(client, len(token) - len(clients[client]))
                    clients[client] += more
                    if hmac.compare_digest(clients[client], token):
                        self._worker = client
                        del clients[client]
                        wake_writer.send(b"\0")
                    elif not more or len(clients[client]) == len(token):
                        del clients[client]
                        client.close()
        for client in clients:
            client.close()


def _readable(*sockets: socket.socket) -> list[socket.socket]:
    with selectors.DefaultSelector() as selector:
        for sock in sockets:
            selector.register(sock, selectors.EVENT_READ, sock)
        return [key.data for key, _ in selector.select()]


def _receive(client: socket.socket, size: int) -> bytes:
    try:
        return client.recv(size)
    except OSError:
        return b""


def new_rendezvous() -> InheritedSocket | DialBack:
    return DialBack() if sys.platform == "win32" else InheritedSocket()


def reach_owner() -> socket.socket:
    """Returns the worker's end of the socket, whether it is inherited or dialled."""
    number, _, token = os.environ.pop(ADDRESS_VARIABLE).partition(":")
    if token:
        sock = socket.create_connection(("127.0.0.1", int(number)), _DIAL_WAIT_S)
        sock.sendall(token.encode())
    else:
        sock = socket.socket(fileno=int(number))
    sock.set_inheritable(False)
    return sock
