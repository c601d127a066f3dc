"""The loop of a run: collect, learn, hand the weights back."""

from __future__ import annotations

import contextlib
import json
import logging
import math
import time
from collections.abc import Mapping
from pathlib import Path

from simherd.checkpoints import restore
from simherd.checkpoints.format import Checkpoint
from simherd.checkpoints.results import RunFolder
from simherd.checkpoints.saver import UnsavedBehavior, save_elsewhere
from simherd.checkpoints.status import TrainingStatus
from simherd.errors import EnvExitedError, SettingsError
from simherd.files import TIMERS_FILE, write_atomically
from simherd.herd.events import Event, Outcome
from simherd.reporting.failures import FailureReports, name_worker, what_next
from simherd.reporting.progress import BehaviorProgress, Progress
from simherd.reporting.progress_file import ProgressFile
from simherd.reporting.timers import Timers
from simherd.reporting.waits import WaitReports
from simherd.rollouts.rollout import Rollout
from simherd.settings import RunSettings
from simherd.training.behavior import BehaviorTrainer
from simherd.training.behavior_setup import TrainerFactory
from simherd.training.collector import Collector, CollectResult, NewBehavior, PolicyId
from simherd.training.curriculum import Curriculum
from simherd.training.metrics import TimeKeeper
from simherd.training.placement import DevicePicker
from simherd.training.self_play import SelfPlay
from simherd.training.stop import Stop
from simherd.training.updates import ThreadBudget
from simherd.training.watchers import Watchers

_PROGRESS_PERIOD_S = 1.0
_log = logging.getLogger(__name__)


class Run:
    """Moves rollouts from the collector to each behavior's trainer, and weights back.

    It also advances lessons and self-play, reports failed simulators, and keeps the time limit.
    """

    def __init__(
        self,
        *,
        settings: RunSettings,
        seed: int,
        folder: RunFolder,
        status: TrainingStatus | None,
        collector: Collector,
        curriculum: Curriculum,
        timers: Timers,
        stop: Stop,
        watchers: Watchers,
    ) -> None:
        """`status` is None in inference, which writes nothing."""
        self.trainers: dict[str, BehaviorTrainer] = {}
        self.has_collected = False
        self.rescued_to: Path | None = None
        """The run that has the weights, if this one's folder could not take them."""
        self._settings = settings
        self._seed = seed
        self._folder = folder
        self._collector = collector
        self._curriculum = curriculum
        self._timers = timers
        self._stop = stop
        self._watchers = watchers
        self._self_play = SelfPlay()
        env = settings.env_settings
        self._threads = ThreadBudget(settings.is_repeatable)
        self._devices = DevicePicker(settings.torch_settings.device)
        self._factory = TrainerFactory(
            settings=settings,
            seed=seed,
            folder=folder,
            status=status,
            devices=self._devices,
            threads=self._threads,
            timers=timers,
            stop=stop,
            curriculum=curriculum,
            self_play=self._self_play,
            on_stats=watchers.on_stats,
        )
        self._latest_failure: str | None = None
        self._failures = FailureReports()
        self._policy_ids: list[PolicyId] = []
        self._versions_sent: dict[str, int] = {}
        self._time = TimeKeeper(timers, settings)
        self._waits = WaitReports(env, time.monotonic())
        self._progress_file = ProgressFile(folder.log_dir)
        self._progress_due = 0.0
        self._steps_since_lesson_check = 0.0
        """In steps of one simulator."""
        if newest := restore.newest(self._factory.unclaimed):
            curriculum.resume(newest.lessons)
            self._self_play.resumed_team = newest.self_play.get("learning_team")
        curriculum.announce()
        collector.set_parameters(curriculum.samplers, curriculum.lesson)
        self._first_contact = self._last_timed_save = time.monotonic()

    def train(self) -> None:
        """Trains until every behavior is past its max_steps, or until a stop. Always saves."""
        stop = self._stop
        stop.wake = self._collector.wake
        try:
            with self._threads.for_work(0), self._devices.repeatably(self._settings.is_repeatable):
                while not stop.is_requested() and not self._is_finished():
                    wanted = {
                        policy_id: self._steps_wanted(policy_id) for policy_id in self._policy_ids
                    }
                    self._process(self._collector.collect(wanted))
                    if view := self._watchers.view:
                        view.offer(self._progress)
            if stop.error:
                raise stop.error
            for trainer in self.trainers.values():
                trainer.save(final=True)
            self._waits.note(self._collector.workers(), time.monotonic())
            self._waits.name_players_that_never_came()
            if not self._folder.read_only:
                self._time.advise(self._waits)
        except BaseException:
            self._save_after_failure()
            raise
        finally:
            self._close()

    def _steps_wanted(self, policy_id: PolicyId) -> int:
        lesson_waits = self._curriculum.waits_for(policy_id.behavior)
        for_trainer = self.trainers[policy_id.behavior].steps_wanted(lesson_waits)
        if policy_id.team is None:
            return for_trainer
        due = self._self_play.steps_until_due(policy_id)
        return due if self._self_play.is_opponent(policy_id) else min(for_trainer, due)

    def _process(self, result: CollectResult) -> None:
        self._time.note(result)
        for new_behavior in result.new_behaviors:
            self._add_team(new_behavior)
        if result.new_behaviors:
            self._swap_opponents()
        for trainer in self.trainers.values():
            for tag, values, aggregation in result.simulator_stats:
                trainer.summaries.stats.add(tag, values, aggregation)
        self._steps_since_lesson_check += result.simulator_steps / self._simulator_count()
        self._learn_from(result.rollouts)
        if not self._folder.read_only:
            if result.rollouts:  # Not by the clock: a seed repeats a run.
                self._advance_lessons()
            self._advance_self_play()
        if not self._stop.is_requested():  # Else the same signal ended the simulators.
            for event in result.exits:
                self._handle_exit(event)
        self._failures.flush()
        self._watch_the_clock()
        is_due = (now := time.monotonic()) >= self._progress_due or result.new_behaviors
        if (is_due or result.exits or self._waits.is_any_down) and not self._stop.is_requested():
            self._waits.note(self._collector.workers(), now)
        if is_due:
            self._progress_due = now + _PROGRESS_PERIOD_S
            self._publish_progress()

    def _simulator_count(self) -> int:
        env = self._settings.env_settings
        return max(1, len(self._collector.workers())) if env.is_auto else env.first_count

    def _publish_progress(self) -> None:
        if not self._folder.read_only and self._folder.is_in_place:
            self._progress_file.write(self._progress())

    def _handle_exit(self, event: Event) -> None:
        """Reports a simulator's exit, and saves if the user may be leaving. Raises if fatal."""
        cause = event.cause
        assert cause
        when, who = time.strftime("%H:%M:%S"), name_worker(event.worker_id, cause)
        self._latest_failure = f"{when}, worker {who}: {cause.summary}"
        if on_event := self._watchers.on_event:
            on_event(event)
        if event.outcome is Outcome.FATAL:
            if cause.restartable and (event.specs or event.generation):
                _log.warning("No worker is left to restart (see --max-lifetime-restarts).")
            raise EnvExitedError(cause)

        is_alone = self._settings.env_settings.num_envs == 1
        next_step = what_next(event, is_alone)
        is_editor = is_alone and event.outcome is Outcome.WAITING
        if is_alone and event.was_stopped_by_user:
            _log.info("The Editor left Play mode.")
        else:
            self._failures.report(event.worker_id, cause, next_step)
        if is_editor:
            for trainer in self.trainers.values():
                trainer.save(final=True)
            _log.info("%s Ctrl-C ends the run.", next_step)
        elif cause.code == "sim-quit":  # Someone may be about to end the whole run.
            for trainer in self.trainers.values():
                trainer.save_latest()

    def _progress(self) -> Progress:
        behaviors = [
            BehaviorProgress(
                name=name,
                step=each.state.step,
                max_steps=each.state.settings.max_steps,
                reward=each.scores.reward,
                elo=each.state.league.latest.rating if each.state.league else None,
                is_training=each.is_training,
            )
            for name, each in self.trainers.items()
        ]
        return Progress(
            behaviors=behaviors,
            workers=self._collector.workers(),
            lessons=self._curriculum.lesson_names,
            latest_failure=self._latest_failure,
            seconds_left=self._seconds_left,
            findings=tuple(
                dict.fromkeys(f"{name}: {code}" for name, code, _ in self._factory.findings.told)
            ),
        )

    @property
    def _seconds_left(self) -> float:
        limit = self._settings.simherd.stop_after_minutes or math.inf
        return max(0.0, limit * 60 - self._timers.elapsed_s)

    def _watch_the_clock(self) -> None:
        limit, stop = self._settings.simherd.stop_after_minutes, self._stop
        if not self._seconds_left and not stop.is_requested():
            _log.info("The run has lasted its %g minutes (--stop-after-minutes).", limit)
            stop.request("time_limit")
        period = self._settings.simherd.checkpoint_minutes * 60
        if period and time.monotonic() - self._last_timed_save >= period:
            for trainer in self.trainers.values():
                trainer.save_latest()
            self._last_timed_save = time.monotonic()

    def _learn_from(self, rollouts: Mapping[PolicyId, Rollout]) -> None:
        self_play = self._self_play
        for policy_id, rollout in rollouts.items():
            self.has_collected = True
            if self_play.is_opponent(policy_id):
                self_play.note_opponent(policy_id, rollout)
                continue
            if policy_id.team is not None:
                self_play.note_learning_team(policy_id, rollout)
            self._curriculum.note_rollout(policy_id.behavior, rollout)
            self.trainers[policy_id.behavior].enqueue(rollout)
        for name, trainer in self.trainers.items():
            if trainer.catch_up() or trainer.state.updates != self._versions_sent.get(name):
                self._send_weights(name)

    def _send_weights(self, name: str) -> None:
        trainer = self.trainers[name]
        self._versions_sent[name] = trainer.state.updates
        for policy_id in self._policy_ids:
            if policy_id.behavior == name and not self._self_play.is_opponent(policy_id):
                self._collector.load_weights(
                    policy_id, trainer.acting_weights, trainer.state.updates
                )

    def _advance_lessons(self) -> None:
        curriculum = self._curriculum
        states = [trainer.state for trainer in self.trainers.values()]
        progress = {each.name: each.step / max(each.settings.max_steps, 1) for each in states}
        if any(each.step >= each.settings.summary_freq for each in states):
            curriculum.warn_of_absent(self.trainers)
        moved, needs_reset = curriculum.advance(progress, self._steps_since_lesson_check)
        self._steps_since_lesson_check = 0
        if moved:
            self._collector.set_parameters(curriculum.samplers, curriculum.lesson)
            if needs_reset:
                self._learn_from(self._collector.restart_episodes())
            curriculum.forget_episodes()

    def _advance_self_play(self) -> None:
        self_play = self._self_play
        training = [name for name, trainer in self.trainers.items() if trainer.is_training]
        if (team := self_play.next_team(training)) is not None:
            self._learn_from(self._collector.restart_episodes())  # Still in their old roles.
            self_play.change_team(team)
            for name in self.trainers:
                self._send_weights(name)
        self._swap_opponents()

    def _swap_opponents(self) -> None:
        for policy_id, weights in self._self_play.swaps():
            self._collector.load_weights(policy_id, weights, version=-1)

    def _is_finished(self) -> bool:
        if self._folder.read_only or not self.trainers:
            return False
        if any(trainer.is_training for trainer in self.trainers.values()):
            return False
        # On a resume, a behavior that appears late may be the only one with steps left.
        waited = time.monotonic() - self._first_contact
        return waited > self._settings.env_settings.timeout_wait or not any(
            self._has_steps_left(checkpoint) for checkpoint, _ in self._factory.unclaimed.values()
        )

    def _has_steps_left(self, checkpoint: Checkpoint) -> bool:
        with contextlib.suppress(SettingsError):  # No longer in the config.
            return checkpoint.step <= self._settings.for_behavior(checkpoint.behavior).max_steps
        return False

    def _add_team(self, new_behavior: NewBehavior) -> None:
        """Gives a newly seen team its policy, and its behavior a trainer if it has none."""
        name = new_behavior.behavior
        if name not in self.trainers:
            is_first = not self.trainers
            self.trainers[name] = self._factory.create(new_behavior)
            if is_first:
                self._first_contact = time.monotonic()
                if on_first_step := self._watchers.on_first_step:
                    on_first_step()
        trainer = self.trainers[name]
        policy_id = PolicyId(name, new_behavior.team if trainer.state.league else None)
        if policy_id in self._policy_ids:
            _log.info("Behavior %s has several teams. They all act with one policy.", name)
            return
        if trainer.state.league:
            self._self_play.join(name, trainer.state.league, new_behavior.team)
        self._policy_ids.append(policy_id)
        plan = trainer.plan_policy()._replace(learning_bytes=self._factory.learning_bytes[name])
        self._collector.add_policy(policy_id, plan)

    def _save_after_failure(self) -> None:
        """Saves every behavior, in a new folder if the run's own cannot be written."""
        is_unwritable = False
        for trainer in self.trainers.values():
            try:
                trainer.save_after_failure()
            except Exception as error:  # It must not hide the failure that ended the run.
                _log.warning("%s could not be saved in full: %s", trainer.state.name, error)
                is_unwritable |= isinstance(error, OSError)
        if is_unwritable:
            behaviors = [trainer.checkpointer.unsaved for trainer in self.trainers.values()]
            behaviors += [
                UnsavedBehavior(each)
                for each, _ in self._factory.unclaimed.values()
                if not each.is_imported
            ]
            settings = self._settings.for_record(self._seed)
            self.rescued_to = save_elsewhere(self._folder.path, settings, behaviors)

    def _close(self) -> None:
        self._failures.flush(everything=True)
        if self.trainers:
            self._publish_progress()
        for trainer in self.trainers.values():
            trainer.summaries.close()
        if self._factory.writers:
            self._factory.writers.close()
        if not self._folder.read_only and self._folder.is_in_place:
            timers = json.dumps(self._timers.to_dict(), indent=4).encode()
            with contextlib.suppress(OSError):
                write_atomically(self._folder.log_dir / TIMERS_FILE, timers)
