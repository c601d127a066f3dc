"""Listening on a TCP port, and who holds it if it is taken."""

from __future__ import annotations

import contextlib
import errno
import socket
import sys
from collections.abc import Sequence

import psutil

from simherd.diagnosis.evidence import KnownFailure

_TAKEN = (errno.EADDRINUSE, errno.EACCES)  # Windows answers EACCES for exclusive or reserved ports.


def listening_addresses(host: str | None) -> list[str]:
    """Returns the addresses to bind. Unity dials `localhost`, which may be IPv4 or IPv6."""
    if host is None or host == "localhost":
        return ["127.0.0.1", "::1"] if _bind_error("::1", 0) is None else ["127.0.0.1"]
    host = host.strip("[]")
    if host == "0.0.0.0" and _bind_error("::", 0) is None:
        return ["::"]  # Or a `localhost` that is only ::1 would not get through.
    if error := _bind_error(host, 0):
        raise KnownFailure(
            "port-in-use",
            f"Cannot listen on {host}: {error.strerror or error}.",
            "Give --listen an address of this machine, or 0.0.0.0 for all of them.",
        )
    return [host]


def localhost_problem() -> str | None:
    """Why a player that dials `localhost` would miss loopback. Completes "localhost ..."."""
    try:
        found = {str(info[4][0]) for info in socket.getaddrinfo("localhost", None)}
    except OSError:
        return "does not resolve on this machine"
    if found.isdisjoint(listening_addresses(None)):
        return f"resolves to {', '.join(sorted(found))} on this machine, not to 127.0.0.1"
    return None


def is_free(addresses: Sequence[str], port: int) -> bool:
    # Outside Linux, binding one address succeeds even while another server holds them all.
    everywhere = [] if sys.platform == "linux" else ["0.0.0.0", "::"]
    errors = (_bind_error(address, port) for address in [*addresses, *everywhere])
    return not any(error and error.errno in _TAKEN for error in errors)


def listen(addresses: Sequence[str], port: int) -> list[socket.socket]:
    """Listens on all of these addresses. Returns no socket if the port is taken."""
    if not is_free(addresses, port):
        return []
    with contextlib.suppress(OSError), contextlib.ExitStack() as opened:  # Taken meanwhile.
        listeners = [opened.enter_context(_bound(address, port)) for address in addresses]
        for listener in listeners:
            listener.listen()
        opened.pop_all()
        return listeners
    return []


def any_free_port(address: str) -> int:
    with socket.socket(_family(address)) as probe:
        probe.bind((address, 0))
        return int(probe.getsockname()[1])


def describe_holder(port: int) -> str:
    with contextlib.suppress(psutil.Error, OSError):
        for connection in psutil.net_connections("tcp"):
            listening = connection.status == psutil.CONN_LISTEN
            if listening and connection.laddr and connection.laddr[1] == port and connection.pid:
                process = psutil.Process(connection.pid)
                command = " ".join(process.cmdline())[:120] or process.name()
                return f"process {process.pid} ({command})"
    return "another process"


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _bind_error(address: str, port: int) -> OSError | None:
    try:
        _bound(address, port).close()
    except OSError as error:
        return error
    return None


def _bound(address: str, port: int) -> socket.socket:
    sock = socket.socket(_family(address))
    try:
        if sys.platform != "win32":  # Connections in TIME_WAIT do not hold a port.
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if address == "::":  # Every interface means IPv4's too.
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        sock.bind((address, port))
    except OSError:
        sock.close()
        raise
    return sock
