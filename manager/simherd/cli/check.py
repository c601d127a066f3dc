"""Check a config, and print the settings that it and the flags resolve to."""

from __future__ import annotations

import argparse
import json
import sys

from simherd.settings.flags import add_flags, settings_from_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of YAML")
    add_flags(parser)


def run(args: argparse.Namespace) -> int:
    from simherd.settings import dump_yaml

    loaded = settings_from_flags(args)
    for warning in loaded.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    if args.json:
        print(json.dumps(loaded.settings.to_dict(), indent=2))
    else:
        print(dump_yaml(loaded.settings), end="")
    return 0
