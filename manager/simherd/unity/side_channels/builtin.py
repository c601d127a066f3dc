"""The side channels that ship with the Unity package."""

from __future__ import annotations

import logging
import reprlib
import struct
import uuid
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from enum import Enum, IntEnum
from typing import NamedTuple, TypeAlias

from simherd.errors import SideChannelError
from simherd.unity.side_channels.base import SideChannel
from simherd.unity.side_channels.payloads import IncomingMessage, OutgoingMessage, split_key

_log = logging.getLogger(__name__)
_MOST_HELD_BYTES = 64 << 20
"""What one channel keeps for a caller that does not read it."""
_ENTRY_BYTES = 100
"""About what Python needs for one value, or for one key beside its text."""
_STAT = struct.Struct("<fi")
_PROPERTY = struct.Struct("<f")


class _Holding(SideChannel):
    """A channel that keeps what Unity sends, up to a bound."""

    _held_bytes = 0
    _has_overflowed = False

    def _warn_of_overflow(self, what_follows: str) -> None:
        if not self._has_overflowed:
            self._has_overflowed = True
            name, mebibytes = type(self).__name__, _MOST_HELD_BYTES >> 20
            _log.warning("%s holds over %d MiB, so %s.", name, mebibytes, what_follows)


class _ToUnityOnly(SideChannel):
    def _refuse_damaged(self, payload: bytes) -> None:
        if type(self).on_message_received is _ToUnityOnly.on_message_received:
            self._deliver(payload)

    def on_message_received(self, msg: IncomingMessage) -> None:
        raise SideChannelError(
            f"Unity sent a message on {type(self).__name__}, which only goes to Unity. Give "
            "your own C# channel another id."
        )


class EngineConfig(NamedTuple):
    width: int | None
    height: int | None
    quality_level: int | None
    time_scale: float | None
    target_frame_rate: int | None
    capture_frame_rate: int | None

    @staticmethod
    def default_config() -> EngineConfig:
        return EngineConfig(80, 80, 1, 20.0, -1, 60)


class EngineConfigurationChannel(_ToUnityOnly):
    """Screen size, quality, time scale and frame rates. Replayed after a restart."""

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


class EnvironmentParametersChannel(_ToUnityOnly):
    """Values for `Academy.EnvironmentParameters`. Replayed after a restart."""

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
    AVERAGE = 0
    MOST_RECENT = 1
    SUM = 2
    HISTOGRAM = 3


_AGGREGATIONS = tuple(StatsAggregationMethod)
EnvironmentStats: TypeAlias = dict[str, list[tuple[float, StatsAggregationMethod]]]


class StatsSideChannel(_Holding):
    """Collects what scripts give to `Academy.StatsRecorder`."""

    def __init__(self) -> None:
        super().__init__(uuid.UUID("a1d8f7b7-cec8-50f9-b78b-d3e165a78520"))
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
        """Of each key's values; then the oldest keys, if those are what takes the room."""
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
    key, (value, method) = split_key(payload, _STAT, "stats")
    if not 0 <= method < len(_AGGREGATIONS):
        raise SideChannelError(
            f"The stat {reprlib.repr(key)} has aggregation method {method}; only 0 to 3 exist."
        )
    return key, value, _AGGREGATIONS[method]


class FloatPropertiesChannel(_Holding):
    """Named floats that either side may set."""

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
            split_key(payload, _PROPERTY, "float properties")


class RawBytesChannel(_Holding):
    """Bytes as they are, under an id of your choice."""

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
