"""The faults of a chaos run, and the cause that each must be given."""

import random
from collections.abc import Iterator
from typing import Any, NamedTuple

_SIGNALS = ("SIGKILL", "SIGSEGV", "SIGABRT", "SIGILL", "SIGTERM")
HANG = "SIGSTOP"
_LEAVINGS = ("quit", "exit:0", "exit:1", "exit:3")
_BAD_DATA = {
    "nan-obs": "nan-data",
    "explode": "nan-data",
    "huge-reward": "nan-data",
    "cut-stat": "bad-message",
    "garbage": "bad-message",
}
"""The stub's faults, with their causes."""
_FLOOD = "log-flood"
_FLOOD_BYTES = 40 << 20
MID_STEP, MID_MESSAGE = "mid-step", "mid-message"
_START_MOMENTS = ("launch", "handshake", "reset")
_MOST_AT_RELAUNCH = 3
_LATEST_STEP = 40


class Fault(NamedTuple):
    """One planned fault: whom it strikes, what it is, and when it comes."""

    target: str
    """`simulator` or `worker`."""
    what: str
    """A signal's name, `quit`, `exit:CODE`, a kind of bad data, or a log flood before an exit."""
    moment: str
    """`mid-step` or `mid-message` for one that is running; else as in the stub's `--fault`."""

    def __str__(self) -> str:
        return f"{self.what} of a {self.target} at {self.moment}"

    @property
    def phase(self) -> str:
        return self.moment if self.moment in _START_MOMENTS else "step"

    @property
    def stub_flags(self) -> str:
        """For a worker's fault, the stub holds still at the moment so that the signal hits it."""
        if self.target == "worker":
            return f"--fault hang@{self.moment}"
        kinds = [f"signal:{self.what}" if self.what.startswith("SIG") else self.what]
        if self.what == _FLOOD:
            kinds = [f"{_FLOOD}:{_FLOOD_BYTES}", "exit:3"]
        return " ".join(f"--fault {kind}@{self.moment}" for kind in kinds)

    @property
    def expected_cause(self) -> dict[str, Any]:
        cause: dict[str, Any] = {"process": self.target, "phase": self.phase, "code": self._code}
        cause["signal"] = self.what if self.what in _SIGNALS else None
        if self.what.startswith("exit:"):
            cause["exit_code"] = int(self.what.removeprefix("exit:"))
        return cause

    @property
    def _code(self) -> str:
        if self.what == HANG:
            return "step-hang"
        if self.target == "worker":
            return "worker-died"
        if self.what in _BAD_DATA:
            return _BAD_DATA[self.what]
        if self.what in (*_LEAVINGS, _FLOOD):
            return "sim-quit" if self.what in ("quit", "exit:0") else "sim-exit"
        return "sim-crash" if self.what in ("SIGSEGV", "SIGABRT", "SIGILL") else "sim-killed"


def bursts(faults: int, seed: int) -> Iterator[list[Fault]]:
    """Each is for one worker: a signal while it runs, then a fault for each of some relaunches."""
    chance = random.Random(seed)
    while faults:
        relaunches = min(chance.randint(0, _MOST_AT_RELAUNCH), faults - 1)
        yield [_while_running(chance), *(_at_relaunch(chance) for _ in range(relaunches))]
        faults -= 1 + relaunches


def _while_running(chance: random.Random) -> Fault:
    target, what = chance.choice(("simulator", "worker")), chance.choice((*_SIGNALS, HANG))
    moment = MID_STEP if what == HANG else chance.choice((MID_STEP, MID_MESSAGE))
    return Fault(target, what, moment)


def _at_relaunch(chance: random.Random) -> Fault:
    early_step = str(chance.randint(2, _LATEST_STEP))
    if chance.random() < 1 / 3:
        return Fault("simulator", chance.choice((*_BAD_DATA, _FLOOD)), early_step)
    moment = chance.choice((*_START_MOMENTS, early_step))
    if chance.random() < 1 / 3:
        return Fault("worker", chance.choice((*_SIGNALS, HANG)), moment)
    return Fault("simulator", chance.choice((*_SIGNALS, HANG, *_LEAVINGS)), moment)
