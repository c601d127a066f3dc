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
"""In the environment, not the command line, where other users could read the token."""
_MOST_CALLERS = 16
"""That have yet to show the token. They have no time limit, since a worker may be suspended."""
_DIAL_WAIT_S = 30.0


class Inherited:
    """The worker inherits one end of a socket pair."""

    def __init__(self) -> None:
        self._ours, self._theirs = socket.socketpair()
        self.inherited: tuple[int, ...] = (self._theirs.fileno(),)
        self.address = str(self._theirs.fileno())
        self.arrived: socket.socket | None = None
        """None, as there is nothing to wait for."""

    def take(self) -> socket.socket:
        self._theirs.close()
        return self._ours

    def abandon(self) -> None:
        self.take().close()


class DialBack:
    """The worker dials loopback and proves itself with a token. Windows inherits no sockets."""

    def __init__(self) -> None:
        listener = socket.create_server(("127.0.0.1", 0))
        token = secrets.token_hex(16)
        self.inherited: tuple[int, ...] = ()
        self.address = f"{listener.getsockname()[1]}:{token}"
        self._bell, ringer = socket.socketpair()
        self.arrived: socket.socket | None = self._bell
        """Readable once `take` has a socket to give."""
        self._worker: socket.socket | None = None
        try:
            start_thread(lambda: self._accept(listener, token.encode(), ringer))
        except BaseException:
            for sock in (listener, ringer, self._bell):
                sock.close()
            raise

    def take(self) -> socket.socket:
        assert self._worker
        self._bell.close()
        return self._worker

    def abandon(self) -> None:
        self._bell.close()
        if self._worker:
            self._worker.close()

    def _accept(self, listener: socket.socket, token: bytes, ringer: socket.socket) -> None:
        callers: dict[socket.socket, bytes] = {}
        with listener, ringer, contextlib.suppress(OSError):
            while not self._worker and ringer not in (
                ready := _readable(listener, ringer, *callers)
            ):
                if ready == [listener]:
                    callers[listener.accept()[0]] = b""
                    if len(callers) > _MOST_CALLERS:
                        oldest = next(iter(callers))
                        del callers[oldest]
                        oldest.close()
                for caller in filter(callers.__contains__, ready):
                    more = _receive(caller, len(token) - len(callers[caller]))
                    callers[caller] += more
                    if hmac.compare_digest(callers[caller], token):
                        self._worker = caller
                        del callers[caller]
                        ringer.send(b"\0")
                    elif not more or len(callers[caller]) == len(token):
                        del callers[caller]
                        caller.close()
        for caller in callers:
            caller.close()


def _readable(*sockets: socket.socket) -> list[socket.socket]:
    with selectors.DefaultSelector() as selector:
        for sock in sockets:
            selector.register(sock, selectors.EVENT_READ, sock)
        return [key.data for key, _ in selector.select()]


def _receive(caller: socket.socket, size: int) -> bytes:
    try:
        return caller.recv(size)
    except OSError:
        return b""


def new_rendezvous() -> Inherited | DialBack:
    return DialBack() if sys.platform == "win32" else Inherited()


def reach_owner() -> socket.socket:
    """The worker's side of either way."""
    number, _, token = os.environ.pop(ADDRESS_VARIABLE).partition(":")
    if token:
        sock = socket.create_connection(("127.0.0.1", int(number)), _DIAL_WAIT_S)
        sock.sendall(token.encode())
    else:
        sock = socket.socket(fileno=int(number))
    sock.set_inheritable(False)
    return sock
