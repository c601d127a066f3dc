"""Before a behavior trains, the files that it does not continue from move out of its way."""

from __future__ import annotations

import logging
import os
from pathlib import Path

from simherd.files import first_free_path
from simherd.guarded_read import UnreadableFile
from simherd.training.checkpoint_format import Checkpoint
from simherd.training.checkpoints import CheckpointFolder, Saved
from simherd.training.model_file import fits_package, step_of_model

_log = logging.getLogger(__name__)


def move_aside_all_but_ancestors(
    files: CheckpointFolder, saved: Saved | None, first: Checkpoint
) -> Checkpoint | None:
    """Whatever stays may be replaced by training on. Returns the best checkpoint, if that stays.

    `first` is the state that training starts with, and `saved` what it was read from.
    """
    reached = saved.checkpoint.step if saved else -1
    others = [path for path, step in files.numbered_files().items() if step > reached]
    kept = {saved.path: saved.checkpoint} if saved else {}
    for path in (files.latest, files.previous, files.best):
        if ancestor := kept.get(path) or _ancestor(files, path, reached):
            kept[path] = ancestor
        else:
            others.append(path)

    best = kept.get(files.best)
    is_of_best = best and step_of_model(files.best_model, first.behavior) == best.step
    if not (is_of_best and fits_package(files.best_model, first.package)):
        others.append(files.best_model)
    step = step_of_model(files.model_path, first.behavior)
    # A model of mlagents-learn names no step, but then the whole run has been copied.
    is_copied = saved and saved.checkpoint.is_imported and saved.path == files.latest
    if not is_copied and (step is None or step > reached):
        others.append(files.model_path)
    if not saved:
        others.append(files.replay_buffer)

    if others := [path for path in others if os.path.lexists(path)]:
        listed = ", ".join(sorted(path.name for path in others)[:8]) + ", ..." * (len(others) > 8)
        _log.log(
            logging.INFO if saved else logging.WARNING,
            "%s trains on from step %d. What it does not continue from is kept in %s: %s.",
            first.behavior,
            first.step,
            move_aside(files, others),
            listed,
        )
    return best


def _ancestor(files: CheckpointFolder, path: Path, reached: int) -> Checkpoint | None:
    try:
        checkpoint = files.read(path).checkpoint
    except FileNotFoundError:
        return None
    except UnreadableFile as error:
        if path != files.latest:  # Looking for a checkpoint to resume has said that.
            _log.warning("%s is damaged (%s).", path, error)
        return None
    return checkpoint if checkpoint.step <= reached else None


def move_aside(files: CheckpointFolder, paths: list[Path]) -> Path:
    """Returns the new folder that has those of the files which exist."""
    aside = first_free_path(files.path, "abandoned-")
    aside.mkdir(parents=True)
    for path in filter(os.path.lexists, paths):
        path.rename(aside / path.name)
    return aside
