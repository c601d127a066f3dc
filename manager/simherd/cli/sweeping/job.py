"""One run of a sweep: `simherd learn` in a child process, and then `simherd eval` on its model."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from simherd.cli.sweeping.child import WATCHES_LIFELINE
from simherd.cli.sweeping.hopeless import reward_curves
from simherd.cli.sweeping.ledger import Trial
from simherd.diagnosis.logs import read_log
from simherd.files import LOG_FOLDER, STATUS_FILE, write_atomically
from simherd.guarded_read import UnreadableFile, read_json_object
from simherd.herd.child import ChildProcess
from simherd.herd.deadline import Deadline
from simherd.reporting.history import read_curves
from simherd.settings import RunSettings, dump_yaml
from simherd.settings.section import HIGHEST_SEED
from simherd.training.settings_checks import is_python_env

_SETTINGS_FILE, _FIGURES_FILE = "settings.yaml", "eval.json"
_FRESH_SEEDS = 1_000_000
_LEAST_JUDGING_S = 600.0
_FINISHED = ("max_steps", "target_reward", "plateau", "time_limit")
_ERROR = "[ERROR] "


class _RunFailed(Exception):
    """The text is the cause."""


class JobOptions(NamedTuple):
    """What all runs of a sweep share."""

    folder: Path
    episodes: int
    threads: int
    ports_per_job: int
    learn_flags: Sequence[str]


def run_folder(sweep: Path, trial: Trial, seed: int) -> Path:
    return sweep / trial.name / f"seed-{seed}"


def _training_seconds(run: Path) -> float:
    """Over all its starts, to the nearest summary."""
    times = [point.time for points in read_curves(run).values() for point in points]
    return max(times, default=0.0) - min(times, default=0.0)


class SeedJob:
    """Takes one run from the state that the ledger has for it to a score, or to a failure."""

    def __init__(
        self, *, trial: Trial, seed: int, settings: RunSettings, slot: int, options: JobOptions
    ) -> None:
        """`slot` differs between the jobs that run at the same time, and chooses their ports."""
        self.trial, self.seed, self.slot = trial, seed, slot
        self.run = trial.runs[seed]
        self.folder = run_folder(options.folder, trial, seed)
        self._settings = settings
        self._options = options
        self._settings_file = self.folder.with_name(_SETTINGS_FILE).absolute()
        self._settings_file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(self._settings_file, dump_yaml(settings).encode())
        self._judging: Deadline | None = None
        self.behaviors: list[str] = []
        """Those that it has trained, once that is over."""
        self.process = self._judge() if self.run.state == "trained" else self._train()

    @property
    def name(self) -> str:
        return f"{self.trial.name}, seed {self.seed}"

    @property
    def is_overdue(self) -> bool:
        """Whether judging has taken so long that the model's episodes may never end."""
        return self._judging is not None and not self._judging.next_wait()

    def advance(self) -> bool:
        """Call it when `process` has ended or `is_overdue`. Returns whether the job is over."""
        has_ended = self.process.returncode is not None
        self.process.close()
        has_trained = self.run.state == "trained"
        try:
            if not has_ended:
                raise _RunFailed(
                    f"Its model did not finish {self._options.episodes} episodes in 10 minutes, "
                    "nor in twice the time of its training. Give the agent a Max Step, or lower "
                    "--episodes."
                )
            if self.process.returncode != 0:
                raise _RunFailed(self._last_error())
            self.run.score = self._reward_in_eval() if has_trained else self._note_training()
        except (_RunFailed, FileNotFoundError, UnreadableFile) as error:
            self.run.state, self.run.cause = "failed", f"{error} Log: {self._log}"
            return True
        if self.run.score is None:
            self.run.state, self.process = "trained", self._judge()
            return False
        self.run.state = "done"
        return True

    def _train(self) -> ChildProcess:
        run = self._settings.checkpoint_settings
        words = ["learn", str(self._settings_file), "--resume-if-exists", f"--seed={self.seed}"]
        words.append(f"--run-id={run.run_id}/{self.trial.name}/{self.folder.name}")
        return self._start("", [*words, *self._options.learn_flags], "log")

    def _judge(self) -> ChildProcess:
        """Every trial plays the same fresh seeds, in the last lesson of each curriculum."""
        words = ["eval", str(self.folder.absolute()), f"--config={self._settings_file}", "--json"]
        words.append(f"--episodes={self._options.episodes}")
        words.append(f"--seed={(self.seed + _FRESH_SEEDS) % HIGHEST_SEED}")
        for name, parameter in (self._settings.environment_parameters or {}).items():
            words.append(f"--lesson={name}={len(parameter.curriculum) - 1}")
        figures = self.folder / LOG_FOLDER / _FIGURES_FILE
        figures.unlink(missing_ok=True)
        self._judging = Deadline(max(_LEAST_JUDGING_S, 2 * _training_seconds(self.folder)))
        return self._start(str(figures), words, "eval.log")

    def _start(self, out: str, words: list[str], suffix: str) -> ChildProcess:
        env = self._settings.env_settings
        if not is_python_env(env.env_path):
            words.append(f"--base-port={env.base_port + self.slot * self._options.ports_per_job}")
        self._log = self.folder.with_name(f"{self.folder.name}.{suffix}")
        return ChildProcess(
            [sys.executable, "-P", "-m", "simherd.cli.sweeping.child", out, *words],
            self._log,
            environment={"OMP_NUM_THREADS": str(self._options.threads)} | dict(os.environ),
            watches_lifeline=WATCHES_LIFELINE,
        )

    def _note_training(self) -> float | None:
        """Returns the last ELO of self-play. Any other run has yet to be judged."""
        status = read_json_object(self.folder / LOG_FOLDER / STATUS_FILE)
        reason = (status["metadata"]["ended"] or {}).get("reason")
        if reason not in _FINISHED:
            raise _RunFailed(f"It was ended early, by {reason}.")
        self.behaviors = [name for name, section in status.items() if "checkpoints" in section]
        if curves := reward_curves(self.folder):
            self.run.training_reward = fmean(curve[:, 1].mean() for curve in curves.values())
        ratings = [section["elo"] for section in status.values() if "elo" in section]
        has_played = any(
            self._first_rating(name) != status[name].get("elo") for name in self.behaviors
        )
        return fmean(ratings) if ratings and has_played else None

    def _first_rating(self, behavior: str) -> float | None:
        self_play = self._settings.for_behavior(behavior).self_play
        return self_play.initial_elo if self_play else None

    def _reward_in_eval(self) -> float:
        figures = json.loads((self.folder / LOG_FOLDER / _FIGURES_FILE).read_text("utf-8"))
        teams = figures["behaviors"].values()
        return fmean(team["reward"]["mean"] + team["group_reward"]["mean"] for team in teams)

    def _last_error(self) -> str:
        errors = [line for line in read_log(self._log).splitlines() if line.startswith(_ERROR)]
        if errors:
            return errors[-1].removeprefix(_ERROR)
        return f"It ended with exit code {self.process.returncode}."
