"""Play episodes with runs' models or any .onnx, and print each reward with its uncertainty."""

from __future__ import annotations

import argparse
import contextlib
import json
import logging
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from simherd.cli import exit_codes
from simherd.cli.stored import add_checkpoint_choice
from simherd.errors import SettingsError
from simherd.files import CONFIGURATION_FILE, run_holding
from simherd.settings.flags import add_playing_flags, settings_from_flags

if TYPE_CHECKING:
    from simherd.settings import RunSettings

_ONLY_FOR_TRAINING = (
    "behaviors",
    "default_settings",
    "checkpoint_settings",
    "torch_settings",
    "simherd.stop_",
    "simherd.resume_",
    "simherd.checkpoint_",
    "simherd.recipe",
    "simherd.ray",
    "simherd.collectors",
)
_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "played",
        nargs="+",
        metavar="RUN_OR_ONNX",
        help="a run's folder or id, or an .onnx; several are compared with the first",
    )
    parser.add_argument(
        "--episodes", type=int, default=100, metavar="N", help="for each team (default: 100)"
    )
    add_checkpoint_choice(parser)
    parser.add_argument(
        "--config", type=Path, help="for the simulators and parameters (default: the run's own)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_playing_flags(parser)


def run(args: argparse.Namespace) -> int:
    if args.episodes < 1:
        raise SettingsError(f"--episodes must be 1 or more, not {args.episodes}.")
    if args.json:
        with contextlib.redirect_stdout(sys.stderr):  # "Press Play" must still be seen.
            figures = _figures(args)
        print(json.dumps(figures, indent=2))
    else:
        _print(_figures(args))
    return exit_codes.DONE


def _figures(args: argparse.Namespace) -> dict[str, Any]:
    from simherd.checkpoints.model_sources import model_file, models_of_run
    from simherd.checkpoints.results import find_run
    from simherd.cli.evaluation.evaluate import evaluate

    folders = {
        name: find_run(name, args.runs_folder)
        for name in args.played
        if not name.lower().endswith(".onnx")
    }
    if not folders and (args.best or args.step is not None):
        raise SettingsError("--best and --step choose from a run, but this is one model.")
    if len(folders) > 1 and not args.config:
        _log.info("All play with the settings and lessons of %s.", next(iter(folders)))
    settings = _settings(args, next(iter(folders.values()), None))
    played = [
        (name, models_of_run(folders[name], args.step, args.best, args.behavior))
        if name in folders
        else (name, model_file(Path(name).expanduser(), args.behavior))
        for name in args.played
    ]
    return evaluate(played, settings, args.episodes, bool(args.deterministic))


def _print(figures: dict[str, Any]) -> None:
    from simherd.cli.evaluation.compare import describe_comparison

    for result in figures.get("results", [figures]):
        prefix = f"{result['name']}, " if "name" in result else ""
        for key, own in result["behaviors"].items():
            _log.info("%s", _described(prefix + key, own))
    for comparison in figures.get("comparisons", ()):
        _log.info("%s", describe_comparison(comparison))
    if figures.get("comparisons") == []:
        _log.warning("These models play different behaviors, so none can be compared.")


def _settings(args: argparse.Namespace, folder: Path | None) -> RunSettings:
    from simherd.training.settings_checks import (
        check_stored_program,
        check_supported,
        names_env,
    )

    assignments = args.assignments or []
    for key in (each.partition("=")[0].strip() for each in assignments):
        if key.startswith(_ONLY_FOR_TRAINING):
            _log.warning("--set %s has no effect on eval, which trains nothing.", key)
    is_given = args.config is not None
    is_users_own = is_given or assignments
    undone = ["simherd.stop_at_reward=null", "simherd.stop_on_plateau=null"]
    undone += ["simherd.recipe=none", "simherd.recipe_keeps=[]", "simherd.wandb=null"]
    if folder and not args.config and os.path.lexists(folder / CONFIGURATION_FILE):
        args.config = folder / CONFIGURATION_FILE
        if not os.path.isfile(args.config):  # Reading a pipe would never end.
            raise SettingsError(
                f"{args.config} is a folder, a pipe or a broken link. Delete it, or give --config."
            )
        undone.append("env_settings.seed=-1")  # The run's would replay what it was trained on.
        if args.env_path:
            undone.append("env_settings.env_args=null")  # They were meant for its own build.
    stored_in = run_holding(args.config) if is_given else folder
    args.assignments, args.inference = undone + assignments, True
    loaded = settings_from_flags(args)
    for warning in loaded.warnings if is_users_own else ():
        _log.warning("%s", warning)
    settings = loaded.settings
    if settings.simherd.ray or settings.env_settings.is_auto:
        settings = _on_this_machine(settings, args.num_envs if args.num_envs != "auto" else None)
    check_supported(settings)
    check_stored_program(stored_in, settings.env_settings, names_env(args.env_path, assignments))
    return settings


def _on_this_machine(settings: RunSettings, num_envs: int | None) -> RunSettings:
    """Takes the settings off Ray and off `auto`, as those size a herd for training."""
    where = "on this machine, not on Ray," if settings.simherd.ray else "a fixed number,"
    _log.info("eval plays %s with --num-envs %d.", where, num_envs or 1)
    return settings.model_copy(
        update={
            "simherd": settings.simherd.model_copy(update={"ray": None, "collectors": None}),
            "env_settings": settings.env_settings.model_copy(update={"num_envs": num_envs or 1}),
        }
    )


def _described(key: str, figures: dict[str, Any]) -> str:
    lost = f", and {figures['lost_episodes']} lost to failures" if figures["lost_episodes"] else ""
    lines = [f"{key}: {figures['episodes']} episode{'s' * (figures['episodes'] != 1)}{lost}"]
    for name in ("reward", "group_reward", "length"):
        own = figures[name]
        if name != "group_reward" or own["min"] or own["max"]:
            line = f"  {name.replace('_', ' '):<13}mean {own['mean']:.3f}"
            if own["ci95"]:
                line += " (95% CI {:.3f} to {:.3f})".format(*own["ci95"])
                line += f", std {own['std']:.3f}, from {own['min']:.3f} to {own['max']:.3f}"
            lines.append(line)
    return "\n".join(lines)
