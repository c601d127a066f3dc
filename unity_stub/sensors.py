"""What agents can sense."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

Reading = NDArray[Any]


@dataclass(frozen=True)
class Vector:
    """Reads `size` floats. With `stack`, that many readings are sent, oldest first."""

    name: str
    size: int
    stack: int = 1
    goal: bool = False


@dataclass(frozen=True)
class Entities:
    """Reads up to `capacity` rows of `features` floats; the rest are sent as zeros."""

    name: str
    capacity: int
    features: int
    stack = 1
    goal = False


@dataclass(frozen=True)
class Image:
    """Reads uint8 planes by rows by columns. A grayscale image (1 channel) reads RGB planes."""

    name: str
    channels: int
    height: int
    width: int
    png: bool = True
    stack: int = 1
    goal: bool = False
    rendered: bool = True


Sensor = Vector | Entities | Image
