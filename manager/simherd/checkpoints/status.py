"""run_logs/training_status.json: ML-Agents' record of checkpoints, and why the run ended."""

from __future__ import annotations

import importlib.metadata
import json
import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from simherd.cause import Cause
from simherd.files import STATUS_FILE, set_aside, write_atomically
from simherd.guarded_read import UnreadableFile, read_json_object
from simherd.version import __version__

_log = logging.getLogger("simherd.training.status")


class TrainingStatus:
    """Reads and writes a run's status file. A resume depends on nothing that is kept here."""

    def __init__(self, log_dir: Path) -> None:
        self._path = log_dir / STATUS_FILE
        self._has_warned = False
        self._data = self._read()
        self._data["metadata"] = {
            "stats_format_version": "0.3.0",
            "simherd_version": __version__,
            "torch_version": _torch_version(),
            "ended": None,
        }

    def section(self, name: str) -> dict[str, Any]:
        """Returns a behavior's or a parameter's entry, to change in place before `write`."""
        section: dict[str, Any] = self._data.setdefault(name, {})
        return section

    def latest_checkpoints(self) -> Iterator[tuple[Path, int]]:
        """Yields the recorded path and step of each behavior's latest checkpoint."""
        for section in self._data.values():
            match section:
                case {"latest_checkpoint": {"file_path": str(path), "steps": int(step)}}:
                    yield Path(path), step

    def record_end(self, reason: str, cause: Cause | None = None) -> None:
        ended = {"reason": reason, "time": time.time(), "cause": cause and cause.to_dict()}
        self._data["metadata"]["ended"] = ended
        self._has_warned = True  # A warning must not hide the reason that it was to record.
        self.write()

    def write(self) -> None:
        """Writes the file. A failure only warns, so that it cannot cost a checkpoint."""
        try:
            self._path.parent.mkdir(exist_ok=True)
            write_atomically(self._path, json.dumps(self._data, indent=4).encode())
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                _log.warning("Cannot write %s: %s.", self._path, error.strerror)

    def _read(self) -> dict[str, dict[str, Any]]:
        try:
            data = read_json_object(self._path)
            if not all(isinstance(entry, dict) and _is_shallow(entry) for entry in data.values()):
                raise UnreadableFile("it is no record of a run")
        except FileNotFoundError:
            return {}
        except UnreadableFile as error:
            _log.warning(
                "%s is damaged (%s), and is kept as %s. Checkpoints that it listed will not be "
                "pruned.",
                self._path,
                error,
                set_aside(self._path).name,
            )
            return {}
        return data


def _is_shallow(value: object, levels: int = 8) -> bool:
    """Limits the nesting, which could fail when it is written again or swell with indentation."""
    if not isinstance(value, dict | list):
        return True
    inner = value.values() if isinstance(value, dict) else value
    return levels > 0 and all(_is_shallow(each, levels - 1) for each in inner)


def _torch_version() -> str | None:
    """Avoids importing torch, since the guardian records the end of a run that torch has killed."""
    try:
        return importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        return None
