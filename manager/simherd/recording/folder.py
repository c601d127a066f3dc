"""The folder of a herd's recordings: their names, and which of them are kept."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

FOLDER = "recordings"
SUFFIX = ".rec"
_KEPT_OF_EACH_CAUSE = 10
_LIMITS_IN_ALL = 4
"""Older failures are deleted once all take this many times the limit of one recording."""
_FAILURE = re.compile(rf"failure-([0-9]{{1,9}})-([a-z0-9-]+){re.escape(SUFFIX)}")


class KeptFailure(NamedTuple):
    """The recording of one failure. They are numbered from 1 as they happen."""

    number: int
    code: str
    path: Path


def latest_steps_path(recording: Path) -> Path:
    """The file beside a running simulator's recording that has its last steps in full."""
    return recording.with_suffix(".latest")


def kept_failures(folder: Path) -> list[KeptFailure]:
    """Oldest first."""
    found = ((_FAILURE.fullmatch(path.name), path) for path in folder.glob("failure-*"))
    return sorted(KeptFailure(int(name[1]), name[2], path) for name, path in found if name)


def next_failure_path(folder: Path, code: str) -> Path:
    number = max((each.number for each in kept_failures(folder)), default=0) + 1
    return folder / f"failure-{number}-{code}{SUFFIX}"


def delete_older_failures(folder: Path, limit: int) -> None:
    """The latest of each cause always stays."""
    newer: Counter[str] = Counter()
    size = 0
    for _, code, path in reversed(kept_failures(folder)):
        with contextlib.suppress(OSError):
            own = path.stat().st_size
            is_surplus = newer[code] >= _KEPT_OF_EACH_CAUSE or size + own > _LIMITS_IN_ALL * limit
            if newer[code] and is_surplus:
                path.unlink()
            else:
                newer[code] += 1
                size += own


def set_aside_unfinished(recording: Path) -> None:
    """Keeps what a killed trainer has left at this path, in place of what an earlier one left."""
    if recording.exists():
        target = recording.with_name(f"unfinished-{recording.name}")
        recording.replace(target)
        latest_steps_path(target).unlink(missing_ok=True)
        with contextlib.suppress(FileNotFoundError):
            latest_steps_path(recording).replace(latest_steps_path(target))
