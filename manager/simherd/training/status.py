"""run_logs/training_status.json: ML-Agents' record of checkpoints, and why the run ended."""

from __future__ import annotations

import importlib.metadata
import json
import logging
import time
from pathlib import Path
from typing import Any

from simherd.cause import Cause
from simherd.files import STATUS_FILE, set_aside, write_atomically
from simherd.version import __version__

_log = logging.getLogger(__name__)


class TrainingStatus:
    """Nothing that a resume depends on is kept here: that is all in the checkpoints."""

    def __init__(self, log_dir: Path) -> None:
        self._path = log_dir / STATUS_FILE
        self._data = self._read()
        self._data["metadata"] = {
            "stats_format_version": "0.3.0",
            "simherd_version": __version__,
            "torch_version": _torch_version(),
            "ended": None,
        }

    def section(self, name: str) -> dict[str, Any]:
        """A behavior's or a parameter's entry, to change in place before `write`."""
        section: dict[str, Any] = self._data.setdefault(name, {})
        return section

    def latest_checkpoints(self) -> list[dict[str, Any]]:
        return [s["latest_checkpoint"] for s in self._data.values() if "latest_checkpoint" in s]

    def record_end(self, reason: str, cause: Cause | None = None) -> None:
        ended = {"reason": reason, "time": time.time(), "cause": cause and cause.to_dict()}
        self._data["metadata"]["ended"] = ended
        try:
            self.write()
        except OSError as error:  # It must not hide the reason that it was to record.
            _log.debug("Cannot write %s: %s", self._path, error)

    def write(self) -> None:
        write_atomically(self._path, json.dumps(self._data, indent=4).encode())

    def _read(self) -> dict[str, dict[str, Any]]:
        try:
            data = json.loads(self._path.read_bytes())
        except FileNotFoundError:
            return {}
        except ValueError:
            data = None
        if isinstance(data, dict) and all(isinstance(entry, dict) for entry in data.values()):
            return data
        _log.warning(
            "%s is damaged, and is kept as %s. Checkpoints that it listed will not be pruned.",
            *(self._path, set_aside(self._path).name),
        )
        return {}


def _torch_version() -> str | None:
    """Without importing it: the guardian records the end of a run that torch has killed."""
    try:
        return importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        return None
