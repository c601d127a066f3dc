"""Step messages, written byte for byte as C# writes them.

Fields go in ascending order and defaults are left out. Joining bytes is also several times
faster than building protobuf objects, which matters when sharing cores with a trainer.
"""

import struct
from collections.abc import Iterable, Mapping

from unity_stub.agent import Agent

OK = b"\x0a\x03\x08\xc8\x01"  # a header with status 200
CLOSING = b"\x0a\x03\x08\x90\x03"  # a header with status 400

_pack_float = struct.Struct("<f").pack
_ONE_BYTE = [bytes([value]) for value in range(0x80)]


def varint(value: int) -> bytes:
    """A non-negative integer in protobuf's base 128."""
    if value < 0x80:
        return _ONE_BYTE[value]
    return bytes([value & 0x7F | 0x80]) + varint(value >> 7)


def field(tag: bytes, payload: bytes) -> bytes:
    """A length-delimited field."""
    return tag + varint(len(payload)) + payload


def entry(agent: Agent, observations: bytes, *, with_group: bool) -> bytes:
    """One element of an AgentInfoList, around observations that are already encoded."""
    info = b"\x3d" + _pack_float(agent.reward) if agent.reward else b""
    if agent.done:
        info += b"\x40\x01\x48\x01" if agent.interrupted else b"\x40\x01"
    if agent.id:
        info += b"\x50" + varint(agent.id)
    if agent.mask:
        info += field(b"\x5a", bytes(agent.mask))
    info += observations
    if with_group:
        if agent.group:
            info += b"\x70" + varint(agent.group)
        if agent.group_reward:
            info += b"\x7d" + _pack_float(agent.group_reward)
    return b"\x0a" + varint(len(info)) + info


def step_message(
    entries: Mapping[str, Iterable[bytes]], side_channel: bytes, initialization: bytes
) -> bytes:
    """A whole UnityMessage. `initialization` is a serialized InitializationOutput, or empty."""
    rl_output = b""
    for key, infos in entries.items():
        rl_output += field(b"\x12", field(b"\x0a", key.encode()) + field(b"\x12", b"".join(infos)))
    if side_channel:
        rl_output += field(b"\x1a", side_channel)
    output = field(b"\x0a", rl_output)
    if initialization:
        output += field(b"\x12", initialization)
    return OK + field(b"\x12", output)
