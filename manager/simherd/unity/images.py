"""Images as Unity's packages lay them out, turned into channels-first arrays."""

from __future__ import annotations

import io
import reprlib
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from simherd.specs import Array
from simherd.unity.versions import parse_release

FloatOrder = Literal["auto", "hwc", "chw"]

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_INTEGER_SIZE = _KIND_SIZE = 4
_PLANES_PER_PNG = 3
_MOST_DECODED_VALUES = 1 << 26
"""Per observation: 4096 by 4096 with 4 planes. A few bytes of PNG can claim far more."""


class ImageError(ValueError):
    """The bytes are not the PNG data that they claim to be."""


class ImageSizeError(ImageError):
    """The PNG data is valid, but does not have the declared shape."""


@dataclass(frozen=True)
class ImageLayout:
    """Says how a Unity package lays out images. This changed under one communicator version."""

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


def may_have_float_images(observations: Sequence[Array]) -> bool:
    """Whether a batch has an image of several channels that may have come uncompressed."""
    return any(v.ndim == 4 and v.shape[1] > 1 and v.dtype.kind == "f" for v in observations)


def forced_order_warning(
    package: str | None, order: FloatOrder, observations: Sequence[Array]
) -> str | None:
    """Returns a warning if --float-image-order shows a policy other pixels than Unity would."""
    forced, usual = (ImageLayout.of_package(package or "", each) for each in (order, "auto"))
    if not package or forced == usual or not usual.shape_is_channels_first:
        return None
    if not may_have_float_images(observations):
        return None
    return (
        f"Package {package} is not known to write uncompressed images in the order {order}. Unless "
        "this build does, --float-image-order scrambles them. Unity gives a model the true "
        "pixels, so it would act differently there."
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
    needed_planes = max(len(mapping), channels)
    if needed_planes * height * width > _MOST_DECODED_VALUES:
        raise ImageError(
            f"{needed_planes} PNG planes of {width} by {height}, above the limit of "
            f"{_MOST_DECODED_VALUES} values"
        )
    frames = []
    for png in _split_pngs(data):
        frames.append(_read_planes(png, height, width))
        if mapping and (len(frames) - 1) * _PLANES_PER_PNG >= len(mapping):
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
        if frames[0].any():
            raise ImageSizeError(f"{len(planes)} PNG planes where {len(mapping)} are mapped")
        missing = np.zeros((len(mapping) - len(planes), height, width), np.uint8)
        planes = np.concatenate([missing, planes])
    return _apply_mapping(planes, channels, mapping)


def _apply_mapping(planes: NDArray[np.uint8], channels: int, mapping: Sequence[int]) -> Array:
    by_channel: dict[int, list[int]] = {}
    for plane, channel in enumerate(mapping):
        if channel >= 0:
            by_channel.setdefault(channel, []).append(plane)
    if not by_channel or not len(by_channel) == max(by_channel) + 1 == channels:
        raise ImageSizeError(
            f"channel mapping {reprlib.repr(list(mapping))} for {channels} declared channels"
        )
    sources = [by_channel[channel] for channel in range(channels)]
    if all(len(source) == 1 for source in sources):
        return planes[[source[0] for source in sources]]
    return np.stack([planes[source].mean(axis=0, dtype=np.float32) for source in sources])


def _split_pngs(data: bytes) -> Iterator[bytes]:
    """Splits joined PNG files by their chunks, as pixel data may hold a signature by chance."""
    start = 0
    while start < len(data) or start == 0:
        if not data.startswith(_PNG_SIGNATURE, start):
            raise ImageError(f"no PNG signature at byte {start} of {len(data)}")
        end, kind = start + len(_PNG_SIGNATURE), b""
        while kind != b"IEND":
            kind, end = _pass_chunk(data, end)
        yield data[start:end]
        start = end


def _pass_chunk(data: bytes, start: int) -> tuple[bytes, int]:
    """Returns a chunk's kind and its end. Verifies its checksum, which Pillow skips for pixels."""
    checked = start + _INTEGER_SIZE
    checksum = checked + _KIND_SIZE + int.from_bytes(data[start:checked], "big")
    end = checksum + _INTEGER_SIZE
    if end > len(data):
        raise ImageError(f"a PNG that is cut short at byte {len(data)}")
    if zlib.crc32(memoryview(data)[checked:checksum]) != int.from_bytes(data[checksum:end], "big"):
        raise ImageError(f"a damaged PNG (wrong checksum in the chunk at byte {start})")
    return data[checked : checked + _KIND_SIZE], end


def _read_planes(png: bytes, height: int, width: int) -> NDArray[np.uint8]:
    # Imported here so that workers without cameras do not pay for Pillow's memory.
    from PIL.PngImagePlugin import PngImageFile

    try:
        image = PngImageFile(io.BytesIO(png))
        if image.size == (width, height):  # Checked before any pixel is inflated.
            if image.mode.startswith("I"):  # 16-bit gray, which `convert` would clip to white.
                return np.stack([(np.asarray(image) >> 8).astype(np.uint8)] * _PLANES_PER_PNG)
            pixels = np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
            return pixels.transpose(2, 0, 1)
    except MemoryError:
        raise
    except Exception as error:  # On damage, Pillow's chunk readers fail in any way at all.
        raise ImageError(f"a damaged PNG ({error})") from error
    hint = " (a Grid Sensor must be square)" if image.size == (height, width) else ""
    raise ImageSizeError(
        f"a PNG {image.width} wide and {image.height} high, not {width} by {height}{hint}"
    )
