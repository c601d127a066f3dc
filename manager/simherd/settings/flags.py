"""The command line of `learn`. Parsing it loads nothing but argparse."""

from __future__ import annotations

import argparse
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from simherd.settings.load import LoadedSettings

# An override with this path applies to every behavior.
DETERMINISTIC = "deterministic"
LOCAL_RAY = "local"


class Flag(NamedTuple):
    option: str
    path: str
    kind: type[Any]
    help: str | None  # None hides the flag.
    metavar: str = "N"
    alone: str | None = None
    """What it means with no value, if it may stand so."""

    @property
    def dest(self) -> str:
        return self.path.rpartition(".")[2]


# fmt: off
FLAGS: dict[str, tuple[Flag, ...]] = {
    "simulators": (
        Flag("--env", "env_settings.env_path", str,
             "the Unity build to run, or gym:ID, py:MODULE:FUNCTION or stub:SCENE (default: wait "
             "for the Editor)", "BUILD"),
        Flag("--env-args", "env_settings.env_args", list,
             "pass the rest of the command line to each simulator"),
        Flag("--num-envs", "env_settings.num_envs", int,
             "how many simulators; without --env, you start them yourself (default: 1)"),
        Flag("--num-areas", "env_settings.num_areas", int,
             "training areas in each simulator (default: 1)"),
        Flag("--base-port", "env_settings.base_port", int,
             "simulator i connects to this port + i (default: 5005)", "PORT"),
        Flag("--editor-port", "simherd.editor_port", int,
             "the port that the Editor connects to (default: 5004)", "PORT"),
        Flag("--listen", "simherd.listen", str,
             "accept simulators on this address (default: loopback only)", "HOST"),
        Flag("--seed", "env_settings.seed", int,
             "seeds the trainer and the simulators (default: -1, a random one)"),
        Flag("--timeout-wait", "env_settings.timeout_wait", int,
             "how long a simulator may take to start or to answer (default: 60)", "SECONDS"),
        Flag("--start-timeout", "simherd.start_timeout", int,
             "how long a start may take (default: --timeout-wait, or 5 times that while the "
             "player's log grows)", "SECONDS"),
        Flag("--max-lifetime-restarts", "env_settings.max_lifetime_restarts", int,
             "restarts of one simulator in all; -1 for no limit (default: 10)"),
        Flag("--restarts-rate-limit-n", "env_settings.restarts_rate_limit_n", int,
             "restarts of one simulator in a period; -1 for no limit (default: 1)"),
        Flag("--restarts-rate-limit-period-s", "env_settings.restarts_rate_limit_period_s", int,
             "the length of that period (default: 60)", "SECONDS"),
        Flag("--threads-per-worker", "simherd.threads_per_worker", int,
             "threads for the numeric libraries of each worker and simulator (default: 1)"),
        Flag("--envs-per-worker", "simherd.envs_per_worker", int,
             "Gymnasium environments that share a worker (default: 1)"),
        Flag("--in-process", "simherd.in_process", bool,
             "run Python environments with no subprocess and no guardian, for a debugger"),
        Flag("--float-image-order", "simherd.float_image_order", str,
             "the order of the floats in uncompressed images (default: auto)", "{auto,hwc,chw}"),
    ),
    "engine": (
        Flag("--no-graphics", "engine_settings.no_graphics", bool,
             "run without rendering; cameras see nothing"),
        Flag("--no-graphics-monitor", "engine_settings.no_graphics_monitor", bool,
             "render in the first simulator only"),
        Flag("--width", "engine_settings.width", int, "of the window (default: 84)", "PIXELS"),
        Flag("--height", "engine_settings.height", int, "of the window (default: 84)", "PIXELS"),
        Flag("--quality-level", "engine_settings.quality_level", int,
             "an index into the project's quality settings (default: 5)"),
        Flag("--time-scale", "engine_settings.time_scale", float,
             "Unity's Time.timeScale (default: 20)", "FACTOR"),
        Flag("--target-frame-rate", "engine_settings.target_frame_rate", int,
             "Unity's Application.targetFrameRate (default: -1, no limit)"),
        Flag("--capture-frame-rate", "engine_settings.capture_frame_rate", int,
             "Unity's Time.captureFramerate (default: 60)"),
    ),
    "several machines": (
        Flag("--ray", "simherd.ray", str,
             "run the simulators on a Ray cluster: auto, or its head's HOST:PORT (alone: start a "
             "local Ray)", "ADDRESS", alone=LOCAL_RAY),
        Flag("--collectors", "simherd.collectors", int,
             "Ray actors that share --num-envs (default: one a node, and more on large nodes)"),
    ),
    "the run": (
        Flag("--run-id", "checkpoint_settings.run_id", str,
             "names the run and its folder (default: ppo)", "ID"),
        Flag("--results-dir", "checkpoint_settings.results_dir", str,
             "the folder that holds the runs (default: results)", "FOLDER"),
        Flag("--resume", "checkpoint_settings.resume", bool,
             "continue the run from its latest checkpoint"),
        Flag("--resume-if-exists", "simherd.resume_if_exists", bool,
             "continue the run if there is one, else start it"),
        Flag("--resume-step", "simherd.resume_step", int,
             "continue from the latest checkpoint at or before this step; later ones move aside"),
        Flag("--lesson", "simherd.lessons", dict,
             "put this environment parameter at this lesson, counted from 0; repeatable", "NAME=N"),
        Flag("--checkpoint-minutes", "simherd.checkpoint_minutes", float,
             "also save this often, outside keep_checkpoints; 0 for never (default: 5)", "MINUTES"),
        Flag("--stop-at-reward", "simherd.stop_at_reward", float,
             "end a behavior's training when its last 100 episodes average this", "REWARD"),
        Flag("--stop-on-plateau", "simherd.stop_on_plateau", int,
             "end a behavior's training after this many steps without a new best", "STEPS"),
        Flag("--stop-after-minutes", "simherd.stop_after_minutes", float,
             "save and end the run after this long", "MINUTES"),
        Flag("--force", "checkpoint_settings.force", bool,
             "move an existing run of this id aside and start afresh"),
        Flag("--initialize-from", "checkpoint_settings.initialize_from", str,
             "start at step 0 with the weights of another run", "ID"),
        Flag("--inference", "checkpoint_settings.inference", bool,
             "play the run's weights; learn nothing and write nothing"),
        Flag("--deterministic", DETERMINISTIC, bool,
             "every behavior takes its most likely action"),
        Flag("--torch-device", "torch_settings.device", str,
             "such as cpu or cuda:0 (default: cuda if it works, else cpu)", "DEVICE"),
        Flag("--debug", "debug", bool, "log in detail"),
        Flag("--load", "checkpoint_settings.load_model", bool, None),
        Flag("--train", "checkpoint_settings.train_model", bool, None),
    ),
}
# fmt: on

FLAG_FOR_PATH = {flag.path: flag for group in FLAGS.values() for flag in group}

_FOR_PLAYING = ("--lesson", "--deterministic", "--debug")
_SWITCH: dict[str, Any] = {"action": "store_true", "default": None}
_REMOVED = ("torch", "tensorflow")
# Prefixes that are unambiguous to mlagents-learn, and that our own flags also start with.
_PREFIXES = {"--resum": "resume", "--f": "force", "--l": "load_model"}
_VALUE_PREFIXES = {"--s": "seed", "--se": "seed", "--c": "capture_frame_rate"}


class _NamedNumbers(argparse.Action):
    def __call__(self, parser: Any, given: Any, value: Any, option: str | None = None) -> None:
        name, _, number = value.rpartition("=")
        if not (name and number.isdecimal()):
            raise argparse.ArgumentError(
                self, f"takes NAME=N, such as wall_height=2, not {value!r}"
            )
        setattr(given, self.dest, (getattr(given, self.dest) or {}) | {name: int(number)})


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Adds `config` and every flag. Those that are not given parse to None."""
    parser.add_argument(
        "config", nargs="?", type=Path, help="the trainer's YAML file (default: PPO's defaults)"
    )
    _add_set(parser)
    for title, flags in FLAGS.items():
        _add_group(parser, title, flags)
    for option, dest in (_PREFIXES | {f"--{name}": name for name in _REMOVED}).items():
        parser.add_argument(option, dest=dest, help=argparse.SUPPRESS, **_SWITCH)
    for option, dest in _VALUE_PREFIXES.items():
        parser.add_argument(option, dest=dest, help=argparse.SUPPRESS, type=int)


def add_playing_flags(parser: argparse.ArgumentParser) -> None:
    """Those that matter when nothing is learned."""
    _add_set(parser)
    for title in ("simulators", "engine"):
        _add_group(parser, title, FLAGS[title])
    _add_group(parser, "playing", (f for f in FLAGS["the run"] if f.option in _FOR_PLAYING))


def _add_set(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--set",
        action="append",
        dest="assignments",
        metavar="KEY=VALUE",
        help="override any key of the config, such as behaviors.Name.max_steps=1e6; repeatable",
    )


def _add_group(parser: argparse.ArgumentParser, title: str, flags: Iterable[Flag]) -> None:
    group = parser.add_argument_group(title)
    for flag in flags:
        takes: dict[str, Any] = {"type": flag.kind, "metavar": flag.metavar}
        if flag.kind is bool:
            takes = _SWITCH
        elif flag.kind is list:
            takes = {"nargs": argparse.REMAINDER}
        elif flag.kind is dict:
            takes = {"action": _NamedNumbers, "metavar": flag.metavar}
        elif flag.alone:
            takes |= {"nargs": "?", "const": flag.alone}
        group.add_argument(
            flag.option, dest=flag.dest, help=flag.help or argparse.SUPPRESS, **takes
        )


def flags_by_path(given: Mapping[str, Any]) -> dict[str, Any]:
    """From flags as keyword arguments, such as `num_envs=4`."""
    from simherd.errors import SettingsError
    from simherd.settings.spelling import nearest

    paths = {f.option[2:].replace("-", "_"): f.path for f in FLAG_FOR_PATH.values() if f.help}
    for name in given.keys() - paths.keys():
        hint = (
            f"Did you mean {near}?"
            if (near := nearest(name, paths))
            else "See `simherd learn --help`."
        )
        raise SettingsError(f"{name} is no flag of a training. {hint}")
    return {paths[name]: value for name, value in given.items() if value is not None}


def settings_from_flags(args: argparse.Namespace) -> LoadedSettings:
    """The config that `args` names, overridden by the flags that were given."""
    from simherd.settings.load import load_settings

    values = {path: getattr(args, flag.dest, None) for path, flag in FLAG_FOR_PATH.items()}
    given = {path: value for path, value in values.items() if value is not None}
    loaded = load_settings(args.config, given, args.assignments or ())
    loaded.warnings.extend(
        f"--{name}: has no effect, as training always uses PyTorch. Remove it."
        for name in _REMOVED
        if getattr(args, name, None)
    )
    return loaded
