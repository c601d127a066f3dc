"""The messages between a worker and its owner, and the non-blocking socket that carries them."""

from __future__ import annotations

import contextlib
import pickle
import select
import socket
import struct
import sys
from collections import deque
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from simherd.herd.eager_wait import EagerWait

_HEADER = struct.Struct("<BIQ")
_SOCKET_BUFFER = 1 << 20
_READ_SIZE = 1 << 16
_SMALL = 448  # Python allocates this much without asking the system.
_SURELY_FITS = 4096


class MessageKind(IntEnum):
    """The type of a message. Each member's docstring describes the message's body."""

    # Owner to worker.
    START = 1
    """A `LaunchSpec`. It is sent again after FAILED, if the worker is kept."""
    ACT = 2
    """(the codec's header, side-channel messages), with the codec's arrays as raw bytes."""
    RESET = 3
    """Side-channel messages. This is also the answer to READY."""
    CLOSE = 4
    REJECT = 14
    """`KnownFailure`, in answer to a step: the host fails as if it had found that itself."""
    # Worker to owner.
    STATUS = 5
    """`HostStatus`."""
    READY = 6
    """The simulator's versions, as a dict. All workers must report the same."""
    STEP = 7
    """(the codec's header, side-channel messages), with the codec's arrays as raw bytes."""
    NOTICE = 8
    """(logging level, text)."""
    ALIVE = 9
    """The worker is well, and still waiting for its simulator."""
    FAILED = 10
    """`HostFailure`."""
    ENV_FAILED = 11
    """(index, `Evidence`): one of several environments has failed, and the worker replaces it."""
    # For hosts that the herd has no codec for. Both carry only raw bytes.
    REQUEST = 12
    REPLY = 13
    """The answer to a REQUEST, or to the first RESET."""


_REQUEST, _REPLY = int(MessageKind.REQUEST), int(MessageKind.REPLY)


class Message(NamedTuple):
    """A received message: its kind, its unpickled body, and the raw bytes that came with it."""

    kind: int
    body: Any
    raw: memoryview
    """It is writable, and belongs to the receiver."""


class Channel:
    """Sends and receives messages on one socket without blocking.

    A peer that stops in the middle of a message only leaves that message unfinished.
    """

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        sock.setblocking(False)
        with contextlib.suppress(OSError):
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
        if sock.family == socket.AF_INET:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.unsent: deque[memoryview] = deque()
        self.has_read_ahead = False
        """Whether `receive` may have a message though the socket is not readable."""
        self._wait_readable = _readable_wait(sock)
        self._buffer = memoryview(bytearray(_READ_SIZE))
        self._start = self._end = 0
        self._large: tuple[int, int, memoryview] | None = None
        self._filled = 0

    def send(self, kind: MessageKind, body: object = None, raw: Sequence[bytes] = ()) -> None:
        """Writes what the socket takes now. `flush` does the rest when it is writable again."""
        pickled = b"" if body is None else pickle.dumps(body, pickle.HIGHEST_PROTOCOL)
        data = b"".join((_HEADER.pack(kind, len(pickled), sum(map(len, raw))), *raw, pickled))
        try:
            sent = 0 if self.unsent else self.socket.send(data)
        except BlockingIOError:
            sent = 0
        if sent < len(data):
            self.unsent.append(memoryview(data)[sent:])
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
        """The next message if all of it has arrived. Raises EOFError or OSError at the end.

        A small message takes one system call. A large one is read straight into its own memory.
        """
        self.has_read_ahead = False
        try:
            if self._large is None:
                while self._end - self._start < _HEADER.size:
                    self._read_more()
                kind, pickled_size, raw_size = _HEADER.unpack_from(self._buffer, self._start)
                start = self._start + _HEADER.size
                self._start = end = min(self._end, start + raw_size + pickled_size)
                if end - start == raw_size + pickled_size:
                    self.has_read_ahead = end < self._end
                    return _message(kind, raw_size, memoryview(bytearray(self._buffer[start:end])))
                self._large = (kind, raw_size, memoryview(bytearray(raw_size + pickled_size)))
                self._filled = end - start
                self._large[2][: self._filled] = self._buffer[start:end]
            while self._filled < len(self._large[2]):
                self._filled += self._read_into(self._large[2][self._filled :])
        except BlockingIOError:
            return None
        large, self._large = self._large, None
        return _message(*large)

    # With many workers on few cores, every request starts on cold caches, where each Python call
    # costs about as much as a cheap environment's step. So the next two inline the usual case,
    # and leave all else to `receive`.

    def answer_requests(self, answer: Callable[[bytes], bytes]) -> None:
        """Serves requests until anything but one whole REQUEST arrives, or a reply has to wait."""
        receive, send, wait, unsent = (
            self.socket.recv,
            self.socket.send,
            self._wait_readable,
            self.unsent,
        )
        pack, header = _HEADER.pack, _HEADER.size
        if self._large or self._end > self._start:
            return
        while not unsent:
            wait()
            data = receive(_SMALL)
            request = data[header:]
            if not request or not data.startswith(pack(_REQUEST, 0, len(request))):
                self._start, self._end = 0, len(data)
                self._buffer[: len(data)] = data
                return
            reply = answer(request)
            if unsent or len(reply) > _SURELY_FITS:
                self.send(MessageKind.REPLY, None, (reply,))
            elif (sent := send(data := pack(_REPLY, 0, len(reply)) + reply)) < len(data):
                unsent.append(memoryview(data)[sent:])

    def take_reply(self, timeout_ms: float) -> bytes | None:
        """Returns a REPLY's bytes, if that and nothing else arrives in time."""
        if self.unsent or self._large or self._end > self._start:
            return None
        if not self._wait_readable(timeout_ms):
            return None
        buffer, header = self._buffer, _HEADER.size
        size = self.socket.recv_into(buffer)
        if size > header and _HEADER.unpack_from(buffer) == (_REPLY, 0, size - header):
            return buffer[header:size].tobytes()
        self._start, self._end, self.has_read_ahead = 0, size, True
        return None

    def _read_more(self) -> None:
        left = self._end - self._start
        if left:
            self._buffer[:left] = bytes(self._buffer[self._start : self._end])
        self._start, self._end = 0, left
        self._end += self._read_into(self._buffer[left:] if left else self._buffer)

    def _read_into(self, target: memoryview) -> int:
        if received := self.socket.recv_into(target):
            return received
        inside = self._large or self._end > self._start
        raise EOFError("end of stream" + (" inside a message" if inside else ""))


def _message(kind: int, raw_size: int, whole: memoryview) -> Message:
    if raw_size == len(whole):
        return Message(kind, None, whole)
    return Message(kind, pickle.loads(whole[raw_size:]), whole[:raw_size])


def _readable_wait(sock: socket.socket) -> Callable[..., Sequence[object]]:
    """Returns a function that waits until the socket is readable, with a timeout in ms.

    A blocking read would also be woken each time that the peer reads.
    """
    if sys.platform == "win32":
        return lambda ms=None: select.select([sock], [], [], ms and ms / 1000)[0]
    else:  # noqa: RET505 - mypy skips only branches, not the code after a return.
        poller = select.poll()
        poller.register(sock, select.POLLIN)
        return EagerWait(poller.poll).wait
