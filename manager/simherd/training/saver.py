"""All that one behavior writes: checkpoints, models, its best, and its replay buffer."""

from __future__ import annotations

import dataclasses
import logging
import os

from simherd.files import remove_partial_files, set_aside, write_atomically
from simherd.learning.learner import Learner
from simherd.learning.sac import SAC
from simherd.settings import BehaviorSettings, SACHyperparameters
from simherd.training.abandoned import move_aside, move_aside_all_but_ancestors
from simherd.training.checkpoint_format import Checkpoint
from simherd.training.checkpoints import CheckpointFolder, CheckpointWriter, Saved
from simherd.training.model_file import model_of
from simherd.training.replay_file import load_replay, save_replay
from simherd.training.results import RunFolder
from simherd.training.scores import Scores, is_rated
from simherd.training.status import TrainingStatus

_log = logging.getLogger(__name__)


class Saver:
    """Writes one behavior's files. Weights go first, so that a failing export cannot cost them."""

    def __init__(
        self,
        run: RunFolder,
        name: str,
        run_id: str,
        status: TrainingStatus,
        settings: BehaviorSettings,
        learner: Learner,
        scores: Scores,
    ) -> None:
        self._run = run
        self._files = CheckpointFolder(run.path, name)
        self._run_id = run_id
        self._status = status
        self._settings = settings
        self._learner = learner
        self._scores = scores
        self._writer = CheckpointWriter(self._files, status, settings.keep_checkpoints)
        hyper = settings.hyperparameters
        saves_buffer = isinstance(hyper, SACHyperparameters) and hyper.save_replay_buffer
        self._sac = learner if saves_buffer and isinstance(learner, SAC) else None
        self._has_unread_buffer = False
        self._best_on_disk: Checkpoint | None = None
        self._inherited_best: Checkpoint | None = None

    def for_folder(self, run: RunFolder, name: str, status: TrainingStatus) -> Saver:
        """A saver of the same behavior, for an empty run folder."""
        return Saver(run, name, self._run_id, status, self._settings, self._learner, self._scores)

    def start(self, first: Checkpoint, saved: Saved | None) -> None:
        model_of(first, self._run_id)  # Better to fail now than after hours.
        remove_partial_files(self._files.path)
        best = move_aside_all_but_ancestors(self._files, saved, first)
        self._scores.best = self._best_on_disk = self._inherited_best = best
        section = self._status.section(first.behavior)
        if not best:
            section.pop("best_checkpoint", None)
        if not self._files.model_path.exists():
            section.pop("final_checkpoint", None)
        if saved:
            self._writer.continue_from(saved, first)
            if self._sac:
                self._has_unread_buffer = not load_replay(self._sac, self._files.path)

    def write_latest(self, checkpoint: Checkpoint) -> None:
        self._run.require_in_place()
        self._writer.write_latest(checkpoint)
        self._write_best(checkpoint.package)

    def write_numbered(self, checkpoint: Checkpoint, reward: float | None, final: bool) -> None:
        self._run.require_in_place()
        self._writer.write_numbered(checkpoint)
        self._write_best(checkpoint.package)
        model = model_of(checkpoint, self._run_id)
        _log.info("Exported %s", self._writer.write_model(checkpoint, model, reward, final))
        if final and (best := self._scores.best):
            _log.info(
                "The best was at step %d, with %s of %.3f: %s",
                best.step,
                "an ELO" if is_rated(best) else "a mean reward",
                best.score,
                self._files.best_model,
            )
        if self._sac and len(self._sac.replay):
            if self._has_unread_buffer and os.path.lexists(self._files.replay_buffer):
                kept = set_aside(self._files.replay_buffer)
                _log.info("The replay buffer that could not be used is kept as %s.", kept)
            self._has_unread_buffer = False
            save_replay(self._sac, self._files.path)

    def _write_best(self, package: str | None) -> None:
        """Also brings back a file that has gone. The model is for the present build's `package`."""
        files, best = self._files, self._scores.best
        is_current = best is self._best_on_disk and files.best.exists()
        if not best or (is_current and files.best_model.exists()):
            return
        inherited = self._inherited_best
        if inherited and inherited is self._best_on_disk and not _is_as_good(best, inherited):
            aside = move_aside(files, [files.best, files.best_model])
            _log.info("The earlier best, of step %d, is kept in %s.", inherited.step, aside)
        for_this_build = dataclasses.replace(best, package=package)
        write_atomically(files.best, for_this_build.to_bytes())
        write_atomically(files.best_model, model_of(for_this_build, self._run_id))
        self._best_on_disk = best
        record = {"steps": best.step, "score": best.score, "file_path": str(files.best_model)}
        self._status.section(best.behavior)["best_checkpoint"] = record
        self._status.write()


def _is_as_good(new: Checkpoint, old: Checkpoint) -> bool:
    """It need not be if the old score was taken for an outlier, or was another kind of score."""
    is_same_measure = is_rated(new) == is_rated(old)
    is_surer = new.lessons != old.lessons or new.scored_episodes > old.scored_episodes
    return is_same_measure and (is_surer or (new.score or 0.0) >= (old.score or 0.0))
