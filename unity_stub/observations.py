"""Turns a sensor's readings into the Observation field of an entry."""

import struct
import zlib
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray

from simherd.unity.messages import communicator_pb2 as pb
from unity_stub.player_log import PlayerLog, UnityException
from unity_stub.sensors import Entities, Image, Reading, Sensor, Vector
from unity_stub.versions import Release
from unity_stub.wire import field

Encoder = Callable[[Reading], bytes]

_PLAIN, _TRANSLATIONAL, _VARIABLE = 1, 2, 4  # dimension properties
_FLOAT32 = np.dtype("<f4")
_UNRENDERED_GREY = 205
_CACHED_PICTURES = 64


def make_encoder(
    sensor: Sensor, release: Release, trainer: pb.Capabilities, log: PlayerLog
) -> Encoder:
    """The encoder for `sensor`, given what this release does and what the trainer can read."""
    if isinstance(sensor, Vector):
        return _floats(sensor, release, [sensor.size * sensor.stack], [_PLAIN])
    if isinstance(sensor, Entities):
        return _entities(sensor, release, trainer)
    return _image(sensor, release, trainer, log)


def blanked(sensor: Sensor, encode: Encoder) -> Encoder:
    """The same encoder in a player with no graphics device, where cameras see flat grey."""
    if isinstance(sensor, Image) and sensor.rendered:
        return lambda reading: encode(np.full_like(reading, _UNRENDERED_GREY))
    return encode


def _description(sensor: Sensor, release: Release, properties: Sequence[int]) -> bytes:
    """The fields that follow the data."""
    if not release.describes_sensors:
        return b""
    return pb.Observation(
        dimension_properties=properties,
        observation_type=pb.GOAL_SIGNAL if sensor.goal else pb.DEFAULT,
        name=sensor.name,
    ).SerializeToString()


def _floats(
    sensor: Sensor, release: Release, shape: Sequence[int], properties: Sequence[int]
) -> Encoder:
    # The size is fixed, so everything around the floats is computed once.
    blank = bytes(4 * int(np.prod(shape)))
    tail = _description(sensor, release, properties)
    start = pb.Observation(shape=shape, float_data=pb.FloatData(data=blank)).SerializeToString()
    head = field(b"\x6a", start + tail)[: -len(blank) - len(tail)]
    return lambda reading: head + reading.astype(_FLOAT32, copy=False).tobytes() + tail


def _entities(sensor: Entities, release: Release, trainer: pb.Capabilities) -> Encoder:
    encode_full = _floats(sensor, release, [sensor.capacity, sensor.features], [_VARIABLE, _PLAIN])

    def encode(reading: Reading) -> bytes:
        if not trainer.variable_length_observation:
            raise UnityException(
                "UnityAgentsException",
                "The trainer cannot read variable-length observations.",
                "GrpcExtensions.GetObservationProto",
            )
        rows = np.zeros((sensor.capacity, sensor.features), _FLOAT32)  # np.pad is slower
        rows[: len(reading)] = reading
        return encode_full(rows)

    return encode


def _image(sensor: Image, release: Release, trainer: pb.Capabilities, log: PlayerLog) -> Encoder:
    channels = sensor.channels * sensor.stack
    shape = [sensor.height, sensor.width, channels]
    properties = [_TRANSLATIONAL, _TRANSLATIONAL, _PLAIN]
    if release.shapes_are_channels_first:
        shape, properties = shape[2:] + shape[:2], properties[2:] + properties[:2]

    mapping = _channel_mapping(sensor)
    trivial = mapping == list(range(len(mapping)))
    readable = channels <= 3 or (
        trainer.concatenated_png_observations and (trivial or trainer.compressed_channel_mapping)
    )
    if sensor.png and readable:
        head = pb.Observation(shape=shape, compression_type=pb.PNG).SerializeToString()
        tail = pb.Observation(compressed_channel_mapping=mapping).SerializeToString()
        tail += _description(sensor, release, properties)

        @lru_cache(_CACHED_PICTURES)
        def encode_pixels(pixels: bytes) -> bytes:
            planes = np.frombuffer(pixels, np.uint8).reshape(-1, sensor.height, sensor.width)
            return field(b"\x6a", head + field(b"\x1a", _pngs(sensor, release, planes)) + tail)

        return lambda reading: encode_pixels(reading.tobytes())

    if sensor.png:
        log.write(f"The trainer cannot read the PNGs of {sensor.name}; sending floats instead.")
    encode_floats = _floats(sensor, release, shape, properties)

    def encode(reading: Reading) -> bytes:
        pixels = reading / 255
        if sensor.channels == 1:
            pixels = pixels.reshape(sensor.stack, 3, sensor.height, sensor.width).mean(axis=1)
        first = release.floats_are_channels_first
        return encode_floats(pixels if first else pixels.transpose(1, 2, 0))

    return encode


def _pngs(sensor: Image, release: Release, reading: Reading) -> bytes:
    """Whole files back to back, three planes each; every stacked frame starts a new file."""
    frames = np.split(reading, sensor.stack)
    if not release.fills_empty_stacked_frames:
        # The frames that a stack has not seen yet are the black ones before all others.
        unseen = len(list(takewhile(lambda frame: not frame.any(), frames[:-1])))
        frames[:unseen] = [frame[:3] for frame in frames[:unseen]]
    return b"".join(
        encode_png(frame[plane : plane + 3])
        for frame in frames
        for plane in range(0, len(frame), 3)
    )


def _channel_mapping(sensor: Image) -> list[int]:
    """The output channel of each PNG plane. Only stacked sensors send one."""
    if sensor.stack == 1:
        return []
    mapping = []
    for first in range(0, sensor.stack * sensor.channels, sensor.channels):
        if sensor.channels == 1:
            mapping += [first] * 3
        else:
            mapping += [*range(first, first + sensor.channels), *[-1] * (-sensor.channels % 3)]
    return mapping


def encode_png(planes: NDArray[np.uint8]) -> bytes:
    """One file from up to three planes of rows by columns. Missing planes are black."""
    count, height, width = planes.shape
    rows = np.zeros((height, 1 + 3 * width), np.uint8)  # each row starts with its filter: none
    for plane in range(count):
        rows[:, 1 + plane :: 3] = planes[plane]
    return (
        b"\x89PNG\r\n\x1a\n"
        + _chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
        + _chunk(b"IDAT", zlib.compress(rows.tobytes(), 1))
        + _chunk(b"IEND", b"")
    )


def _chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
