"""Check this machine, and a build and a config if given, before a long run."""

from __future__ import annotations

import argparse
import dataclasses
import json
import sys
import textwrap
from typing import TYPE_CHECKING

from simherd.cli import exit_codes
from simherd.cli.doctor_checks.check import Check
from simherd.diagnosis.logs import printable
from simherd.settings.flags import add_flags, settings_from_flags

if TYPE_CHECKING:
    from simherd.settings.load import LoadedSettings

_STATUS_WIDTH, _NAME_WIDTH = 9, 13


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, for a bug report")
    add_flags(parser)


def run(args: argparse.Namespace) -> int:
    from simherd.cli.doctor_checks.examine import examine

    checks = []
    for check in examine(lambda: _settings(args), args.config is not None):
        checks.append(check)
        if not args.json:
            _print(check)
    problems = sum(check.status == "problem" for check in checks)
    if args.json:
        report = {"ok": not problems, "checks": list(map(dataclasses.asdict, checks))}
        print(json.dumps(report, indent=2))
    else:
        notes = sum(check.status == "note" for check in checks)
        verdict = f"Problems found: {problems}." if problems else "No problem found."
        print(f"\n{verdict}" + f" Notes to read: {notes}." * bool(notes))
    return exit_codes.FAILED if problems else exit_codes.DONE


def _settings(args: argparse.Namespace) -> LoadedSettings:
    from simherd.training.settings_checks import check_stored_program, names_env, run_holding

    loaded = settings_from_flags(args)
    is_named = names_env(args.env_path, args.assignments)
    check_stored_program(run_holding(args.config), loaded.settings.env_settings, is_named)
    return loaded


def _print(check: Check) -> None:
    text = check.detail + (f"\nFix: {check.fix}" if check.fix else "")
    body = textwrap.indent(printable(text), " " * (_STATUS_WIDTH + _NAME_WIDTH)).lstrip()
    status = check.status if check.status == "ok" else check.status.upper()
    line = f"{status:<{_STATUS_WIDTH}}{check.name:<{_NAME_WIDTH}}{body}"
    encoding = sys.stdout.encoding or "utf-8"
    print(line.encode(encoding, "backslashreplace").decode(encoding), flush=True)
