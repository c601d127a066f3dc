"""Plays the client's side of a recorded connection against a real herd."""

import base64
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from hyperframe.frame import DataFrame, Frame, HeadersFrame

from simherd import EnvManager, EventKind
from simherd.unity.messages import communicator_pb2 as pb
from tests.support import wait_until

_PREFACE_SIZE, _FRAME_HEADER_SIZE, _GRPC_HEADER_SIZE = 24, 9, 5
_PATIENCE_S = 60


class Messages:
    """Gathers the gRPC messages of one direction of an HTTP/2 connection."""

    def __init__(self, preface_size=0):
        self.complete = []
        self._to_skip = preface_size
        self._unread = self._body = b""

    def feed(self, data):
        self._unread, self._to_skip = self._unread + data[self._to_skip :], 0
        while len(self._unread) >= _FRAME_HEADER_SIZE:
            frame, size = Frame.parse_frame_header(memoryview(self._unread[:_FRAME_HEADER_SIZE]))
            if len(self._unread) < (end := _FRAME_HEADER_SIZE + size):
                return
            if isinstance(frame, DataFrame):
                self._body += self._unread[_FRAME_HEADER_SIZE:end]
            if isinstance(frame, DataFrame | HeadersFrame) and "END_STREAM" in frame.flags:
                self.complete.append(pb.UnityMessage.FromString(self._body[_GRPC_HEADER_SIZE:]))
                self._body = b""
            self._unread = self._unread[end:]


@dataclass
class Replay:
    """What the herd made of a recording, and what it answered."""

    steps: list = field(default_factory=list)
    exits: list = field(default_factory=list)
    specs: dict = field(default_factory=dict)
    versions: dict = field(default_factory=dict)
    replies: list = field(default_factory=list)
    recorded_replies: list = field(default_factory=list)

    def of(self, behavior):
        """Its (decisions, terminals) in each step that mentions it."""
        return [event.steps[behavior] for event in self.steps if behavior in event.steps]


def replay(path, source, log_dir, **settings):
    """Where the recorded trainer ended the conversation, the herd is closed at the same step."""
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    recorded = Messages()
    recorded.feed(b"".join(_data(line) for line in lines if line["from"] == "server"))
    result = Replay(recorded_replies=recorded.complete)
    calls = Messages(_PREFACE_SIZE)
    calls.feed(b"".join(_data(line) for line in lines if line["from"] == "client"))
    # The first two calls are the handshake.
    last_step = len(calls.complete) - 2 if calls.complete[-1].header.status == 200 else None

    with ThreadPoolExecutor(1) as pool:
        with EnvManager([source], log_dir=log_dir, **settings) as herd:
            client = pool.submit(_play_client, lines, source.port)

            def is_over():
                for event in herd.poll(0.05):
                    if event.kind is EventKind.ENV_EXITED:
                        result.exits.append(event)
                        continue
                    result.steps.append(event)
                    result.specs, result.versions = dict(herd.specs), dict(herd.versions)
                    if len(result.steps) != last_step:
                        herd.act(event, {})
                return result.exits or len(result.steps) == last_step

            wait_until(is_over, "the recording has been played")
        result.replies = client.result()
    return result


def _data(line):
    return base64.b64decode(line.get("data", ""))


def _play_client(lines, port):
    """Unity makes one call at a time. Its answers to the recorded server's pings go out too."""
    calls, replies = Messages(_PREFACE_SIZE), Messages()
    with socket.create_connection(("127.0.0.1", port), _PATIENCE_S) as connection:
        for data in (_data(line) for line in lines if line["from"] == "client"):
            connection.sendall(data)
            calls.feed(data)
            while len(replies.complete) < len(calls.complete):
                received = connection.recv(1 << 16)
                assert received, f"the server hung up on call {len(calls.complete)}"
                replies.feed(received)
            if replies.complete and replies.complete[-1].header.status != 200:
                break
    return replies.complete
