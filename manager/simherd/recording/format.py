"""The layout of a recording's file.

After a first line with the version come frames, each a checksum and a MessagePack list of entries.
An entry is a list that begins with its kind and its step. Command N is answered by step N.
"""

from __future__ import annotations

import os
import re
import struct
import zlib
from collections.abc import Iterator, Mapping, Sequence
from enum import IntEnum
from typing import Any, BinaryIO, TypeAlias

import msgpack
from mlagents_envs.base_env import (
    ActionSpec,
    BehaviorSpec,
    DimensionProperty,
    ObservationSpec,
    ObservationType,
)

from simherd.guarded_read import MIB, UnreadableFile

FORMAT_VERSION = 1
FIRST_LINE = b"simherd recording %d\n" % FORMAT_VERSION
LARGEST_FRAME = 64 * MIB
_FRAME_HEADER = struct.Struct("<II")

Entry: TypeAlias = Sequence[Any]


class Kind(IntEnum):
    """The type of an entry. Each docstring lists what follows the step."""

    LAUNCH = 1
    """How the simulator was started, as a map."""
    SPECS = 2
    """The behaviors that are new in this step."""
    RESET = 3
    """Side-channel messages."""
    ACT = 4
    """Side-channel messages, and the header and arrays of `AgentCodec.write_actions`."""
    REQUEST = 5
    """A vector adapter's request, as plain data."""
    STEP = 6
    """The behaviors and the arrays of `agent_codec.write_step`."""
    REPLY = 7
    """For each environment, its observation's arrays, its reward and whether its episode ended."""
    DIGEST = 8
    """In place of a large STEP or REPLY: a sum for each agent and sensor, and checksums."""
    ENV_EXITED = 9
    """The index of one environment that was replaced while the others of its worker went on."""
    LATEST = 10
    """The entries of the last steps, in full."""
    OVER_LIMIT = 11
    """Nothing. The commands and answers up to this step were dropped."""
    END = 12
    """The failure, as a map."""


class TornFrame(Exception):
    """The file ends in the middle of a frame, as after a kill or on a full disk."""


def frame(entries: Sequence[Entry]) -> bytes:
    # A count may be NumPy's integer, and a path may hold bytes that are no UTF-8.
    content = msgpack.packb(entries, default=int, unicode_errors="surrogatepass")
    return _FRAME_HEADER.pack(len(content), zlib.crc32(content)) + bytes(content)


def check_first_line(file: BinaryIO) -> None:
    line = file.readline(len(FIRST_LINE) + 8)
    if not (found := re.fullmatch(rb"simherd recording (\d+)\n", line)):
        was_converted = line.startswith(FIRST_LINE.strip())
        raise UnreadableFile(
            "its line ends were converted; copy it as a binary file"
            if was_converted
            else "it is no recording of simherd"
        )
    if (version := int(found[1])) > FORMAT_VERSION:
        raise UnreadableFile(f"it has format {version}, from a newer simherd; upgrade this one")


def read_frames(file: BinaryIO) -> Iterator[list[Entry]]:
    """Yields the entries of each frame. They are plain data, so reading them runs no code."""
    while header := file.read(_FRAME_HEADER.size):
        start = file.tell() - len(header)
        if len(header) < _FRAME_HEADER.size:
            raise TornFrame
        size, checksum = _FRAME_HEADER.unpack(header)
        if size > LARGEST_FRAME:
            raise UnreadableFile(f"it is damaged at byte {start:,}")
        if file.tell() + size > os.fstat(file.fileno()).st_size:
            raise TornFrame
        if zlib.crc32(content := file.read(size)) != checksum or not size:
            raise UnreadableFile(f"it is damaged at byte {start:,}")
        yield msgpack.unpackb(content, unicode_errors="surrogatepass")


def plain_specs(specs: Mapping[str, BehaviorSpec]) -> dict[str, Any]:
    return {
        name: {
            "sensors": [(each.name, [*map(int, each.shape)]) for each in spec.observation_specs],
            "continuous": int(spec.action_spec.continuous_size),
            "branches": [*map(int, spec.action_spec.discrete_branches)],
        }
        for name, spec in specs.items()
    }


def specs_from(plain: Mapping[str, Any]) -> dict[str, BehaviorSpec]:
    return {
        str(name): BehaviorSpec(
            [sensor_spec(sensor, shape) for sensor, shape in each["sensors"]],
            ActionSpec(int(each["continuous"]), tuple(map(int, each["branches"]))),
        )
        for name, each in plain.items()
    }


def sensor_spec(name: str, shape: Sequence[int]) -> ObservationSpec:
    properties = (DimensionProperty.UNSPECIFIED,) * len(shape)
    return ObservationSpec(tuple(map(int, shape)), properties, ObservationType.DEFAULT, str(name))
