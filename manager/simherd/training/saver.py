"""All that one behavior writes: checkpoints, models, its best, and its replay buffer."""

from __future__ import annotations

import logging

from simherd.files import write_atomically
from simherd.learning.learner import Learner
from simherd.learning.sac import SAC
from simherd.settings import BehaviorSettings, SACHyperparameters
from simherd.training.checkpoint_format import Checkpoint, DamagedCheckpoint, read_checkpoint
from simherd.training.checkpoints import CheckpointFolder, CheckpointWriter
from simherd.training.model_file import model_of
from simherd.training.replay_file import load_replay, save_replay
from simherd.training.saved_run import Saved
from simherd.training.scores import Scores
from simherd.training.status import TrainingStatus

_log = logging.getLogger(__name__)


class Saver:
    def __init__(
        self,
        files: CheckpointFolder,
        run_id: str,
        status: TrainingStatus,
        settings: BehaviorSettings,
        learner: Learner,
        scores: Scores,
    ) -> None:
        self._files = files
        self._run_id = run_id
        self._status = status
        self._scores = scores
        self._writer = CheckpointWriter(files, status, settings.keep_checkpoints)
        hyper = settings.hyperparameters
        saves_buffer = isinstance(hyper, SACHyperparameters) and hyper.save_replay_buffer
        self._sac = learner if saves_buffer and isinstance(learner, SAC) else None
        self._best_on_disk: Checkpoint | None = None

    def start(self, first: Checkpoint, saved: Saved | None) -> None:
        model_of(first, self._run_id)  # Better to fail now than after hours.
        if not saved:
            return
        self._writer.continue_from(first, saved[1], saved[0].is_imported)
        if self._sac:
            load_replay(self._sac, self._files.path)
        try:
            self._scores.best = self._best_on_disk = read_checkpoint(self._files.best)
        except FileNotFoundError:
            pass
        except DamagedCheckpoint as error:
            _log.warning("%s is damaged (%s), and will be replaced.", self._files.best, error)

    def write_latest(self, checkpoint: Checkpoint) -> None:
        self._writer.write_latest(checkpoint)
        self._write_best()

    def write_numbered(self, checkpoint: Checkpoint, reward: float | None, final: bool) -> None:
        def export() -> bytes:
            return model_of(checkpoint, self._run_id)

        _log.info("Exported %s", self._writer.write_numbered(checkpoint, export, reward, final))
        self._write_best()
        if final and (best := self._scores.best):
            what = "an ELO" if "elo" in best.self_play else "a mean reward"
            _log.info(
                "The best was at step %d, with %s of %.3f: %s",
                *(best.step, what, best.score, self._files.best_model),
            )
        if self._sac and len(self._sac.replay):
            save_replay(self._sac, self._files.path)

    def _write_best(self) -> None:
        files, best = self._files, self._scores.best
        if best and best is not self._best_on_disk:
            write_atomically(files.best_model, model_of(best, self._run_id))
            write_atomically(files.best, best.to_bytes())
            self._best_on_disk = best
            record = {"steps": best.step, "score": best.score, "file_path": str(files.best_model)}
            self._status.section(best.behavior)["best_checkpoint"] = record
            self._status.write()
