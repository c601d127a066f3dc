"""What a run that is resumed or played has on disk."""

from __future__ import annotations

import dataclasses
import logging
from pathlib import Path
from typing import Any

from simherd.files import LATEST, LOG_FOLDER, STATUS_FILE
from simherd.guarded_read import UnreadableFile, read_json_object
from simherd.training.checkpoint_format import Checkpoint
from simherd.training.checkpoints import CheckpointFolder, Saved
from simherd.training.results import RunFolder, behaviors_with_checkpoints

_HIGHEST_RATING = 100_000

_log = logging.getLogger(__name__)


def read_saved(folder: RunFolder, at_or_before: int | None) -> dict[str, Saved]:
    """By behavior."""
    found = {}
    for name in behaviors_with_checkpoints(folder.path) if folder.resumes else []:
        if saved := CheckpointFolder(folder.path, name).load(at_or_before):
            found[saved.checkpoint.behavior] = saved
        else:
            _log.warning(
                "%s has .pt files, but none under a checkpoint's name. To continue from one, copy "
                "it to %s.",
                folder.path / name,
                LATEST,
            )
    return with_their_status(folder.path, found)


def with_their_status(run: Path, saved: dict[str, Saved]) -> dict[str, Saved]:
    """Adds lessons and ratings to the checkpoints of mlagents-learn, which keeps those apart."""
    imported = {name: each for name, each in saved.items() if each.checkpoint.is_imported}
    status = _their_status(run / LOG_FOLDER / STATUS_FILE, list(imported)) if imported else {}
    return saved | {
        name: Saved(_completed(checkpoint, status), path)
        for name, (checkpoint, path) in imported.items()
    }


def newest(saved: dict[str, Saved]) -> Checkpoint | None:
    """It has the last word on what belongs to the whole run, such as lessons."""
    return max((each for each, _ in saved.values()), key=lambda c: c.saved_at, default=None)


def _their_status(path: Path, behaviors: list[str]) -> dict[str, dict[str, Any]]:
    try:
        status = {key: own for key, own in read_json_object(path).items() if isinstance(own, dict)}
    except FileNotFoundError:
        status = {}
    except UnreadableFile as error:
        _log.warning("%s is damaged (%s), so no lesson or ELO carries over.", path, error)
        return {}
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
    lessons = {name: n for name, n in numbers.items() if type(n) is int and n >= 0}
    if lessons and recorded not in (None, checkpoint.step):
        _log.warning(
            "The lessons on record are those of step %s, but %s continues from step %d. "
            "--lesson NAME=N sets a lesson.",
            *(recorded, checkpoint.behavior, checkpoint.step),
        )
    elo = own.get("elo")
    is_rating = isinstance(elo, int | float) and abs(elo) < _HIGHEST_RATING
    self_play = {"elo": elo} if is_rating else {}
    return dataclasses.replace(checkpoint, lessons=lessons, self_play=self_play)
