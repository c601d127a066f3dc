"""Train a config with several seeds and settings, and rank the settings."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import json
import logging
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from simherd.cli import exit_codes, learn, signals
from simherd.diagnosis.evidence import KnownFailure
from simherd.errors import RunError, SettingsError
from simherd.training.ending import explain
from simherd.training.stop import Stop

if TYPE_CHECKING:
    from simherd.cli.sweeping.plan import SweepResult

_MOST_SEEDS = _MOST_PARALLEL = 256
_log = logging.getLogger("simherd.sweep")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the sweep")
    group.add_argument(
        "--seeds",
        type=int,
        default=3,
        metavar="N",
        help="runs of each trial, with seeds from --seed or 1 upwards (default: %(default)s)",
    )
    group.add_argument(
        "--try",
        action="append",
        default=[],
        dest="tried",
        metavar="KEY=a,b,c|LOW..HIGH",
        help="values, or a range, for a key as in --set; repeatable",
    )
    group.add_argument(
        "--trials",
        type=int,
        metavar="N",
        help="how many settings to try (default: every combination, or with a range, 20)",
    )
    group.add_argument(
        "--parallel", type=int, metavar="N", help="runs at a time (default: what the cores allow)"
    )
    group.add_argument(
        "--episodes",
        type=int,
        default=100,
        metavar="N",
        help="fresh episodes that judge each run's model (default: %(default)s)",
    )
    group.add_argument("--no-early-stop", action="store_true", help="finish hopeless trials too")
    group.add_argument("--json", action="store_true", help="print the ranking as JSON")
    learn.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    limits = {"seeds": _MOST_SEEDS, "parallel": _MOST_PARALLEL, "trials": None, "episodes": None}
    for name, most in limits.items():
        if (value := getattr(args, name)) is not None and not 1 <= value <= (most or value):
            allowed = f"from 1 to {most}" if most else "1 or more"
            raise SettingsError(f"--{name} must be {allowed}, not {value}.")
    learn.check_guardian_flags(args)
    if not importlib.util.find_spec("optuna"):
        raise SettingsError("A sweep needs simherd's extra `sweep`: pip install optuna")
    from simherd.cli.sweeping.plan import run_sweep
    from simherd.cli.sweeping.ranking import as_data

    stop = Stop()
    signals.handle_stop_signals(lambda number: stop.request(signal.Signals(number).name))
    with contextlib.redirect_stdout(sys.stderr if args.json else sys.stdout):
        try:
            result = run_sweep(args, stop)
        except (KnownFailure, OSError) as error:
            raise RunError(explain(error, "launch", Path(args.results_dir or "results"))) from error
        code = _conclude(result, stop)
    if args.json:
        files = list(map(str, result.files))
        print(json.dumps({"trials": as_data(result.trials), "files": files}, indent=2))
    return code


def _conclude(result: SweepResult, stop: Stop) -> int:
    from simherd.cli.sweeping.ranking import as_lines

    _log.info("The ranking of %s:\n%s", result.folder, "\n".join(as_lines(result.trials)))
    if result.files:
        _log.info("The winner is in %s.", " and ".join(map(str, result.files)))
    if stop.reason:
        _log.info(
            "Stopped by %s. To go on, add --resume to the same command, before any --env-args.",
            stop.reason,
        )
        return exit_codes.after_signal(signal.Signals[stop.reason])
    if not result.files:
        _log.error("No run has finished. Once the cause is fixed, --resume tries them again.")
        return exit_codes.FAILED
    return exit_codes.DONE
