"""The loop of a run: collect, learn, hand the weights back."""

from __future__ import annotations

import contextlib
import json
import logging
import math
import time
from collections.abc import Mapping
from pathlib import Path

from simherd.errors import SettingsError
from simherd.files import TIMERS_FILE, write_atomically
from simherd.herd.events import Event
from simherd.learning.rollout import Rollout
from simherd.reporting.failures import FailureReports, name_worker
from simherd.reporting.progress import BehaviorProgress, Progress
from simherd.training import behavior_settings, restore, saved_run
from simherd.training.behavior import BehaviorTrainer
from simherd.training.checkpoint_format import Checkpoint
from simherd.training.checkpoints import CheckpointFolder, Saved, find_behavior
from simherd.training.collector import Collector, Harvest, Newcomer, Seat
from simherd.training.context import RunContext
from simherd.training.demos import load_demos
from simherd.training.exits import handle_exit
from simherd.training.file_names import choose_name
from simherd.training.first_contact import check_behavior, warn_of_scrambled_images
from simherd.training.memory_budget import MemoryBudget
from simherd.training.rescue import save_elsewhere
from simherd.training.results import behaviors_with_checkpoints
from simherd.training.time_keeper import TimeKeeper
from simherd.unity.images import forced_order_warning

_log = logging.getLogger(__name__)


class Run:
    def __init__(self, context: RunContext, collector: Collector) -> None:
        self.trainers: dict[str, BehaviorTrainer] = {}
        self.has_collected = False
        self.rescued_to: Path | None = None
        """The run that has the weights, if this one's folder could not take them."""
        self._context = context
        self._settings = context.settings
        self._collector = collector
        self._latest_failure: str | None = None
        self._failures = FailureReports()
        self._seats: list[Seat] = []
        self._versions_sent: dict[str, int] = {}
        self._memory = MemoryBudget(context.device)
        self._time = TimeKeeper(context.timers)
        self._unjudged_steps = 0.0
        """Of each simulator, since the curriculum was last asked."""
        self._saved = saved_run.read_saved(context.folder, self._settings.simherd.resume_step)
        """Of behaviors that have not appeared yet."""
        if newest := saved_run.newest(self._saved):
            context.curriculum.resume(newest.lessons)
            context.self_play.resumed_team = newest.self_play.get("learning_team")
        context.curriculum.announce()
        collector.set_parameters(context.curriculum.samplers)
        self._first_contact = self._clock_save = time.monotonic()

    def train(self) -> None:
        """Until every behavior is past its max_steps, or a stop. Saves however it ends."""
        stop = self._context.stop
        stop.wake = self._collector.wake
        try:
            with self._context.threads.for_work(0):
                while not stop.is_requested() and not self._is_finished():
                    wanted = {seat: self._steps_wanted(seat) for seat in self._seats}
                    self._process(self._collector.collect(wanted))
                    if view := self._context.watchers.view:
                        view.offer(self._progress)
            if stop.error:
                raise stop.error
            for trainer in self.trainers.values():
                trainer.save(final=True)
            if not self._context.folder.read_only:
                self._time.advise()
        except BaseException:
            self._save_after_failure()
            raise
        finally:
            self._close()

    def _steps_wanted(self, seat: Seat) -> int:
        self_play, own = self._context.self_play, self.trainers[seat.behavior].steps_wanted
        if seat.team is None:
            return own
        due = self_play.steps_until_due(seat)
        return due if self_play.is_opponent(seat) else min(own, due)

    def _process(self, harvest: Harvest) -> None:
        self._time.note(harvest)
        for newcomer in harvest.newcomers:
            self._seat(newcomer)
        if harvest.newcomers:
            self._field_opponents()
        for trainer in self.trainers.values():
            for tag, values, aggregation in harvest.simulator_stats:
                trainer.summaries.book.add(tag, values, aggregation)
        self._unjudged_steps += harvest.simulator_steps / self._settings.env_settings.num_envs
        self._absorb(harvest.rollouts)
        if not self._context.folder.read_only:
            if harvest.rollouts:  # Not by the clock: a seed repeats a run.
                self._advance_lessons()
            self._advance_self_play()
        if not self._context.stop.is_requested():  # Else the same signal ended the simulators.
            is_alone = self._settings.env_settings.num_envs == 1
            for event in harvest.exits:
                self._note_exit(event)
                handle_exit(event, is_alone, self._failures, self.trainers.values())
        self._failures.flush()
        self._watch_the_clock()

    def _note_exit(self, event: Event) -> None:
        assert event.cause
        when, who = time.strftime("%H:%M:%S"), name_worker(event.worker_id, event.cause)
        self._latest_failure = f"{when}, worker {who}: {event.cause.summary}"
        if on_event := self._context.watchers.on_event:
            on_event(event)

    def _progress(self) -> Progress:
        behaviors = [
            BehaviorProgress(
                name,
                each.step,
                each.settings.max_steps,
                each.scores.reward,
                each.rating,
                each.is_training,
            )
            for name, each in self.trainers.items()
        ]
        lessons = self._context.curriculum.lesson_names
        workers = self._collector.workers()
        return Progress(behaviors, workers, lessons, self._latest_failure, self._seconds_left)

    @property
    def _seconds_left(self) -> float:
        limit = self._settings.simherd.stop_after_minutes or math.inf
        return max(0.0, limit * 60 - self._context.timers.elapsed_s)

    def _watch_the_clock(self) -> None:
        limit, stop = self._settings.simherd.stop_after_minutes, self._context.stop
        if not self._seconds_left and not stop.is_requested():
            _log.info("The run has lasted its %g minutes (--stop-after-minutes).", limit)
            stop.request("time_limit")
        period = self._settings.simherd.checkpoint_minutes * 60
        if period and time.monotonic() - self._clock_save >= period:
            for trainer in self.trainers.values():
                trainer.save_by_the_clock()
            self._clock_save = time.monotonic()

    def _absorb(self, rollouts: Mapping[Seat, Rollout]) -> None:
        self_play = self._context.self_play
        for seat, rollout in rollouts.items():
            self.has_collected = True
            if self_play.is_opponent(seat):
                self_play.note_opponent(seat, rollout)
                continue
            if seat.team is not None:
                self_play.note_learner(seat, rollout)
            self._context.curriculum.note_rollout(seat.behavior, rollout)
            self.trainers[seat.behavior].absorb(rollout)
        for name, trainer in self.trainers.items():
            if trainer.catch_up() or trainer.updates != self._versions_sent.get(name):
                self._send_weights(name)

    def _send_weights(self, name: str) -> None:
        trainer = self.trainers[name]
        self._versions_sent[name] = trainer.updates
        for seat in self._seats:
            if seat.behavior == name and not self._context.self_play.is_opponent(seat):
                self._collector.load_weights(seat, trainer.acting_weights, trainer.updates)

    def _advance_lessons(self) -> None:
        curriculum = self._context.curriculum
        progress = {name: trainer.progress for name, trainer in self.trainers.items()}
        if any(each.step >= each.settings.summary_freq for each in self.trainers.values()):
            curriculum.warn_of_absent(self.trainers)
        moved, needs_reset = curriculum.advance(progress, self._unjudged_steps)
        self._unjudged_steps = 0
        if moved:
            self._collector.set_parameters(curriculum.samplers)
            if needs_reset:
                self._absorb(self._collector.restart_episodes())
            curriculum.forget_episodes()

    def _advance_self_play(self) -> None:
        self_play = self._context.self_play
        training = [name for name, trainer in self.trainers.items() if trainer.is_training]
        if (team := self_play.next_team(training)) is not None:
            self._absorb(self._collector.restart_episodes())  # Still in their old roles.
            self_play.change_team(team)
            for name in self.trainers:
                self._send_weights(name)
        self._field_opponents()

    def _field_opponents(self) -> None:
        for seat, weights in self._context.self_play.swaps():
            self._collector.load_weights(seat, weights, version=-1)

    def _is_finished(self) -> bool:
        if self._context.folder.read_only or not self.trainers:
            return False
        if any(trainer.is_training for trainer in self.trainers.values()):
            return False
        # On a resume, a behavior that appears late may be the only one with steps left.
        waited = time.monotonic() - self._first_contact
        return waited > self._settings.env_settings.timeout_wait or not any(
            self._has_steps_left(checkpoint) for checkpoint, _ in self._saved.values()
        )

    def _has_steps_left(self, checkpoint: Checkpoint) -> bool:
        with contextlib.suppress(SettingsError):  # No longer in the config.
            return checkpoint.step <= self._settings.for_behavior(checkpoint.behavior).max_steps
        return False

    def _seat(self, newcomer: Newcomer) -> None:
        name = newcomer.behavior
        if name not in self.trainers:
            is_first = not self.trainers
            self.trainers[name] = self._new_trainer(newcomer)
            if is_first:
                self._first_contact = time.monotonic()
                if on_first_step := self._context.watchers.on_first_step:
                    on_first_step()
        trainer = self.trainers[name]
        seat = Seat(name, newcomer.team if trainer.league else None)
        if seat in self._seats:
            _log.info("Behavior %s has several teams. They all act with one policy.", name)
            return
        if trainer.league:
            self._context.self_play.join(name, trainer.league, newcomer.team)
        self._seats.append(seat)
        self._collector.add_seat(seat, trainer.plan_seat())

    def _new_trainer(self, newcomer: Newcomer) -> BehaviorTrainer:
        name, folder = newcomer.behavior, self._context.folder
        settings = behavior_settings.configured(name, self._settings, folder)
        saved = self._saved.pop(name, None)
        initial = None if saved else restore.find_initial_weights(name, folder, self._settings)
        if folder.read_only:
            if not (played := saved or initial):
                raise SettingsError(
                    f"--inference: {folder.path} has no checkpoint of behavior {name}, only of "
                    f"{', '.join(behaviors_with_checkpoints(folder.path))}. Check --run-id and "
                    "--env."
                )
            settings = behavior_settings.for_inference(name, settings, played[0])
        check_behavior(name, newcomer.spec, settings)
        if not folder.read_only:
            self._memory.reserve(newcomer, settings)
        order = self._settings.simherd.float_image_order
        if (source := saved or initial) and source[0].is_imported and order == "auto":
            warn_of_scrambled_images(newcomer)
        if warning := forced_order_warning(newcomer.package, order, newcomer.sample):
            _log.warning("%s", warning)
        demos = load_demos(newcomer, settings, order)
        files = CheckpointFolder(folder.path, self._folder_name(name, saved))
        trainer = BehaviorTrainer(
            name, newcomer.spec, settings, demos, self._context, files, newcomer.package
        )
        trainer.start(saved, initial)
        if folder.read_only:
            return trainer
        if not trainer.is_training:
            _log.warning(
                "%s is past its max_steps (%d) already. Raise that to train it further.",
                *(name, settings.max_steps),
            )
        elif folder.resumes and not saved and (self._saved or self.trainers):
            _log.info("%s has no checkpoint in this run, and starts at step 0.", name)
        return trainer

    def _folder_name(self, behavior: str, saved: Saved | None) -> str:
        folder = self._context.folder
        if saved:
            return saved.path.parent.name
        if folder.read_only:
            return find_behavior(folder.path, behavior).name
        taken = [each.files.name for each in self.trainers.values()]
        taken += [each.path.parent.name for each in self._saved.values()]
        return choose_name(folder.path, behavior, taken)

    def _save_after_failure(self) -> None:
        is_unwritable = False
        for trainer in self.trainers.values():
            try:
                trainer.save_after_failure()
            except Exception as error:  # It must not hide the failure that ended the run.
                _log.warning("%s could not be saved in full: %s", trainer.name, error)
                is_unwritable |= isinstance(error, OSError)
        if is_unwritable:
            behaviors = [trainer.unsaved_state for trainer in self.trainers.values()]
            behaviors += [(each, None) for each, _ in self._saved.values() if not each.is_imported]
            settings = self._settings.for_record(self._context.seed)
            self.rescued_to = save_elsewhere(self._context.folder.path, settings, behaviors)

    def _close(self) -> None:
        self._failures.flush(everything=True)
        for trainer in self.trainers.values():
            trainer.summaries.close()
        if not self._context.folder.read_only and self._context.folder.is_in_place:
            timers = json.dumps(self._context.timers.to_dict(), indent=4).encode()
            with contextlib.suppress(OSError):
                write_atomically(self._context.folder.log_dir / TIMERS_FILE, timers)
