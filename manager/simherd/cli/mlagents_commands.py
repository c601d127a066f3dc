"""The commands that ML-Agents installs, so that its shell scripts and tutorials run as they are."""

from __future__ import annotations

import sys

from simherd.cli.main import main, run_command
from simherd.version import __version__


def learn() -> int:
    return _learn_as("mlagents-learn", sys.argv[1:])


def run_experiment() -> int:
    """Its file holds the flags too, which any config of simherd may."""
    if not sys.argv[1:]:
        print("usage: mlagents-run-experiment CONFIG", file=sys.stderr)
        return 2
    return _learn_as("mlagents-run-experiment", sys.argv[1:])


def push_to_hf() -> int:
    from simherd.cli.hub import parse_push

    return run_command(parse_push)


def load_from_hf() -> int:
    from simherd.cli.hub import parse_load

    return run_command(parse_load)


def _learn_as(command: str, arguments: list[str]) -> int:
    print(f"[INFO] This {command} is simherd {__version__}, and runs `simherd learn`.", flush=True)
    return main(["learn", *arguments])
