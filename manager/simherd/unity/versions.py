"""Which Unity packages and communicators simherd can talk to."""

from __future__ import annotations

import re
from dataclasses import dataclass

from simherd.diagnosis.evidence import KnownFailure
from simherd.version import __version__

Release = tuple[int, int, int]
_OUR_COMMUNICATOR: Release = (1, 5, 0)
COMMUNICATOR_VERSION = ".".join(map(str, _OUR_COMMUNICATOR))
_NEWEST_KNOWN_PACKAGE: Release = (4, 1, 0)
_KNOWN_PACKAGE_SERIES = {
    *((1, minor) for minor in range(10)),
    *((2, minor) for minor in range(4)),
    (3, 0),
    (4, 0),
    (4, 1),
}


def parse_release(version: str) -> Release | None:
    """`3.0.0-exp.1` is (3, 0, 0). None for anything that does not start with dotted numbers."""
    match = re.fullmatch(r"(\d{1,9})\.(\d{1,9})(?:\.(\d{1,9}))?(?:[-+.].*)?", version.strip())
    return (int(match[1]), int(match[2]), int(match[3] or 0)) if match else None


@dataclass(frozen=True)
class Versions:
    """Holds the versions that a player reports in the handshake."""

    communicator: str
    package: str

    @property
    def reads_deprecated_actions(self) -> bool:
        # Packages before 2.0 may read either field; later ones never read the old one.
        communicator, package = parse_release(self.communicator), parse_release(self.package)
        return not (communicator and communicator >= (1, 3, 0) and package and package[0] >= 2)

    def describe(self) -> str:
        return (
            f"Unity package {self.package or '(not given)'}, "
            f"communicator {self.communicator or '(not given)'}; "
            f"simherd {__version__}, communicator {COMMUNICATOR_VERSION}"
        )

    def check(self) -> list[str]:
        """Raises if the two sides cannot work together, and returns any warnings."""
        communicator, package = parse_release(self.communicator), parse_release(self.package)
        if communicator is None or communicator[0] != 1 or (package and package[0] == 0):
            fix = None
            if communicator and communicator[0] > 1:
                fix = (
                    "Upgrade simherd, or install com.unity.ml-agents 2.0 to 4.1 in Unity's "
                    "Package Manager and build again."
                )
            raise KnownFailure(
                "api-version", f"The versions are incompatible: {self.describe()}.", fix
            )

        warnings = []
        if communicator[:2] > _OUR_COMMUNICATOR[:2]:
            warnings.append(
                f"Unity's communicator {self.communicator} is newer than simherd's "
                f"{COMMUNICATOR_VERSION}; whatever it adds is not used."
            )
        if (
            not package
            or package[:2] not in _KNOWN_PACKAGE_SERIES
            or package > _NEWEST_KNOWN_PACKAGE
        ):
            warnings.append(
                f"Unity package {self.package!r} is not a release that simherd knows (1.0 to "
                f"{'.'.join(map(str, _NEWEST_KNOWN_PACKAGE))}). Going on, as its communicator fits."
            )
        elif package[0] == 1:
            warnings.append(
                f"Unity package {self.package} can be trained with, but cannot run the exported "
                ".onnx. Install com.unity.ml-agents 2.0 or later for that."
            )
        return warnings
