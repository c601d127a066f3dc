"""Play episodes with a run's model or any .onnx, and print the reward with its uncertainty."""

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
from simherd.files import CONFIGURATION_FILE
from simherd.settings.flags import add_playing_flags, settings_from_flags

if TYPE_CHECKING:
    from simherd.settings import RunSettings

_ONLY_FOR_TRAINING = (
    *("behaviors", "default_settings", "checkpoint_settings", "torch_settings"),
    *(
        "simherd.stop_",
        "simherd.resume_",
        "simherd.checkpoint_",
        "simherd.ray",
        "simherd.collectors",
    ),
)
_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("played", metavar="RUN_OR_ONNX", help="a run's folder or id, or an .onnx")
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
        for key, own in _figures(args)["behaviors"].items():
            _log.info("%s", _described(key, own))
    return exit_codes.DONE


def _figures(args: argparse.Namespace) -> dict[str, Any]:
    from simherd.evaluation.contenders import model_file, models_of_run
    from simherd.evaluation.evaluate import evaluate
    from simherd.training.stored_runs import find_run

    if args.played.lower().endswith(".onnx"):
        if args.best or args.step is not None:
            raise SettingsError("--best and --step choose from a run, but this is one model.")
        settings = _settings(args, None)
        contenders = model_file(Path(args.played).expanduser(), args.behavior)
    else:
        folder = find_run(args.played, args.runs_folder)
        settings = _settings(args, folder)
        contenders = models_of_run(folder, args.step, args.best, args.behavior)
    return evaluate(contenders, settings, args.episodes, bool(args.deterministic))


def _settings(args: argparse.Namespace, folder: Path | None) -> RunSettings:
    from simherd.training.stored_program import check_stored_program, names_env, run_holding
    from simherd.training.support import check_supported

    assignments = args.assignments or []
    for key in (each.partition("=")[0].strip() for each in assignments):
        if key.startswith(_ONLY_FOR_TRAINING):
            _log.warning("--set %s has no effect on eval, which trains nothing.", key)
    is_given = args.config is not None
    is_users_own = is_given or assignments
    undone = ["simherd.stop_at_reward=null", "simherd.stop_on_plateau=null"]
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
    settings = (
        _off_ray(loaded.settings, args.num_envs) if loaded.settings.simherd.ray else loaded.settings
    )
    check_supported(settings)
    check_stored_program(stored_in, settings.env_settings, names_env(args.env_path, assignments))
    return settings


def _off_ray(settings: RunSettings, num_envs: int | None) -> RunSettings:
    """A cluster's worth of simulators must not start on one machine."""
    _log.info("eval plays on this machine, not on Ray, with --num-envs %d.", num_envs or 1)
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
