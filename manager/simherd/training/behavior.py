"""The training of one behavior: when it learns, reports and saves."""

from __future__ import annotations

import json
import logging
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from mlagents_envs.base_env import BehaviorSpec

from simherd.diagnosis.evidence import Finding
from simherd.learning.policy import Policy
from simherd.learning.ppo import PPO
from simherd.learning.rollout import Rollout
from simherd.reporting.stats import StatsWriter
from simherd.reporting.summary_line import SummaryLines
from simherd.reporting.tensorboard import TensorBoardWriter
from simherd.reporting.timers import Timers
from simherd.settings import BehaviorSettings, RunSettings
from simherd.training import restore
from simherd.training.checkpoint_format import Checkpoint, detached
from simherd.training.checkpoints import CheckpointFolder, CheckpointWriter
from simherd.training.compute import Threads
from simherd.training.results import RunFolder
from simherd.training.status import TrainingStatus
from simherd.training.stop import StopRequest
from simherd.training.summaries import Summaries

# ML-Agents updates the normalizer with every trajectory. Small rollouts at first, while it still
# changes fast, come close to that; later ones are large enough to be cheap.
_SMALLEST_ROLLOUT, _LARGEST_ROLLOUT, _ROLLOUT_SHARE_OF_STEP = 32, 2048, 8
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunContext:
    """What the behaviors of a run share."""

    settings: RunSettings
    seed: int
    folder: RunFolder
    status: TrainingStatus | None
    """None in inference, which writes nothing."""
    device: torch.device
    threads: Threads
    timers: Timers
    stop: StopRequest


class BehaviorTrainer:
    def __init__(
        self,
        name: str,
        spec: BehaviorSpec,
        settings: BehaviorSettings,
        saved: tuple[Checkpoint, Path] | None,
        run: RunContext,
    ) -> None:
        self.name = name
        self.settings = settings
        self.step = 0
        self.updates = 0
        self._run = run
        # By name, since the order in which behaviors appear may vary.
        self._seed = zlib.crc32(f"{run.seed} {name}".encode())
        self.learner = PPO(spec, settings, self._seed, run.device)
        self._latest_rewards: list[float] = []
        self._saved_step: int | None = None
        self._final_step: int | None = None

        files = CheckpointFolder(run.folder.path, name)
        self._writer = run.status and CheckpointWriter(
            files, name, run.status, settings.keep_checkpoints
        )
        if saved:
            restore.require_fit(*saved, spec, settings)
            self._load(saved[0])
            self._saved_step = self.step
            _log.info("%s continues from step %d (%s).", name, self.step, saved[1])
            if self._writer:
                self._writer.continue_from(*saved)
        elif initial := restore.find_initial_weights(name, run.folder, run.settings):
            restore.load_what_fits(self.learner.networks, *initial, name)
        self._last_sound = self._checkpoint()

        writers: list[StatsWriter] = [SummaryLines(), run.timers]
        if self._writer:
            self._export()  # Better to fail now than after hours.
            text = json.dumps(settings.model_dump(mode="json"), indent=2)
            writers.append(TensorBoardWriter(files.path, self.step, text))
        lessons = {
            f"Environment/Lesson Number/{parameter}": 0.0
            for parameter in run.settings.environment_parameters or {}
        }
        self.summaries = Summaries(name, settings, self.step, writers, run.timers, lessons)

    @property
    def is_training(self) -> bool:
        return self._writer is not None and self.step <= self.settings.max_steps

    @property
    def steps_wanted(self) -> int:
        """How many steps to collect before the next thing that is due."""
        if not self.is_training:
            return min(self.summaries.steps_until_next, _LARGEST_ROLLOUT)
        interval = self.settings.checkpoint_interval
        return min(
            max(_SMALLEST_ROLLOUT, min(self.step // _ROLLOUT_SHARE_OF_STEP, _LARGEST_ROLLOUT)),
            self.learner.steps_until_update,
            self.summaries.steps_until_next,
            interval - self.step % interval,
            self.settings.max_steps + 1 - self.step,
        )

    def new_policy(self) -> Policy:
        deterministic = self.settings.network_settings.deterministic
        policy = Policy(self.name, self.learner.actor, self._seed + 1, deterministic)
        policy.version = self.updates
        return policy

    def absorb(self, rollout: Rollout) -> None:
        """Past max_steps, and in inference, a rollout is only reported."""
        if not self.is_training:
            self.summaries.add(rollout, {}, is_training=False)
            return
        with self._run.timers.timing("advantages"):
            per_row = self.learner.add(rollout)
        step_before, self.step = self.step, self.step + len(rollout)
        self._latest_rewards += rollout.episodes.reward.tolist()
        self.summaries.add(rollout, per_row, is_training=True)
        if self.is_training and self.learner.steps_until_update <= 0:
            self._update()
        interval = self.settings.checkpoint_interval
        if not self.is_training:
            self.save(final=True)
        elif self.step // interval > step_before // interval:
            self.save(final=False)

    def save(self, final: bool) -> None:
        """A numbered checkpoint and its model. A `final` one is also `<Behavior>.onnx`."""
        if not self._writer or self.step == self._final_step:
            return
        self._require_sound()
        rewards, self._last_sound = self._latest_rewards, self._checkpoint()
        with self._run.timers.timing("saving"):
            model = self._writer.write_numbered(
                self._last_sound,
                self._export,
                float(np.mean(rewards)) if rewards else None,
                final,
            )
        self._saved_step, self._final_step = self.step, self.step if final else None
        _log.info("Exported %s", model)

    def save_by_the_clock(self) -> None:
        if self._writer and self.step and self.step != self._saved_step:
            self._require_sound()
            self._last_sound = self._checkpoint()
            with self._run.timers.timing("saving"):
                self._writer.write_latest(self._last_sound)
            self._saved_step = self.step

    def save_after_failure(self) -> None:
        """The failure may have struck in the middle of an update, or have spoiled the weights."""
        if not self.learner.is_sound():
            self._load(self._last_sound)
        if self.step:
            self.save(final=True)

    def _update(self) -> None:
        run, learner = self._run, self.learner
        progress = self.step / max(self.settings.max_steps, 1)
        with run.timers.timing("learning"), run.threads.for_work(learner.work_per_minibatch):
            stats = learner.update(progress, run.stop.is_requested)
        self._require_sound()
        self.updates += 1
        self._last_sound = self._checkpoint()
        self._latest_rewards = []
        for tag, value in stats.items():
            self.summaries.book.add(tag, value)

    def _require_sound(self) -> None:
        if not self.learner.is_sound():
            raise Finding(
                "nan-action",
                f"The policy of behavior {self.name} became NaN or infinite at step {self.step}. "
                f"Its last finite weights are those of step {self._last_sound.step}.",
            )

    def _checkpoint(self) -> Checkpoint:
        return Checkpoint(
            behavior=self.name,
            step=self.step,
            updates=self.updates,
            spec=self.learner.actor.spec,
            trainer_type=self.settings.trainer_type,
            network_settings=self.settings.network_settings.model_dump(mode="json"),
            weights=detached(self.learner.networks.state_dict()),
            optimizer=detached(self.learner.optimizer.state()),
        )

    def _load(self, checkpoint: Checkpoint) -> None:
        self.learner.load(checkpoint.weights, checkpoint.optimizer)
        self.step, self.updates = checkpoint.step, checkpoint.updates

    def _export(self) -> bytes:
        try:
            from simherd.learning.export import export_onnx  # So that a broken onnx is named.

            return export_onnx(self.learner.actor)
        except Exception as error:
            raise Finding(
                "onnx-export",
                f"Behavior {self.name} cannot be exported: {type(error).__name__}: {error}",
            ) from error
