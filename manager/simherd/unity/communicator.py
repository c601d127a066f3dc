"""The ML-Agents protocol: builds the replies to Unity and parses its messages, without any I/O."""

from __future__ import annotations

import ctypes
import struct
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from google.protobuf.message import DecodeError
from mlagents_envs.base_env import ActionSpec, BehaviorSpec

from simherd.diagnosis.evidence import KnownFailure
from simherd.herd.source import SideChannelMessage
from simherd.specs import AgentEntries, Array, ImageFormat
from simherd.unity.behaviors import BehaviorReader, read_action_spec
from simherd.unity.blank_cameras import BlankCameraDetector
from simherd.unity.images import FloatOrder, ImageLayout
from simherd.unity.messages import communicator_pb2 as pb
from simherd.unity.sensors import MOST_VALUES
from simherd.unity.versions import COMMUNICATOR_VERSION, Versions
from simherd.version import __version__

_OK = 200
_MOST_BEHAVIORS = 10_000
GOODBYE = pb.UnityMessage(header=pb.Header(status=400)).SerializeToString()
"""Makes a player quit and the Editor leave Play mode; during the handshake, only declines."""

_FRAME_HEADER = struct.Struct("<16si")


def try_parse(request: bytes) -> pb.UnityMessage | None:
    try:
        message = pb.UnityMessage.FromString(request)
    except DecodeError:
        return None
    return message if message.HasField("header") else None


def parse(request: bytes) -> pb.UnityMessage:
    message = try_parse(request)
    if message is None:
        raise KnownFailure(
            "bad-message",
            f"The simulator sent {len(request)} bytes that are no ML-Agents message, starting "
            f"with {request[:16].hex(' ') or 'nothing'}.",
        )
    return message


def is_goodbye(message: pb.UnityMessage) -> bool:
    return message.header.status != _OK


def is_handshake(message: pb.UnityMessage) -> bool:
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
    """Holds what one message from Unity says: agents, new behaviors and side-channel messages."""

    entries: dict[str, AgentEntries]
    new_specs: dict[str, BehaviorSpec]
    side_messages: list[SideChannelMessage]


class Communicator:
    """Speaks the ML-Agents protocol with one connected simulator, from its handshake on."""

    def __init__(
        self,
        handshake: pb.UnityMessage,
        image_format: ImageFormat = "float32",
        float_order: FloatOrder = "auto",
        *,
        no_graphics: bool = False,
    ) -> None:
        announced = handshake.unity_output.rl_initialization_output
        self.versions = Versions(announced.communication_version, announced.package_version)
        self._fills_deprecated_actions = self.versions.reads_deprecated_actions
        self._layout = ImageLayout.of_package(announced.package_version, float_order)
        self._image_format = image_format
        self._action_specs: dict[str, ActionSpec] = {}
        self._readers: dict[str, BehaviorReader] = {}
        self._no_graphics = no_graphics
        self._camera_detectors: dict[str, BlankCameraDetector] = {}
        self._note_behaviors(handshake)

    def handshake_reply(self, seed: int, num_areas: int) -> bytes:
        reply = pb.UnityMessage(header=pb.Header(status=_OK))
        parameters = reply.unity_input.rl_initialization_input
        parameters.seed = ctypes.c_int32(seed).value  # Wraps: a seed may be any integer.
        parameters.num_areas = num_areas
        parameters.communication_version = COMMUNICATOR_VERSION
        parameters.package_version = __version__
        for capability in pb.Capabilities.DESCRIPTOR.fields:
            setattr(parameters.capabilities, capability.name, True)
        return reply.SerializeToString()

    def read_step(self, message: pb.UnityMessage) -> UnityStep:
        if message.unity_output.HasField("rl_initialization_output"):
            self._note_behaviors(message)
        output = message.unity_output.rl_output
        step = UnityStep({}, {}, unpack_side_messages(output.side_channel))
        agent_infos, values = output.agent_infos, 0
        for name in sorted(agent_infos):  # Map order is not stable; a seed must repeat a run.
            infos = agent_infos[name].value
            if not infos:
                continue
            if name not in self._readers:
                self._readers[name] = self._new_reader(name, infos[0])
                spec = step.new_specs[name] = self._readers[name].spec
                self._camera_detectors[name] = BlankCameraDetector(name, spec, self._no_graphics)
            values += len(infos) * self._readers[name].values_per_agent
            if values > MOST_VALUES:
                raise KnownFailure(
                    "bad-message",
                    f"With {len(infos)} agents of behavior {name}, there are more than "
                    f"{MOST_VALUES} observed values in one step.",
                    "Use smaller images, or fewer agents in each player.",
                )
            entries = step.entries[name] = self._readers[name].read_step(infos)
            if (detector := self._camera_detectors[name]).flat_steps:
                detector.check(entries.observations)
        return step

    def reset(self, side_messages: Sequence[SideChannelMessage]) -> bytes:
        reply = self._reply(side_messages)
        reply.unity_input.rl_input.command = pb.RESET
        return reply.SerializeToString()

    def act(
        self,
        actions: Mapping[str, tuple[Array, Array]],
        side_messages: Sequence[SideChannelMessage],
    ) -> bytes:
        """Builds the reply to a step, from each behavior's continuous and discrete rows."""
        reply = self._reply(side_messages)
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

    def _reply(self, side_messages: Sequence[SideChannelMessage]) -> pb.UnityMessage:
        reply = pb.UnityMessage()
        reply.header.status = _OK
        # Present even when empty, or Unity keeps its waiting agents and misaligns the next reply.
        reply.unity_input.rl_input.SetInParent()
        if side_messages:
            reply.unity_input.rl_input.side_channel = pack_side_messages(side_messages)
        return reply

    def _note_behaviors(self, message: pb.UnityMessage) -> None:
        for brain in _brains(message):
            self._action_specs.setdefault(brain.brain_name, read_action_spec(brain))
            if len(self._action_specs) > _MOST_BEHAVIORS:
                raise KnownFailure(
                    "bad-behavior", f"The simulator declares over {_MOST_BEHAVIORS} behaviors."
                )

    def _new_reader(self, name: str, first: pb.AgentInfo) -> BehaviorReader:
        if name not in self._action_specs:
            raise KnownFailure(
                "bad-message", f"Agents of behavior {name} arrived without its brain parameters."
            )
        return BehaviorReader(
            name, self._action_specs[name], first, self._layout, self._image_format
        )


def _packed_rows(floats: Array) -> list[bytes]:
    data, size = floats.tobytes(), floats.shape[1] * floats.itemsize
    return [data[row * size : (row + 1) * size] for row in range(len(floats))]


def pack_side_messages(frames: Iterable[SideChannelMessage]) -> bytes:
    """Frames each message as its channel's id, an int32 length and the payload."""
    # .NET stores a Guid's first three groups little-endian.
    return b"".join(
        _FRAME_HEADER.pack(uuid.UUID(int=channel).bytes_le, len(payload)) + payload
        for channel, payload in frames
    )


def unpack_side_messages(data: bytes) -> list[SideChannelMessage]:
    frames = []
    offset = 0
    while offset < len(data):
        if len(data) - offset < _FRAME_HEADER.size:
            raise KnownFailure(
                "bad-message", f"Side-channel data ends inside a frame header, at byte {offset}."
            )
        raw_id, length = _FRAME_HEADER.unpack_from(data, offset)
        channel = uuid.UUID(bytes_le=raw_id)
        offset += _FRAME_HEADER.size
        if not 0 <= length <= len(data) - offset:
            raise KnownFailure(
                "bad-message",
                f"A message on side channel {channel} claims {length} bytes, but "
                f"{len(data) - offset} follow.",
            )
        frames.append((channel.int, data[offset : offset + length]))
        offset += length
    return frames
