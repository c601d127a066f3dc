"""Parses the flags of `learn` and turns them into settings. Parsing loads only argparse."""

from __future__ import annotations

import argparse
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from simherd.settings.flag_table import FLAG_FOR_PATH, FLAGS, LOCAL_RAY, Flag

if TYPE_CHECKING:
    from simherd.settings.load import LoadedSettings

__all__ = [
    "FLAG_FOR_PATH",
    "LOCAL_RAY",
    "add_flags",
    "add_playing_flags",
    "flags_by_path",
    "settings_from_flags",
]

_FOR_PLAYING = ("--lesson", "--deterministic", "--debug")
_SWITCH: dict[str, Any] = {"action": "store_true", "default": None}
_REMOVED = ("torch", "tensorflow")
# Prefixes that are unambiguous to mlagents-learn, and that our own flags also start with.
_PREFIXES = {"--resum": "resume", "--f": "force", "--l": "load_model"}
_VALUE_PREFIXES = {"--s": "seed", "--se": "seed", "--c": "capture_frame_rate", "--w": "width"}


class _NamedNumbers(argparse.Action):
    """Collects a repeatable `NAME=N` flag into a dict."""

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
    """Adds only the flags that matter when a model plays without learning."""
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
    """Turns flags given as keyword arguments, such as `num_envs=4`, into overrides by path."""
    from simherd.errors import SettingsError
    from simherd.settings.report import nearest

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
