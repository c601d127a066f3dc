"""8-bit RGB PNG files, written without an imaging library."""

import struct
import zlib

import numpy as np
from numpy.typing import NDArray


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
