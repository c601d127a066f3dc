"""The types that a row of the catalogue is made of, and the conditions that several rows share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Literal

from simherd.cause import Phase, Process
from simherd.diagnosis.evidence import Evidence, Symptom

SIMULATOR: tuple[Process, ...] = ("simulator",)
OURS: tuple[Process, ...] = ("trainer", "collector")
UNCONNECTED: tuple[Phase, ...] = ("launch", "handshake")
STARTING: tuple[Phase, ...] = ("launch", "handshake", "reset")
RAISED: tuple[Symptom, ...] = ("exit", "exception")
ABRUPT = ("crashed", "killed")
"""Facts that rule out a Python or loader error, which ends a process with an exit code."""
ILLEGAL_INSTRUCTIONS = ("SIGILL", "STATUS_ILLEGAL_INSTRUCTION")
CRASHES = (
    "SIGSEGV",
    "SIGABRT",
    "SIGBUS",
    "SIGFPE",
    "SIGTRAP",
    "SIGSYS",
    "STATUS_ACCESS_VIOLATION",
    "STATUS_STACK_OVERFLOW",
    "STATUS_HEAP_CORRUPTION",
    "STATUS_STACK_BUFFER_OVERRUN",
    "STATUS_INTEGER_DIVIDE_BY_ZERO",
    "STATUS_BREAKPOINT",
    "STATUS_IN_PAGE_ERROR",
    "STATUS_FLOAT_DIVIDE_BY_ZERO",
    *ILLEGAL_INSTRUCTIONS,
)
KILLS = (
    "SIGKILL",
    "SIGTERM",
    "SIGINT",
    "SIGHUP",
    "SIGQUIT",
    "SIGUSR1",
    "SIGUSR2",
    "STATUS_CONTROL_C_EXIT",
)
GAVE_UP = r"Couldn't connect to trainer on port (?P<tried>\d+)"

_GOOD_STEPS = 100


class Restart(Enum):
    """Says whether a restart can cure a cause. The values are the manual's words."""

    HELPS = "restarted"
    USELESS = "refused"
    IF_IT_RAN_BEFORE = "refused at the first launch, else restarted"
    AFTER_GOOD_STEPS = f"refused in a player's first {_GOOD_STEPS} steps, else restarted"
    """For a fault that, if it shows at once, is in every copy of the build."""

    def may_help(self, evidence: Evidence) -> bool:
        if self is Restart.IF_IT_RAN_BEFORE:
            return evidence.ran_before
        if self is Restart.AFTER_GOOD_STEPS:
            return evidence.steps >= _GOOD_STEPS
        return self is Restart.HELPS


@dataclass(frozen=True)
class Signature:
    """One way to recognise a cause. Every condition that is given must hold."""

    summary: str
    fix: str | None = None
    """Replaces the row's fix, where the evidence rules some of that advice out."""
    marker: str | None = None
    """A regular expression, searched for in the traceback or in what was logged last."""
    outlived_by: str | None = None
    """A line that, if it follows the marker, shows that the process got past that trouble."""
    first_time_only: bool = False
    """Whether to ignore the marker if the process had logged the same before, and gone on."""
    statuses: tuple[str | int, ...] = ()
    """Signal names, Windows status names or exit codes."""
    symptoms: tuple[Symptom, ...] = ()
    processes: tuple[Process, ...] = ()
    phases: tuple[Phase, ...] = ()
    fact: str | None = None
    """A fact that the evidence must have."""
    unless: tuple[str, ...] = ()
    """Facts that it must not have."""
    when: Callable[[Mapping[str, str]], bool] | None = None
    """A test of the facts and the marker's groups."""
    ran_before: bool | None = None
    live: Literal["fail", "warn"] | None = None
    """What to do on seeing the marker while the player still runs."""


@dataclass(frozen=True)
class KnownCause:
    """A cause of failure: its stable code, what to tell the user, and how to recognise it."""

    code: str
    meaning: str
    fix: str
    restart: Restart
    signatures: tuple[Signature, ...] = ()
