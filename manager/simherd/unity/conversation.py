"""What Python says to one connected Unity, and what it makes of the answers. No I/O here."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from google.protobuf.message import DecodeError
from mlagents_envs.base_env import ActionSpec, BehaviorSpec

from simherd.diagnosis.evidence import Finding
from simherd.specs import Array, Entries, ImageFormat
from simherd.unity import side_frames
from simherd.unity.behaviors import BehaviorReader, read_action_spec
from simherd.unity.blank_cameras import BlankCameraWatch
from simherd.unity.images import FloatOrder, ImageLayout
from simherd.unity.messages import communicator_pb2 as pb
from simherd.unity.sensors import MOST_VALUES
from simherd.unity.versions import COMMUNICATOR_VERSION, Versions
from simherd.version import __version__

_OK = 200
_MOST_BEHAVIORS = 10_000
GOODBYE = pb.UnityMessage(header=pb.Header(status=400)).SerializeToString()
"""Makes a player quit and the Editor leave Play mode; during the handshake, only declines."""


def try_parse(request: bytes) -> pb.UnityMessage | None:
    try:
        message = pb.UnityMessage.FromString(request)
    except DecodeError:
        return None
    return message if message.HasField("header") else None


def parse(request: bytes) -> pb.UnityMessage:
    message = try_parse(request)
    if message is None:
        raise Finding(
            "bad-message",
            f"The simulator sent {len(request)} bytes that are no ML-Agents message, starting "
            f"with {request[:16].hex(' ') or 'nothing'}.",
        )
    return message


def is_goodbye(message: pb.UnityMessage) -> bool:
    return message.header.status != _OK


def is_hello(message: pb.UnityMessage) -> bool:
    """Whether this opens a handshake. Later messages use the same field for new behaviors."""
    output = message.unity_output
    return (
        output.HasField("rl_initialization_output")
        and not output.HasField("rl_output")
        and bool(output.rl_initialization_output.communication_version or not _brains(message))
    )


def _brains(message: pb.UnityMessage) -> list[pb.BrainParameters]:
    return list(message.unity_output.rl_initialization_output.brain_parameters)


@dataclass(slots=True)
class UnityStep:
    entries: dict[str, Entries]
    new_specs: dict[str, BehaviorSpec]
    mail: list[side_frames.Frame]


class Conversation:
    def __init__(
        self,
        hello: pb.UnityMessage,
        image_format: ImageFormat = "float32",
        float_order: FloatOrder = "auto",
        *,
        no_graphics: bool = False,
    ) -> None:
        said = hello.unity_output.rl_initialization_output
        self.versions = Versions(said.communication_version, said.package_version)
        self._fills_deprecated_actions = self.versions.reads_deprecated_actions
        self._layout = ImageLayout.of_package(said.package_version, float_order)
        self._image_format = image_format
        self._action_specs: dict[str, ActionSpec] = {}
        self._readers: dict[str, BehaviorReader] = {}
        self._no_graphics = no_graphics
        self._camera_watches: dict[str, BlankCameraWatch] = {}
        self._note_behaviors(hello)

    def welcome(self, seed: int, num_areas: int) -> bytes:
        reply = pb.UnityMessage(header=pb.Header(status=_OK))
        welcome = reply.unity_input.rl_initialization_input
        welcome.seed = ctypes.c_int32(seed).value  # Wraps: a seed may be any integer.
        welcome.num_areas = num_areas
        welcome.communication_version = COMMUNICATOR_VERSION
        welcome.package_version = __version__
        for capability in pb.Capabilities.DESCRIPTOR.fields:
            setattr(welcome.capabilities, capability.name, True)
        return reply.SerializeToString()

    def read_step(self, message: pb.UnityMessage) -> UnityStep:
        if message.unity_output.HasField("rl_initialization_output"):
            self._note_behaviors(message)
        output = message.unity_output.rl_output
        step = UnityStep({}, {}, side_frames.unpack(output.side_channel))
        agent_infos, values = output.agent_infos, 0
        for name in sorted(agent_infos):  # Map order is not stable; a seed must repeat a run.
            infos = agent_infos[name].value
            if not infos:
                continue
            if name not in self._readers:
                self._readers[name] = self._new_reader(name, infos[0])
                spec = step.new_specs[name] = self._readers[name].spec
                self._camera_watches[name] = BlankCameraWatch(name, spec, self._no_graphics)
            values += len(infos) * self._readers[name].values_per_agent
            if values > MOST_VALUES:
                raise Finding(
                    "bad-message",
                    f"With {len(infos)} agents of behavior {name}, there are more than "
                    f"{MOST_VALUES} observed values in one step.",
                    "Use smaller images, or fewer agents in each player.",
                )
            entries = step.entries[name] = self._readers[name].read_step(infos)
            if (watch := self._camera_watches[name]).flat_steps:
                watch.look(entries.observations)
        return step

    def reset(self, mail: Sequence[side_frames.Frame]) -> bytes:
        reply = self._reply(mail)
        reply.unity_input.rl_input.command = pb.RESET
        return reply.SerializeToString()

    def act(
        self, actions: Mapping[str, tuple[Array, Array]], mail: Sequence[side_frames.Frame]
    ) -> bytes:
        """`actions` holds each behavior's continuous and discrete rows, in order of decision."""
        reply = self._reply(mail)
        for name, (continuous, discrete) in actions.items():
            add = reply.unity_input.rl_input.agent_actions[name].value.add
            if self._fills_deprecated_actions:
                old = continuous if continuous.size else discrete.astype(np.float32)
                for floats, choices, both in zip(
                    _packed_rows(continuous), discrete.tolist(), _packed_rows(old), strict=True
                ):
                    add(
                        continuous_actions=floats,
                        discrete_actions=choices,
                        vector_actions_deprecated=both,
                    )
            elif discrete.size:
                for floats, choices in zip(
                    _packed_rows(continuous), discrete.tolist(), strict=True
                ):
                    add(continuous_actions=floats, discrete_actions=choices)
            else:
                for floats in _packed_rows(continuous):
                    add(continuous_actions=floats)
        return reply.SerializeToString()

    def _reply(self, mail: Sequence[side_frames.Frame]) -> pb.UnityMessage:
        reply = pb.UnityMessage()
        reply.header.status = _OK
        # Present even when empty, or Unity keeps its waiting agents and misaligns the next reply.
        reply.unity_input.rl_input.SetInParent()
        if mail:
            reply.unity_input.rl_input.side_channel = side_frames.pack(mail)
        return reply

    def _note_behaviors(self, message: pb.UnityMessage) -> None:
        for brain in _brains(message):
            self._action_specs.setdefault(brain.brain_name, read_action_spec(brain))
            if len(self._action_specs) > _MOST_BEHAVIORS:
                raise Finding(
                    "bad-behavior", f"The simulator declares over {_MOST_BEHAVIORS} behaviors."
                )

    def _new_reader(self, name: str, first: pb.AgentInfo) -> BehaviorReader:
        if name not in self._action_specs:
            raise Finding(
                "bad-message", f"Agents of behavior {name} arrived without its brain parameters."
            )
        return BehaviorReader(
            name, self._action_specs[name], first, self._layout, self._image_format
        )


def _packed_rows(floats: Array) -> list[bytes]:
    data, size = floats.tobytes(), floats.shape[1] * floats.itemsize
    return [data[row * size : (row + 1) * size] for row in range(len(floats))]
