"""What agents can sense."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

Reading = NDArray[Any]


@dataclass(frozen=True)
class Vector:
    """A sensor of `size` floats. With `stack`, that many readings are sent, oldest first."""

    name: str
    size: int
    stack: int = 1
    goal: bool = False


@dataclass(frozen=True)
class Entities:
    """A buffer sensor of up to `capacity` rows of `features` floats. Unused rows are zeros."""

    name: str
    capacity: int
    features: int
    stack = 1
    goal = False


@dataclass(frozen=True)
class Image:
    """A camera or grid sensor of uint8 planes. One with a single channel reads RGB planes."""

    name: str
    channels: int
    height: int
    width: int
    png: bool = True
    stack: int = 1
    goal: bool = False
    rendered: bool = True


Sensor = Vector | Entities | Image
