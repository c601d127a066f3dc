"""run_logs/progress.json, from which `simherd status` shows a run in another terminal."""

from __future__ import annotations

import contextlib
import json
import time
from collections import deque
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ConfigDict, TypeAdapter, ValidationError

from simherd.files import PROGRESS_FILE, write_atomically
from simherd.guarded_read import UnreadableFile, read_json_object
from simherd.reporting.progress import Progress

_FORMAT_VERSION = 1
_SNAPSHOTS_FOR_A_RATE = 30
_LARGEST_NUMBER = 10**30


class Snapshot(NamedTuple):
    """A run's progress, and when it was so."""

    time: float
    progress: Progress


class ProgressFile:
    """Writes the latest snapshot, and an earlier one from which to tell speeds."""

    def __init__(self, log_dir: Path) -> None:
        self._path = log_dir / PROGRESS_FILE
        self._snapshots: deque[dict[str, Any]] = deque(maxlen=_SNAPSHOTS_FOR_A_RATE)

    def write(self, progress: Progress) -> None:
        plain = progress._asdict() | {
            "behaviors": [each._asdict() for each in progress.behaviors],
            "workers": [each._asdict() for each in progress.workers],
            "seconds_left": min(progress.seconds_left, _LARGEST_NUMBER),
        }
        self._snapshots.append({"time": time.time(), "progress": plain})
        both = [self._snapshots[0], self._snapshots[-1]]
        content = json.dumps({"format_version": _FORMAT_VERSION, "snapshots": both})
        with contextlib.suppress(OSError):  # Saving a checkpoint tells of a full disk.
            write_atomically(self._path, content.encode(), is_durable=False)


def read_snapshots(log_dir: Path) -> list[Snapshot]:
    """Oldest first. Raises `FileNotFoundError` or `UnreadableFile`."""
    content = read_json_object(log_dir / PROGRESS_FILE)
    if content.get("format_version") != _FORMAT_VERSION:
        raise UnreadableFile("it is damaged, or from a newer simherd")
    adapter = TypeAdapter(list[Snapshot], config=ConfigDict(allow_inf_nan=False))
    try:
        return adapter.validate_python(_bounded(content.get("snapshots")))
    except (ValidationError, RecursionError):
        raise UnreadableFile("it is damaged") from None


def _bounded(value: Any) -> Any:
    """A huge integer would overflow where a speed is worked out."""
    if isinstance(value, dict):
        return {key: _bounded(each) for key, each in value.items()}
    if isinstance(value, list):
        return [*map(_bounded, value)]
    is_huge = isinstance(value, int | float) and abs(value) > _LARGEST_NUMBER
    return _LARGEST_NUMBER if is_huge else value
