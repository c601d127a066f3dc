"""A trainer that answers as each test tells it to, and the stub run against it."""

import json
import queue
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np

from simherd.unity.messages import communicator_pb2 as pb

PATIENCE = 20
ALL_CAPABILITIES = {flag.name: True for flag in pb.Capabilities.DESCRIPTOR.fields}


def welcome(status=200, **changes):
    """The response to the first call."""
    settings = {
        "seed": 1,
        "num_areas": 1,
        "communication_version": "1.5.0",
        "capabilities": ALL_CAPABILITIES,
    }
    return pb.UnityMessage(
        header={"status": status}, unity_input={"rl_initialization_input": settings | changes}
    )


def input_of(fields):
    """Old releases of protobuf take no dicts as the values of a map."""
    lists = {
        key: pb.AgentActionList(**each) for key, each in fields.get("agent_actions", {}).items()
    }
    return pb.RLInput(**fields | {"agent_actions": lists})


def response(status=200, **rl_input):
    """The response to any later call."""
    return pb.UnityMessage(header={"status": status}, unity_input={"rl_input": input_of(rl_input)})


def entries(message, key="3DBall?team=0"):
    return list(message.unity_output.rl_output.agent_infos[key].value)


def vector(entry):
    """The entry's last observation."""
    return np.frombuffer(entry.observations[-1].float_data.data, "<f4")


def wait_until(condition):
    """The condition's first true value."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


class Trainer:
    """A gRPC server on a free loopback port that holds each call until `answer`."""

    def __init__(self):
        self.peers = []
        self._requests = queue.SimpleQueue()
        self._responses = queue.SimpleQueue()
        handler = grpc.method_handlers_generic_handler(
            "communicator_objects.UnityToExternalProto",
            {"Exchange": grpc.unary_unary_rpc_method_handler(self._exchange)},
        )
        self._server = grpc.server(
            ThreadPoolExecutor(1), [handler], options=[("grpc.so_reuseport", 0)]
        )
        self.port = self._server.add_insecure_port("127.0.0.1:0")
        self._server.start()

    def _exchange(self, request, context):
        self.peers.append(context.peer())
        self._requests.put(request)
        return self._responses.get()

    def receive_bytes(self):
        return self._requests.get(timeout=PATIENCE)

    def receive(self):
        return pb.UnityMessage.FromString(self.receive_bytes())

    def answer(self, message):
        self._responses.put(message.SerializeToString())

    def step(self, **rl_input):
        self.answer(response(**rl_input))
        return self.receive()

    def shake_hands(self, side_channel=b"", **settings):
        """Answer both handshake calls, and return the first."""
        greeting = self.receive()
        self.answer(welcome(**settings))
        self.receive()
        self.answer(response(command=pb.RESET, side_channel=side_channel))
        return greeting

    def drain(self):
        """Answer steps until the stub says that it is closing."""
        while self.receive().header.status == 200:
            self.answer(response())
        self.answer(response())

    def has_call(self):
        return not self._requests.empty()

    def close(self):
        stopped = self._server.stop(None)
        self._responses.put(b"")  # frees a handler that is still holding a call
        stopped.wait(PATIENCE)


class Stub:
    """The executable, with its log and report in `folder`."""

    def __init__(self, folder: Path, arguments):
        self._folder = folder
        self._log = folder / "Player.log"
        command = [sys.executable, "-m", "unity_stub", "--report", folder, "-logFile", self._log]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(
            [*map(str, [*command, *arguments])], stdin=pipe, stdout=pipe, stderr=pipe, text=True
        )

    def log(self):
        return self._log.read_text() if self._log.exists() else ""

    def events(self, name):
        texts = [path.read_text() for path in self._folder.glob("*.jsonl")]
        lines = [line for text in texts for line in text.split("\n")[:-1]]
        return [event for event in map(json.loads, lines) if event["event"] == name]

    def press(self, button):
        print(button, file=self.process.stdin, flush=True)

    def state(self):
        return self.process.stdout.readline().strip()

    def exit_code(self):
        return self.process.wait(PATIENCE)

    def close(self):
        with self.process:
            self.process.kill()
