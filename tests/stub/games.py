"""Runs the stub's scenes in the test's own process, and reads what they send."""

import io
import struct

import numpy as np
from PIL import Image

from simherd.unity.messages import communicator_pb2 as pb
from tests.stub.harness import ALL_CAPABILITIES, input_of
from unity_stub.academy import Academy
from unity_stub.options import parse_options
from unity_stub.player_log import PlayerLog
from unity_stub.report import Report
from unity_stub.side_channels import PARAMETERS, SideChannels
from unity_stub.trainer_brain import TrainerBrain
from unity_stub.versions import Release


class Game:
    """A scene and its academy in this process, with the test in the trainer's place."""

    def __init__(self, scene_name, *, package="3.0.0", seed=1, lacking=None, flags=""):
        options = parse_options(["--scene", scene_name, *flags.split()])
        log = PlayerLog(None, io.StringIO())
        channels = SideChannels(Report(None), log.write)
        able = pb.Capabilities(**{flag: flag != lacking for flag in ALL_CAPABILITIES})
        names = options.behavior_names
        brain = TrainerBrain(self._exchange, channels, log, Release.claim(package), able, names)
        scene = options.scene_type
        self.academy = Academy(scene, brain, channels, seed=seed, agents=options.agents)
        self.requests = []

    def _exchange(self, request, decisions):
        self.requests.append(request)
        return self._answer

    def next(self, answered=True, **rl_input):
        """The next step message, which is answered with `rl_input`."""
        self._answer = input_of(rl_input) if answered else None
        sent = len(self.requests)
        while len(self.requests) == sent:
            self.academy.step()
        return pb.UnityMessage.FromString(self.requests[-1])

    def run(self, count, **rl_input):
        return [self.next(**rl_input) for _ in range(count)]


def start(scene, **parameters):
    """A game that has received these environment parameters."""
    game = Game(scene)
    for key, value in parameters.items():
        payload = struct.pack(f"<i{len(key)}sif", len(key), key.encode(), 0, value)
        game.academy.channels.receive(
            PARAMETERS.bytes_le + struct.pack("<i", len(payload)) + payload
        )
    return game


def pixels(observation):
    return np.asarray(Image.open(io.BytesIO(observation.compressed_data)))


def announced(message):
    return list(message.unity_output.rl_initialization_output.brain_parameters)
