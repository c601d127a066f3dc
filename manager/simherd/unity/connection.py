"""Notices that a client is gone. gRPC tells a server nothing about that between calls."""

from __future__ import annotations

import os
import socket
from typing import Any

import psutil

_DONT_WAIT = getattr(socket, "MSG_DONTWAIT", 0)  # Windows has none, and never gets that far.
_LOOKS = 3  # Linux may skip a connection while its table changes.


class Connection:
    """Our end of a client's TCP connection, which gRPC closes as soon as the client's end is."""

    def __init__(self, peer: str, port: int) -> None:
        """`peer` is gRPC's name for the client, such as `ipv4:127.0.0.1:50312`."""
        self.peer = peer
        self._ports = (port, int(peer.rpartition(":")[2]))
        looks = (self._find_descriptor() for _ in range(_LOOKS))
        self._descriptor = next((found for found in looks if found is not None), None)
        self._inode = self._current_inode()
        # The client may have died while its first call was waiting to be read.
        self._closed_already = self._descriptor is None and any(
            found.status == psutil.CONN_LISTEN and found.laddr[1] == port and found.fd >= 0
            for found in _own_connections()
        )

    def is_closed(self) -> bool:
        """False where the system does not let us see the connection at all."""
        if self._descriptor is None:
            return self._closed_already
        if self._descriptor < 0:  # Windows lists connections, but not their descriptors.
            return self._find_descriptor() is None
        is_ours = self._inode is not None and self._current_inode() == self._inode
        return not is_ours or _is_shut_down(self._descriptor)

    def _current_inode(self) -> int | None:
        if self._descriptor is None or self._descriptor < 0:
            return None
        try:
            return os.fstat(self._descriptor).st_ino
        except OSError:
            return None

    def _find_descriptor(self) -> int | None:
        for found in _own_connections():
            if found.laddr and found.raddr and (found.laddr[1], found.raddr[1]) == self._ports:
                return found.fd if found.status == psutil.CONN_ESTABLISHED else None
        return None


def _is_shut_down(descriptor: int) -> bool:
    """Older releases of gRPC keep the descriptor for as long as a call is unanswered."""
    try:
        copy = os.dup(descriptor)
    except OSError:  # Closed this instant, which the next look will see.
        return False
    try:
        with socket.socket(fileno=copy) as connection:
            return not connection.recv(1, socket.MSG_PEEK | _DONT_WAIT)
    except OSError as error:
        return isinstance(error, ConnectionError)


def _own_connections() -> list[Any]:
    try:
        return psutil.Process().net_connections("tcp")
    except (psutil.Error, OSError):
        return []
