"""Finding a player's executable, and the arguments that it is started with."""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from simherd.diagnosis.evidence import KnownFailure

PORT_FLAG = "--mlagents-port"
_SUFFIXES = (".app", ".exe", ".x86_64", ".x86")
_NEARBY_SHOWN = 5


def find_player(path: str | os.PathLike[str], platform: str = sys.platform) -> Path:
    """The executable for a build path, which may have any system's extension or none."""
    given = Path(os.path.abspath(os.path.expanduser(path)))
    base = given.with_suffix("") if given.suffix.lower() in _SUFFIXES else given
    tried = list(dict.fromkeys(_candidates(given, base, platform)))
    for candidate in tried:
        if os.path.isfile(candidate):
            return candidate

    fix = None
    if nearby := _builds_near(given):
        fix = f"Give the path of the player's executable. Nearby: {', '.join(map(str, nearby))}"
    what = "is a folder with no player for this system" if os.path.isdir(given) else "is no player"
    raise KnownFailure("exe-not-found", f"{path} {what}. Tried: {', '.join(map(str, tried))}", fix)


def _candidates(given: Path, base: Path, platform: str) -> Iterator[Path]:
    def extended(suffix: str) -> Path:
        return Path(f"{base}{suffix}")

    if platform == "win32":
        yield extended(".exe")
        yield from (exe for exe in _listing(base) if _is_windows_player(exe))
    elif platform == "darwin":
        programs = extended(".app") / "Contents" / "MacOS"
        yield programs / base.name
        yield from (file for file in _listing(programs) if not file.name.startswith("."))
    else:
        if given.suffix == ".x86":
            yield given
        yield extended(".x86_64")
        yield extended(".x86")
    yield base
    yield given  # A wrapper script, or another system's build, which is then named as such.


def _is_windows_player(path: Path) -> bool:
    return path.suffix.lower() == ".exe" and not path.name.startswith("UnityCrashHandler")


def _builds_near(given: Path) -> list[Path]:
    folder = next(place for place in (given, *given.parents) if os.path.isdir(place))
    near = _listing(folder)
    near += [inner for entry in near[:200] for inner in _listing(entry)[:200]]
    return [path for path in near if _looks_like_build(path)][:_NEARBY_SHOWN]


def _looks_like_build(path: Path) -> bool:
    if path.suffix.lower() in _SUFFIXES:
        return not path.name.startswith("UnityCrashHandler")
    return not path.suffix and os.path.isdir(f"{path}_Data")


def _listing(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []


def player_arguments(port: int, no_graphics: bool, log: Path, extra: Sequence[str]) -> list[str]:
    return [
        *(["-nographics", "-batchmode"] if no_graphics else []),
        PORT_FLAG,
        str(port),
        *([] if has_flag(extra, "-logfile") else ["-logFile", str(log)]),
        *extra,
    ]


def has_flag(arguments: Sequence[str], flag: str) -> bool:
    return any(argument.lower() == flag for argument in arguments)


def users_log_file(arguments: Sequence[str]) -> Path | None:
    """The file that the user's own `-logFile` names, if it names one."""
    for flag, value in itertools.pairwise(arguments):
        if flag.lower() == "-logfile" and not value.startswith("-"):
            return Path(value).absolute()
    return None
