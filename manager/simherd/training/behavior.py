"""The training of one behavior: when it learns, reports and saves."""

from __future__ import annotations

import contextlib
import logging
import time
import zlib
from collections.abc import Mapping

import numpy as np
import torch
from mlagents_envs.base_env import BehaviorSpec

from simherd.diagnosis.evidence import Finding
from simherd.learning.algorithms import LEARNERS
from simherd.learning.batch import Demonstrations
from simherd.learning.frames import largest_rollout
from simherd.learning.normalizer_repair import NormalizerRepair
from simherd.learning.on_policy import OnPolicy
from simherd.learning.rollout import Rollout
from simherd.learning.stats import Stats
from simherd.reporting.stats import ELO
from simherd.settings import BehaviorSettings
from simherd.training import restore
from simherd.training.checkpoint_format import Checkpoint, detached
from simherd.training.checkpoints import CheckpointFolder, Saved
from simherd.training.collector import SeatPlan
from simherd.training.context import RunContext
from simherd.training.overlap import Overlap
from simherd.training.saver import Saver
from simherd.training.scene_advice import SceneAdvice
from simherd.training.scores import Scores
from simherd.training.self_play import League
from simherd.training.summaries import Summaries

# ML-Agents updates the normalizer with every trajectory. Small rollouts at first, while it still
# changes fast, come close to that; later ones are large enough to be cheap.
_SMALLEST_ROLLOUT, _LARGEST_ROLLOUT, _ROLLOUT_SHARE_OF_STEP = 32, 2048, 8
_LARGEST_ROLLOUT_IN_A_LESSON = 256
_GRADIENT_STEP_TO_APPRAISAL = 8
"""How much more a row costs in a gradient step than in working out its value."""
_STOPS = {
    "target_reward": "it has reached --stop-at-reward",
    "plateau": "it has had no new best for the steps of --stop-on-plateau",
}
_log = logging.getLogger(__name__)


class BehaviorTrainer:
    """Trains one behavior: owns its algorithm, checkpoints and statistics. Call `start` first."""

    def __init__(
        self,
        name: str,
        spec: BehaviorSpec,
        settings: BehaviorSettings,
        demos: Mapping[str, Demonstrations],
        run: RunContext,
        files: CheckpointFolder,
        package: str | None,
    ) -> None:
        """`package` is the version of Unity's, which the exported models must fit."""
        self.name = name
        self.settings = settings
        self.step = 0
        self.updates = 0
        self._run = run
        # By name, since the order in which behaviors appear may vary.
        self._seed = zlib.crc32(f"{run.seed} {name}".encode())
        learner = LEARNERS[settings.trainer_type](spec, settings, self._seed, run.device, demos)
        self.learner = learner
        self._largest_rollout = largest_rollout(spec)
        self.league = settings.self_play and League(
            settings.self_play, lambda: detached(self.acting_weights), self._seed
        )
        self._overlap = Overlap(lambda: run.stop.wake())
        self._weights_before_update: Mapping[str, torch.Tensor] = {}
        self._is_abandoned = False
        self.files = files
        self._package = package
        self.scores = Scores(run.settings.simherd, run.curriculum)
        self._scene_advice = SceneAdvice(name, settings)
        self.stopped_by: str | None = None
        """What ended its training ahead of max_steps."""
        run_id = run.settings.checkpoint_settings.run_id
        self._saver = run.status and Saver(
            run.folder, files.name, run_id, run.status, settings, learner, self.scores
        )
        self._latest_rewards: list[float] = []
        self._saved_at: object = None
        self._finally_saved_at: object = None
        self._seats = 0
        self._saves_soon = run.curriculum.was_set
        """A resume after an early kill must not miss what only this command line says."""

    def start(self, saved: Saved | None, initial: Saved | None) -> None:
        """From its own checkpoint, from another run's weights, or else afresh."""
        if saved:
            self._resume(saved)
        elif initial:
            restore.initialize(self.learner, *initial, self.name, self._run.folder.read_only)
            self._saves_soon = True
        if self.league and not self.league.snapshots:
            self.league.take_snapshot()
        self._last_sound = self._checkpoint()
        sensors = self.learner.actor.spec.observation_specs
        self._repair = NormalizerRepair(self.name, sensors, self.learner.networks)

        if self._saver:
            self._saver.start(self._last_sound, saved)
        writers = self._run.stats_writers(self.files, self.name, self.settings, self.step)
        self.summaries = Summaries(
            self.name, self.settings, self.step, writers, self._run.timers, self._gauges
        )

    @property
    def is_training(self) -> bool:
        return bool(self._saver and self.step <= self.settings.max_steps and not self.stopped_by)

    @property
    def progress(self) -> float:
        return self.step / max(self.settings.max_steps, 1)

    @property
    def rating(self) -> float | None:
        return self.league.latest.rating if self.league else None

    @property
    def acting_weights(self) -> Mapping[str, torch.Tensor]:
        """Those of version `updates`."""
        if self._overlap.is_updating:
            return self._weights_before_update
        return self.learner.actor.state_dict()

    @property
    def steps_wanted(self) -> int:
        """How many steps to collect before the next thing that is due."""
        is_awaited = self._run.curriculum.waits_for(self.name)
        largest = _LARGEST_ROLLOUT_IN_A_LESSON if is_awaited else _LARGEST_ROLLOUT
        largest = min(largest, self._largest_rollout)
        if not self.is_training:
            return min(self.summaries.steps_until_next, largest)
        if self._overlap.is_updating:
            return max(1, min(self._overlap.room_left, largest))
        interval = self.settings.checkpoint_interval
        return min(
            max(_SMALLEST_ROLLOUT, min(self.step // _ROLLOUT_SHARE_OF_STEP, largest)),
            max(1, self.learner.steps_until_update),
            self.summaries.steps_until_next,
            interval - self.step % interval,
            self.settings.max_steps + 1 - self.step,
        )

    def plan_seat(self) -> SeatPlan:
        self._seats += 1
        settings = self.settings
        return SeatPlan(
            self.learner.actor,
            self.updates,
            self._seed + self._seats,
            settings.network_settings.deterministic,
            settings.time_horizon,
            tracks_groups=settings.trainer_type == "poca" or settings.self_play is not None,
            is_on_policy=isinstance(self.learner, OnPolicy),
        )

    def absorb(self, rollout: Rollout) -> None:
        """Then call `catch_up`."""
        self._overlap.waiting.append(rollout)

    def catch_up(self) -> bool:
        """Learns from what it was given. Returns whether `acting_weights` may have changed."""
        overlap = self._overlap
        if overlap.is_updating and not overlap.is_due:
            return False
        has_news = overlap.is_updating or bool(overlap.waiting)
        self._finish_overlap()
        while overlap.waiting and not overlap.is_updating:
            self._learn_from(overlap.waiting.popleft())
        return has_news

    def _learn_from(self, rollout: Rollout) -> None:
        """Past max_steps, and in inference, a rollout is only reported."""
        self.scores.note(rollout)
        if not self.is_training:
            self.summaries.add(rollout, None)
            return
        self._scene_advice.note(rollout)
        self._repair.observe(rollout.observations)
        work = self.learner.work_per_row * len(rollout) // _GRADIENT_STEP_TO_APPRAISAL
        with self._run.timers.timing("advantages"), self._run.threads.for_work(work):
            absorbed = self.learner.add(rollout)
        if self.settings.threaded or self._run.settings.simherd.ray:
            absorbed.estimates["Policy/Version Lag"] = self.updates - rollout.policy_version
        step_before, self.step = self.step, self.step + len(rollout)
        self._latest_rewards += rollout.episodes.reward.tolist()
        self.summaries.add(rollout, absorbed)
        if reason := self.scores.reason_to_stop(self.step):
            self.stopped_by = reason
            _log.info("%s stops at step %d: %s.", self.name, self.step, _STOPS[reason])
        if self.is_training and self.learner.steps_until_update <= 0:
            self.scores.judge(self._last_sound, self.league.skill if self.league else None)
            self._update()
        interval = self.settings.checkpoint_interval
        if not self.is_training:
            self.save(final=True)
        elif self.step // interval > step_before // interval:
            self.save(final=False)
        elif self._saves_soon:
            self.save_by_the_clock()
        self._saves_soon = False

    def save(self, final: bool) -> None:
        """A numbered checkpoint and its model. A `final` one is also `<Behavior>.onnx`."""
        self._finish_overlap()
        if not self._saver or self._moment == self._finally_saved_at:
            return
        self._require_sound()
        rewards, self._last_sound = self._latest_rewards, self._checkpoint()
        if final and rewards:  # Else these weights have not played yet.
            self.scores.judge(self._last_sound, self.league.skill if self.league else None)
        with self._run.timers.timing("saving"):
            reward = float(np.mean(rewards)) if rewards else None
            self._saver.write_numbered(self._last_sound, reward, final)
        self._saved_at, self._finally_saved_at = self._moment, self._moment if final else None

    def save_by_the_clock(self) -> None:
        self._finish_overlap()
        if self._saver and self.step and self._moment != self._saved_at:
            self._require_sound()
            self._last_sound = self._checkpoint()
            with self._run.timers.timing("saving"):
                self._saver.write_latest(self._last_sound)
            self._saved_at = self._moment

    def save_after_failure(self) -> None:
        """The failure may have struck in the middle of an update, or have spoiled the weights."""
        self._is_abandoned = True
        with contextlib.suppress(Exception):
            self._finish_overlap()
        try:
            self._undo_unsound_update()
            self._checkpoint()  # Only to see whether the weights can still be read.
        except Exception:  # A GPU that has failed gives nothing back, but this copy is on the CPU.
            if self._saver and self._last_sound.step:
                self._saver.write_numbered(self._last_sound, None, final=True)
            return
        if self.step:
            self.save(final=True)

    def _undo_unsound_update(self) -> None:
        if not self.learner.is_sound():
            sound = self._last_sound
            self.learner.load(sound.weights, sound.optimizers)
            self.step, self.updates = sound.step, sound.updates
            if self.league:
                self.league.snapshots.clear()
                self.league.load_state(sound.self_play)

    @property
    def unsaved_state(self) -> tuple[Checkpoint, Saver | None]:
        """What `save_after_failure` has tried to write, and the saver that can write it."""
        return self._last_sound, self._saver or None

    @property
    def _moment(self) -> object:
        """Differs if there is something new to save. Ratings move even while its step rests."""
        return self.step, self.league and [each.rating for each in self.league.players]

    def _resume(self, saved: Saved) -> None:
        checkpoint, path = saved
        restore.resume(self.learner, checkpoint, path, self.settings, self._run.folder.read_only)
        self.step, self.updates = checkpoint.step, checkpoint.updates
        _log.info("%s continues from step %d (%s).", self.name, self.step, path)
        if self.league:
            self.league.load_state(checkpoint.self_play)
        self._saved_at = self._moment

    def _update(self) -> None:
        if self.settings.threaded:
            self._weights_before_update = detached(self.learner.actor.state_dict())
            self._overlap.start(self._gradient_steps, self.learner.steps_between_updates)
            return
        with self._run.timers.timing("learning"):
            stats = self._gradient_steps()
        self._note_update(stats)

    def _gradient_steps(self) -> Stats:
        work = self.learner.work_per_row * self.settings.hyperparameters.batch_size
        with self._run.threads.for_work(
            work, self.settings.threaded, self.learner.pair
        ) as adapt_threads:

            def should_stop() -> bool:
                adapt_threads()
                return self._is_abandoned or self._run.stop.is_requested()

            return self.learner.update(self.step, should_stop)

    def _finish_overlap(self) -> None:
        if self._overlap.is_updating:
            with self._run.timers.timing("learning"):
                stats = self._overlap.finish()
            self._note_update(stats)

    def _note_update(self, stats: Stats) -> None:
        self._require_sound()
        self.updates += 1
        self._last_sound = self._checkpoint()
        self._latest_rewards = []
        for tag, value in stats.means().items():
            self.summaries.book.add(tag, value)

    def _gauges(self) -> dict[str, float]:
        lessons = self._run.curriculum.numbers.items()
        gauges = {f"Environment/Lesson Number/{name}": float(number) for name, number in lessons}
        return gauges | ({ELO: self.league.latest.rating} if self.league else {})

    def _require_sound(self) -> None:
        if not self.learner.is_sound():
            raise Finding(
                "nan-action",
                f"The policy of behavior {self.name} became NaN or infinite at step {self.step}. "
                f"Its last finite weights are those of step {self._last_sound.step}.",
            )

    def _checkpoint(self) -> Checkpoint:
        optimizers, team = self.learner.optimizers, self._run.self_play.learning_team
        return Checkpoint(
            behavior=self.name,
            step=self.step,
            updates=self.updates,
            spec=self.learner.actor.spec,
            trainer_type=self.settings.trainer_type,
            network_settings=self.settings.network_settings.model_dump(mode="json"),
            weights=detached(self.learner.networks.state_dict()),
            optimizers=detached({name: each.state() for name, each in optimizers.items()}),
            lessons=dict(self._run.curriculum.numbers),
            self_play={"learning_team": team} | (self.league.state() if self.league else {}),
            saved_at=time.time(),
            package=self._package,
        )
