"""Check a config and print the settings that it resolves to, or check an .onnx for Unity."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys

from simherd.errors import SettingsError
from simherd.settings.flag_table import FLAG_FOR_PATH, FLAGS
from simherd.settings.flags import add_flags, settings_from_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    group = parser.add_argument_group("for an .onnx in place of the config")
    group.add_argument(
        "--package", metavar="VERSION", help="the version of com.unity.ml-agents that is to run it"
    )
    group.add_argument("--behavior", metavar="NAME", help="the behavior of --env that it must fit")
    add_flags(parser)


def run(args: argparse.Namespace) -> int:
    from simherd.settings import dump_yaml

    if args.config and args.config.suffix.lower() == ".onnx":
        return _check_model(args)
    if args.package or args.behavior:
        raise SettingsError("--package and --behavior are for checking an .onnx, not a config.")
    loaded = settings_from_flags(args)
    for warning in loaded.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    if args.json:
        print(json.dumps(loaded.settings.to_dict(), indent=2))
    else:
        print(dump_yaml(loaded.settings), end="")
    return 0


def _check_model(args: argparse.Namespace) -> int:
    from simherd.cli.doctor_checks.check import report_checks
    from simherd.cli.model_check import check_model
    from simherd.unity_models.engines import check_package

    if args.package is not None:
        check_package(args.package)
    if args.behavior and not args.env_path:
        raise SettingsError("--behavior names one of a build's behaviors. Add --env.")
    path, args.config = args.config.expanduser(), None
    for flag in FLAG_FOR_PATH.values():
        is_used = args.env_path and flag in (*FLAGS["simulators"], *FLAGS["engine"])
        if getattr(args, flag.dest, None) is not None and not is_used:
            print(f"warning: {flag.option} has no effect on this check.", file=sys.stderr)
    settings = settings_from_flags(args).settings
    with contextlib.redirect_stdout(sys.stderr):  # What the build's launch says is not the result.
        checks = list(check_model(path, settings, args.package, args.behavior))
    return report_checks(checks, args.json)
