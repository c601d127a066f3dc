"""What a row of the catalogue is made of."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Literal

from simherd.cause import Phase, Process
from simherd.diagnosis.evidence import Evidence, Symptom

_GOOD_STEPS = 100


class Restart(Enum):
    """Whether a cause costs one worker or the run. The values are the manual's words."""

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
class Sign:
    """One way to recognise a cause. Every condition that is given must hold."""

    says: str
    fix: str | None = None
    """In place of the row's, where the evidence rules some of that advice out."""
    marker: str | None = None
    """A regular expression, searched for in the traceback or in what was logged last."""
    outlived_by: str | None = None
    """A line that, if it follows the marker, shows that the process got past that trouble."""
    first_time_only: bool = False
    """Whether the marker is void if the process had logged the same before, and gone on."""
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
    signs: tuple[Sign, ...] = ()
