"""Side channels, under ML-Agents' class and method names. They live in the caller's process."""

from __future__ import annotations

import logging
import reprlib
import struct
import uuid
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from enum import Enum, IntEnum
from typing import Any, NamedTuple, TypeAlias

from simherd.defaults import STATS_CHANNEL_ID
from simherd.errors import SideChannelError

__all__ = [
    "EngineConfig",
    "EngineConfigurationChannel",
    "EnvironmentParametersChannel",
    "FloatPropertiesChannel",
    "IncomingMessage",
    "OutgoingMessage",
    "RawBytesChannel",
    "SideChannel",
    "StatsAggregationMethod",
    "StatsSideChannel",
]

_KEY_START = 4


_log = logging.getLogger("simherd.unity.side_channels.builtin")  # Logger names are public.
_MOST_HELD_BYTES = 64 << 20
"""The most that one channel keeps for a caller that does not read it."""
_ENTRY_BYTES = 100
"""Roughly the memory that Python needs for one value, or for one key beside its text."""
_STAT = struct.Struct("<fi")
_PROPERTY = struct.Struct("<f")


def _split_key(payload: bytes, values: struct.Struct, channel: str) -> tuple[str, tuple[Any, ...]]:
    """Returns a message's leading string and the values after it. Raises if any is missing."""
    end = _KEY_START + int.from_bytes(payload[:_KEY_START], "little")
    try:
        fields = values.unpack_from(payload, end)
        return str(payload[_KEY_START:end], "utf-8"), fields
    except struct.error:
        problem = f"ends after {len(payload)} bytes, where {end + values.size} are needed"
    except UnicodeDecodeError:
        problem = "has a key that is no text"
    raise SideChannelError(
        f"A message on the {channel} side channel {problem}. It starts with "
        f"{bytes(payload[:32])!r}."
    )


class OutgoingMessage:
    """A message to Unity. Write values in the order in which the C# side reads them.

    All values are little-endian, as in C#.
    """

    def __init__(self) -> None:
        self.buffer = bytearray()

    def write_bool(self, b: bool) -> None:
        self._write("<?", b)

    def write_int32(self, i: int) -> None:
        self._write("<i", i)

    def write_float32(self, f: float) -> None:
        self._write("<f", f)

    def write_float32_list(self, float_list: Sequence[float]) -> None:
        self._write(f"<i{len(float_list)}f", len(float_list), *float_list)

    def write_string(self, s: str) -> None:
        if not s.isascii():
            raise SideChannelError(f"Unity reads side-channel text as ASCII; {s!r} is not.")
        self._write(f"<i{len(s)}s", len(s), s.encode("ascii"))

    def set_raw_bytes(self, buffer: bytes | bytearray) -> None:
        """Replaces whatever was written."""
        self.buffer = bytearray(buffer)

    def _write(self, layout: str, *values: object) -> None:
        try:
            self.buffer += struct.pack(layout, *values)
        except (struct.error, OverflowError) as error:
            raise SideChannelError(f"{values[-1]!r} cannot be sent to Unity: {error}.") from None


class IncomingMessage:
    """A message from Unity. Read values in the order in which the C# side wrote them.

    Past the end of the message, each method returns its default.
    """

    def __init__(self, buffer: bytes, offset: int = 0) -> None:
        self.buffer = buffer
        self.offset = offset

    def read_bool(self, default_value: bool = False) -> bool:
        return default_value if self._exhausted else bool(self._read("<?")[0])

    def read_int32(self, default_value: int = 0) -> int:
        return default_value if self._exhausted else int(self._read("<i")[0])

    def read_float32(self, default_value: float = 0.0) -> float:
        return default_value if self._exhausted else float(self._read("<f")[0])

    def read_float32_list(self, default_value: list[float] | None = None) -> list[float]:
        if self._exhausted:
            return [] if default_value is None else default_value
        return list(self._read(f"<{self.read_int32()}f"))

    def read_string(self, default_value: str = "") -> str:
        if self._exhausted:
            return default_value
        return str(self._read(f"<{self.read_int32()}s")[0], "utf-8", errors="replace")

    def get_raw_bytes(self) -> bytes:
        return bytes(self.buffer)

    @property
    def _exhausted(self) -> bool:
        return self.offset >= len(self.buffer)

    def _read(self, layout: str) -> tuple[Any, ...]:
        try:
            values = struct.unpack_from(layout, self.buffer, self.offset)
        except struct.error:
            raise SideChannelError(
                f"A side-channel message of {len(self.buffer)} bytes does not hold the value "
                f"asked for at byte {self.offset}. Read the same types, in the same order, as "
                "the C# side writes."
            ) from None
        self.offset += struct.calcsize(layout)
        return values


class SideChannel(ABC):
    """The base class of a side channel, whose messages travel with the steps.

    It talks to the C# `SideChannel` that has the same id.
    """

    def __init__(self, channel_id: uuid.UUID) -> None:
        self._channel_id = channel_id
        self.message_queue: list[bytes] = []

    @property
    def channel_id(self) -> uuid.UUID:
        return self._channel_id

    def queue_message_to_send(self, msg: OutgoingMessage) -> None:
        self.message_queue.append(bytes(msg.buffer))

    @abstractmethod
    def on_message_received(self, msg: IncomingMessage) -> None:
        """Called during `poll`, once for each message from Unity."""

    def replay_key(self, payload: bytes) -> Hashable | None:
        """Override this for messages that are state, not events.

        The latest message of each key is sent again to a restarted simulator. Messages whose key
        is None go once.
        """
        return None

    def _refuse_damaged(self, payload: bytes) -> None:  # noqa: B027 - a user's format is unknown.
        """Raises `SideChannelError` for a message that does not have this channel's format."""

    def _deliver(self, payload: bytes) -> None:
        self.on_message_received(IncomingMessage(payload))


class _BufferingChannel(SideChannel):
    """A channel that keeps what Unity sends until it is read, up to a size limit."""

    _held_bytes = 0
    _has_overflowed = False

    def _warn_of_overflow(self, what_follows: str) -> None:
        if not self._has_overflowed:
            self._has_overflowed = True
            name, mebibytes = type(self).__name__, _MOST_HELD_BYTES >> 20
            _log.warning("%s holds over %d MiB, so %s.", name, mebibytes, what_follows)


class _OutgoingOnlyChannel(SideChannel):
    """A channel on which Unity never sends, so a message from Unity is an error."""

    def _refuse_damaged(self, payload: bytes) -> None:
        if type(self).on_message_received is _OutgoingOnlyChannel.on_message_received:
            self._deliver(payload)

    def on_message_received(self, msg: IncomingMessage) -> None:
        raise SideChannelError(
            f"Unity sent a message on {type(self).__name__}, which only goes to Unity. Give "
            "your own C# channel another id."
        )


class EngineConfig(NamedTuple):
    """The engine settings that `EngineConfigurationChannel.set_configuration` sends."""

    width: int | None
    height: int | None
    quality_level: int | None
    time_scale: float | None
    target_frame_rate: int | None
    capture_frame_rate: int | None

    @staticmethod
    def default_config() -> EngineConfig:
        """Returns the defaults of mlagents-envs, which differ from those of its trainer."""
        return EngineConfig(80, 80, 1, 20.0, -1, 60)


class EngineConfigurationChannel(_OutgoingOnlyChannel):
    """Sets the screen size, quality, time scale and frame rates, again after each restart."""

    class ConfigurationType(IntEnum):
        SCREEN_RESOLUTION = 0
        QUALITY_LEVEL = 1
        TIME_SCALE = 2
        TARGET_FRAME_RATE = 3
        CAPTURE_FRAME_RATE = 4

    def __init__(self) -> None:
        super().__init__(uuid.UUID("e951342c-4f7e-11ea-b238-784f4387d1f7"))

    def set_configuration_parameters(
        self,
        width: int | None = None,
        height: int | None = None,
        quality_level: int | None = None,
        time_scale: float | None = None,
        target_frame_rate: int | None = None,
        capture_frame_rate: int | None = None,
    ) -> None:
        """Settings left at None are not touched."""
        if (width is None) != (height is None):
            raise SideChannelError("Set width and height together; Unity takes them as a pair.")
        kinds = self.ConfigurationType
        integer, real = OutgoingMessage.write_int32, OutgoingMessage.write_float32
        for kind, write, values in (
            (kinds.SCREEN_RESOLUTION, integer, (width, height)),
            (kinds.QUALITY_LEVEL, integer, (quality_level,)),
            (kinds.TIME_SCALE, real, (time_scale,)),
            (kinds.TARGET_FRAME_RATE, integer, (target_frame_rate,)),
            (kinds.CAPTURE_FRAME_RATE, integer, (capture_frame_rate,)),
        ):
            if values[0] is not None:
                message = OutgoingMessage()
                message.write_int32(kind)
                for value in values:
                    write(message, value)  # type: ignore[arg-type]
                self.queue_message_to_send(message)

    def set_configuration(self, config: EngineConfig) -> None:
        self.set_configuration_parameters(*config)

    def replay_key(self, payload: bytes) -> Hashable:
        return IncomingMessage(payload).read_int32()


class EnvironmentParametersChannel(_OutgoingOnlyChannel):
    """Sets the values of `Academy.EnvironmentParameters`, again after each restart."""

    class EnvironmentDataTypes(IntEnum):
        FLOAT = 0
        SAMPLER = 1

    class SamplerTypes(IntEnum):
        UNIFORM = 0
        GAUSSIAN = 1
        MULTIRANGEUNIFORM = 2

    def __init__(self) -> None:
        super().__init__(uuid.UUID("534c891e-810f-11ea-a9d0-822485860400"))

    def set_float_parameter(self, key: str, value: float) -> None:
        message = self._message(key, self.EnvironmentDataTypes.FLOAT)
        message.write_float32(value)
        self.queue_message_to_send(message)

    def set_uniform_sampler_parameters(
        self, key: str, min_value: float, max_value: float, seed: int
    ) -> None:
        self._send_pair(key, seed, self.SamplerTypes.UNIFORM, (min_value, max_value))

    def set_gaussian_sampler_parameters(
        self, key: str, mean: float, st_dev: float, seed: int
    ) -> None:
        self._send_pair(key, seed, self.SamplerTypes.GAUSSIAN, (mean, st_dev))

    def set_multirangeuniform_sampler_parameters(
        self, key: str, intervals: Sequence[Sequence[float]], seed: int
    ) -> None:
        sampler = self.SamplerTypes.MULTIRANGEUNIFORM
        message = self._message(key, self.EnvironmentDataTypes.SAMPLER, seed, sampler)
        message.write_float32_list([bound for interval in intervals for bound in interval])
        self.queue_message_to_send(message)

    def replay_key(self, payload: bytes) -> Hashable:
        return IncomingMessage(payload).read_string()

    def _send_pair(self, key: str, seed: int, sampler: int, pair: tuple[float, float]) -> None:
        message = self._message(key, self.EnvironmentDataTypes.SAMPLER, seed, sampler)
        for value in pair:
            message.write_float32(value)
        self.queue_message_to_send(message)

    @staticmethod
    def _message(key: str, *integers: int) -> OutgoingMessage:
        message = OutgoingMessage()
        message.write_string(key)
        for integer in integers:
            message.write_int32(integer)
        return message


class StatsAggregationMethod(Enum):
    """Says how the values of one statistic are combined within a summary period."""

    AVERAGE = 0
    MOST_RECENT = 1
    SUM = 2
    HISTOGRAM = 3


_AGGREGATIONS = tuple(StatsAggregationMethod)
EnvironmentStats: TypeAlias = dict[str, list[tuple[float, StatsAggregationMethod]]]


class StatsSideChannel(_BufferingChannel):
    """Collects what scripts give to `Academy.StatsRecorder`."""

    def __init__(self) -> None:
        super().__init__(uuid.UUID(STATS_CHANNEL_ID))
        self.stats: EnvironmentStats = defaultdict(list)

    def on_message_received(self, msg: IncomingMessage) -> None:
        key, value, aggregation = _read_stat(msg.buffer[msg.offset :])
        samples = self.stats[key]
        self._held_bytes += _ENTRY_BYTES if samples else 2 * _ENTRY_BYTES + len(key)
        samples.append((value, aggregation))
        if self._held_bytes > _MOST_HELD_BYTES:
            self._drop_older_half()

    def get_and_reset_stats(self) -> EnvironmentStats:
        stats, self.stats = self.stats, defaultdict(list)
        self._held_bytes = 0
        return stats

    def _refuse_damaged(self, payload: bytes) -> None:
        _read_stat(payload)

    def _drop_older_half(self) -> None:
        """Drops the older half of each key's values, and then the oldest keys if need be."""
        sizes = {key: len(key) + _ENTRY_BYTES * (1 + len(each)) for key, each in self.stats.items()}
        self._held_bytes = sum(sizes.values())  # The caller may have emptied `stats` itself.
        if self._held_bytes <= _MOST_HELD_BYTES // 2:
            return
        self._warn_of_overflow("older values are dropped. Call get_and_reset_stats() more often")
        self._held_bytes = 0
        for key, samples in reversed(list(self.stats.items())):
            del samples[: len(samples) // 2]
            size = len(key) + _ENTRY_BYTES * (1 + len(samples))
            if self._held_bytes + size > _MOST_HELD_BYTES * 3 // 4:
                del self.stats[key]
            else:
                self._held_bytes += size


def _read_stat(payload: bytes) -> tuple[str, float, StatsAggregationMethod]:
    key, (value, method) = _split_key(payload, _STAT, "stats")
    if not 0 <= method < len(_AGGREGATIONS):
        raise SideChannelError(
            f"The stat {reprlib.repr(key)} has aggregation method {method}; only 0 to 3 exist."
        )
    return key, value, _AGGREGATIONS[method]


class FloatPropertiesChannel(_BufferingChannel):
    """Holds named floats that either side may set."""

    def __init__(self, channel_id: uuid.UUID | None = None) -> None:
        super().__init__(channel_id or uuid.UUID("60ccf7d0-4f7e-11ea-b238-784f4387d1f7"))
        self._properties: dict[str, float] = {}

    def on_message_received(self, msg: IncomingMessage) -> None:
        key = msg.read_string()
        if key not in self._properties:
            size = len(key) + 2 * _ENTRY_BYTES
            if self._held_bytes + size > _MOST_HELD_BYTES:
                self._warn_of_overflow("new properties from Unity are dropped. Use fewer names")
                return
            self._held_bytes += size
        self._properties[key] = msg.read_float32()

    def set_property(self, key: str, value: float) -> None:
        message = OutgoingMessage()
        message.write_string(key)
        message.write_float32(value)
        self.queue_message_to_send(message)
        self._properties[key] = value

    def get_property(self, key: str) -> float | None:
        return self._properties.get(key)

    def list_properties(self) -> list[str]:
        return list(self._properties)

    def get_property_dict_copy(self) -> dict[str, float]:
        return dict(self._properties)

    def _refuse_damaged(self, payload: bytes) -> None:
        if type(self).on_message_received is FloatPropertiesChannel.on_message_received:
            _split_key(payload, _PROPERTY, "float properties")


class RawBytesChannel(_BufferingChannel):
    """Sends and receives raw bytes, under an id of your choice."""

    def __init__(self, channel_id: uuid.UUID) -> None:
        super().__init__(channel_id)
        self._received: deque[bytes] = deque()

    def on_message_received(self, msg: IncomingMessage) -> None:
        self._received.append(msg.get_raw_bytes())
        self._held_bytes += len(self._received[-1]) + _ENTRY_BYTES
        while self._held_bytes > _MOST_HELD_BYTES and len(self._received) > 1:
            self._held_bytes -= len(self._received.popleft()) + _ENTRY_BYTES
            self._warn_of_overflow(
                "the oldest messages are dropped. Call get_and_clear_received_messages() more often"
            )

    def get_and_clear_received_messages(self) -> list[bytes]:
        received, self._received, self._held_bytes = list(self._received), deque(), 0
        return received

    def send_raw_data(self, data: bytes | bytearray) -> None:
        message = OutgoingMessage()
        message.set_raw_bytes(data)
        self.queue_message_to_send(message)
