"""Lets several runs take turns on the machine, so that a change of its speed hits them alike."""

import contextlib
import time
from collections.abc import Sequence
from typing import NamedTuple

import psutil

from benchmarks.records import Record
from benchmarks.trainers import Run

_TURN_S = 0.2


class Turn(NamedTuple):
    """A stretch of wall time in which one run had the machine."""

    start: float
    end: float


def take_turns(runs: Sequence[Run]) -> list[list[Turn]]:
    """Runs one at a time, with the others suspended, until all have ended. Returns their turns."""
    suspended = [_suspend(run) for run in runs]
    turns = [[Turn(run.started, time.time())] for run in runs]
    while not all(run.has_ended() for run in runs):
        for index, run in enumerate(runs):
            start = time.time()
            for process in reversed(suspended[index]):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.resume()
            run.watch(run.has_ended, _TURN_S)
            suspended[index] = _suspend(run)
            turns[index].append(Turn(start, time.time()))
    return turns


def on_own_clock(records: Sequence[Record], turns: Sequence[Turn]) -> list[Record]:
    """Replaces each record's wall time with the seconds for which its run had run by then."""
    return [
        record | {"time": sum(max(0.0, min(end, record["time"]) - start) for start, end in turns)}
        for record in records
    ]


def _suspend(run: Run) -> list[psutil.Process]:
    suspended: list[psutil.Process] = []
    # A process may start another just before it is stopped.
    while running := [process for process in run.tree() if process not in suspended]:
        for process in running:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()
        suspended += running
    return suspended
