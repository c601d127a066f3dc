"""The folder of a herd's recordings: their names, and which of them are kept."""

from __future__ import annotations

import contextlib
import os
import re
import secrets
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import psutil

FOLDER = "recordings"
SUFFIX = ".rec"
_KEPT_OF_EACH_CAUSE = 10
_LIMITS_IN_ALL = 4
"""Older failures are deleted once all take this many times the limit of one recording."""
_FAILURE = re.compile(rf"failure-([0-9]{{1,9}})-([a-z0-9-]+){re.escape(SUFFIX)}")
_UNFINISHED = re.compile(rf"worker-[0-9]+-([0-9]{{1,9}})-[0-9a-f]+{re.escape(SUFFIX)}")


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


def new_recording_path(folder: Path, worker_id: int) -> Path:
    """Several herds may share a folder, and a killed trainer leaves its files there."""
    return folder / f"worker-{worker_id}-{os.getpid()}-{secrets.token_hex(3)}{SUFFIX}"


def delete_older_unfinished(folder: Path, worker_id: int) -> None:
    """Of what killed trainers have left of this worker, keeps only the newest."""
    found = (
        (_UNFINISHED.fullmatch(path.name), path) for path in folder.glob(f"worker-{worker_id}-*")
    )
    left = [path for name, path in found if name and not psutil.pid_exists(int(name[1]))]
    for path in sorted(left, key=os.path.getmtime)[:-1]:
        path.unlink()
        latest_steps_path(path).unlink(missing_ok=True)
