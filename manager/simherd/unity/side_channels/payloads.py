"""The values inside one side-channel message. All little-endian, as C# writes them."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

from simherd.errors import SideChannelError

_KEY_START = 4


def split_key(payload: bytes, values: struct.Struct, channel: str) -> tuple[str, tuple[Any, ...]]:
    """A message's leading string and the values after it, none of which may be missing."""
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
    """Write values in the order in which the C# side reads them."""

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
    """Read values in the order in which they were written. Past the end, the default is given."""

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
