"""What a run that is resumed or played has on disk."""

from __future__ import annotations

import dataclasses
import json
import logging
from pathlib import Path
from typing import Any

from simherd.files import LOG_FOLDER, STATUS_FILE
from simherd.training.checkpoint_format import Checkpoint
from simherd.training.checkpoints import CheckpointFolder
from simherd.training.results import RunFolder, behaviors_with_checkpoints

Saved = tuple[Checkpoint, Path]

_log = logging.getLogger(__name__)


def read_saved(folder: RunFolder, at_or_before: int | None) -> dict[str, Saved]:
    """By the name of the behavior's folder."""
    names = behaviors_with_checkpoints(folder.path) if folder.resumes else []
    found = {name: CheckpointFolder(folder.path, name).load(at_or_before) for name in names}
    return with_their_status(folder.path, {name: each for name, each in found.items() if each})


def with_their_status(run: Path, saved: dict[str, Saved]) -> dict[str, Saved]:
    """Adds lessons and ratings to the checkpoints of mlagents-learn, which keeps those apart."""
    imported = {name: each for name, each in saved.items() if each[0].is_imported}
    status = _their_status(run / LOG_FOLDER / STATUS_FILE, list(imported)) if imported else {}
    return saved | {name: (_completed(each, status), p) for name, (each, p) in imported.items()}


def newest(saved: dict[str, Saved]) -> Checkpoint | None:
    """It has the last word on what belongs to the whole run, such as lessons."""
    return max((each for each, _ in saved.values()), key=lambda c: c.saved_at, default=None)


def _their_status(path: Path, behaviors: list[str]) -> dict[str, dict[str, Any]]:
    try:
        status = {key: dict(value) for key, value in json.loads(path.read_bytes()).items()}
    except (OSError, ValueError, TypeError, AttributeError):
        status = {}
    if not any(behavior in status for behavior in behaviors):
        _log.warning(
            "mlagents-learn's %s is missing, as it writes that only on a clean exit. Weights and "
            "step carry over, but no lesson or ELO does. --lesson NAME=N sets a lesson.",
            path,
        )
    return status


def _completed(checkpoint: Checkpoint, status: dict[str, dict[str, Any]]) -> Checkpoint:
    own = status.get(checkpoint.behavior, {})
    final = own.get("final_checkpoint")
    recorded = final.get("steps") if isinstance(final, dict) else None
    numbers = {name: section.get("lesson_num") for name, section in status.items()}
    lessons = {name: number for name, number in numbers.items() if isinstance(number, int)}
    if lessons and recorded not in (None, checkpoint.step):
        _log.warning(
            "The lessons on record are those of step %s, but %s continues from step %d. "
            "--lesson NAME=N sets a lesson.",
            *(recorded, checkpoint.behavior, checkpoint.step),
        )
    self_play = {"elo": own["elo"]} if isinstance(own.get("elo"), int | float) else {}
    return dataclasses.replace(checkpoint, lessons=lessons, self_play=self_play)
