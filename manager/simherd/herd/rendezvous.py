"""How a new worker and its owner come to share a socket."""

from __future__ import annotations

import contextlib
import hmac
import os
import secrets
import selectors
import socket
import sys
import threading

ADDRESS_VARIABLE = "SIMHERD_OWNER"
"""In the environment, not the command line, where other users could read the token."""
_TOKEN_WAIT_S = 2.0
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
        arguments = (listener, token.encode(), ringer)
        threading.Thread(target=self._accept, args=arguments, daemon=True).start()

    def take(self) -> socket.socket:
        assert self._worker
        self._bell.close()
        return self._worker

    def abandon(self) -> None:
        self._bell.close()
        if self._worker:
            self._worker.close()

    def _accept(self, listener: socket.socket, token: bytes, ringer: socket.socket) -> None:
        with listener, ringer, contextlib.suppress(OSError):
            while ringer not in _readable(listener, ringer):
                caller, _ = listener.accept()
                if _presents(caller, token):
                    self._worker = caller
                    ringer.send(b"\0")
                    return
                caller.close()


def _readable(*sockets: socket.socket) -> list[socket.socket]:
    with selectors.DefaultSelector() as selector:
        for sock in sockets:
            selector.register(sock, selectors.EVENT_READ, sock)
        return [key.data for key, _ in selector.select()]


def _presents(caller: socket.socket, token: bytes) -> bool:
    caller.settimeout(_TOKEN_WAIT_S)
    said = b""
    with contextlib.suppress(OSError):
        while len(said) < len(token) and (more := caller.recv(len(token) - len(said))):
            said += more
    return hmac.compare_digest(said, token)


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
