"""`train`, the one call that runs a training, and the record of how that ended."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from simherd.cause import Cause, Phase
from simherd.checkpoints.results import RunFolder, open_run_folder, with_stored_recipe
from simherd.checkpoints.status import TrainingStatus
from simherd.diagnosis.diagnose import cause_of
from simherd.diagnosis.evidence import KnownFailure
from simherd.errors import RunError, SettingsError, SideChannelError
from simherd.files import run_holding
from simherd.herd.events import Event
from simherd.herd.source import SideChannelLike
from simherd.reporting.notebook import curves_of, notebook_view
from simherd.reporting.progress import Progress
from simherd.reporting.progress_file import ProgressFile
from simherd.reporting.stats import Summary
from simherd.reporting.timers import Timers
from simherd.settings.flags import flags_by_path
from simherd.settings.load import as_yaml, load_settings
from simherd.training import ending
from simherd.training.curriculum import Curriculum
from simherd.training.given_env import GivenEnv, split_env
from simherd.training.settings_checks import (
    check_stored_program,
    check_supported,
    names_env,
)
from simherd.training.simulators import factory_for, launch_simulators, poll_while_importing
from simherd.training.spinning import brief_spinning
from simherd.training.stop import Stop, StopRequest
from simherd.training.watchers import Watchers
from simherd.unity.preflight import resolve_command

if TYPE_CHECKING:
    from simherd.settings import RunSettings
    from simherd.training.collector import Collector
    from simherd.training.run import Run

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunResult:
    """What `train` returns: where the run is, and how far each behavior came."""

    path: Path
    steps: dict[str, int]
    """By behavior, as are `rewards`, `models` and `best_models`."""
    rewards: dict[str, float | None]
    """The mean of the last 100 episodes, own and group reward together."""
    models: dict[str, Path]
    best_models: dict[str, Path]
    ended: str
    """`max_steps`, `target_reward`, `plateau`, `time_limit`, or a `StopRequest`'s reason."""

    def _repr_html_(self) -> str:
        """What a notebook shows."""
        lines = [f"The run {self.path} has ended ({self.ended})."]
        for name, step in self.steps.items():
            reward = "none" if self.rewards[name] is None else f"{self.rewards[name]:.3f}"
            lines.append(f"{name}: step {step:,}, reward {reward}, model {self.models.get(name)}")
        return curves_of(self.path, lines)


def train(
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    on_stats: Callable[[Summary], object] | None = None,
    on_event: Callable[[Event], object] | None = None,
    stop: StopRequest | None = None,
    side_channels: Iterable[SideChannelLike] = (),
    **flags: Any,
) -> RunResult:
    """Runs a training in this process, as `simherd learn --no-guardian` does.

    Args:
        config: A YAML file, or its content.
        overrides: As for `--set`, such as `{"behaviors.Name.max_steps": 1000}`.
        on_stats: Gets each behavior's summary, every `summary_freq` steps.
        on_event: Gets every `ENV_EXITED` event.
        stop: Its `request` makes the run save and return, from a callback or another thread.
        side_channels: They talk to all simulators. They run on this thread, as `on_stats` does.
        flags: Those of `learn`, with underscores: `env="Build/Game", num_envs=4`. `env` may also
            be a source as `EnvManager` takes them, or a list with one for each simulator.

    Raises:
        SettingsError: If the settings cannot be used, alone or with this simulator.
        RunError: For any other failure, a callback's too, after saving what was learned.
    """
    assignments = [f"{key}={as_yaml(value)}" for key, value in (overrides or {}).items()]
    source = config if config is None or isinstance(config, Mapping) else Path(config)
    flags, given = split_env(flags, side_channels)
    with brief_spinning():  # A plug-in loads torch before the seed is known.
        loaded = load_settings(source, flags_by_path(flags), assignments)
    for warning in loaded.warnings:
        _log.warning("%s", warning)
    settings = loaded.settings
    if given.sources and "env" not in flags:  # The user starts them, whatever the config names.
        env = settings.env_settings.model_copy(update={"env_path": None})
        settings = settings.model_copy(update={"env_settings": env})
    given.check(settings)
    is_named = names_env(flags.get("env"), assignments)
    check_stored_program(run_holding(source), settings.env_settings, is_named)
    with (stop or StopRequest())._for_one_run() as own, notebook_view() as view:
        watchers = Watchers(on_stats=on_stats, on_event=on_event, view=view)
        return run_training(settings, own, watchers, given)


def run_training(
    settings: RunSettings, stop: Stop, watchers: Watchers, given: GivenEnv | None = None
) -> RunResult:
    """Runs a training with settings that are already loaded. Raises as `train` does."""
    with brief_spinning(settings.is_repeatable):
        settings = with_stored_recipe(settings)
        check_supported(settings)
        seed = settings.env_settings.draw_seed()
        if not (given and given.sources):
            check_build(settings)  # Before --force moves anything.
        try:
            with open_run_folder(settings, seed) as folder:
                if watchers.on_start:
                    watchers.on_start(folder)
                return _Training(settings, seed, folder, stop, watchers, given).run()
        except (KnownFailure, OSError) as error:
            results = Path(settings.checkpoint_settings.results_dir)
            raise RunError(ending.explain(error, "launch", results)) from error


def check_build(settings: RunSettings) -> None:
    """Refuses a build that cannot start here. A cluster's nodes check their own copies."""
    path, runs_here = settings.env_settings.env_path, not settings.simherd.is_on_other_machines
    try:
        if path is not None and factory_for(path) is None and runs_here:
            resolve_command(path)
    except KnownFailure as failure:
        raise RunError(cause_of(failure, "simulator", "launch")) from None


class _Training:
    """Opens a run's collector, trains, and records in the run's folder how that ended."""

    def __init__(
        self,
        settings: RunSettings,
        seed: int,
        folder: RunFolder,
        stop: Stop,
        watchers: Watchers,
        given: GivenEnv | None,
    ) -> None:
        self._settings = settings
        self._given = given
        self._seed = seed
        self._folder = folder
        self._stop = stop
        self._watchers = watchers
        self._status = None if folder.read_only else TrainingStatus(folder.log_dir)
        self._run: Run | None = None

    def run(self) -> RunResult:
        status, path = self._status, self._folder.path
        try:
            if status:
                status.write()
                ProgressFile(self._folder.log_dir).write(Progress([], [], {}, None))
            result = self._train()
            if self._stop.error:  # From a thread, during the last save.
                raise self._stop.error
        except (SettingsError, SideChannelError) as error:
            self._withdraw_settings()
            self._record_end(f"refused: {error}")
            raise
        except (Exception, SystemExit) as error:
            phase: Phase = "step" if self._run and self._run.trainers else "launch"
            cause = ending.explain(error, phase, path)
            if isinstance(error, SystemExit) and cause.code != "plugin-error":
                raise  # The caller's own, as from a signal handler.
            if cause.code == "resume-mismatch":
                self._withdraw_settings()
            raise RunError(cause, self._record_failure(cause) if status else None) from error
        self._record_end(result.ended)
        return result

    def _record_end(self, reason: str) -> None:
        if self._status and self._folder.is_in_place:
            self._status.record_end(reason)

    def _record_failure(self, cause: Cause) -> str:
        """Writes the cause into the run's folder, and returns what the user can do next."""
        places = [self._folder.path] if self._folder.is_in_place else []
        places += [self._run.rescued_to] if self._run and self._run.rescued_to else []
        for place in places:
            ending.record_failure(place, cause)
        return ending.how_to_continue(places[-1]) if places else "The run has ended."

    def _train(self) -> RunResult:
        settings, seed, folder, status = self._settings, self._seed, self._folder, self._status
        timers, curriculum = Timers(), Curriculum(settings)
        _log.info("%s %s, with seed %d.", "Training in" if status else "Playing", folder.path, seed)
        with self._open_collector(curriculum) as collector:
            from simherd.training.run import Run  # Only now, since it loads torch.

            run = self._run = Run(
                settings=settings,
                seed=seed,
                folder=folder,
                status=status,
                collector=collector,
                curriculum=curriculum,
                timers=timers,
                stop=self._stop,
                watchers=self._watchers,
            )
            run.train()
        return self._result(run)

    def _open_collector(self, curriculum: Curriculum) -> AbstractContextManager[Collector]:
        log_dir = self._folder.log_dir if self._status else None
        if self._settings.simherd.ray:
            from simherd.cluster.collector import ray_collector

            return ray_collector(self._settings, self._seed, log_dir)
        return self._local_collector(curriculum, log_dir)

    @contextmanager
    def _local_collector(self, curriculum: Curriculum, log_dir: Path | None) -> Iterator[Collector]:
        simulators = launch_simulators(
            self._settings,
            seed=self._seed,
            samplers=curriculum.samplers,
            log_dir=log_dir,
            given=self._given,
        )
        with simulators.herd as herd:
            herd._name_lesson(curriculum.lesson)
            # The lessons of a resumed run are in its checkpoints, which it takes torch to read.
            lacks_lessons = self._folder.resumes and curriculum.has_lessons
            must_wait = self._settings.simherd.in_process or lacks_lessons
            early = [] if must_wait else poll_while_importing(herd, "simherd.training.run")

            from simherd.training.local_collector import LocalCollector

            collector = LocalCollector(simulators)
            collector.hold(early)
            yield collector

    def _result(self, run: Run) -> RunResult:
        trainers = run.trainers.items()
        reasons = (self._stop.reason, *(each.stopped_by for _, each in trainers), "max_steps")
        return RunResult(
            self._folder.path,
            steps={name: each.state.step for name, each in trainers},
            rewards={name: each.scores.reward for name, each in trainers},
            models={
                name: each.files.model_path
                for name, each in trainers
                if each.files.model_path.exists()
            },
            best_models={
                name: each.files.best_model for name, each in trainers if each.scores.best
            },
            ended=next(filter(None, reasons)),
        )

    def _withdraw_settings(self) -> None:
        """Puts the earlier configuration.yaml back, if nothing was collected with the new one."""
        if not (self._run and self._run.has_collected):
            self._folder.restore_configuration()
