"""The worker's server on real sockets: the player may send much, and other clients little."""

import contextlib
import socket
import struct

import pytest

from simherd.herd.event_loop import EventLoop
from simherd.unity.communicator import GOODBYE
from simherd.unity.grpc_server import METHOD, GrpcServer

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
LARGE = 20 << 20


def frame(kind, flags, stream, payload):
    return struct.pack(">IBI", len(payload) << 8 | kind, flags, stream) + payload


def call(stream, size):
    body = struct.pack(">BI", 0, size) + bytes(size)
    parts = [body[start : start + (1 << 22)] for start in range(0, len(body), 1 << 22)]
    headers = frame(1, 4, stream, b"\0\5:path%c%b" % (len(METHOD), METHOD.encode()))
    return headers + b"".join(frame(0, part is parts[-1], stream, part) for part in parts)


class Server:
    def __init__(self, port, stack):
        self.loop = stack.enter_context(contextlib.closing(EventLoop()))
        self.link = stack.enter_context(contextlib.closing(GrpcServer(self.loop, port)))
        self._stack = stack

    def dial(self):
        sock = self._stack.enter_context(socket.create_connection(("127.0.0.1", self.link.port)))
        sock.setblocking(False)
        self.loop.wait(60)
        assert self.send(sock, PREFACE)
        return sock

    def send(self, sock, data):
        """Whether the server took it all."""
        left = memoryview(data)
        try:
            while left:
                with contextlib.suppress(BlockingIOError):
                    left = left[sock.send(left) :]
                self.loop.wait(0.01)
        except ConnectionError:
            return False
        return True

    def serve(self, sock, stream, size, reply=b"go on"):
        assert self.send(sock, call(stream, size))
        while not self.link.calls:
            self.loop.wait(60)
        taken = self.link.calls.popleft()
        assert len(taken.request) == size
        taken.answer(reply)
        return taken.connection


@pytest.fixture
def server(free_port):
    with contextlib.ExitStack() as stack:
        yield Server(free_port, stack)


def test_only_the_player_may_send_a_large_message(server):
    assert not server.send(server.dial(), call(1, LARGE))
    player, intruder = server.dial(), server.dial()
    server.serve(player, 1, 10)
    server.serve(intruder, 1, 10, GOODBYE)
    assert not server.send(intruder, call(3, LARGE))
    server.serve(player, 3, LARGE)


def test_a_player_that_dials_again_goes_on_with_large_messages(server):
    player = server.dial()
    connection = server.serve(player, 1, 10)
    player.close()
    while not connection.is_closed:
        server.loop.wait(60)
    server.serve(server.dial(), 1, LARGE)


def test_clients_that_were_turned_away_do_not_pile_up(server):
    player = server.dial()
    server.serve(player, 1, 10)
    others = [server.serve(server.dial(), 1, 10, GOODBYE) for _ in range(40)]
    assert sum(not each.is_closed for each in others) == 16
    server.serve(player, 3, 10)


def test_cancelled_calls_neither_pile_up_nor_crowd_out_the_player(server):
    player = server.dial()
    server.serve(player, 1, 10)
    for _ in range(3):
        sock = server.dial()
        for stream in range(1, 100, 2):
            server.send(sock, call(stream, 10) + frame(3, 0, stream, bytes(4)))
    assert len(server.link.calls) == 16
    assert server.send(player, call(3, 77))
    while len(server.link.calls[-1].request) != 77:
        server.loop.wait(60)
