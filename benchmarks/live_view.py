"""What the live view costs, as a share of throughput.

Two runs differ by more than 2% on most machines, so comparing runs cannot resolve the bar. The view
draws on the thread that trains, and has no thread of its own, so this times it within one run on a
pseudo-terminal: every call into the view, and every log line, since each redraws it. Their share of
the run is the most throughput that is lost, as simulators go on with their step meanwhile. What a
terminal program spends on showing it is not counted.

The control draws at every chance. It must miss the bar, or else the measurement is blind.
"""

import contextlib
import logging
import os
import pty
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from benchmarks.command import Bar, conclude, new_parser, note, positive_int
from benchmarks.trainers import CONFIGS, ENDLESS, read_config
from simherd.api import run_training
from simherd.reporting import live
from simherd.reporting.console import log_to_console
from simherd.reporting.progress import Progress, ProgressView
from simherd.settings import load_settings
from simherd.training.stop import Stop
from simherd.training.watchers import Watchers
from tests.support import free_ports

MOST_SHARE = 0.02


class Case(NamedTuple):
    """One size of run in which the cost of the live view is measured."""

    name: str
    simulators: int
    behaviors: int
    summary_freq: int
    is_control: bool = False


CASES = (
    Case("1 simulator", 1, 1, 12_000),
    Case("8 simulators, 8 behaviors", 8, 8, 12_000),
    Case("The same, with a log line every 1,000 steps", 8, 8, 1000),
    Case("Control: drawn at every chance", 1, 8, 100, is_control=True),
)


class Stopwatch:
    """Stands between the run and its view, and ends the run `seconds` after its first step."""

    def __init__(self, view: ProgressView, seconds: float) -> None:
        self.stop = Stop()
        self.share = 0.0
        self.offer = self.timed(view.offer)
        self._seconds = seconds
        self._started: float | None = None
        self._spent = 0.0

    def start(self) -> None:
        self._started = time.perf_counter()

    def timed(self, function: Callable[[Any], object]) -> Callable[[Any], None]:
        def call(argument: Callable[[], Progress] | logging.LogRecord) -> None:
            before = time.perf_counter()
            function(argument)
            after = time.perf_counter()
            if self._started and not self.stop.is_requested():
                self._spent += after - before
                self.share = self._spent / (after - self._started)
                if after - self._started >= self._seconds:
                    self.stop.request()

        return call


@contextlib.contextmanager
def _stdout_on_a_terminal() -> Iterator[None]:
    screen, ours = pty.openpty()
    quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with (
        subprocess.Popen(["cat"], stdin=screen, **quiet),  # It ends when our side is closed.
        open(ours, "w", encoding="utf-8") as terminal,
        contextlib.redirect_stdout(terminal),
        mock.patch.dict(os.environ, TERM="xterm-256color", COLUMNS="120", LINES="40"),
    ):
        os.close(screen)
        yield


def share_of_time(case: Case, seconds: float) -> float:
    (behavior,) = read_config(CONFIGS / "ppo" / "balance.yaml", ENDLESS)["behaviors"].values()
    names = [f"--behavior-name=B{number}" for number in range(case.behaviors)]
    with contextlib.ExitStack() as stack:
        config = {
            "default_settings": behavior | {"summary_freq": case.summary_freq},
            "env_settings": {
                "env_path": "stub:load",
                "env_args": [*names, "--episode-length=20"],
                "num_envs": case.simulators,
                "base_port": free_ports(case.simulators),
            },
            "checkpoint_settings": {
                "results_dir": Path(stack.enter_context(tempfile.TemporaryDirectory()))
            },
        }
        stack.enter_context(_stdout_on_a_terminal())
        if case.is_control:
            limits = {"_SHORTEST_PERIOD_S": 0, "_MOST_SHARE_OF_TIME": float("inf")}
            stack.enter_context(mock.patch.multiple(live, **limits))
        log_to_console()
        view = stack.enter_context(live.live_view(takes_warnings=True))
        assert view
        watch = Stopwatch(view, seconds)
        (handler,) = logging.getLogger("simherd").handlers
        stack.enter_context(mock.patch.object(handler, "emit", watch.timed(handler.emit)))
        watchers = Watchers(on_first_step=watch.start, view=watch)
        run_training(load_settings(config).settings, watch.stop, watchers)
    return watch.share


def main(argv: Sequence[str] | None = None) -> int:
    parser = new_parser("live_view", __doc__, has_peer=False)
    parser.add_argument(
        "--seconds", type=positive_int, default=15, help="of training in each case (default: 15)"
    )
    options, shares, bars = parser.parse_args(argv), {}, []
    for case in CASES:
        note(case.name)
        share = shares[case.name] = share_of_time(case, options.seconds)
        bar = f"{'over' if case.is_control else 'under'} {MOST_SHARE:.0%}"
        bars.append(Bar(case.name, f"{share:.2%}", bar, (share < MOST_SHARE) != case.is_control))
    return conclude(bars, {"shares": shares}, options.json)


if __name__ == "__main__":
    sys.exit(main())
