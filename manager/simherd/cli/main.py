"""The `simherd` command."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

from simherd.cli import check, doctor, learn
from simherd.cli.exit_codes import FAILED, INTERRUPTED, report
from simherd.errors import SimherdError
from simherd.reporting.console import log_to_console
from simherd.version import __version__

_COMMANDS = {"learn": learn, "check": check, "doctor": doctor}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else list(argv)
    parser = argparse.ArgumentParser(
        prog="simherd", description="Train Unity ML-Agents projects on a herd of simulators."
    )
    parser.add_argument("--version", action="version", version=f"simherd {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        purpose = (module.__doc__ or "").partition("\n")[0]
        module.add_arguments(commands.add_parser(name, help=purpose, description=purpose))
    args = parser.parse_args(argv)
    args.argv = argv

    log_to_console(debug=bool(getattr(args, "debug", False)))
    try:
        code = int(_COMMANDS[args.command].run(args))
        sys.stdout.flush()
    except SimherdError as error:
        return report(error)
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # As in `simherd check config.yaml | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
    return code
