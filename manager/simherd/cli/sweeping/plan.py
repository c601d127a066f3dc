"""Checks a sweep's command, decides how many runs go side by side, and runs it."""

from __future__ import annotations

import argparse
import logging
import math
import shlex
from pathlib import Path
from typing import NamedTuple

from simherd import defaults
from simherd.api import check_build
from simherd.checkpoints.results import require_checkpoints
from simherd.cli.sweeping.folder import leave_winner, open_sweep, plan_of
from simherd.cli.sweeping.job import JobOptions
from simherd.cli.sweeping.ledger import Ledger, Trial
from simherd.cli.sweeping.ranking import ranked
from simherd.cli.sweeping.scheduler import Scheduler
from simherd.cli.sweeping.space import MOST_TRIALS, Space
from simherd.errors import SettingsError
from simherd.files import run_holding
from simherd.herd.system.limits import memory_limit, usable_cpus
from simherd.settings import RunSettings
from simherd.settings.flags import settings_from_flags
from simherd.settings.section import HIGHEST_SEED
from simherd.training.settings_checks import (
    check_stored_program,
    check_supported,
    names_env,
)
from simherd.training.stop import Stop

_TRIALS_IN_RANGES = 20
_BYTES_PER_RUN = 1 << 30
_log = logging.getLogger("simherd.sweep")


class SweepResult(NamedTuple):
    """How far a sweep has come."""

    folder: Path
    trials: list[Trial]
    files: list[Path]
    """The winner's settings and models. It is empty if no trial has won."""


def run_sweep(args: argparse.Namespace, stop: Stop) -> SweepResult:
    space = _space_of(args)
    trials = _count_trials(space, args.trials)
    every = _check_settings(space, trials, args)
    seeds = _seeds(space.first, args.seeds)
    run = space.first.checkpoint_settings
    folder = Path(run.results_dir).expanduser() / run.run_id
    most_envs = max(each.env_settings.first_count for each in every)
    parallel = min(args.parallel or _room_for(every), trials * len(seeds))
    if space.first.env_settings.base_port + parallel * most_envs - 1 > defaults.HIGHEST_PORT:
        raise SettingsError(
            f"{parallel} runs need {parallel * most_envs} ports. Lower --base-port."
        )

    new = Ledger(command=shlex.join(["simherd", *args.argv]), plan=plan_of(space, args.episodes))
    with open_sweep(folder, space, new, as_given=_as_given(args, space)) as ledger:
        _log.info(
            "Sweeping in %s. Trials: %d. Seeds for each: %d. Runs at a time: %d.",
            folder,
            trials,
            len(seeds),
            parallel,
        )
        flags = [f"--auto-resume={args.auto_resume}", *["--no-guardian"] * args.no_guardian]
        options = JobOptions(
            folder=folder,
            episodes=args.episodes,
            threads=max(1, usable_cpus() // parallel),
            ports_per_job=most_envs,
            learn_flags=flags,
        )
        Scheduler(
            space=space,
            ledger=ledger,
            seeds=seeds,
            trials=trials,
            parallel=parallel,
            stops_hopeless=not args.no_early_stop and trials > 1 and _curves_compare(every),
            options=options,
        ).run(stop)
        winner = next((each for each in ranked(ledger.trials) if each.scores), None)
        # A sweep that is cut short has not judged its trials alike, so it names no winner.
        if not winner or stop.is_requested():
            return SweepResult(folder, ledger.trials, [])
        files = leave_winner(folder, winner, space.settings_for(winner.values))
        return SweepResult(folder, ledger.trials, files)


def _space_of(args: argparse.Namespace) -> Space:
    for flag in ("inference", "resume_step", "in_process", "load_model"):
        if getattr(args, flag) not in (None, False):
            name = flag.removesuffix("_model").replace("_", "-")
            raise SettingsError(f"--{name} is for one run of `simherd learn`, not for a sweep.")
    if args.config and args.config.exists() and not args.config.is_file():
        raise SettingsError(f"{args.config} is no file. A sweep reads its config for every trial.")
    # These are the sweep's own. Each run is started if it is new, and else resumed.
    undone = dict.fromkeys(("resume", "resume_if_exists", "force"), False)
    return Space(argparse.Namespace(**vars(args) | undone), args.tried)


def _as_given(args: argparse.Namespace, space: Space) -> RunSettings:
    """Settings in which `resume` and `force` still say what the file and the flags do."""
    assignments = [*(args.assignments or ()), *map("=".join, next(space.grid()).items())]
    return settings_from_flags(
        argparse.Namespace(**vars(args) | {"assignments": assignments})
    ).settings


def _count_trials(space: Space, wanted: int | None) -> int:
    trials = min(space.size, wanted or (_TRIALS_IN_RANGES if space.has_ranges else math.inf))
    if trials > MOST_TRIALS:
        raise SettingsError(
            f"That would be {trials:,.0f} trials, and the limit is {MOST_TRIALS:,}. Give --trials."
        )
    if wanted and wanted > trials:
        _log.warning("--trials is cut to %d, as there are no more settings to try.", trials)
    return int(trials)


def _check_settings(space: Space, trials: int, args: argparse.Namespace) -> list[RunSettings]:
    """Returns the settings of every trial, or if those are not yet known, of every value."""
    first = dict(next(space.grid()))
    samples = [first | {each.key: value} for each in space.dimensions for value in each.values]
    is_grid = trials >= space.size and not space.has_ranges
    every = [space.settings_for(values) for values in (space.grid() if is_grid else samples)]
    for warning in space.warnings:
        _log.warning("%s", warning)
    if any(each.env_settings.env_path is None for each in every):
        raise SettingsError("A sweep starts many simulators, so it needs a build. Give --env.")
    if any(each.env_settings.is_auto for each in every):
        raise SettingsError(
            "The runs of a sweep share the machine, so --num-envs auto cannot size them. Give a "
            "number. `simherd doctor` recommends one for a single run."
        )
    if any(each.checkpoint_settings.inference or each.simherd.in_process for each in every):
        raise SettingsError("A sweep trains in child processes. Remove inference and in_process.")
    check_supported(space.first)
    if source := (run := space.first.checkpoint_settings).initialize_from:
        results = Path(run.results_dir).expanduser()
        require_checkpoints(results / source, "--initialize-from takes weights from a run", results)
    _check_scores_compare(every)
    is_named = names_env(args.env_path, [*(args.assignments or ()), *args.tried])
    for settings in {each.env_settings.env_path: each for each in every}.values():
        check_stored_program(run_holding(args.config), settings.env_settings, is_named)
        check_build(settings.with_own_options(ray=None))  # The models are judged on this machine.
    return every


def _seeds(settings: RunSettings, count: int) -> range:
    first = 1 if settings.env_settings.seed == -1 else settings.env_settings.seed
    if first + count - 1 > HIGHEST_SEED:
        raise SettingsError(f"The last seed would be over {HIGHEST_SEED:,}. Lower --seed.")
    return range(first, first + count)


def _room_for(every: list[RunSettings]) -> int:
    """A run keeps about one core busy for each worker, as its trainer works while they wait."""
    own, cores = every[0].simherd, usable_cpus()
    workers = max(math.ceil(s.env_settings.first_count / s.simherd.envs_per_worker) for s in every)
    fitting = cores // workers
    if own.ray and own.is_on_other_machines:
        from simherd.cluster.session import cpus_of_cluster

        fitting = min(cores, int(cpus_of_cluster(own.ray)) // workers)
    return max(1, min(fitting, memory_limit() // _BYTES_PER_RUN))


def _first_ratings(settings: RunSettings) -> set[float]:
    """The `initial_elo` of each behavior that has self-play."""
    entries = settings.behaviors.values() or [settings.default_settings]
    return {entry.self_play.initial_elo for entry in entries if entry and entry.self_play}


def _check_scores_compare(every: list[RunSettings]) -> None:
    if any(_first_ratings(each) != _first_ratings(every[0]) for each in every):
        raise SettingsError(
            "In self-play, a run's score is its ELO. So --try can neither turn self_play on or "
            "off, nor change initial_elo."
        )
    if _first_ratings(every[0]):
        _log.warning(
            "In self-play, a run's score is its last ELO, and no trial stops early. Each run is "
            "rated against its own opponents, so the order is only a rough guide."
        )
    if any(_last_lessons(each) != _last_lessons(every[0]) for each in every):
        _log.warning(
            "Each trial is judged under its own environment_parameters, so the ranking favours "
            "those that make the game easy."
        )


def _last_lessons(settings: RunSettings) -> dict[str, object]:
    parameters = settings.environment_parameters or {}
    return {name: parameter.curriculum[-1].value for name, parameter in parameters.items()}


def _curves_compare(every: list[RunSettings]) -> bool:
    """Whether a higher reward in training means a better policy."""
    parameters = [each.environment_parameters or {} for each in every]
    has_lessons = any(len(each.curriculum) > 1 for own in parameters for each in own.values())
    if has_lessons or any(own != parameters[0] for own in parameters):
        _log.info("No trial stops early, as rewards under different parameters do not compare.")
        return False
    return not _first_ratings(every[0])
