"""The `simherd` command."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import argparse

_COMMANDS = (
    "learn",
    "sweep",
    "check",
    "doctor",
    "status",
    "replay",
    "eval",
    "export",
    "report",
    "run",
)
"""Each is a module here, with `add_arguments` and `run`. Its docstring is its help."""
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(_parse, argv)


def run_command(
    parse: Callable[[list[str]], argparse.Namespace], argv: Sequence[str] | None = None
) -> int:
    """Calls the parsed arguments' `run_command`, reports its error, and returns the exit code."""
    _fill_closed_streams()
    try:
        return _run(parse(sys.argv[1:] if argv is None else list(argv)))
    except KeyboardInterrupt:
        return _INTERRUPTED


def _parse(argv: list[str]) -> argparse.Namespace:
    # Only here, so that a Ctrl-C during these imports prints no traceback.
    import argparse
    import importlib

    from simherd.version import __version__

    modules = {name: importlib.import_module(f"simherd.cli.{name}") for name in _COMMANDS}
    parser = argparse.ArgumentParser(
        prog="simherd", description="Train Unity ML-Agents projects on a herd of simulators."
    )
    parser.add_argument("--version", action="version", version=f"simherd {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in modules.items():
        purpose = (module.__doc__ or "").partition("\n")[0]
        module.add_arguments(commands.add_parser(name, help=purpose, description=purpose))
    args = parser.parse_args(argv)
    args.argv, args.run_command = argv, modules[args.command].run
    return args


def _run(args: argparse.Namespace) -> int:
    from simherd.cli.exit_codes import FAILED, report_error
    from simherd.errors import SimherdError
    from simherd.reporting.console import log_to_console

    log_to_console(debug=bool(getattr(args, "debug", False)))
    try:
        code = int(args.run_command(args))
        sys.stdout.flush()
    except SimherdError as error:
        return report_error(error)
    except BrokenPipeError:  # As in `simherd check config.yaml | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
    return code


def _fill_closed_streams() -> None:
    """Opens the null device for a closed stream, or the next file opened would get its output."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            descriptor = os.open(os.devnull, os.O_RDWR)  # The lowest free one: the stream's own.
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, mode, encoding="utf-8", closefd=False))
