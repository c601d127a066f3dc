"""The command line: Unity's arguments, read as Unity reads them, and the stub's own."""

import argparse
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from unity_stub.faults import Fault, parse_fault
from unity_stub.scene_flags import add_scene_flags, read_scene_flags
from unity_stub.scenes import SCENES, Scene
from unity_stub.versions import Release


@dataclass(frozen=True)
class Options:
    """Everything that the command line decides."""

    port: int | None
    log_file: str | None
    no_graphics: bool
    blank_cameras: bool
    scene: str
    scene_type: type[Scene]
    agents: int
    behavior_names: dict[str, str]
    release: Release
    step_delay: float
    start_delay: float
    memory: int
    faults: Sequence[Fault]
    fault_once: Path | None
    noise: float
    ignore_seed: bool
    report: Path | None
    report_episodes: bool
    editor: bool
    editor_port: int
    play: bool


def parse_options(arguments: Sequence[str]) -> Options:
    """Read the command line. Unknown arguments are ignored; a bad value of ours exits with 2."""
    parser = _parser()
    own, rest = parser.parse_known_args(arguments)
    release = Release.claim(own.package_version, own.communication_version)
    try:
        configured = read_scene_flags(own.scene, own, release)
    except ValueError as error:
        parser.error(str(error))

    lowered = [argument.lower() for argument in rest]
    return Options(
        port=_port_or_none(_value_after("--mlagents-port", rest, rest)),
        log_file=_value_after("-logfile", lowered, rest),
        no_graphics="-nographics" in lowered,
        blank_cameras=own.blank_cameras,
        scene=own.scene,
        scene_type=configured.scene,
        agents=own.agents or configured.scene.agents_per_area,
        behavior_names=configured.names,
        release=release,
        step_delay=own.step_delay,
        start_delay=own.start_delay,
        memory=own.memory,
        faults=own.fault,
        fault_once=own.fault_once,
        noise=own.noise,
        ignore_seed=own.ignore_seed,
        report=own.report,
        report_episodes=own.report_episodes,
        editor=own.editor,
        editor_port=own.editor_port,
        play=own.play,
    )


def _parser() -> argparse.ArgumentParser:
    # No -h and no abbreviations: either would capture arguments that are meant for Unity.
    parser = argparse.ArgumentParser(
        prog="unity-stub",
        description="A headless player that behaves on the wire as a Unity ML-Agents build does.",
        epilog="Unity's arguments: --mlagents-port PORT, -logFile PATH, -nographics, -batchmode.",
        add_help=False,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--help", action="help", help="show this text")
    add("--scene", choices=SCENES, default="balance")
    add_scene_flags(parser)
    add("--package-version", default="3.0.0", metavar="V", help="the Unity package to claim")
    add("--communication-version", metavar="V", help="default: the package's own")
    add("--step-delay", type=_seconds, default=0.0, metavar="SECONDS", help="idle per exchange")
    add("--start-delay", type=_seconds, default=0.0, metavar="SECONDS", help="idle before dialling")
    add("--memory", type=int, default=0, metavar="MIB", help="hold this much, as a large game does")
    add("--blank-cameras", action="store_true", help="cameras see flat grey under -nographics")
    add("--fault", type=_fault, action="append", default=[], metavar="KIND@STEP")
    add("--fault-once", type=Path, metavar="FILE", help="only the creator of FILE has its faults")
    add("--noise", type=float, default=0.0, metavar="SHARE", help="rounding noise in observations")
    add("--ignore-seed", action="store_true", help="play differently in every run")
    add("--report", type=Path, metavar="DIR", help="write events to DIR/<pid>.jsonl")
    add("--report-episodes", action="store_true", help="add an event for every episode")
    add("--editor", action="store_true", help="obey play, stop, pause, resume and exit on stdin")
    add("--editor-port", type=_port, default=5004, metavar="PORT")
    add("--play", action="store_true", help="press Play at once")
    return parser


def _value_after(flag: str, spellings: Sequence[str], arguments: Sequence[str]) -> str | None:
    """The argument after the last occurrence of `flag`."""
    values = [arguments[i + 1] for i, spelling in enumerate(spellings[:-1]) if spelling == flag]
    return values[-1] if values else None


def _port_or_none(text: str | None) -> int | None:
    return int(text) if text and text.isdecimal() and 0 < int(text) < 65536 else None


def _port(text: str) -> int:
    port = _port_or_none(text)
    if port is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 1 to 65535")
    return port


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")
    return seconds


def _fault(text: str) -> Fault:
    try:
        return parse_fault(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
