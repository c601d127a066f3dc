"""The loop of a run: collect, learn, hand the weights back."""

from __future__ import annotations

import contextlib
import json
import logging
import time
from collections.abc import Callable
from pathlib import Path

from mlagents_envs.base_env import BehaviorSpec

from simherd.errors import EnvExitedError, SettingsError
from simherd.files import EVENTS_FILE, append_event, write_atomically
from simherd.herd.events import Event, Outcome
from simherd.reporting.failures import FailureReports
from simherd.settings import BehaviorSettings, NetworkSettings
from simherd.training.behavior import BehaviorTrainer, RunContext
from simherd.training.checkpoint_format import Checkpoint
from simherd.training.checkpoints import CheckpointFolder
from simherd.training.collector import Collector, Harvest
from simherd.training.first_contact import check_behavior
from simherd.training.results import behaviors_with_checkpoints, file_name
from simherd.training.support import check_defaults_supported

_log = logging.getLogger(__name__)


class Run:
    def __init__(
        self, context: RunContext, collector: Collector, on_first_step: Callable[[], None]
    ) -> None:
        self.trainers: dict[str, BehaviorTrainer] = {}
        self.has_collected = False
        self._context = context
        self._settings = context.settings
        self._collector = collector
        self._on_first_step = on_first_step
        self._failures = FailureReports()
        self._saved = self._read_checkpoints()
        """Of behaviors that have not appeared yet, by folder name."""
        self._first_contact = self._clock_save = time.monotonic()

    def train(self) -> None:
        """Until every behavior is past its max_steps, or a stop. Saves however it ends."""
        stop = self._context.stop
        stop.wake = self._collector.wake
        try:
            with self._context.threads.for_work(0):
                while not stop.is_requested() and not self._is_finished():
                    wanted = {name: each.steps_wanted for name, each in self.trainers.items()}
                    self._process(self._collector.collect(wanted))
            if stop.error:
                raise stop.error
            self._save_all()
        except BaseException:
            self._save_after_failure()
            raise
        finally:
            self._close()

    def _process(self, harvest: Harvest) -> None:
        self._context.timers.add("simulators", harvest.waiting_s)
        self._context.timers.add("acting", harvest.acting_s)
        for name, spec in harvest.new_behaviors.items():
            self._add_behavior(name, spec)
        for trainer in self.trainers.values():
            for tag, values, aggregation in harvest.simulator_stats:
                trainer.summaries.book.add(tag, values, aggregation)
        for name, rollout in harvest.rollouts.items():
            trainer = self.trainers[name]
            self.has_collected = True
            trainer.absorb(rollout)
            self._collector.load_weights(name, trainer.learner.actor.state_dict(), trainer.updates)
        if not self._context.stop.is_requested():  # Else the same signal ended the simulators.
            for event in harvest.exits:
                self._on_exit(event)
        self._failures.flush()
        period = self._settings.simherd.checkpoint_minutes * 60
        if period and time.monotonic() - self._clock_save >= period:
            for trainer in self.trainers.values():
                trainer.save_by_the_clock()
            self._clock_save = time.monotonic()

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

    def _read_checkpoints(self) -> dict[str, tuple[Checkpoint, Path]]:
        folder = self._context.folder
        names = behaviors_with_checkpoints(folder.path) if folder.resumes else []
        step = self._settings.simherd.resume_step
        found = {name: CheckpointFolder(folder.path, name).load(step) for name in names}
        return {name: saved for name, saved in found.items() if saved}

    def _add_behavior(self, name: str, spec: BehaviorSpec) -> None:
        if not self.trainers:
            self._first_contact = time.monotonic()
            self._on_first_step()
        saved = self._saved.pop(file_name(name), None)
        settings = self._settings_for(name, saved and saved[0])
        check_behavior(name, spec, settings)
        trainer = BehaviorTrainer(name, spec, settings, saved, self._context)
        self.trainers[name] = trainer
        self._collector.add_policy(name, trainer.new_policy(), settings.time_horizon)
        if self._context.folder.read_only:
            return
        if settings.threaded:
            _log.info("%s has `threaded: true`; this release collects and learns in turn.", name)
        if not trainer.is_training:
            _log.warning(
                "%s is past its max_steps (%d) already. Raise that to train it further.",
                *(name, settings.max_steps),
            )
        elif self._context.folder.resumes and not saved and (self._saved or len(self.trainers) > 1):
            _log.info("%s has no checkpoint in this run, and starts at step 0.", name)

    def _settings_for(self, name: str, saved: Checkpoint | None) -> BehaviorSettings:
        folder = self._context.folder
        try:
            settings = self._settings.for_behavior(name)
        except SettingsError as error:
            if not folder.read_only:
                details = {"code": "bad-behavior", "message": str(error)}
                append_event(folder.log_dir / EVENTS_FILE, "REFUSED", details)
            raise SettingsError(f"{error} [bad-behavior]") from None
        if self._settings.entry_for(name) is None:
            check_defaults_supported(settings)
            _log.warning("Behavior %s is not in the config, so it gets the default settings.", name)
        if not folder.read_only or folder.initialize_from or settings.init_path:
            return settings
        if saved is None:
            raise SettingsError(
                f"--inference: {folder.path} has no checkpoint of behavior {name}, only of "
                f"{', '.join(behaviors_with_checkpoints(folder.path))}. Check --run-id and --env."
            )
        return _with_saved_network(name, settings, saved)

    def _on_exit(self, event: Event) -> None:
        cause, env = event.cause, self._settings.env_settings
        assert cause
        if event.outcome is Outcome.FATAL:
            if cause.restartable and (event.specs or event.generation):
                _log.warning("No worker is left to restart (see --max-lifetime-restarts).")
            raise EnvExitedError(cause)
        if event.outcome is Outcome.WAITING:
            is_editor = env.num_envs == 1
            what_next = "Press Play to continue." if is_editor else "Start that player again."
            if is_editor and cause.code == "sim-quit":
                _log.info("The Editor left Play mode.")
            else:
                self._failures.report(event.worker_id, cause, what_next)
            if is_editor:
                self._save_all()
                _log.info("%s Ctrl-C ends the run.", what_next)
            return
        if event.outcome is Outcome.RETIRED:
            what_next = "This worker is retired (see --max-lifetime-restarts); the others go on."
        elif event.env_index is not None:
            what_next = f"Replacing its environment {event.env_index}."
        elif event.restart_in:
            what_next = f"Restarting it in {event.restart_in:.0f} s (see --restarts-rate-limit-n)."
        else:
            what_next = "Restarting it."
        self._failures.report(event.worker_id, cause, what_next)
        if cause.code == "sim-quit":  # Someone may be about to end the whole run.
            for trainer in self.trainers.values():
                trainer.save_by_the_clock()

    def _save_all(self) -> None:
        for trainer in self.trainers.values():
            trainer.save(final=True)

    def _save_after_failure(self) -> None:
        for trainer in self.trainers.values():
            try:
                trainer.save_after_failure()
            except Exception as error:  # It must not hide the failure that ended the run.
                _log.warning("%s could not be saved in full: %s", trainer.name, error)

    def _close(self) -> None:
        self._failures.flush(everything=True)
        for trainer in self.trainers.values():
            trainer.summaries.close()
        if not self._context.folder.read_only:
            timers = json.dumps(self._context.timers.to_dict(), indent=4).encode()
            with contextlib.suppress(OSError):
                write_atomically(self._context.folder.log_dir / "timers.json", timers)


def _with_saved_network(
    name: str, settings: BehaviorSettings, saved: Checkpoint
) -> BehaviorSettings:
    """Inference plays the network that was trained, with or without its config."""
    chosen = {"deterministic": settings.network_settings.deterministic}
    network = NetworkSettings.model_validate(saved.network_settings | chosen)
    if network != settings.network_settings:
        _log.info("%s plays with the network_settings of its checkpoint.", name)
    return settings.model_copy(update={"network_settings": network})
