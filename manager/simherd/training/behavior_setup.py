"""Builds the trainer of a behavior when a simulator first shows it."""

from __future__ import annotations

import json
import logging
import zlib
from collections import Counter
from collections.abc import Callable, Mapping

import torch

from simherd.algorithms.base import Algorithm
from simherd.algorithms.built_checks import check_built
from simherd.checkpoints import restore
from simherd.checkpoints.behavior_files import (
    BehaviorFiles,
    SavedCheckpoint,
    choose_name,
    find_behavior,
)
from simherd.checkpoints.export import load_plugins_of
from simherd.checkpoints.format import detached
from simherd.checkpoints.results import RunFolder, behaviors_with_checkpoints
from simherd.checkpoints.saver import Saver
from simherd.checkpoints.status import TrainingStatus
from simherd.errors import SettingsError
from simherd.files import EVENTS_FILE, append_event
from simherd.networks.layers import seeded
from simherd.registries import ALGORITHMS
from simherd.reporting.findings import FindingLog
from simherd.reporting.plugins import CallbackWriter
from simherd.reporting.stats import ELO, StatsWriter, Summary
from simherd.reporting.summary_line import SummaryLines
from simherd.reporting.tensorboard import TensorBoardWriter
from simherd.reporting.timers import Timers
from simherd.rollouts.batches import Demonstrations
from simherd.settings import BehaviorSettings, NetworkSettings, RunSettings
from simherd.training.behavior import BehaviorTrainer
from simherd.training.behavior_checks import MemoryBudget, check_behavior, warn_of_scrambled_images
from simherd.training.checkpointer import BehaviorState, Checkpointer
from simherd.training.collector import NewBehavior
from simherd.training.curriculum import Curriculum
from simherd.training.demos import load_demos
from simherd.training.metrics import Scores, Summaries
from simherd.training.placement import DevicePicker
from simherd.training.recipe import apply_recipe
from simherd.training.self_play import League, SelfPlay
from simherd.training.stop import Stop
from simherd.training.updates import ThreadBudget, Updater
from simherd.training.watching.behavior import BehaviorWatch
from simherd.training.watching.lessons import lessons_beyond_max_steps
from simherd.training.writers import OutsideWriters
from simherd.unity.images import forced_order_warning

_log = logging.getLogger("simherd.training.run")


class TrainerFactory:
    """Checks each new behavior of a run, finds its checkpoint, and puts its trainer together."""

    def __init__(
        self,
        *,
        settings: RunSettings,
        seed: int,
        folder: RunFolder,
        status: TrainingStatus | None,
        devices: DevicePicker,
        threads: ThreadBudget,
        timers: Timers,
        stop: Stop,
        curriculum: Curriculum,
        self_play: SelfPlay,
        on_stats: Callable[[Summary], object] | None,
    ) -> None:
        """`status` is None in inference, which writes nothing."""
        self.unclaimed = restore.read_saved(folder, settings.simherd.resume_step)
        """The stored checkpoints of the behaviors that have not appeared yet, by name."""
        self.findings = FindingLog(folder.log_dir)
        self._settings = settings
        self._on_record = settings.for_record(seed)
        self._seed = seed
        self._folder = folder
        self._status = status
        self._devices = devices
        self._threads = threads
        self._timers = timers
        self._stop = stop
        self._curriculum = curriculum
        self._self_play = self_play
        self._on_stats = on_stats
        self.writers = None if folder.read_only else OutsideWriters(settings, folder.path)
        self.learning_bytes: Counter[str] = Counter()
        """The main memory that each behavior's buffer and updates will take."""
        self._memory = MemoryBudget()
        self._folder_names: list[str] = []
        """One for each trainer made so far."""

    def create(self, behavior: NewBehavior) -> BehaviorTrainer:
        """Returns a trainer that is ready for rollouts. Raises if the behavior cannot be used."""
        name, folder = behavior.behavior, self._folder
        settings = self._settings_of(name)
        saved = self.unclaimed.pop(name, None)
        initial = None if saved else restore.find_initial_weights(name, folder, self._settings)
        source = saved or initial
        if folder.read_only:
            if not source:
                raise SettingsError(
                    f"--inference: {folder.path} has no checkpoint of behavior {name}, only of "
                    f"{', '.join(behaviors_with_checkpoints(folder.path))}. Check --run-id and "
                    "--env."
                )
            settings = _settings_for_inference(name, settings, source)
        elif self._settings.simherd.recipe != "none":
            settings = apply_recipe(behavior, self._settings)
        check_behavior(name, behavior.spec, settings)
        acting_agents = len(behavior.sample[0]) if folder.read_only else None
        device = self._devices.for_behavior(name, behavior.spec, settings, acting_agents)
        self._check(
            behavior, settings, device, is_imported=bool(source and source.checkpoint.is_imported)
        )
        demos = load_demos(behavior, settings, self._settings.simherd.float_image_order)
        files = BehaviorFiles(folder.path, self._folder_name(name, saved))
        trainer = self._assemble(
            behavior,
            settings,
            device=device,
            demos=demos,
            files=files,
            saved=saved,
            initial=initial,
        )
        has_others = bool(self.unclaimed or self._folder_names)
        self._folder_names.append(files.name)
        if folder.read_only:
            return trainer
        self.findings.tell(lessons_beyond_max_steps(self._settings, name), trainer.state.step)
        if self._settings.simherd.recipe != "none":
            self._record_recipe(name, settings)
        if not trainer.is_training:
            _log.warning(
                "%s is past its max_steps (%d) already. Raise that to train it further.",
                name,
                settings.max_steps,
            )
        elif folder.resumes and not saved and has_others:
            _log.info("%s has no checkpoint in this run, and starts at step 0.", name)
        return trainer

    def _record_recipe(self, name: str, settings: BehaviorSettings) -> None:
        """Puts the settings that the behavior really trains with into configuration.yaml."""
        behaviors = self._on_record.behaviors | {self._settings.entry_for(name) or name: settings}
        self._on_record = self._on_record.model_copy(update={"behaviors": behaviors})
        self._folder.rewrite_configuration(self._on_record)

    def _settings_of(self, name: str) -> BehaviorSettings:
        try:
            settings = self._settings.for_behavior(name)
        except SettingsError as error:
            if not self._folder.read_only:
                details = {"code": "bad-behavior", "message": str(error)}
                append_event(self._folder.log_dir / EVENTS_FILE, "REFUSED", details)
            raise SettingsError(f"{error} [bad-behavior]") from None
        if self._settings.entry_for(name) is None:
            _log.warning("Behavior %s is not in the config, so it gets the default settings.", name)
        return settings

    def _check(
        self,
        behavior: NewBehavior,
        settings: BehaviorSettings,
        device: torch.device,
        is_imported: bool,
    ) -> None:
        if not self._folder.read_only:
            before = self._memory.host_bytes
            self._memory.reserve(behavior, settings, device)
            self.learning_bytes[behavior.behavior] = self._memory.host_bytes - before
        order = self._settings.simherd.float_image_order
        if is_imported and order == "auto":
            warn_of_scrambled_images(behavior)
        if warning := forced_order_warning(behavior.package, order, behavior.sample):
            _log.warning("%s", warning)

    def _folder_name(self, behavior: str, saved: SavedCheckpoint | None) -> str:
        if saved:
            return saved.path.parent.name
        if self._folder.read_only:
            return find_behavior(self._folder.path, behavior).name
        stored = [each.path.parent.name for each in self.unclaimed.values()]
        return choose_name(self._folder.path, behavior, taken=self._folder_names + stored)

    def _assemble(
        self,
        behavior: NewBehavior,
        settings: BehaviorSettings,
        *,
        device: torch.device,
        demos: Mapping[str, Demonstrations],
        files: BehaviorFiles,
        saved: SavedCheckpoint | None,
        initial: SavedCheckpoint | None,
    ) -> BehaviorTrainer:
        # By name, since the order in which behaviors appear may vary.
        seed = zlib.crc32(f"{self._seed} {behavior.behavior}".encode())
        algorithm_class: type[Algorithm] = ALGORITHMS[settings.trainer_type]
        with seeded(torch.Generator().manual_seed(seed), device):  # For a plug-in's own layers.
            algorithm = algorithm_class(behavior.spec, settings, seed, device, demos)
        if settings.trainer_type not in ALGORITHMS.paths:
            check_built(algorithm, settings.trainer_type)
        updater = Updater(
            algorithm=algorithm,
            settings=settings,
            threads=self._threads,
            timers=self._timers,
            stop=self._stop,
        )
        league = None
        if settings.self_play:
            league = League(settings.self_play, lambda: detached(updater.acting_weights), seed)
        state = BehaviorState(
            name=behavior.behavior,
            settings=settings,
            algorithm=algorithm,
            league=league,
            package=behavior.package,
        )
        scores = Scores(self._settings.simherd, self._curriculum)
        checkpointer = Checkpointer(
            state=state,
            saver=self._new_saver(state, files),
            scores=scores,
            curriculum=self._curriculum,
            self_play=self._self_play,
            timers=self._timers,
        )
        checkpointer.start(saved, initial)
        return BehaviorTrainer(
            state=state,
            files=files,
            updater=updater,
            checkpointer=checkpointer,
            summaries=self._new_summaries(state, files),
            scores=scores,
            watch=BehaviorWatch(state, self._curriculum, self.findings, not (saved or initial)),
            seed=seed,
            reports_lag=settings.threaded or bool(self._settings.simherd.ray),
        )

    def _new_saver(self, state: BehaviorState, files: BehaviorFiles) -> Saver | None:
        if self._status is None:
            return None
        return Saver(
            run=self._folder,
            files=files,
            run_id=self._settings.checkpoint_settings.run_id,
            status=self._status,
            keep_checkpoints=state.settings.keep_checkpoints,
            algorithm=state.algorithm,
        )

    def _new_summaries(self, state: BehaviorState, files: BehaviorFiles) -> Summaries:
        writers: list[StatsWriter] = [SummaryLines(), self._timers]
        if self._on_stats:
            writers.append(CallbackWriter(self._on_stats))
        if self.writers:
            settings = state.settings.model_dump(mode="json")
            writers.append(
                TensorBoardWriter(files.path, state.step, json.dumps(settings, indent=2))
            )
            writers += self.writers.for_behavior(state.name, settings)
        return Summaries(
            behavior=state.name,
            frequency=state.settings.summary_freq,
            reports_groups=state.algorithm.needs_groups,
            step=state.step,
            writers=writers,
            keeps_values=bool(self.writers and self.writers.needs_every_value),
            timers=self._timers,
            gauges=lambda: _gauges(self._curriculum, state.league),
        )


def _gauges(curriculum: Curriculum, league: League | None) -> dict[str, float]:
    lessons = curriculum.numbers.items()
    gauges = {f"Environment/Lesson Number/{name}": float(number) for name, number in lessons}
    return gauges | ({ELO: league.latest.rating} if league else {})


def _settings_for_inference(
    name: str, settings: BehaviorSettings, source: SavedCheckpoint
) -> BehaviorSettings:
    """It plays the network that was trained, with or without its config, and needs no demos."""
    saved, own = source.checkpoint, settings.network_settings
    stored = load_plugins_of(source)
    network = NetworkSettings.model_validate(
        (saved.network_settings or own.model_dump()) | {"deterministic": own.deterministic}
    )
    if not saved.is_imported and network.model_dump() != own.model_dump():
        _log.info("%s plays with the network_settings of its checkpoint.", name)
    hyperparameters = {"batch_size": network.memory.sequence_length if network.memory else 1}
    if stored and saved.trainer_type not in ALGORITHMS.paths:  # Its keys may have no defaults.
        hyperparameters = stored.hyperparameters.model_dump() | hyperparameters
    return BehaviorSettings.model_validate(
        settings.model_dump(include={"summary_freq", "time_horizon", "max_steps"})
        | {
            "trainer_type": saved.trainer_type,
            "network_settings": network,
            "hyperparameters": hyperparameters,
        }
    )
