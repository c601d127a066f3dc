"""Show how far a run has come, and whether it is still running."""

from __future__ import annotations

import argparse
import json
import time
from typing import TYPE_CHECKING

from simherd.cli import exit_codes
from simherd.cli.stored import add_results_dir

if TYPE_CHECKING:
    from simherd.cli.run_state import RunState

_PERIOD_S = 1.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run's folder or id")
    parser.add_argument("--watch", action="store_true", help="keep showing it until the run ends")
    parser.add_argument(
        "--json", action="store_true", help="print JSON; with --watch, line by line"
    )
    add_results_dir(parser)


def run(args: argparse.Namespace) -> int:
    from rich.console import Console, Group
    from rich.live import Live

    from simherd.checkpoints.results import find_run
    from simherd.cli.run_state import read_state
    from simherd.reporting.live import LiveView

    folder = find_run(args.run, args.runs_folder)
    console = Console(highlight=False, markup=False, emoji=False)
    live = Live(console=console, auto_refresh=False, redirect_stdout=False)
    view, shown_until = LiveView(live), 0.0
    if args.watch and not args.json and console.is_terminal and not console.is_dumb_terminal:
        live.start()
    try:
        while True:
            state = read_state(folder)
            if args.json:
                print(json.dumps(state.to_dict(), indent=None if args.watch else 2), flush=True)
            else:
                # The view works out speeds from the snapshots that it has been shown.
                for when, progress in state.snapshots[:-1] if not shown_until else ():
                    view.render(progress, when)
                shown_until = state.snapshots[-1].time
                lines = [view.line(each) for each in _sentences(state)]
                table = view.render(state.shown, shown_until)
                if live.is_started:
                    live.update(Group(*lines, table), refresh=True)
                else:
                    console.print(*lines, sep="\n", soft_wrap=True)
                    console.print(table)
            if not (args.watch and state.is_running):
                return exit_codes.DONE
            time.sleep(_PERIOD_S)
    finally:
        live.stop()


def _sentences(state: RunState) -> list[str]:
    age = time.time() - state.snapshots[-1].time
    if state.is_running and not state.has_stepped:
        return [f"{state.path} is running, and waits for its first step."]
    if state.is_running:
        quiet = f" It last reported {age:.0f} s ago, as during a long update." * (age > 10)
        return [f"{state.path} is running.{quiet}"]
    if state.ended is None:
        return [f"{state.path} is not running. It recorded no end, as after a kill or a power cut."]
    cause = [f"{state.cause.get('summary')} [{state.cause.get('code')}]"] if state.cause else []
    return [f"{state.path} is not running. It ended with: {state.ended}", *cause]
