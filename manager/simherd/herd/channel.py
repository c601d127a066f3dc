"""Messages over one socket, without ever blocking on it."""

from __future__ import annotations

import contextlib
import pickle
import socket
import struct
from collections import deque
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

_HEADER = struct.Struct("<BIQ")
_SOCKET_BUFFER = 1 << 20


class Kind(IntEnum):
    # Owner to worker.
    START = 1
    """`Launch`: what to host. Again after FAILED, to a worker that stays."""
    ACT = 2
    """(the codec's header, mail) and the codec's arrays."""
    RESET = 3
    """Mail. Also the answer to READY."""
    CLOSE = 4
    # Worker to owner.
    STATUS = 5
    """`HostStatus`."""
    READY = 6
    """What the simulator says it is, as a dict. All workers must agree."""
    STEP = 7
    """(the codec's header, mail) and the codec's arrays."""
    NOTICE = 8
    """(logging level, text)."""
    ALIVE = 9
    """The worker is well, and still waiting for its simulator."""
    FAILED = 10
    """`Failure`."""
    PART_FAILED = 11
    """(index, `Evidence`): one of several environments has failed, and the worker replaces it."""
    # For hosts that the herd has no codec for. Both carry only raw bytes.
    REQUEST = 12
    REPLY = 13
    """To a REQUEST, or to the first RESET."""


class Message(NamedTuple):
    kind: int
    body: Any
    raw: memoryview
    """Writable, and the receiver's own."""


class Channel:
    """A peer that stops in the middle of a message only leaves that message unfinished."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        sock.setblocking(False)
        with contextlib.suppress(OSError):
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
        if sock.family == socket.AF_INET:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.unsent: deque[memoryview] = deque()
        self._header = memoryview(bytearray(_HEADER.size))
        self._target = self._header
        self._filled = 0

    def send(self, kind: Kind, body: object = None, raw: Sequence[bytes] = ()) -> None:
        """Writes what the socket takes now. `flush` does the rest when it is writable again."""
        pickled = pickle.dumps(body, pickle.HIGHEST_PROTOCOL)
        header = _HEADER.pack(kind, len(pickled), sum(map(len, raw)))
        self.unsent.append(memoryview(b"".join((header, *raw, pickled))))
        self.flush()

    def flush(self) -> None:
        unsent = self.unsent
        while unsent:
            try:
                sent = self.socket.send(unsent[0])
            except BlockingIOError:
                return
            if sent == len(unsent[0]):
                unsent.popleft()
            else:
                unsent[0] = unsent[0][sent:]

    def receive(self) -> Message | None:
        """The next message if all of it has arrived. Raises EOFError or OSError at the end."""
        while True:
            try:
                received = self.socket.recv_into(self._target[self._filled :])
            except BlockingIOError:
                return None
            if not received:
                inside = self._filled or self._target is not self._header
                raise EOFError("end of stream" + (" inside a message" if inside else ""))
            self._filled += received
            if self._filled < len(self._target):
                continue
            kind, pickled_size, raw_size = _HEADER.unpack(self._header)
            self._filled = 0
            if self._target is self._header:
                self._target = memoryview(bytearray(raw_size + pickled_size))
            else:
                whole, self._target = self._target, self._header
                return Message(kind, pickle.loads(whole[raw_size:]), whole[:raw_size])
