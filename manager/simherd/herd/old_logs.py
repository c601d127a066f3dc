"""Keeps the logs of simulators that have ended, within a bound on the disk that they take."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

_KEPT_FIRST = 3
_FEWEST_LATEST, _MOST_LATEST = 3, 30
_MOST_LATEST_BYTES = 32 << 20


def archive_log(path: Path) -> Path:
    """Renames `name.log` to the next `name.N.log`, and returns where the content now is.

    The first and the latest logs of that name stay, and those between them are deleted. A number
    is never used again, so an old report cannot point to another simulator's log.
    """
    try:
        older = _numbered_logs(path)
        target = path.with_name(f"{path.stem}.{max(older, default=0) + 1}{path.suffix}")
        path.rename(target)
    except OSError:
        return path
    _delete_oldest([*(older[number] for number in sorted(older)), target][_KEPT_FIRST:])
    return target


def _numbered_logs(path: Path) -> dict[int, Path]:
    pattern = re.compile(rf"{re.escape(path.stem)}\.([0-9]+){re.escape(path.suffix)}")
    matches = filter(None, map(pattern.fullmatch, os.listdir(path.parent)))
    return {int(match[1]): path.with_name(match[0]) for match in matches}


def _delete_oldest(logs: list[Path]) -> None:
    size = 0
    for count, log in enumerate(reversed(logs), 1):
        with contextlib.suppress(OSError):
            size += log.stat().st_size
            if count > _MOST_LATEST or (count > _FEWEST_LATEST and size > _MOST_LATEST_BYTES):
                log.unlink()
