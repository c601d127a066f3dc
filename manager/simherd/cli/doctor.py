"""Check this machine, and a build and a config if given, before a long run."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from simherd.cli.doctor_checks.check import report_checks
from simherd.files import run_holding
from simherd.settings.flags import add_flags, settings_from_flags

if TYPE_CHECKING:
    from simherd.settings.load import LoadedSettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, for a bug report")
    add_flags(parser)


def run(args: argparse.Namespace) -> int:
    from simherd.cli.doctor_checks.examine import examine

    return report_checks(examine(lambda: _settings(args), args.config is not None), args.json)


def _settings(args: argparse.Namespace) -> LoadedSettings:
    from simherd.training.settings_checks import check_stored_program, names_env

    loaded = settings_from_flags(args)
    is_named = names_env(args.env_path, args.assignments)
    check_stored_program(run_holding(args.config), loaded.settings.env_settings, is_named)
    return loaded
