"""What a run's folder says of its progress, and whether a trainer still holds it."""

from __future__ import annotations

import contextlib
import functools
import logging
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from simherd.checkpoints.results import is_locked
from simherd.files import LOG_FOLDER, PROGRESS_FILE, STATUS_FILE
from simherd.guarded_read import UnreadableFile, read_json_object
from simherd.reporting.progress import BehaviorProgress, Progress
from simherd.reporting.progress_file import Snapshot, read_snapshots

_SILENCE_OF_A_DEAD_RUN_S = 120.0
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunState:
    """A run at this moment. It has at least one snapshot."""

    path: Path
    is_running: bool
    has_stepped: bool
    """Since its latest start or resume."""
    snapshots: list[Snapshot]
    ended: str | None
    cause: dict[str, Any] | None

    @property
    def shown(self) -> Progress:
        """The latest progress. A run that is over has no workers, and trains nothing."""
        progress = self.snapshots[-1].progress
        if self.is_running:
            return progress
        behaviors = [each._replace(is_training=False) for each in progress.behaviors]
        return progress._replace(behaviors=behaviors, workers=[])

    def to_dict(self) -> dict[str, Any]:
        progress = self.shown
        return {
            "running": self.is_running,
            "ended": self.ended,
            "cause": self.cause,
            "updated_at": self.snapshots[-1].time or None,
            "behaviors": {each.name: each._asdict() for each in progress.behaviors},
            "workers": [each._asdict() for each in progress.workers],
            "lessons": progress.lessons,
            "latest_failure": progress.latest_failure,
            "findings": progress.findings,
        }


def read_state(run: Path) -> RunState:
    is_running = is_locked(run)  # First: a run writes its end before it lets go.
    status: dict[str, Any] = {}
    with contextlib.suppress(FileNotFoundError, UnreadableFile):
        status = read_json_object(run / LOG_FOLDER / STATUS_FILE)
    snapshots = []
    try:
        snapshots = read_snapshots(run / LOG_FOLDER)
    except UnreadableFile as error:
        _warn_once(f"{run / LOG_FOLDER / PROGRESS_FILE} is left out: {error}.")
    except FileNotFoundError:
        pass
    has_stepped = bool(snapshots and snapshots[-1].progress.behaviors)
    if not has_stepped:
        when, progress = snapshots[-1] if snapshots else (0.0, Progress([], [], {}, None))
        snapshots = [Snapshot(when, progress._replace(behaviors=_saved_behaviors(status)))]
    ended, cause = _recorded_end(status)
    if is_running is None:
        is_running = not ended and time.time() - snapshots[-1].time < _SILENCE_OF_A_DEAD_RUN_S
    if is_running:
        ended = cause = None
    return RunState(run, is_running, has_stepped, snapshots, ended, cause)


def _recorded_end(status: dict[str, Any]) -> tuple[str | None, dict[str, Any] | None]:
    match status:
        case {"metadata": {"ended": {"reason": str(reason), "cause": dict(cause)}}}:
            return reason, {key: each for key, each in cause.items() if isinstance(each, str | int)}
        case {"metadata": {"ended": {"reason": str(reason)}}}:
            return reason, None
        case {"metadata": {"mlagents_version": _}}:  # It writes this file only as it ends.
            return "the end of mlagents-learn", None
    return None, None


@functools.cache
def _warn_once(text: str) -> None:
    _log.warning("%s", text)


def _saved_behaviors(status: dict[str, Any]) -> list[BehaviorProgress]:
    """For a run with no progress file. A max_steps of 0 says that it is not known."""
    behaviors = []
    for name, section in status.items():
        match section:
            case {"latest_checkpoint": {"steps": int(step)}} | {
                "final_checkpoint": {"steps": int(step)}
            }:
                behaviors.append(BehaviorProgress(name, step, 0, None, None, False))
    return behaviors
