"""The server's half of gRPC's unary calls over HTTP/2 (RFC 9113), for one connection. No I/O here.

A simulator's step is one call, and grpcio's server or h2 takes longer over it than the rest of the
worker does; docs/architecture.md has the figures. tests/unity/test_http2.py checks this against h2.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from dataclasses import dataclass, field

import hpack

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_FRAME = struct.Struct(">IBI")
"""Size and kind in one word, flags, stream."""
_SETTING = struct.Struct(">HI")
_MESSAGE_PREFIX = struct.Struct(">BI")
"""Whether it is compressed, and its size."""

_DATA, _HEADERS, _RESET, _SETTINGS, _PING, _GO_AWAY, _WINDOW, _CONTINUATION = 0, 1, 3, 4, 6, 7, 8, 9
_PRIORITY_FRAME, _PUSH_PROMISE = 2, 5
_END_STREAM = _ACK = 0x1
_END_HEADERS, _PADDED, _PRIORITY = 0x4, 0x8, 0x20
_TABLE_SIZE, _MOST_STREAMS, _INITIAL_WINDOW, _FRAME_SIZE = 1, 3, 4, 5
_NO_ERROR, _REFUSED_STREAM = 0, 7
_RESOURCE_EXHAUSTED, _UNIMPLEMENTED, _INTERNAL = 8, 12, 13

_DEFAULT_WINDOW, _LARGEST_WINDOW = 65_535, (1 << 31) - 1
_WINDOW_REFILL = 1 << 24
_LARGEST_FRAME_OUT, _LARGEST_FRAME_IN = 1 << 14, 1 << 22
_LARGEST_HEADERS = 1 << 16
_MOST_OPEN_CALLS = 100
_PRIORITY_SIZE = 5
_MOST_UNREAD_FRAMES = 10_000
_MOST_UNREAD_BYTES = 1 << 24
_ANY_SIZE = range(_LARGEST_FRAME_IN + 1)
_SIZES = {
    _HEADERS: range(_LARGEST_HEADERS + 1),
    _PRIORITY_FRAME: range(_PRIORITY_SIZE, _PRIORITY_SIZE + 1),
    _RESET: range(4, 5),
    _SETTINGS: range(0, 1 << 12, _SETTING.size),
    _PUSH_PROMISE: range(0),  # Only a server may send one.
    _PING: range(8, 9),
    _GO_AWAY: range(8, _LARGEST_HEADERS),
    _WINDOW: range(4, 5),
    _CONTINUATION: range(_LARGEST_HEADERS + 1),
}
"""What each kind of frame may hold: by the RFC where it fixes that, else by what a client needs."""


def _header(name: str, value: str) -> bytes:
    """A short literal that enters no table, so that sending headers needs no state."""
    return b"\0%c%b%c%b" % (len(name), name.encode(), len(value), value.encode())


_RESPONSE_HEADERS = _header(":status", "200") + _header("content-type", "application/grpc")
_SUCCESS = _header("grpc-status", "0")
_EMPTY_TABLE = b"\x20"


class ProtocolError(Exception):
    """The client does not speak HTTP/2, or takes more memory than it may."""


@dataclass(slots=True)
class _Stream:
    """Holds the state of one call, from its headers until its reply has been sent."""

    window: int
    received: int = 0
    request: bytearray | None = field(default_factory=bytearray)
    """None once it is complete."""
    unsent: memoryview | None = None


class UnaryCalls:
    """Turns the bytes of one HTTP/2 connection into gRPC calls, and replies into bytes.

    Pass what arrives to `receive`, and send what collects in `outgoing`.
    """

    def __init__(self, method: str, largest_message: int) -> None:
        self.outgoing = bytearray()
        self.most_held = largest_message + _LARGEST_FRAME_IN + _LARGEST_HEADERS
        """The bytes that all unanswered requests and an unfinished frame may take together."""
        self._unread_frames = 0
        self._method = method.encode()
        self._largest_message = largest_message
        self._unread = bytearray()
        self._has_preface = False
        self._streams: dict[int, _Stream] = {}
        self._last_stream = 0
        self._complete: list[tuple[int, bytes]] = []
        self._decoder: hpack.Decoder | None = hpack.Decoder(_LARGEST_HEADERS)
        self._open_headers: tuple[int, int, bytearray] | None = None
        self._table_update = b""
        self._window = self._new_stream_window = _DEFAULT_WINDOW
        self._received = 0
        self._handlers: dict[int, Callable[[int, int, bytearray], None]] = {
            _DATA: self._on_data,
            _HEADERS: self._on_headers,
            _CONTINUATION: self._on_continuation,
            _RESET: self._on_reset,
            _SETTINGS: self._on_settings,
            _PING: self._on_ping,
            _WINDOW: self._on_window,
        }
        # Windows so wide that a client never waits: a stream's outlasts the largest message.
        settings = {
            _MOST_STREAMS: _MOST_OPEN_CALLS,
            _INITIAL_WINDOW: _LARGEST_WINDOW,
            _FRAME_SIZE: _LARGEST_FRAME_IN,
        }
        self._send(_SETTINGS, 0, 0, b"".join(_SETTING.pack(*each) for each in settings.items()))
        self._send(_WINDOW, 0, 0, (_LARGEST_WINDOW - _DEFAULT_WINDOW).to_bytes(4))

    def receive(self, data: bytes | memoryview) -> list[tuple[int, bytes]]:
        """Returns the stream id and the request of each call that is now complete."""
        unread, start = self._unread, 0
        unread += data
        if not self.outgoing:
            self._unread_frames = 0
        if not self._has_preface:
            if not _PREFACE.startswith(unread[: len(_PREFACE)]):
                raise ProtocolError("no preface")
            if len(unread) < len(_PREFACE):
                return []
            self._has_preface, start = True, len(_PREFACE)
        while (body := start + _FRAME.size) <= len(unread):
            word, flags, stream_id = _FRAME.unpack_from(unread, start)
            size, kind = word >> 8, word & 0xFF
            is_in_turn = (kind == _CONTINUATION) == bool(self._open_headers)
            if not is_in_turn or size not in _SIZES.get(kind, _ANY_SIZE):
                raise ProtocolError(f"a frame of kind {kind} and {size} bytes")
            if body + size > len(unread):
                break
            start = body + size
            if handler := self._handlers.get(kind):
                handler(stream_id & _LARGEST_WINDOW, flags, unread[body:start])
        del unread[:start]
        held = len(unread)
        for stream in self._streams.values():
            held += stream.received
        if held > self.most_held:
            raise ProtocolError(f"{held} bytes of requests at once")
        complete, self._complete = self._complete, []
        return complete

    def reply(self, stream_id: int, message: bytes) -> None:
        """Does nothing if the client has cancelled the call."""
        if stream := self._streams.get(stream_id):
            self._send_headers(stream_id, 0, _RESPONSE_HEADERS)
            stream.unsent = memoryview(_MESSAGE_PREFIX.pack(0, len(message)) + message)
            self._send_what_fits(stream_id, stream)

    def go_away(self) -> None:
        self._send(_GO_AWAY, 0, 0, self._last_stream.to_bytes(4) + _NO_ERROR.to_bytes(4))

    def _on_headers(self, stream_id: int, flags: int, payload: bytearray) -> None:
        block = _unpadded(flags, payload)[_PRIORITY_SIZE if flags & _PRIORITY else 0 :]
        if flags & _END_HEADERS:
            self._begin_call(stream_id, flags, block)
        else:
            self._open_headers = stream_id, flags, block

    def _on_continuation(self, stream_id: int, flags: int, payload: bytearray) -> None:
        assert self._open_headers
        first_id, first_flags, block = self._open_headers
        block += payload
        if stream_id != first_id or len(block) > _LARGEST_HEADERS:
            raise ProtocolError("headers that do not end")
        if flags & _END_HEADERS:
            self._open_headers = None
            self._begin_call(stream_id, first_flags, block)

    def _begin_call(self, stream_id: int, flags: int, block: bytearray) -> None:
        if stream_id <= self._last_stream:
            raise ProtocolError(f"headers on old stream {stream_id}")
        self._last_stream = stream_id
        if self.outgoing or self._streams:
            waiting = sum(len(stream.unsent or b"") for stream in self._streams.values())
            if len(self.outgoing) + waiting > _MOST_UNREAD_BYTES:
                raise ProtocolError("a new call while earlier replies are unread")
        if not self._is_for_our_method(block):
            self._refuse(stream_id, flags, _UNIMPLEMENTED, "Method not found")
        elif flags & _END_STREAM:
            self._refuse(stream_id, flags, _INTERNAL, "The call has no message")
        elif len(self._streams) >= _MOST_OPEN_CALLS:
            self._count_answer()
            self._send(_RESET, 0, stream_id, _REFUSED_STREAM.to_bytes(4))
        else:
            self._streams[stream_id] = _Stream(self._new_stream_window)

    def _is_for_our_method(self, block: bytearray) -> bool:
        """Checks a call's path. After one match it stops decoding, as Unity calls no other."""
        if self._decoder:
            try:
                headers = self._decoder.decode(bytes(block), raw=True)
            except (hpack.HPACKError, ValueError) as error:  # The latter for an absurd integer.
                raise ProtocolError(f"unreadable headers: {error}") from error
            if any(header[:2] == (b":path", self._method) for header in headers):
                self._decoder = None
        return not self._decoder

    def _on_data(self, stream_id: int, flags: int, payload: bytearray) -> None:
        self._received += len(payload)
        if self._received >= _WINDOW_REFILL:
            self._send(_WINDOW, 0, 0, self._received.to_bytes(4))
            self._received = 0
        stream = self._streams.get(stream_id)
        if not stream or (request := stream.request) is None:
            return  # It was under way when the call was refused.
        request += _unpadded(flags, payload)
        stream.received = len(request)
        held = stream.received - _MESSAGE_PREFIX.size
        is_compressed, size = _MESSAGE_PREFIX.unpack_from(request) if held >= 0 else (0, 0)
        if size > self._largest_message:
            # In gRPC's own words, which the diagnosis looks for in a player's log.
            text = f"Received message larger than max ({size} vs. {self._largest_message})"
            self._refuse(stream_id, flags, _RESOURCE_EXHAUSTED, text)
        elif is_compressed:
            self._refuse(stream_id, flags, _UNIMPLEMENTED, "Compression is not supported")
        elif held > size or (flags & _END_STREAM and held < size):
            self._refuse(stream_id, flags, _INTERNAL, "The call must have one whole message")
        elif flags & _END_STREAM:
            stream.request = None
            self._complete.append((stream_id, bytes(memoryview(request)[_MESSAGE_PREFIX.size :])))

    def _on_reset(self, stream_id: int, flags: int, payload: bytearray) -> None:
        self._streams.pop(stream_id, None)

    def _on_settings(self, stream_id: int, flags: int, payload: bytearray) -> None:
        if flags & _ACK:
            return
        self._count_answer()
        for setting, value in _SETTING.iter_unpack(payload):
            if setting == _TABLE_SIZE:
                self._table_update = _EMPTY_TABLE
            elif setting == _INITIAL_WINDOW:
                for stream in self._streams.values():
                    stream.window += value - self._new_stream_window
                self._new_stream_window = value
        self._send(_SETTINGS, _ACK, 0, b"")
        self._resume_replies()

    def _on_ping(self, stream_id: int, flags: int, payload: bytearray) -> None:
        if not flags & _ACK:
            self._count_answer()
            self._send(_PING, _ACK, 0, payload)

    def _on_window(self, stream_id: int, flags: int, payload: bytearray) -> None:
        more = int.from_bytes(payload) & _LARGEST_WINDOW
        if stream_id == 0:
            self._window += more
        elif stream := self._streams.get(stream_id):
            stream.window += more
        self._resume_replies()

    def _resume_replies(self) -> None:
        for stream_id, stream in list(self._streams.items()):
            if stream.unsent:
                self._send_what_fits(stream_id, stream)

    def _send_what_fits(self, stream_id: int, stream: _Stream) -> None:
        while unsent := stream.unsent:
            size = min(len(unsent), self._window, stream.window, _LARGEST_FRAME_OUT)
            if size <= 0:
                return
            self._send(_DATA, 0, stream_id, unsent[:size])
            stream.unsent = unsent[size:]
            stream.window -= size
            self._window -= size
        self._send_headers(stream_id, _END_STREAM, _SUCCESS)
        del self._streams[stream_id]

    def _refuse(self, stream_id: int, clients_flags: int, status: int, text: str) -> None:
        self._count_answer()
        self._streams.pop(stream_id, None)
        reason = _header("grpc-status", str(status)) + _header("grpc-message", text)
        self._send_headers(stream_id, _END_STREAM, _RESPONSE_HEADERS + reason)
        if not clients_flags & _END_STREAM:
            self._send(_RESET, 0, stream_id, _NO_ERROR.to_bytes(4))

    def _count_answer(self) -> None:
        """Limits the answers to frames that a client could send without end and never read."""
        self._unread_frames += 1
        if self._unread_frames > _MOST_UNREAD_FRAMES:
            raise ProtocolError("too many answers are unread")

    def _send_headers(self, stream_id: int, flags: int, block: bytes) -> None:
        self._send(_HEADERS, flags | _END_HEADERS, stream_id, self._table_update + block)
        self._table_update = b""

    def _send(
        self, kind: int, flags: int, stream_id: int, payload: bytes | bytearray | memoryview
    ) -> None:
        self.outgoing += _FRAME.pack(len(payload) << 8 | kind, flags, stream_id) + payload


def _unpadded(flags: int, payload: bytearray) -> bytearray:
    if not flags & _PADDED:
        return payload
    if not payload or payload[0] >= len(payload):
        raise ProtocolError("more padding than payload")
    return payload[1 : len(payload) - payload[0]]
