"""Our half of HTTP/2, against h2 as a strict client."""

import contextlib
import itertools
import struct

import h2.config
import h2.connection
import h2.events
import h2.settings
import pytest
from hypothesis import given
from hypothesis import strategies as st

from simherd.unity.http2 import ProtocolError, UnaryCalls

METHOD = "/service/Method"
SETTING = h2.settings.SettingCodes


def framed(message, compressed=0):
    return struct.pack(">BI", compressed, len(message)) + message


class Client:
    def __init__(self, largest=1 << 24, chunk=1 << 30, settings=None):
        self.server = UnaryCalls(METHOD, largest)
        self.h2 = h2.connection.H2Connection(h2.config.H2Configuration(header_encoding="ascii"))
        self.requests, self.events, self.chunk = [], [], chunk
        self.h2.initiate_connection()
        self.h2.update_settings(settings or {})
        self.pump()

    def pump(self):
        while (sent := self.h2.data_to_send()) or self.server.outgoing:
            for start in range(0, len(sent), self.chunk):
                self.requests += self.server.receive(sent[start : start + self.chunk])
            events = self.h2.receive_data(bytes(self.server.outgoing))
            self.server.outgoing.clear()
            self.events += events
            for event in events:
                if isinstance(event, h2.events.DataReceived):
                    self.h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)

    def begin(self, path=METHOD, extra=(), **options):
        stream = self.h2.get_next_available_stream_id()
        headers = {":method": "POST", ":scheme": "http", ":authority": "localhost", ":path": path}
        self.h2.send_headers(stream, [*headers.items(), *extra], **options)
        return stream

    def call(self, body, padding=None, **options):
        stream, size = self.begin(**options), self.h2.max_outbound_frame_size - 256
        for start in range(0, len(body), size):
            self.h2.send_data(stream, body[start : start + size], pad_length=padding)
        self.h2.end_stream(stream)
        self.pump()
        return stream

    def of(self, kind, stream=None):
        found = [event for event in self.events if isinstance(event, kind)]
        return [event for event in found if stream is None or event.stream_id == stream]

    def answer(self, stream):
        """The body, and all headers."""
        self.pump()
        assert self.of(h2.events.StreamEnded, stream)
        blocks = self.of(h2.events.ResponseReceived | h2.events.TrailersReceived, stream)
        body = b"".join(event.data for event in self.of(h2.events.DataReceived, stream))
        return body, {name: value for block in blocks for name, value in block.headers}

    def expect_echo(self, message, **options):
        stream = self.call(framed(message), **options)
        assert self.requests.pop() == (stream, message)
        self.server.reply(stream, message[::-1])
        body, headers = self.answer(stream)
        assert body == framed(message[::-1])
        assert headers == {":status": "200", "content-type": "application/grpc", "grpc-status": "0"}


@given(
    messages=st.lists(st.binary(max_size=200), min_size=1, max_size=3),
    chunk=st.integers(1, 100),
    padding=st.none() | st.integers(0, 255),
    weight=st.none() | st.integers(1, 256),
    window=st.sampled_from([16, 100, 65_535]),
    table=st.sampled_from([0, 4096]),
)
def test_calls_arrive_and_are_answered_however_they_are_cut(
    messages, chunk, padding, weight, window, table
):
    settings = {SETTING.INITIAL_WINDOW_SIZE: window, SETTING.HEADER_TABLE_SIZE: table}
    client = Client(chunk=chunk, settings=settings)
    for message in messages:
        client.expect_echo(message, padding=padding, priority_weight=weight)


def test_messages_beyond_every_default_window():
    client = Client()
    for _ in range(3):
        client.expect_echo(bytes(range(256)) * 24_000)
    # The connection's window would otherwise run out after 2 GiB.
    assert sum(event.delta for event in client.of(h2.events.WindowUpdated, 0)[1:]) >= 1 << 24


def test_a_reply_waits_for_a_window_that_settings_open_later():
    client = Client(settings={SETTING.INITIAL_WINDOW_SIZE: 0})
    stream = client.call(framed(b"ask"))
    client.server.reply(stream, b"answer")
    client.pump()
    assert not client.of(h2.events.DataReceived)
    client.h2.update_settings({SETTING.INITIAL_WINDOW_SIZE: 100})
    assert client.answer(stream)[0] == framed(b"answer")


def test_headers_that_span_frames():
    client = Client()
    client.h2.max_outbound_frame_size = 1 << 14
    client.expect_echo(b"x", extra=[("metadata", "~" * 20_000)])


def test_calls_that_overlap_are_answered_in_any_order():
    client = Client()
    first, second = client.call(framed(b"1")), client.call(framed(b"2"))
    client.server.reply(second, b"two")
    client.server.reply(first, b"one")
    assert [client.answer(each)[0] for each in (first, second)] == [framed(b"one"), framed(b"two")]


def test_a_cancelled_call_gets_no_reply_and_pings_do():
    client = Client()
    stream = client.call(framed(b"ask"))
    client.h2.reset_stream(stream)
    client.h2.ping(b"12345678")
    client.pump()
    client.server.reply(stream, b"too late")
    assert not client.server.outgoing
    assert [event.ping_data for event in client.of(h2.events.PingAckReceived)] == [b"12345678"]
    client.expect_echo(b"next")


@pytest.mark.parametrize(
    ("body", "path", "status", "words"),
    [
        (framed(b"x"), "/grpc.health.v1.Health/Check", "12", "Method not found"),
        (framed(bytes(101)), METHOD, "8", "larger than max (101 vs. 100)"),
        (framed(b"x", compressed=1), METHOD, "12", "Compression"),
        (framed(b"x") * 2, METHOD, "13", "one whole message"),
        (framed(b"xyz")[:-1], METHOD, "13", "one whole message"),
        (b"", METHOD, "13", "one whole message"),
    ],
)
def test_a_refused_call_says_why_and_leaves_the_connection_usable(body, path, status, words):
    client = Client(largest=100)
    _, headers = client.answer(client.call(body, path=path))
    assert (headers["grpc-status"], client.requests) == (status, [])
    assert words in headers["grpc-message"]
    client.expect_echo(b"next")


def test_going_away_names_the_last_call():
    client = Client()
    stream = client.call(framed(b"ask"))
    client.server.go_away()
    client.pump()
    (event,) = client.of(h2.events.ConnectionTerminated)
    assert (event.error_code, event.last_stream_id) == (0, stream)


def test_a_browser_is_no_client():
    with pytest.raises(ProtocolError):
        UnaryCalls(METHOD, 100).receive(b"GET / HTTP/1.1\r\n")


def frame(kind, payload=b"", flags=0, stream=0):
    return struct.pack(">IBI", len(payload) << 8 | kind, flags, stream) + payload


@pytest.mark.parametrize(
    ("kind", "size"),
    [
        (0, (1 << 22) + 1),
        (1, 1 << 20),
        (2, 4),
        (3, 5),
        (4, 7),
        (4, 60_000),
        (5, 4),
        (6, 7),
        (6, 1 << 20),
        (7, 7),
        (7, 1 << 20),
        (8, 5),
        (9, 1),
        (99, (1 << 22) + 1),
    ],
)
def test_a_frame_of_the_wrong_size_is_refused_before_it_is_read(kind, size):
    with pytest.raises(ProtocolError, match=f"kind {kind} and {size} bytes"):
        Client().server.receive(struct.pack(">IBI", size << 8 | kind, 0, 0))


@pytest.mark.parametrize(
    "ask",
    [
        lambda stream: frame(6, bytes(8)),
        lambda stream: frame(4),
        lambda stream: frame(1, flags=5, stream=stream),
    ],
    ids=["ping", "settings", "refused call"],
)
def test_answers_may_be_asked_for_without_end_only_if_they_are_read(ask):
    server, streams = Client().server, itertools.count(1, 2)

    def ask_often(is_read):
        for _ in range(12):
            server.receive(b"".join(ask(next(streams)) for _ in range(1000)))
            if is_read:
                server.outgoing.clear()

    ask_often(is_read=True)
    with pytest.raises(ProtocolError, match="unread"):
        ask_often(is_read=False)
    assert len(server.outgoing) < 2 << 20


def test_calls_that_never_end_share_one_bound():
    client = Client(largest=1 << 20)
    streams = [client.begin() for _ in range(10)]
    client.pump()
    start = framed(bytes(1 << 20))[:-1]
    with pytest.raises(ProtocolError, match="requests at once"):
        client.server.receive(b"".join(frame(0, start, stream=each) for each in streams))


def test_replies_that_wait_for_a_window_have_a_bound():
    client = Client(settings={SETTING.INITIAL_WINDOW_SIZE: 0})
    for _ in range(4):
        client.server.reply(client.call(framed(b"ask")), bytes(4 << 20))
    with pytest.raises(ProtocolError, match="replies are unread"):
        client.call(framed(b"ask"))


@pytest.mark.parametrize(
    "block",
    [
        b"\xff" * 9000 + b"\1",
        b"\x3f\xff\xff\xff\x7f",
        b"\x40\1x\x7f\xe9\x06" + bytes(1000) + b"\xbe" * 9000,
    ],
    ids=["endless index", "huge table", "one entry many times"],
)
def test_headers_that_would_expand_are_refused(block):
    with pytest.raises(ProtocolError, match="unreadable headers"):
        Client().server.receive(frame(1, block, flags=4, stream=1))


_FRAMES = st.tuples(st.integers(0, 10), st.integers(0, 255), st.integers(0, 5), st.binary())


@given(frames=st.lists(_FRAMES, max_size=8), has_called=st.booleans())
def test_any_frames_at_all_raise_nothing_but_a_protocol_error(frames, has_called):
    client = Client()
    if has_called:
        client.begin()
        client.pump()
    with contextlib.suppress(ProtocolError):
        for kind, flags, stream, payload in frames:
            for called, request in client.server.receive(frame(kind, payload, flags, stream)):
                assert called == stream
                client.server.reply(called, request)
