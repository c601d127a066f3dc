"""Failures on demand: `--fault KIND@STEP`."""

import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple, NoReturn

from unity_stub import bad_data, signals
from unity_stub.player_log import PlayerLog
from unity_stub.report import Report

_PHASES = ("launch", "handshake", "reset", "close")
_PLAIN_KINDS = ("hang", "spin", "quit", "child", "ignore-sigterm", *bad_data.KINDS)
_ARGUMENTS = {
    "signal": "NAME",
    "exit": "CODE",
    "log": "TEXT",
    "stderr": "TEXT",
    "flood": "BYTES",
    "log-flood": "BYTES",
}
_FLOOD_BLOCK = (b"flood " * 13 + b".\n") * 1024
_CHILD_LIFETIME = 600  # seconds: longer than any test, yet a leaked child ends in time


class Threshold(NamedTuple):
    """The moment at which any agent observes more than `value` at this index."""

    place: int
    value: float


class Fault(NamedTuple):
    """One `--fault`: what goes wrong, and at which step message or in which phase or state."""

    kind: str
    argument: str
    moment: int | str | Threshold


def parse_fault(text: str) -> Fault:
    """Read `KIND[:ARGUMENT]@STEP`, or raise a ValueError that lists the choices."""
    what, _, when = text.rpartition("@")
    state = re.fullmatch(r"(\d{1,9})>(-?\d+\.?\d*)", when)
    if not (what and (state or when in _PHASES or (when.isdecimal() and int(when) > 0))):
        raise ValueError(
            f"{text!r} must end in @ and a step from 1, or {', '.join(_PHASES)}, or INDEX>VALUE"
        )
    kind, colon, argument = what.partition(":")
    if kind not in (_ARGUMENTS if colon else _PLAIN_KINDS):
        kinds = [*(f"{name}:{value}" for name, value in _ARGUMENTS.items()), *_PLAIN_KINDS]
        raise ValueError(f"{what!r} is none of {', '.join(kinds)}")
    if kind == "signal" and argument not in signals.NAMES:
        raise ValueError(f"{argument!r} is none of {', '.join(signals.NAMES)}")
    if kind in ("exit", "flood", "log-flood") and not re.fullmatch(r"\d{1,10}", argument):
        raise ValueError(f"{kind} takes a whole number, not {argument!r}")
    if state:
        return Fault(kind, argument, Threshold(int(state[1]), float(state[2])))
    return Fault(kind, argument, when if when in _PHASES else int(when))


def claim(marker: Path) -> bool:
    """Try to create `marker`, and return whether this process was the first to do so."""
    marker.parent.mkdir(parents=True, exist_ok=True)
    try:
        with marker.open("x", encoding="ascii") as file:
            file.write(str(os.getpid()))
    except FileExistsError:
        return False
    return True


def sleep_forever() -> NoReturn:
    while True:
        time.sleep(3600)


class Faults:
    """Triggers the faults that were asked for. Each happens once in a process."""

    def __init__(self, faults: Iterable[Fault], log: PlayerLog, report: Report) -> None:
        self.send_closing_message: Callable[[], None] = lambda: None
        self._log = log
        self._report = report
        self._bad_data: list[str] = []
        self._due: dict[int | str | Threshold, list[Fault]] = {}
        for fault in faults:
            self._due.setdefault(fault.moment, []).append(fault)
        self._thresholds = [moment for moment in self._due if isinstance(moment, Threshold)]

    def trigger_by_state(self, request: bytes) -> None:
        """Let the faults happen whose threshold this outgoing message would pass."""
        for each in self._thresholds:
            if any(value > each.value for value in bad_data.observed_at(request, each.place)):
                self.trigger(each)

    def trigger(self, moment: int | str | Threshold) -> None:
        """Let the faults of this moment happen, in the order given."""
        for fault in self._due.pop(moment, ()):
            self._report.write_progress()
            step = self._report.exchanges + 1 if isinstance(moment, Threshold) else moment
            self._report.write("fault", kind=fault.kind, argument=fault.argument, step=step)
            self._cause(fault.kind, fault.argument)

    def corrupt(self, request: bytes) -> bytes:
        """Apply the bad data that is due to an outgoing message."""
        if self._bad_data:
            request, self._bad_data = bad_data.corrupt(request, self._bad_data)
        return request

    def _cause(self, kind: str, argument: str) -> None:
        match kind:
            case "signal":
                self._signal(argument)
            case "exit":
                self._exit(int(argument))
            case "quit":
                self.send_closing_message()
                self._log.write_shutdown()
                self._exit(0)
            case "hang":
                sleep_forever()
            case "spin":
                while True:
                    pass
            case "log":
                self._log.write(argument)
            case "stderr":
                os.write(2, os.fsencode(argument) + b"\n")
            case "flood":
                _flood(int(argument))
            case "log-flood":
                for _ in range(0, int(argument), len(_FLOOD_BLOCK)):
                    self._log.write(_FLOOD_BLOCK.decode().rstrip())
            case "child":
                sleeper = [sys.executable, "-c", f"import time; time.sleep({_CHILD_LIFETIME})"]
                child = subprocess.Popen(sleeper, stdin=subprocess.DEVNULL)
                self._report.write("child", pid=child.pid)
            case "ignore-sigterm":
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
            case _:
                self._bad_data.append(kind)

    def _signal(self, name: str) -> None:
        if lines := signals.crash_lines(name):
            self._log.write(*lines)
        if name not in signals.SURVIVABLE:
            self._report.write_exit(signal=name)
        signals.raise_signal(name)

    def _exit(self, code: int) -> NoReturn:
        self._report.write_exit(code=code)
        signals.exit_at_once(code)


def _flood(size: int) -> None:
    while size > 0:
        size -= os.write(1, _FLOOD_BLOCK[:size])
