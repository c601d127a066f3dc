"""What a release of the Unity package puts on the wire."""

import re
from dataclasses import dataclass

Number = tuple[int, int, int]

_COMMUNICATOR_SINCE_PACKAGE: list[tuple[Number, str]] = [
    ((1, 9, 0), "1.5.0"),
    ((1, 8, 0), "1.4.0"),
    ((1, 7, 0), "1.3.0"),
    ((1, 5, 0), "1.2.0"),
    ((1, 4, 0), "1.1.0"),
    ((0, 0, 0), "1.0.0"),
]


def _number(version: str, otherwise: Number) -> Number:
    match = re.match(r"(\d+)\.(\d+)(?:\.(\d+))?", version)
    return (int(match[1]), int(match[2]), int(match[3] or 0)) if match else otherwise


@dataclass(frozen=True)
class Release:
    """The package and communicator versions that the stub claims to have.

    A version that cannot be parsed is sent as given, and behaves as that of package 3.0.0.
    """

    package: str
    communication: str
    package_number: Number
    communication_number: Number

    @classmethod
    def claim(cls, package: str, communication: str | None = None) -> "Release":
        """The release of `package`, with its own communicator unless another is named."""
        number = _number(package, otherwise=(3, 0, 0))
        if communication is None:
            communication = next(v for since, v in _COMMUNICATOR_SINCE_PACKAGE if number >= since)
        return cls(package, communication, number, _number(communication, otherwise=(1, 5, 0)))

    def has_communicator(self, minor: int) -> bool:
        """Whether the communicator is 1.`minor` or later."""
        return self.communication_number >= (1, minor, 0)

    @property
    def has_action_spec(self) -> bool:
        return self.has_communicator(3)

    @property
    def has_groups(self) -> bool:
        return self.has_communicator(5)

    @property
    def describes_sensors(self) -> bool:
        """Whether observations carry a name, a type and dimension properties."""
        return self.package_number >= (1, 8, 0)

    @property
    def shapes_are_channels_first(self) -> bool:
        return self.package_number >= (3, 0, 0)

    @property
    def floats_are_channels_first(self) -> bool:
        """From 3.0 to 4.0.0 the floats of an image contradict its shape."""
        return self.package_number >= (4, 0, 1)

    @property
    def fills_empty_stacked_frames(self) -> bool:
        """Before 4.1.0, a stacked frame not yet seen is one black PNG, whatever its channels."""
        return self.package_number >= (4, 1, 0)
