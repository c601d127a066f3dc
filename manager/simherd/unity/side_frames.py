"""The framing of side-channel messages: channel id, int32 length, payload."""

from __future__ import annotations

import struct
import uuid
from collections.abc import Iterable
from typing import TypeAlias

from simherd.diagnosis.evidence import Finding

Frame: TypeAlias = tuple[int, bytes]
"""A channel's UUID as an integer, and one message."""

_HEADER = struct.Struct("<16si")


def pack(frames: Iterable[Frame]) -> bytes:
    # .NET stores a Guid's first three groups little-endian.
    return b"".join(
        _HEADER.pack(uuid.UUID(int=channel).bytes_le, len(payload)) + payload
        for channel, payload in frames
    )


def unpack(data: bytes) -> list[Frame]:
    frames = []
    offset = 0
    while offset < len(data):
        if len(data) - offset < _HEADER.size:
            raise Finding(
                "bad-message", f"Side-channel data ends inside a frame header, at byte {offset}."
            )
        raw_id, length = _HEADER.unpack_from(data, offset)
        channel = uuid.UUID(bytes_le=raw_id)
        offset += _HEADER.size
        if not 0 <= length <= len(data) - offset:
            raise Finding(
                "bad-message",
                f"A message on side channel {channel} claims {length} bytes, but "
                f"{len(data) - offset} follow.",
            )
        frames.append((channel.int, data[offset : offset + length]))
        offset += length
    return frames
