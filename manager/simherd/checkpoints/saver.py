"""Writes a behavior's checkpoints, models and replay buffer, without losing earlier work.

Files that training does not continue from are moved aside. If the run's folder cannot be written,
the weights go to a new run somewhere else.
"""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from simherd.algorithms.base import Algorithm
from simherd.checkpoints.behavior_files import (
    BehaviorFiles,
    CheckpointWriter,
    SavedCheckpoint,
    choose_name,
)
from simherd.checkpoints.export import export_model, fits_package, step_of_model
from simherd.checkpoints.format import Checkpoint
from simherd.checkpoints.replay_file import load_replay, save_replay
from simherd.checkpoints.results import RunFolder
from simherd.checkpoints.status import TrainingStatus
from simherd.diagnosis.evidence import KnownFailure
from simherd.files import (
    CONFIGURATION_FILE,
    LOG_FOLDER,
    first_free_path,
    remove_partial_files,
    set_aside,
    write_atomically,
)
from simherd.guarded_read import UnreadableFile
from simherd.settings import RunSettings, dump_yaml

_KEPT_LETTERS_OF_RUN_ID = 40
_log = logging.getLogger("simherd.training.saver")


class Saver:
    """Writes one behavior's files. Weights go first, so that a failing export cannot cost them."""

    def __init__(
        self,
        *,
        run: RunFolder,
        files: BehaviorFiles,
        run_id: str,
        status: TrainingStatus,
        keep_checkpoints: int,
        algorithm: Algorithm,
    ) -> None:
        self._run = run
        self._files = files
        self._run_id = run_id
        self._status = status
        self._keep_checkpoints = keep_checkpoints
        self._algorithm = algorithm
        self._writer = CheckpointWriter(files, status, keep_checkpoints)
        self._has_unread_buffer = False
        self._best_on_disk: Checkpoint | None = None
        self._inherited_best: Checkpoint | None = None

    def for_folder(self, run: RunFolder, name: str, status: TrainingStatus) -> Saver:
        """Returns a saver of the same behavior that writes to another, empty run folder."""
        return Saver(
            run=run,
            files=BehaviorFiles(run.path, name),
            run_id=self._run_id,
            status=status,
            keep_checkpoints=self._keep_checkpoints,
            algorithm=self._algorithm,
        )

    def start(self, first: Checkpoint, saved: SavedCheckpoint | None) -> Checkpoint | None:
        """Prepares the folder for training on from `first`, which was read from `saved` if given.

        Returns the best checkpoint on disk, if it belongs to the history that is continued.
        """
        export_model(first, self._run_id)  # Better to fail now than after hours.
        remove_partial_files(self._files.path)
        best = _move_aside_all_but_ancestors(self._files, saved, first)
        self._best_on_disk = self._inherited_best = best
        section = self._status.section(first.behavior)
        if not best:
            section.pop("best_checkpoint", None)
        if not self._files.model_path.exists():
            section.pop("final_checkpoint", None)
        if saved:
            self._writer.continue_from(saved, first)
            if self._algorithm.saves_replay:
                self._has_unread_buffer = not load_replay(self._algorithm, self._files.path)
        return best

    def write_latest(self, checkpoint: Checkpoint, best: Checkpoint | None) -> None:
        """Writes checkpoint.pt, and the `best` checkpoint if that has changed."""
        self._run.require_in_place()
        self._writer.write_latest(checkpoint)
        self._write_best(best, checkpoint.package)

    def write_numbered(
        self, checkpoint: Checkpoint, best: Checkpoint | None, *, reward: float | None, final: bool
    ) -> None:
        """Also writes a numbered checkpoint, its model and any replay buffer.

        A `final` model is written as `<Behavior>.onnx` too. `reward` goes into the status file.
        """
        self._run.require_in_place()
        self._writer.write_numbered(checkpoint)
        self._write_best(best, checkpoint.package)
        model = export_model(checkpoint, self._run_id)
        _log.info("Exported %s", self._writer.write_model(checkpoint, model, reward, final))
        if final and best:
            _log.info(
                "The best was at step %d, with %s of %.3f: %s",
                best.step,
                "an ELO" if best.is_rated else "a mean reward",
                best.score,
                self._files.best_model,
            )
        if self._algorithm.saves_replay and self._algorithm.replay:
            if self._has_unread_buffer and os.path.lexists(self._files.replay_buffer):
                kept = set_aside(self._files.replay_buffer)
                _log.info("The replay buffer that could not be used is kept as %s.", kept)
            self._has_unread_buffer = False
            save_replay(self._algorithm, self._files.path)

    def _write_best(self, best: Checkpoint | None, package: str | None) -> None:
        """Writes the best checkpoint if it is new or gone. Its model is for this `package`."""
        files = self._files
        is_current = best is self._best_on_disk and files.best.exists()
        if not best or (is_current and files.best_model.exists()):
            return
        inherited = self._inherited_best
        if inherited and inherited is self._best_on_disk and not _is_as_good(best, inherited):
            aside = _move_aside(files, [files.best, files.best_model])
            _log.info("The earlier best, of step %d, is kept in %s.", inherited.step, aside)
        for_this_build = dataclasses.replace(best, package=package)
        write_atomically(files.best, for_this_build.to_bytes())
        write_atomically(files.best_model, export_model(for_this_build, self._run_id))
        self._best_on_disk = best
        record = {"steps": best.step, "score": best.score, "file_path": str(files.best_model)}
        self._status.section(best.behavior)["best_checkpoint"] = record
        self._status.write()


def _is_as_good(new: Checkpoint, old: Checkpoint) -> bool:
    """A new best may be worse, if the old score was an outlier or another kind of score."""
    is_same_measure = new.is_rated == old.is_rated
    is_surer = new.lessons != old.lessons or new.scored_episodes > old.scored_episodes
    return is_same_measure and (is_surer or (new.score or 0.0) >= (old.score or 0.0))


def _move_aside_all_but_ancestors(
    files: BehaviorFiles, saved: SavedCheckpoint | None, first: Checkpoint
) -> Checkpoint | None:
    """Moves aside the files that `first` does not descend from, since training may replace them.

    `first` is the state that training starts with, and `saved` what it was read from. Returns the
    best checkpoint, if that stays.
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
            _move_aside(files, others),
            listed,
        )
    return best


def _ancestor(files: BehaviorFiles, path: Path, reached: int) -> Checkpoint | None:
    try:
        checkpoint = files.read(path).checkpoint
    except FileNotFoundError:
        return None
    except UnreadableFile as error:
        if path != files.latest:  # Looking for a checkpoint to resume has said that.
            _log.warning("%s is damaged (%s).", path, error)
        return None
    return checkpoint if checkpoint.step <= reached else None


def _move_aside(files: BehaviorFiles, paths: list[Path]) -> Path:
    """Moves those of the files that exist into a new folder, and returns that folder."""
    aside = first_free_path(files.path, "abandoned-")
    aside.mkdir(parents=True)
    for path in filter(os.path.lexists, paths):
        path.rename(aside / path.name)
    return aside


class UnsavedBehavior(NamedTuple):
    """What is in memory of a behavior whose run folder cannot be written."""

    checkpoint: Checkpoint
    best: Checkpoint | None = None
    saver: Saver | None = None
    """None for a behavior that a resumed run has read, but has not yet met in a simulator."""


def save_elsewhere(
    lost: Path, settings: RunSettings, behaviors: Sequence[UnsavedBehavior]
) -> Path | None:
    """Saves the behaviors of the run at `lost` as a new run, which can be resumed like any other.

    Returns its folder, or None if no place can be written.
    """
    for place in _places(lost):
        try:
            run = _write_run(place, lost.name[:_KEPT_LETTERS_OF_RUN_ID], settings, behaviors)
        except OSError as error:
            _log.warning("The weights cannot be saved in %s either: %s.", place, error.strerror)
        else:
            _log.warning("%s cannot be written, so the weights are saved in %s.", lost, run)
            return run
    return None


def _places(lost: Path) -> Iterator[Path]:
    """Returns the folders to try. The temporary one comes last, since the system may empty it."""
    places = [lost.parent, Path(), Path(os.path.expanduser("~"))]
    with contextlib.suppress(OSError):
        places.append(Path(tempfile.gettempdir()))
    return filter(os.path.isdir, dict.fromkeys(places))


def _write_run(
    place: Path,
    run_id: str,
    settings: RunSettings,
    behaviors: Sequence[UnsavedBehavior],
) -> Path:
    run = first_free_path(place, f"{run_id}.rescued-")
    run.mkdir()
    status, names = TrainingStatus(run / LOG_FOLDER), list[str]()
    try:
        (run / LOG_FOLDER).mkdir()
        for checkpoint, _, _ in behaviors:
            names.append(choose_name(run, checkpoint.behavior, names))
            writer = CheckpointWriter(BehaviorFiles(run, names[-1]), status, keep=0)
            writer.write_latest(checkpoint)
    except OSError:
        shutil.rmtree(run, ignore_errors=True)
        raise

    # The weights are safe. The rest can be made from them, so a failure only warns.
    moved = {"results_dir": str(place), "run_id": run.name, "initialize_from": None}
    own = settings.checkpoint_settings.model_copy(update=moved)
    text = dump_yaml(settings.model_copy(update={"checkpoint_settings": own}))
    folder = RunFolder(run, resumes=False, initialize_from=None)
    try:
        write_atomically(run / CONFIGURATION_FILE, text.encode())
        for name, (checkpoint, best, saver) in zip(names, behaviors, strict=True):
            if saver:
                moved_saver = saver.for_folder(folder, name, status)
                moved_saver.write_numbered(checkpoint, best, reward=None, final=True)
    except (OSError, KnownFailure) as error:
        _log.warning("%s has the weights, but not all else: %s", run, error)
    return run
