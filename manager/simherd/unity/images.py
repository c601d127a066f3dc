"""Images as Unity's packages lay them out, turned into channels-first arrays."""

from __future__ import annotations

import io
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from simherd.specs import Array
from simherd.unity.versions import parse_release

FloatOrder = Literal["auto", "hwc", "chw"]

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_CHUNK_HEADER = struct.Struct(">I4s")
_CHUNK_CRC_SIZE = 4
_PLANES_PER_PNG = 3


class ImageError(ValueError):
    """The bytes are not the PNG data that they claim to be."""


class ImageSizeError(ImageError):
    """The PNG data is valid, but does not have the declared shape."""


@dataclass(frozen=True)
class ImageLayout:
    """The two things about images that changed between packages under one communicator version."""

    shape_is_channels_first: bool
    """What `shape` means when the dimension properties do not say."""
    floats_are_channels_first: bool
    """The order of uncompressed floats under a channels-first shape."""

    @classmethod
    def of_package(cls, version: str, order: FloatOrder = "auto") -> ImageLayout:
        release = parse_release(version)
        # 3.0 to 4.0.0 declare [C, H, W] but still write their floats as [H, W, C].
        scrambled = release is not None and (3, 0, 0) <= release <= (4, 0, 0)
        return cls(
            shape_is_channels_first=release is None or release[0] >= 3,
            floats_are_channels_first=not scrambled if order == "auto" else order == "chw",
        )

    def declares_channels_first(self, properties: Sequence[int]) -> bool:
        return {(1, 2, 2): True, (2, 2, 1): False}.get(
            (properties[0], properties[1], properties[2]), self.shape_is_channels_first
        )


def averages_planes(channels: int, mapping: Sequence[int]) -> bool:
    """Whether a channel is the mean of several planes, and so does not fit a byte."""
    used = [channel for channel in mapping if channel >= 0]
    return len(set(used)) < len(used) if mapping else channels == 1


def decode_png(data: bytes, shape: tuple[int, ...], mapping: Sequence[int]) -> Array:
    """A [C, H, W] image in 0..255: uint8, or float32 where planes were averaged."""
    channels, height, width = shape
    if channels == 1 and not mapping:
        mapping = (0, 0, 0)  # Grayscale travels as RGB.
    most_planes = max(len(mapping), channels + _PLANES_PER_PNG - 1)
    frames = []
    for png in _split_pngs(data):
        frames.append(_read_planes(png, height, width))
        if mapping and len(frames) * _PLANES_PER_PNG > most_planes:
            raise ImageSizeError(f"more PNG planes than the {len(mapping)} that are mapped")
        if not mapping and len(frames) * _PLANES_PER_PNG >= channels:
            break
    planes = frames[0] if len(frames) == 1 else np.concatenate(frames)
    if not mapping:
        if len(planes) < channels:
            raise ImageSizeError(f"{len(planes)} PNG planes for {channels} declared channels")
        return planes[:channels]
    if len(planes) < len(mapping):
        # A frame that a stack has not seen yet is one black PNG, however many channels it has.
        # Those frames come first, so the planes that are missing belong at the front.
        missing = np.zeros((len(mapping) - len(planes), height, width), np.uint8)
        planes = np.concatenate([missing, planes])
    return _apply_mapping(planes, channels, mapping)


def _apply_mapping(planes: NDArray[np.uint8], channels: int, mapping: Sequence[int]) -> Array:
    sources = [[i for i, to in enumerate(mapping) if to == channel] for channel in range(channels)]
    if not all(sources) or max(mapping) >= channels:
        raise ImageSizeError(f"channel mapping {list(mapping)} for {channels} declared channels")
    if all(len(source) == 1 for source in sources):
        return planes[[source[0] for source in sources]]
    return np.stack([planes[source].mean(axis=0, dtype=np.float32) for source in sources])


def _split_pngs(data: bytes) -> Iterator[bytes]:
    """Files follow each other with no length, and pixel data may hold a signature by chance."""
    start = 0
    while start < len(data) or start == 0:
        if not data.startswith(_PNG_SIGNATURE, start):
            raise ImageError(f"no PNG signature at byte {start} of {len(data)}")
        end, kind = start + len(_PNG_SIGNATURE), b""
        while kind != b"IEND":
            if end + _CHUNK_HEADER.size > len(data):
                raise ImageError(f"a PNG that is cut short at byte {len(data)}")
            length, kind = _CHUNK_HEADER.unpack_from(data, end)
            end += _CHUNK_HEADER.size + length + _CHUNK_CRC_SIZE
        yield data[start:end]
        start = end


def _read_planes(png: bytes, height: int, width: int) -> NDArray[np.uint8]:
    # Imported here so that workers without cameras do not pay for Pillow's memory.
    from PIL.PngImagePlugin import PngImageFile

    try:
        image = PngImageFile(io.BytesIO(png))
        if image.size == (width, height):  # Checked before any pixel is inflated.
            pixels = np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
            return pixels.transpose(2, 0, 1)
    except (OSError, SyntaxError, ValueError, EOFError, struct.error) as error:
        raise ImageError(f"a damaged PNG ({error})") from error
    hint = " (a Grid Sensor must be square)" if image.size == (height, width) else ""
    raise ImageSizeError(
        f"a PNG {image.width} wide and {image.height} high, not {width} by {height}{hint}"
    )
