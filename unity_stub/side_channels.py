"""Unity's end of the side channels."""

import random
import struct
from collections.abc import Callable, Iterator, Sequence
from uuid import UUID

from unity_stub.player_log import UnityException
from unity_stub.report import Report

ENGINE = UUID("e951342c-4f7e-11ea-b238-784f4387d1f7")
PARAMETERS = UUID("534c891e-810f-11ea-a9d0-822485860400")
STATS = UUID("a1d8f7b7-cec8-50f9-b78b-d3e165a78520")
ANALYTICS = UUID("b664a4a9-d86f-5a5f-95cb-e8353a7e8356")
FLOAT_PROPERTIES = UUID("60ccf7d0-4f7e-11ea-b238-784f4387d1f7")

_FRAME_HEADER = struct.Struct("<16si")
_INTEGER_SETTINGS = {1: "quality_level", 3: "target_frame_rate", 4: "capture_frame_rate"}


class Sampler:
    """The distribution of an environment parameter, from which Unity draws on every read.

    It has its own random sequence, which starts again when the sampler is sent again.
    """

    def __init__(self, kind: str, seed: int, values: Sequence[float]) -> None:
        self.kind = kind
        self.seed = seed
        self.values = list(values)
        self._random = random.Random(seed)

    def draw(self) -> float:
        if self.kind == "gaussian":
            mean, deviation = self.values
            return self._random.gauss(mean, deviation)
        # A uniform sampler is a multi-range one with a single range.
        ranges = list(zip(self.values[::2], self.values[1::2], strict=False)) or [(0.0, 0.0)]
        widths = [abs(high - low) for low, high in ranges]
        ((low, high),) = self._random.choices(ranges, widths if any(widths) else None)
        return self._random.uniform(low, high)


class IncomingMessage:
    """Reads a payload's values in order. Past the end it yields zeros and empty strings."""

    def __init__(self, payload: bytes) -> None:
        self._rest = payload

    def int32(self) -> int:
        return int.from_bytes(self._take(4), "little", signed=True)

    def float32(self) -> float:
        return float(struct.unpack("<f", self._take(4).ljust(4, b"\0"))[0])

    def string(self) -> str:
        return self._take(self.int32()).decode("ascii", "replace")

    def floats(self) -> list[float]:
        count = self.int32()
        return [self.float32() for _ in range(min(count, len(self._rest) // 4))]

    def _take(self, size: int) -> bytes:
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken


def named_float(key: str, value: float) -> bytes:
    """A string and a float, which is how stats and float properties begin."""
    return struct.pack(f"<i{len(key)}sf", len(key), key.encode("ascii"), value)


class SideChannels:
    """Sends and receives on the built-in channels, and on those that a scene registers."""

    def __init__(self, report: Report, log: Callable[[str], None], *, editor: bool = False) -> None:
        self._report = report
        self._log = log
        self._editor = editor
        self._parameters: dict[str, float | Sampler] = {}
        self._outgoing: list[bytes] = []
        self._unclaimed: list[tuple[UUID, bytes]] = []
        self._handlers: dict[UUID, Callable[[bytes], None]] = {
            ENGINE: self._configure_engine,
            PARAMETERS: self._set_parameter,
            ANALYTICS: lambda payload: None,
        }

    def register(self, channel: UUID, handler: Callable[[bytes], None]) -> None:
        """Have `handler` called with each payload that arrives on `channel`."""
        self._handlers[channel] = handler

    def parameter(self, key: str, default: float) -> float:
        """Read an environment parameter."""
        value = self._parameters.get(key, default)
        return value.draw() if isinstance(value, Sampler) else value

    def fix_parameter(self, key: str, value: float) -> None:
        """Set an environment parameter, where there is no trainer to send it."""
        self._parameters[key] = value

    def record_stat(self, key: str, value: float, aggregation: int = 0) -> None:
        """Send a statistic: 0 averages it, 1 keeps the latest, 2 sums, 3 makes a histogram."""
        self.send(STATS, named_float(key, value) + struct.pack("<i", aggregation))

    def send(self, channel: UUID, payload: bytes) -> None:
        """Queue a message for the next exchange."""
        self._outgoing.append(_FRAME_HEADER.pack(channel.bytes_le, len(payload)) + payload)

    def take_outgoing(self) -> bytes:
        frames = b"".join(self._outgoing)
        self._outgoing.clear()
        return frames

    def receive(self, data: bytes) -> None:
        """Apply one response's frames. One for an unknown channel waits for the next response."""
        if not (data or self._unclaimed):
            return
        unclaimed, self._unclaimed = self._unclaimed, []
        for channel, payload in unclaimed:
            if channel in self._handlers:
                self._handlers[channel](payload)
            else:
                self._log(f"Unknown side channel data received. Channel Id is: {channel}")
        for channel, payload in _frames(data):
            if channel not in (ENGINE, PARAMETERS, ANALYTICS):
                self._report.write("side_channel", channel=str(channel), payload=payload.hex())
            if channel in self._handlers:
                self._handlers[channel](payload)
            else:
                self._unclaimed.append((channel, payload))

    def _configure_engine(self, payload: bytes) -> None:
        reader = IncomingMessage(payload)
        kind = reader.int32()
        if kind == 0:
            self._report.write(
                "engine", setting="resolution", value=[reader.int32(), reader.int32()]
            )
        elif kind == 2:
            scale = max(reader.float32(), 1.0)
            scale = min(scale, 100.0) if self._editor else scale
            self._report.write("engine", setting="time_scale", value=scale)
        elif kind in _INTEGER_SETTINGS:
            self._report.write("engine", setting=_INTEGER_SETTINGS[kind], value=reader.int32())
        else:
            self._log(f"Ignoring an engine setting of unknown kind {kind}.")

    def _set_parameter(self, payload: bytes) -> None:
        reader = IncomingMessage(payload)
        key, kind = reader.string(), reader.int32()
        if kind == 0:
            value = self._parameters[key] = reader.float32()
            self._report.write("parameter", key=key, value=value)
        elif kind == 1 and (sampler := _read_sampler(reader)):
            self._parameters[key] = sampler
            described = {"kind": sampler.kind, "seed": sampler.seed, "values": sampler.values}
            self._report.write("parameter", key=key, sampler=described)
        else:
            self._log(f"Ignoring the environment parameter {key}, which is of an unknown kind.")


def _read_sampler(reader: IncomingMessage) -> Sampler | None:
    seed, kind = reader.int32(), reader.int32()
    if kind in (0, 1):
        return Sampler(("uniform", "gaussian")[kind], seed, [reader.float32(), reader.float32()])
    return Sampler("multirangeuniform", seed, reader.floats()) if kind == 2 else None


def _frames(data: bytes) -> Iterator[tuple[UUID, bytes]]:
    while data:
        header, data = data[: _FRAME_HEADER.size], data[_FRAME_HEADER.size :]
        channel, size = _FRAME_HEADER.unpack(header.ljust(_FRAME_HEADER.size, b"\xff"))
        if size < 0:  # a header that was cut short is padded to a negative size
            raise UnityException(
                "UnityAgentsException",
                "A side channel frame is malformed.",
                "SideChannels.SideChannelManager.ProcessSideChannelData",
            )
        yield UUID(bytes_le=channel), data[:size]
        data = data[size:]
