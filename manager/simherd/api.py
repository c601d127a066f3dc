"""One call that runs a training."""

from __future__ import annotations

import logging
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from simherd.cause import Phase
from simherd.diagnosis.diagnose import cause_of
from simherd.diagnosis.evidence import Finding
from simherd.errors import RunError, SettingsError, SideChannelError
from simherd.training import ending
from simherd.training.curriculum import Curriculum
from simherd.training.python_envs import factory_for
from simherd.training.results import RunFolder, open_run_folder
from simherd.training.status import TrainingStatus
from simherd.training.stop import StopRequest
from simherd.training.support import check_supported
from simherd.unity.preflight import resolve_command

if TYPE_CHECKING:
    from simherd.settings import RunSettings
    from simherd.training.run import Run

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunResult:
    path: Path
    steps: dict[str, int]
    """By behavior."""
    ended: str
    """`max_steps`, or the reason given to the `StopRequest`."""


def train(
    settings: RunSettings,
    *,
    stop: StopRequest | None = None,
    on_start: Callable[[RunFolder], None] = lambda folder: None,
    on_first_step: Callable[[], None] = lambda: None,
) -> RunResult:
    """Runs until every behavior is past its max_steps, or `stop` is requested.

    Raises:
        SettingsError: If the settings cannot be used, alone or with this simulator.
        RunError: For any other failure, after saving what was learned.
    """
    check_supported(settings)
    seed = settings.env_settings.seed
    seed = secrets.randbelow(10_000) if seed == -1 else seed
    _check_build(settings.env_settings.env_path)  # Before --force moves anything.
    try:
        with open_run_folder(settings, seed) as folder:
            on_start(folder)
            return _Training(settings, seed, folder, stop or StopRequest(), on_first_step).run()
    except (Finding, OSError) as error:
        results = Path(settings.checkpoint_settings.results_dir)
        raise RunError(ending.explain(error, "launch", results)) from error


def _check_build(path: str | None) -> None:
    try:
        if path is not None and factory_for(path) is None:
            resolve_command(path)
    except Finding as finding:
        raise RunError(cause_of(finding, "simulator", "launch")) from None


class _Training:
    """A run in its folder, and the record of how it ended."""

    def __init__(
        self,
        settings: RunSettings,
        seed: int,
        folder: RunFolder,
        stop: StopRequest,
        on_first_step: Callable[[], None],
    ) -> None:
        self._settings = settings
        self._seed = seed
        self._folder = folder
        self._stop = stop
        self._on_first_step = on_first_step
        self._status = None if folder.read_only else TrainingStatus(folder.log_dir)
        self._phase: Phase = "launch"
        self._run: Run | None = None

    def run(self) -> RunResult:
        status, path = self._status, self._folder.path
        try:
            if status:
                status.write()
            steps = self._train()
            if self._stop.error:  # From a thread, during the last save.
                raise self._stop.error
        except (SettingsError, SideChannelError) as error:
            self._withdraw_settings()
            if status:
                status.record_end(f"refused: {error}")
            raise
        except Exception as error:
            cause = ending.explain(error, self._phase, path)
            if cause.code == "resume-mismatch":
                self._withdraw_settings()
            if not status:
                raise RunError(cause) from error
            ending.record_failure(path, cause)
            raise RunError(cause, ending.how_to_continue(path)) from error
        ended = self._stop.reason or "max_steps"
        if status:
            status.record_end(ended)
        return RunResult(path, steps, ended)

    def _train(self) -> dict[str, int]:
        from simherd.reporting.timers import Timers
        from simherd.side_channels import StatsSideChannel
        from simherd.training.head_start import poll_while_importing
        from simherd.training.parameters import Parameters
        from simherd.training.simulators import launch_herd

        settings, seed, folder, status = self._settings, self._seed, self._folder, self._status
        timers = Timers()
        _log.info("%s %s, with seed %d.", "Training in" if status else "Playing", folder.path, seed)
        stats = [StatsSideChannel() for _ in range(settings.env_settings.num_envs)]
        parameters, log_dir = Parameters(settings, seed), folder.log_dir if status else None
        with launch_herd(settings, seed, log_dir, stats, parameters) as herd:
            # The lessons of a resumed run are in its checkpoints, which it takes torch to read.
            curriculum = Curriculum(settings)
            parameters.send(curriculum.samplers)
            must_wait = settings.simherd.in_process or (folder.resumes and curriculum.has_lessons)
            early = [] if must_wait else poll_while_importing(herd, "simherd.training.run")

            from simherd.training.behavior import RunContext
            from simherd.training.compute import Threads, choose_device
            from simherd.training.local_collector import LocalCollector
            from simherd.training.run import Run
            from simherd.training.self_play import SelfPlay

            device = choose_device(settings.torch_settings.device)
            env = settings.env_settings
            threads = Threads(is_repeatable=env.seed != -1 and env.num_envs == 1)
            context = RunContext(
                *(settings, seed, folder, status, device, threads, timers, self._stop),
                *(curriculum, SelfPlay()),
            )
            collector = LocalCollector(herd, stats, parameters)
            collector.hold(early)
            run = self._run = Run(context, collector, self._note_first_step)
            run.train()
        return {name: trainer.step for name, trainer in run.trainers.items()}

    def _withdraw_settings(self) -> None:
        if not (self._run and self._run.has_collected):
            self._folder.restore_configuration()

    def _note_first_step(self) -> None:
        self._phase = "step"
        self._on_first_step()
